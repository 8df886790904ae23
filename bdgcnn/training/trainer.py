"""Training one member, by minimising mean NLL + β · KL / N. It can be saved after any step."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdgcnn.errors import Diverged
from bdgcnn.model.devices import describe_device
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member
from bdgcnn.model.model import Draws
from bdgcnn.posterior.base import Batch
from bdgcnn.stats.regression import fit_width_factors
from bdgcnn.stats.reliability import fit_temperature, tempered_nll
from bdgcnn.stats.weighted import weighted_mean
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.finishing import on_validation
from bdgcnn.training.optimiser import Optimiser, rate_factor
from bdgcnn.training.problem import Classification
from bdgcnn.training.replay import Replay
from bdgcnn.training.team import Team


@dataclass
class Progress:
    """How far a member's training has come. With the weights and the optimiser, it decides all the rest.

    Attributes:
        sums: of what `Trainer.step` returns, over this epoch's steps.
        seconds: the time that those steps took.
        step: how many steps are done, over all epochs.
        history: a record for each finished epoch.
        lowest: the best validation loss so far: the NLL, and the targets' loss if there are any.
        kept_epoch, kept_state: the epoch to go back to at the end, counted from 0, and its posterior.
        afterwards: what the method keeps while it takes steps of its own, after the epochs.
        diagnostics: the method's; None until the member is finished.
    """

    sums: Tensor
    seconds: float = 0.0
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    lowest: float = math.inf
    kept_epoch: int = 0
    kept_state: dict[str, Tensor] = field(default_factory=dict)
    afterwards: dict[str, Any] = field(default_factory=dict)
    diagnostics: dict[str, Any] | None = None


class Trainer:
    """Minimises the loss of one `member`: the mean NLL + β · penalty / N.

    N is the effective number of training events. For a variational posterior the penalty is KL(posterior ‖
    prior), and at β = 1 the loss is minus the evidence lower bound over N (Blundell et al., 2015,
    arXiv:1505.05424).

    Args:
        inputs, dataset: how events become the network's inputs, and the events.
        team: the ranks that share each batch; by default this process alone.
    """

    def __init__(self, member: Member, inputs: Inputs, dataset: Dataset, team: Team | None = None) -> None:
        self.member = member
        self.team = team or Team()
        self.config = member.config
        self.posterior = member.posterior
        bootstrapped = self.config.posterior.bootstrap or self.posterior.trains_on_a_bootstrap
        self.problem = Classification(
            member, inputs, dataset.without_fold(member.fold), self.team, bootstrapped
        )
        self.problem.is_steadied = True
        self.steps = self.config.training.epochs * self.problem.steps_per_epoch
        self.progress = Progress(torch.zeros(4 if self.config.targets else 3, device=member.device))
        self.fitting = self.posterior.start_fitting()
        self.optimiser = Optimiser(self.fitting, self.posterior.layout)
        can_replay = member.network.has_gpu_kernels(self.fitting.mean) and self.team.size == 1
        self._replay = Replay(self._update, member.device) if can_replay else None

    def state(self) -> dict[str, Any]:
        """All that a checkpoint needs of this member. The tensors are not copies."""
        return {
            "progress": vars(self.progress),
            "posterior": self.posterior.state_dict(),
            "optimiser": self.optimiser.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Go on from an earlier `state`, which is left as it is."""
        state = copy.deepcopy(state)
        self.progress = Progress(**state["progress"])
        self.progress.sums = self.progress.sums.to(self.member.device)
        self.posterior.load_state_dict(state["posterior"])
        self.optimiser.restore(state["optimiser"])

    def check_finite(self) -> None:
        """Raise Diverged if the loss or a parameter of the posterior is infinite or NaN."""
        tensors = (self.progress.sums, *self.posterior.state_dict().values())
        if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            if self.progress.afterwards:
                raise Diverged("The loss is not finite after the epochs. Lower posterior.swag.learning_rate.")
            epoch = len(self.progress.history) + 1
            raise Diverged(f"The loss is not finite in epoch {epoch}. Lower training.learning_rate.")

    def beta(self, step: int) -> float:
        """β at that `step`. It rises linearly from 0 over the first share `posterior.anneal` of the steps."""
        spec = self.config.posterior
        return spec.beta * min(1.0, step / (spec.anneal * self.steps)) if spec.anneal else spec.beta

    def step(self, batch: Batch, generator: torch.Generator, step: int) -> Tensor:
        """Update the posterior once. Returns the loss, the first draw's NLL of the labels, and the penalty.

        With targets, the first draw's NLL of those comes last. All stay on the device, since reading them
        would stall a GPU.

        Args:
            batch: this rank's part of the batch.
            generator: draws the network's weights.
            step: counted over all epochs. It sets the learning rate and β.
        """
        rate = self.config.training.learning_rate * rate_factor(step, self.steps)
        per_event = self.beta(step) / self.problem.effective_events
        if self._replay:
            return self._replay(batch, generator, rate, per_event)
        return self._update(batch, generator, rate, per_event, self.problem.batch_size(step))

    def _update(
        self,
        batch: Batch,
        generator: torch.Generator,
        rate: float | Tensor,
        per_event: float | Tensor,
        events: int = 0,
    ) -> Tensor:
        """`per_event` is β / N. The batch has that many `events` over all ranks; by default just its own."""
        weights, penalty = self.fitting.step(generator)
        outputs = self.problem.outputs(batch.inputs, weights)
        events = events or len(batch.targets)

        def share(of_events: Tensor) -> Tensor:
            return self.problem.total(of_events, batch.event_weights) / events

        nll = share(self.problem.nll(outputs, batch.targets))
        # Every rank has the same weights, and so the same penalty. Added up, it must count once.
        penalty = penalty / self.team.size
        loss = nll + per_event * penalty
        loss.backward()
        first, likelihood = outputs[:1].detach(), self.problem.likelihood
        if self.config.targets:
            # The plain NLL is logged, so that it compares with the validation split's.
            of_targets = likelihood.of_targets(first, batch.targets, is_steadied=False)
            terms = [loss, share(likelihood.of_labels(first, batch.targets)), penalty, share(of_targets)]
        else:
            terms = [
                loss,
                share(self.problem.nll(first, batch.targets)) if len(outputs) > 1 else nll,
                penalty,
            ]
        parts = torch.stack(terms).detach()
        self.team.add_up([parts, *self.fitting.gradients])
        self.optimiser.step(rate)
        return parts

    @property
    def is_done(self) -> bool:
        """Whether the epochs are over, or `training.patience` of them have passed since the one to keep."""
        spec, done = self.config.training, len(self.progress.history)
        return done >= spec.epochs or done - 1 - self.progress.kept_epoch >= (spec.patience or math.inf)

    def train(self) -> Iterator[dict[str, Any] | None]:
        """Train the epochs that remain. It yields None after each step, and a record after each epoch."""
        progress = self.progress
        steps = self.problem.steps_per_epoch
        generator = torch.Generator(self.member.device)
        while not self.is_done:
            epoch = len(progress.history)
            started = time.perf_counter() - progress.seconds
            for batch in self.problem.epoch(epoch, first=progress.step - epoch * steps):
                # Seeded by step: there is no random state to save, and all ranks draw the same weights.
                seed = np.random.SeedSequence([self.config.seed, progress.step, 1]).generate_state(1)[0]
                progress.sums += self.step(batch, generator.manual_seed(int(seed)), progress.step)
                progress.step += 1
                progress.seconds = time.perf_counter() - started
                yield None
            self.check_finite()
            names = ("loss", "nll", self.posterior.penalty_name, "target_loss")
            record = {"epoch": epoch + 1, **dict(zip(names, (progress.sums / steps).tolist(), strict=False))}
            record |= self._validate_and_align()
            progress.history.append(record | {"seconds": time.perf_counter() - started})
            progress.sums = torch.zeros_like(progress.sums)
            progress.seconds = 0.0
            self._keep_if_good(epoch, record)
            yield progress.history[-1]

    def _validate_and_align(self) -> dict[str, float]:
        """Unlike processors can round the same update differently, so all ranks take the leader's weights."""
        if self.team.size == 1:
            return self.validate()
        state = {name: tensor.cpu() for name, tensor in self.posterior.state_dict().items()}
        record, state = self.team.from_leader((self.validate() if self.team.is_leader else {}, state))
        self.posterior.load_state_dict(state)
        return record

    def validate(self) -> dict[str, float]:
        """The validation split's NLL of the labels, its loss for any targets, and its accuracy.

        It takes as many draws as a step does, and the best temperature, since the run will have one.
        """
        draws = Draws([self.member], self.config.posterior.draws_per_step)
        inputs, dataset = self.problem.inputs, self.problem.dataset
        logits, regressed = on_validation(draws, inputs, dataset)
        rows = dataset.validation_rows
        channels, event_weights = rows["channel"], rows["weight"]
        temperature = fit_temperature(logits, channels, event_weights)
        nll = tempered_nll(logits, channels, event_weights, temperature)
        record = {"validation_nll": nll.value, "validation_nll_error": nll.error}
        if self.config.targets:
            truths = inputs.true_targets(rows)
            regressed = regressed.scaled(fit_width_factors(regressed, truths, event_weights))
            loss = weighted_mean(
                regressed.nll(truths, inputs.target_units(rows)) @ self.problem.likelihood.target_weights,
                event_weights,
            )
            record |= {"validation_target_loss": loss.value, "validation_target_loss_error": loss.error}
        is_right = logits.mean(axis=0).argmax(axis=1) == channels
        return record | {"validation_accuracy": weighted_mean(is_right, event_weights).value}

    def _keep_if_good(self, epoch: int, record: dict[str, float]) -> None:
        """Note the epoch to go back to, and go back to it after the last."""
        progress = self.progress
        # An epoch from before β has its full value belongs to another posterior.
        if self.beta(epoch * self.problem.steps_per_epoch) < self.config.posterior.beta:
            progress.lowest = math.inf
        loss = record["validation_nll"] + record.get("validation_target_loss", 0.0)
        error = math.hypot(record["validation_nll_error"], record.get("validation_target_loss_error", 0.0))
        progress.lowest = min(progress.lowest, loss)
        # Earlier epochs still carry the noise of a high learning rate, so they must be clearly better.
        margin = error if self.config.training.keep == "latest" else 0.0
        if loss <= progress.lowest + margin:
            progress.kept_epoch = epoch
            progress.kept_state = copy.deepcopy(self.posterior.state_dict())
        if self.is_done:
            self.posterior.load_state_dict(progress.kept_state)
            progress.kept_state = {}

    def finish(self, steps: Callable[[Iterator[Batch]], Iterator[Batch]]) -> Member:
        """What the method does after the epochs, on one rank. Its own steps pass through `steps`."""
        progress = self.progress
        started = time.perf_counter()
        if progress.diagnostics is None:
            # A method with a bootstrap of its own draws further ones here, apart from the member's.
            bootstrapped = self.config.posterior.bootstrap and not self.posterior.trains_on_a_bootstrap
            inputs, dataset = self.problem.inputs, self.problem.dataset
            problem = Classification(self.member, inputs, dataset, Team(), bootstrapped)
            problem.kept = progress.afterwards
            problem.watched = steps
            progress.diagnostics = self.posterior.finish(problem, self.config.seed)
            progress.history[-1]["seconds"] += time.perf_counter() - started
        history = [record | {"kept": at == progress.kept_epoch} for at, record in enumerate(progress.history)]
        device = describe_device(self.member.device)
        trained_on = {"device": device, "precision": self.member.training_precision}
        return dataclasses.replace(
            self.member, history=history, diagnostics=progress.diagnostics, trained_on=trained_on
        )
