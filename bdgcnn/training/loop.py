"""Minimising mean NLL + β · KL / N."""

import copy
import math
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bdgcnn.cores import one_ahead
from bdgcnn.data.augment import Augmenter
from bdgcnn.errors import JobError
from bdgcnn.nn.clouds import Clouds, send
from bdgcnn.nn.weights import bayesian_layers
from bdgcnn.progress import log, progress_bar
from bdgcnn.run.classifier import Classifier, batches
from bdgcnn.run.network import torch_settings
from bdgcnn.stats.calibration import NEGATIVE_WEIGHT_NLL_CAP, fit_temperature, tempered_nll
from bdgcnn.stats.weighted import weighted_mean
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.optimiser import Optimiser, rate_factor

Batch = tuple[Clouds, Tensor, Tensor]

# Batches are gathered and scaled many at a time, which takes fewer calls and leaves the GIL to the training.
POINTS_PREPARED_AT_ONCE = 200_000


def weighted_nll(logits: Tensor, channels: Tensor, weights: Tensor) -> Tensor:
    """The batch's mean of weight × NLL, for weights whose mean over the training split is 1."""
    nll = functional.cross_entropy(logits.float(), channels, reduction="none")
    return (weights * torch.where(weights < 0, nll.clamp(max=NEGATIVE_WEIGHT_NLL_CAP), nll)).mean()


def validation_logits(classifier: Classifier, dataset: Dataset, draws: int) -> tuple[np.ndarray, ...]:
    """Logits, channels and weights, as `fit_temperature` takes them."""
    weights = classifier.posterior.draws(classifier.config.seed, draws)
    parts = [
        classifier.logits(batch, weights).astype(np.float32)
        for batch in batches(dataset.sample, dataset.validation, draws)
    ]
    rows = dataset.sample.rows[dataset.validation]
    return np.concatenate(parts, axis=1), rows["channel"], rows["weight"]


class Trainer:
    def __init__(self, classifier: Classifier, dataset: Dataset) -> None:
        self.classifier, self.dataset, self.config = classifier, dataset, classifier.config
        self.spec, self.posterior, self.device = self.config.training, classifier.posterior, classifier.device
        self.steps_per_epoch = math.ceil(len(dataset.train) / self.spec.batch_size)
        self.mean_weight = dataset.sample.rows["weight"][dataset.train].mean()
        self.augment = Augmenter(self.config)
        self.fitting = self.posterior.start_fitting()
        self.optimiser = Optimiser(
            self.fitting, [layer.mean.shape for layer in bayesian_layers(self.posterior)]
        )
        self.mean_batch_points = self.spec.batch_size * dataset.sample.rows["size"].mean()

    def fit(self) -> list[dict[str, Any]]:
        """Train, keep the epoch that does best on the validation split, and return the history."""
        history: list[dict[str, Any]] = []
        best, best_state = 0, None
        with (
            torch_settings(self.classifier.network, self.device),
            progress_bar(self.spec.epochs * self.steps_per_epoch, "training", "step") as bar,
        ):
            for epoch in range(self.spec.epochs):
                started = time.perf_counter()
                record = {"epoch": epoch + 1, **self.train_epoch(epoch, bar), **self.validate()}
                history.append(record | {"seconds": time.perf_counter() - started})
                self.log(history[-1])
                if record["validation_nll"] <= history[best]["validation_nll"]:
                    best, best_state = epoch, copy.deepcopy(self.posterior.state_dict())
        assert best_state is not None
        self.posterior.load_state_dict(best_state)
        return [record | {"kept": epoch == best} for epoch, record in enumerate(history)]

    def prepared_batches(self, random: np.random.Generator) -> Iterator[list[Batch]]:
        # Equal parts, so that no last batch of one event gets a whole step to itself.
        parts = np.array_split(random.permutation(self.dataset.train), self.steps_per_epoch)
        together = math.ceil(POINTS_PREPARED_AT_ONCE / self.mean_batch_points)
        for first in range(0, len(parts), together):
            group = parts[first : first + together]
            sample, sizes = (
                self.augment(self.dataset.sample.take(np.concatenate(group)), random),
                [*map(len, group)],
            )
            channels = torch.from_numpy(sample.rows["channel"].astype(np.int64))
            weights = torch.from_numpy((sample.rows["weight"] / self.mean_weight).astype(np.float32))
            truth = (send(column, self.device).split(sizes) for column in (channels, weights))
            clouds = [part.to(self.device) for part in self.classifier.clouds(sample).split(sizes)]
            yield list(zip(clouds, *truth, strict=True))

    def step(self, batch: Batch, generator: torch.Generator, rate: float) -> Tensor:
        """One update. Returns the NLL and the penalty without reading them, which would stall a GPU."""
        clouds, channels, weights = batch
        network_weights, penalty = self.fitting.step(generator)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.spec.precision == "bf16"):
            logits = self.classifier.network.logits(clouds, network_weights)
        nll = weighted_nll(logits[0], channels, weights)
        (nll + self.config.posterior.beta / len(self.dataset.train) * penalty).backward()
        self.optimiser.step(rate)
        return torch.stack([nll.detach(), penalty.detach()])

    def train_epoch(self, epoch: int, bar: Any) -> dict[str, float]:
        # Seeded by epoch, so that an epoch depends on the ones before it only through the weights.
        random = np.random.default_rng([self.config.seed, epoch])
        generator = torch.Generator(self.device).manual_seed(int(random.integers(2**63)))
        sums, steps = torch.zeros(2, device=self.device), self.spec.epochs * self.steps_per_epoch
        coming = chain.from_iterable(one_ahead(self.prepared_batches(random)))
        for step, batch in enumerate(coming, epoch * self.steps_per_epoch):
            sums += self.step(batch, generator, self.spec.learning_rate * rate_factor(step, steps))
            bar.update()
        nll, penalty = (sums / self.steps_per_epoch).tolist()
        if not math.isfinite(nll + penalty):
            raise JobError(f"The loss is not finite in epoch {epoch + 1}. Lower training.learning_rate.")
        loss = nll + self.config.posterior.beta * penalty / len(self.dataset.train)
        return {"loss": loss, "nll": nll, self.posterior.penalty_name: penalty}

    def validate(self) -> dict[str, float]:
        """Under one draw, like the training NLL; and at its best temperature, since the run will have one."""
        logits, channels, weights = validation_logits(self.classifier, self.dataset, draws=1)
        return {
            "validation_nll": tempered_nll(
                logits, channels, weights, fit_temperature(logits, channels, weights)
            ),
            "validation_accuracy": weighted_mean(logits[0].argmax(axis=1) == channels, weights).value,
        }

    def log(self, record: dict[str, Any]) -> None:
        name = self.posterior.penalty_name
        log.info(
            "epoch %*d/%d  loss %.4f  NLL %.4f  %s %.0f  validation NLL %.4f  accuracy %.4f  %.1f s",
            len(str(self.spec.epochs)), record["epoch"], self.spec.epochs, record["loss"], record["nll"],
            name.replace("kl", "KL").replace("_", " "), record[name], record["validation_nll"],
            record["validation_accuracy"], record["seconds"],
        )  # fmt: skip
