"""Training members: minimising mean NLL + β · KL / N."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdgcnn.cores import granted_cores, in_lanes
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


def train_members(members: Mapping[int, Member], inputs: Inputs, dataset: Dataset) -> list[Member]:
    """`members` by their numbers. The result does not depend on how many are trained at once."""
    trainers = {number: Trainer(member, inputs, dataset) for number, member in members.items()}
    first, began = next(iter(members.values())), time.perf_counter()
    # Side by side, one member's kernels fill the time that another spends in Python.
    compiled = first.network.fused_trunk and first.device.type == "cpu"
    lanes = math.gcd(len(members), granted_cores()) if compiled else 1

    def fit(number: int, abandoned: Event) -> None:
        def after_step() -> None:
            if abandoned.is_set():
                raise CancelledError
            bar.update()

        name = f"member {number}  " * (first.config.posterior.members > 1)
        # Again in each lane, since MKL keeps its number of threads by thread.
        with torch_settings(first.network, first.device):
            trainers[number].fit(name, after_step, began)

    with torch_settings(first.network, first.device):
        with progress_bar(sum(trainer.steps for trainer in trainers.values()), "training", "step") as bar:
            in_lanes(fit, list(trainers), lanes)
        return [trainer.finish() for trainer in trainers.values()]


class Trainer:
    def __init__(self, member: Member, inputs: Inputs, dataset: Dataset) -> None:
        self.member, self.inputs, self.dataset = member, inputs, dataset
        self.config, self.posterior = member.config, member.posterior
        self.problem = Classification(member, inputs, dataset)
        self.steps = self.config.training.epochs * self.problem.steps_per_epoch
        self.history: list[dict[str, Any]] = []
        self.fitting = self.posterior.start_fitting()
        self.optimiser = Optimiser(
            self.fitting, [layer.mean.shape for layer in bayesian_layers(member.network)]
        )

    def fit(self, name: str, after_step: Callable[[], None], began: float) -> None:
        """Train, and go back to an earlier epoch if the validation split says so."""
        best, best_state, lowest = 0, None, math.inf
        for epoch in range(self.config.training.epochs):
            started = time.perf_counter()
            record = {"epoch": epoch + 1, **self.train_epoch(epoch, after_step), **self.validate()}
            now = time.perf_counter()
            self.history.append(record | {"seconds": now - started, "elapsed": now - began})
            self.log(name, self.history[-1])
            # An epoch from before β has its full value belongs to another posterior.
            if self.beta(epoch * self.problem.steps_per_epoch) < self.config.posterior.beta:
                lowest = math.inf
            lowest = min(lowest, record["validation_nll"])
            # Earlier epochs still carry the noise of a high learning rate, so they must be clearly better.
            margin = record["validation_nll_error"] if self.config.training.keep == "latest" else 0.0
            if record["validation_nll"] <= lowest + margin:
                best, best_state = epoch, copy.deepcopy(self.posterior.state_dict())
        assert best_state is not None
        self.posterior.load_state_dict(best_state)
        self.history = [record | {"kept": epoch == best} for epoch, record in enumerate(self.history)]

    def finish(self) -> Member:
        """Let the method do what it does after the epochs."""
        started = time.perf_counter()
        diagnostics = self.posterior.finish(self.problem, self.config.seed)
        self.history[-1]["seconds"] += time.perf_counter() - started
        return dataclasses.replace(self.member, history=self.history, diagnostics=diagnostics)

    def beta(self, step: int) -> float:
        spec = self.config.posterior
        return spec.beta * min(1.0, step / (spec.anneal * self.steps)) if spec.anneal else spec.beta

    def step(self, batch: Batch, generator: torch.Generator, step: int) -> Tensor:
        """One update. Returns what `train_epoch` sums without reading it, which would stall a GPU."""
        weights, penalty = self.fitting.step(generator)
        outputs = self.problem.outputs(batch.inputs, weights)

        def mean_nll(draws: Tensor) -> Tensor:
            return self.problem.total(self.problem.nll(draws, batch.targets), batch.weights) / draws.shape[1]

        nll = mean_nll(outputs)
        loss = nll + self.beta(step) / self.problem.effective_events * penalty
        loss.backward()
        self.optimiser.step(self.config.training.learning_rate * rate_factor(step, self.steps))
        of_one_draw = mean_nll(outputs[:1].detach()) if len(outputs) > 1 else nll
        return torch.stack([loss, of_one_draw, penalty]).detach()

    def train_epoch(self, epoch: int, after_step: Callable[[], None]) -> dict[str, float]:
        # Seeded by epoch, so that an epoch depends on the ones before it only through the optimiser.
        seed = np.random.SeedSequence([self.config.seed, epoch, 1]).generate_state(1)[0]
        generator = torch.Generator(self.member.device).manual_seed(int(seed))
        sums, steps = torch.zeros(3, device=self.member.device), self.problem.steps_per_epoch
        for step, batch in enumerate(self.problem.epoch(epoch), epoch * steps):
            sums += self.step(batch, generator, step)
            after_step()
        loss, nll, penalty = (sums / steps).tolist()
        if not math.isfinite(loss):
            raise JobError(f"The loss is not finite in epoch {epoch + 1}. Lower training.learning_rate.")
        return {"loss": loss, "nll": nll, self.posterior.penalty_name: penalty}

    def validate(self) -> dict[str, float]:
        """With as many draws as a step has, and at its best temperature, since the run will have one."""
        draws = Draws([self.member], self.config.posterior.draws_per_step)
        logits, channels, weights = scored = validation_logits(draws, self.inputs, self.dataset)
        nll = tempered_nll(logits, channels, weights, fit_temperature(*scored))
        return {
            "validation_nll": nll.value,
            "validation_nll_error": nll.error,
            "validation_accuracy": weighted_mean(
                logits.mean(axis=0).argmax(axis=1) == channels, weights
            ).value,
        }

    def log(self, member: str, record: dict[str, Any]) -> None:
        name, epochs = self.posterior.penalty_name, self.config.training.epochs
        log.info(
            "%sepoch %*d/%d  loss %.4f  NLL %.4f  %s %.0f  validation NLL %.4f  accuracy %.4f  %.1f s",
            member, len(str(epochs)), record["epoch"], epochs, record["loss"], record["nll"],
            name.replace("kl", "KL").replace("_", " "), record[name], record["validation_nll"],
            record["validation_accuracy"], record["seconds"],
        )  # fmt: skip
