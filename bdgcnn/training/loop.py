"""Minimising mean NLL + β · KL / N."""

import copy
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bdgcnn.cores import one_ahead
from bdgcnn.data.augment import Augmenter
from bdgcnn.errors import JobError
from bdgcnn.nn.clouds import Clouds, send
from bdgcnn.progress import log, progress_bar
from bdgcnn.run.classifier import Classifier, batches
from bdgcnn.run.network import torch_settings
from bdgcnn.stats.calibration import NEGATIVE_WEIGHT_NLL_CAP, fit_temperature, tempered_nll
from bdgcnn.stats.weighted import weighted_mean
from bdgcnn.training.dataset import Dataset

WARM_UP_SHARE = 0.1
# log σ has further to travel than a mean has.
LOG_SIGMA_RATE_FACTOR = 3.0


def weighted_nll(logits: Tensor, channels: Tensor, weights: Tensor) -> Tensor:
    """The batch's mean of weight × NLL, for weights whose mean over the training split is 1."""
    nll = functional.cross_entropy(logits.float(), channels, reduction="none")
    return (weights * torch.where(weights < 0, nll.clamp(max=NEGATIVE_WEIGHT_NLL_CAP), nll)).mean()


def rate_factor(step: int, steps: int) -> float:
    """A linear rise, then half a cosine."""
    share = (step + 0.5) / steps
    if share < WARM_UP_SHARE:
        return share / WARM_UP_SHARE
    return 0.5 * (1 + math.cos(math.pi * (share - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)))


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
        named = list(self.posterior.named_parameters())
        groups = [
            {"params": [p for name, p in named if name.endswith("log_sigma") == is_sigma], "factor": factor}
            for is_sigma, factor in ((False, 1.0), (True, LOG_SIGMA_RATE_FACTOR))
        ]
        self.optimiser = torch.optim.Adam(groups, fused=True)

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

    def batches(self, random: np.random.Generator) -> Iterator[tuple[Clouds, Tensor, Tensor]]:
        # Equal parts, so that no last batch of one event gets a whole step to itself.
        for chosen in np.array_split(random.permutation(self.dataset.train), self.steps_per_epoch):
            batch = self.augment(self.dataset.sample.take(chosen), random)
            channels = torch.from_numpy(batch.rows["channel"].astype(np.int64))
            weights = torch.from_numpy((batch.rows["weight"] / self.mean_weight).astype(np.float32))
            yield self.classifier.clouds(batch), send(channels, self.device), send(weights, self.device)

    def step(self, clouds: Clouds, channels: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
        """One update. Returns the NLL and the penalty without reading them, which would stall a GPU."""
        network_weights, penalty = self.posterior.training_step(generator)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.spec.precision == "bf16"):
            logits = self.classifier.network.logits(clouds, network_weights)
        nll = weighted_nll(logits[0], channels, weights)
        self.optimiser.zero_grad()
        (nll + self.config.posterior.beta / len(self.dataset.train) * penalty).backward()
        self.optimiser.step()
        return torch.stack([nll.detach(), penalty.detach()])

    def train_epoch(self, epoch: int, bar: Any) -> dict[str, float]:
        # Seeded by epoch, so that an epoch depends on the ones before it only through the weights.
        random = np.random.default_rng([self.config.seed, epoch])
        generator = torch.Generator(self.device).manual_seed(int(random.integers(2**63)))
        sums = torch.zeros(2, device=self.device)
        for step, batch in enumerate(one_ahead(self.batches(random)), epoch * self.steps_per_epoch):
            rate = self.spec.learning_rate * rate_factor(step, self.spec.epochs * self.steps_per_epoch)
            for group in self.optimiser.param_groups:
                group["lr"] = rate * group["factor"]
            sums += self.step(*batch, generator)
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
