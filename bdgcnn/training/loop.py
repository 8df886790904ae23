"""Training one member: minimising mean NLL + β · KL / N."""

import copy
import dataclasses
import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdgcnn.errors import JobError
from bdgcnn.nn.weights import bayesian_layers
from bdgcnn.posterior.problem import Batch
from bdgcnn.progress import log, progress_bar
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.members import Draws, Member
from bdgcnn.run.network import torch_settings
from bdgcnn.stats.calibration import fit_temperature, tempered_nll
from bdgcnn.stats.weighted import weighted_mean
from bdgcnn.training.calibration import validation_logits
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.optimiser import Optimiser, rate_factor
from bdgcnn.training.problem import Classification


class Trainer:
    def __init__(self, member: Member, inputs: Inputs, dataset: Dataset) -> None:
        self.member, self.inputs, self.dataset = member, inputs, dataset
        self.config, self.posterior = member.config, member.posterior
        self.problem = Classification(member, inputs, dataset)
        self.steps = self.config.training.epochs * self.problem.steps_per_epoch
        self.fitting = self.posterior.start_fitting()
        self.optimiser = Optimiser(
            self.fitting, [layer.mean.shape for layer in bayesian_layers(member.network)]
        )

    def fit(self) -> Member:
        """Train, keep the epoch that does best on the validation split, and let the method finish."""
        history: list[dict[str, Any]] = []
        best, best_state = 0, None
        with torch_settings(self.member.network, self.member.device):
            with progress_bar(self.steps, "training", "step") as bar:
                for epoch in range(self.config.training.epochs):
                    started = time.perf_counter()
                    record = {"epoch": epoch + 1, **self.train_epoch(epoch, bar), **self.validate()}
                    history.append(record | {"seconds": time.perf_counter() - started})
                    self.log(history[-1])
                    # An epoch from before β has its full value belongs to another posterior.
                    too_early = (
                        self.beta((best + 1) * self.problem.steps_per_epoch) < self.config.posterior.beta
                    )
                    if too_early or record["validation_nll"] <= history[best]["validation_nll"]:
                        best, best_state = epoch, copy.deepcopy(self.posterior.state_dict())
            assert best_state is not None
            self.posterior.load_state_dict(best_state)
            started = time.perf_counter()
            diagnostics = self.posterior.finish(self.problem, self.config.seed)
        history[-1]["finishing_seconds"] = time.perf_counter() - started
        history = [record | {"kept": epoch == best} for epoch, record in enumerate(history)]
        return dataclasses.replace(self.member, history=history, diagnostics=diagnostics)

    def beta(self, step: int) -> float:
        spec = self.config.posterior
        return spec.beta * min(1.0, step / (spec.anneal * self.steps)) if spec.anneal else spec.beta

    def step(self, batch: Batch, generator: torch.Generator, step: int) -> Tensor:
        """One update. Returns the loss, NLL and penalty without reading them, which would stall a GPU."""
        weights, penalty = self.fitting.step(generator)
        each = self.problem.nll(self.problem.outputs(batch.inputs, weights), batch.targets)
        nll = self.problem.total(each, batch.weights) / len(each)
        loss = nll + self.beta(step) / self.problem.events * penalty
        loss.backward()
        self.optimiser.step(self.config.training.learning_rate * rate_factor(step, self.steps))
        return torch.stack([loss.detach(), nll.detach(), penalty.detach()])

    def train_epoch(self, epoch: int, bar: Any) -> dict[str, float]:
        # Seeded by epoch, so that an epoch depends on the ones before it only through the optimiser.
        seed = np.random.SeedSequence([self.config.seed, epoch, 1]).generate_state(1)[0]
        generator = torch.Generator(self.member.device).manual_seed(int(seed))
        sums, steps = torch.zeros(3, device=self.member.device), self.problem.steps_per_epoch
        for step, batch in enumerate(self.problem.epoch(epoch), epoch * steps):
            sums += self.step(batch, generator, step)
            bar.update()
        loss, nll, penalty = (sums / steps).tolist()
        if not math.isfinite(loss):
            raise JobError(f"The loss is not finite in epoch {epoch + 1}. Lower training.learning_rate.")
        return {"loss": loss, "nll": nll, self.posterior.penalty_name: penalty}

    def validate(self) -> dict[str, float]:
        """With as many draws as a step has, and at its best temperature, since the run will have one."""
        draws = Draws([self.member], self.config.posterior.draws_per_step)
        logits, channels, weights = scored = validation_logits(draws, self.inputs, self.dataset)
        return {
            "validation_nll": tempered_nll(logits, channels, weights, fit_temperature(*scored)),
            "validation_accuracy": weighted_mean(
                logits.mean(axis=0).argmax(axis=1) == channels, weights
            ).value,
        }

    def log(self, record: dict[str, Any]) -> None:
        name, epochs = self.posterior.penalty_name, self.config.training.epochs
        log.info(
            "epoch %*d/%d  loss %.4f  NLL %.4f  %s %.0f  validation NLL %.4f  accuracy %.4f  %.1f s",
            len(str(epochs)), record["epoch"], epochs, record["loss"], record["nll"],
            name.replace("kl", "KL").replace("_", " "), record[name], record["validation_nll"],
            record["validation_accuracy"], record["seconds"],
        )  # fmt: skip
