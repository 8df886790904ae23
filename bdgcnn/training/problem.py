"""The training split as batches, with their likelihood."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdgcnn.cores import one_ahead
from bdgcnn.data.sample import Sample
from bdgcnn.hashing import uniform
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member
from bdgcnn.nn.clouds import Clouds, send
from bdgcnn.posterior.base import Batch
from bdgcnn.stats.reliability import NEGATIVE_WEIGHT_NLL_CAP
from bdgcnn.training.augment import Augmenter, Picked
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.likelihood import Likelihood
from bdgcnn.training.team import Team

# Batches are gathered and scaled many at a time, which takes fewer calls and leaves the GIL to the training.
POINTS_PREPARED_AT_ONCE = {"cpu": 200_000, "cuda": 2_000_000}


def bootstrap_weights(event_hashes: np.ndarray, seed: int) -> np.ndarray:
    """[events]: random event weights −ln u for the Bayesian bootstrap (Rubin, 1981), whose mean is 1.

    The uniform number u comes from `event_hashes`, [events], and `seed`, so all rows of an event get one
    weight.
    """
    return -np.log(uniform(event_hashes, seed))


class _Group(NamedTuple):
    """The host's part of some batches, which have those `sizes`. The first few may be `done` already."""

    sample: Sample
    picked: Picked
    truths: np.ndarray
    event_weights: np.ndarray
    sizes: list[int]
    done: int


class Classification:
    """The batches and the likelihood that train one member: a `bdgcnn.posterior.base.Problem`.

    Args:
        member: gives the network, the seed and the device.
        inputs, dataset: how events become the network's inputs, and the events.
        team: the ranks. Each gets its own part of every batch.
        bootstrapped: whether the events are weighted by the member's bootstrap.
    """

    def __init__(
        self, member: Member, inputs: Inputs, dataset: Dataset, team: Team, bootstrapped: bool
    ) -> None:
        self.member = member
        self.inputs = inputs
        self.dataset = dataset
        self.config = member.config
        self.events = len(dataset.train)
        self.steps_per_epoch = math.ceil(self.events / self.config.training.batch_size)
        self._mean_weight, self.effective_events = dataset.training_weights
        self._reweighting = dataset.reweighting
        own_size = math.ceil(self.config.training.batch_size / team.size)
        self._together = math.ceil(
            POINTS_PREPARED_AT_ONCE[member.device.type] / (own_size * dataset.sample.rows["size"].mean())
        )
        self._augment = Augmenter(self.config)
        self._team = team
        self._bootstrapped = bootstrapped
        self.likelihood = Likelihood(self.config, self._reweighting.balancing, member.device)
        #: Whether the targets' NLL is as the epochs want it, and not the plain one.
        self.is_steadied = False
        #: Fixes the order of the events, and their augmentation.
        self.order_seed = self.config.seed
        #: Where `resumable` keeps its place, and what it passes each epoch through.
        self.kept: dict[str, Any] = {}
        self.watched: Callable[[Iterator[Batch]], Iterator[Batch]] = iter

    def batch_size(self, step: int) -> int:
        """How many events the batch of that `step` has, over all ranks.

        Sizes differ by at most 1, so that no last batch of one event gets a step to itself.
        """
        size, larger = divmod(self.events, self.steps_per_epoch)
        return size + 1 if step % self.steps_per_epoch < larger else size

    def epoch(self, index: int, augmented: bool = True, first: int = 0) -> Iterator[Batch]:
        """The batches of epoch `index`, from its batch `first` on, `augmented` as the config says or not."""
        groups = self._groups(index, augmented, first)
        if self.member.device.type == "cpu":
            return chain.from_iterable(one_ahead(map(self._batches, groups)))
        # A GPU's work is queued by the thread whose stream it is on.
        return chain.from_iterable(map(self._batches, one_ahead(groups)))

    def resumable(self, epochs: range, tensors: list[Tensor]) -> Iterator[tuple[int, Batch]]:
        """The batches of those `epochs` that are not yet done, each with the number of events before it.

        The caller changes `tensors` in place. They are saved with the job, and restored here when it goes on.
        """
        kept = self.kept
        for tensor, saved in zip(tensors, kept.get("tensors", tensors), strict=True):
            tensor.copy_(saved)
        kept.update(steps=kept.get("steps", 0), events=kept.get("events", 0), tensors=tensors)

        def counted(batches: Iterator[Batch]) -> Iterator[Batch]:
            for batch in batches:
                kept["steps"] += 1
                kept["events"] += len(batch.event_weights)
                yield batch

        for epoch in epochs[kept["steps"] // self.steps_per_epoch :]:
            for batch in self.watched(counted(self.epoch(epoch, first=kept["steps"] % self.steps_per_epoch))):
                yield kept["events"] - len(batch.event_weights), batch

    def _groups(self, index: int, augmented: bool, first: int) -> Iterator[_Group]:
        """An epoch's batches, in the groups that are prepared together."""
        team = self._team
        order = np.random.default_rng([self.order_seed, index]).permutation(self.dataset.train)
        parts = np.array_split(order, self.steps_per_epoch)
        # From the start of a group, so that a job that goes on augments as one that never stopped.
        for start in range(first - first % self._together, len(parts), self._together):
            shares = [part[team.rank :: team.size] for part in parts[start : start + self._together]]
            # A rank with no event in a batch still takes the step, on one that weighs nothing.
            group = [share if len(share) else order[:1] for share in shares]
            sizes = [len(part) for part in group]
            sample, chosen = self.dataset.across_systematics(self.order_seed + index), np.concatenate(group)
            random = np.random.default_rng([self.order_seed, index, start + 1, team.rank])
            picked = self._augment.pick(sample, chosen, random) if augmented else Picked.of(sample, chosen)
            rows = picked.rows
            is_real = np.repeat([len(share) > 0 for share in shares], sizes)
            event_weights = self._reweighting.weights(rows) / self._mean_weight * is_real
            if self._bootstrapped:
                event_weights *= bootstrap_weights(rows["split_hash"], self.config.seed)
            truths = np.column_stack([rows["channel"], self.inputs.scaled_targets(rows)])
            yield _Group(sample, picked, truths, event_weights, sizes, max(0, first - start))

    def _batches(self, group: _Group) -> list[Batch]:
        device, rows = self.member.device, group.picked.rows
        points = group.picked.points(self.dataset.points_for(group.sample, device), device)
        clouds = self.inputs.clouds_of(rows, points).split(group.sizes, rows["size"])
        columns = (torch.from_numpy(own.astype(np.float32)) for own in (group.truths, group.event_weights))
        return list(map(Batch, clouds, *(send(own, device).split(group.sizes) for own in columns)))[
            group.done :
        ]

    def outputs(self, inputs: Clouds, weights: Tensor) -> Tensor:
        """The outputs [draws, events, ·] for the clouds `inputs`, under `weights` [draws, weights]."""
        halved = self.member.training_precision == "bf16"
        with torch.autocast(self.member.device.type, torch.bfloat16, enabled=halved, cache_enabled=False):
            return self.member.network.logits(inputs, weights).float()

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[events]: the `Likelihood.nll` of the networks' `outputs` and a batch's `targets`."""
        return self.likelihood.nll(outputs, targets, self.is_steadied)

    def simulate(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """A batch's targets, drawn by `generator` from what the first draw of `outputs` predicts."""
        return self.likelihood.simulate(outputs, generator)

    @staticmethod
    def total(nll: Tensor, event_weights: Tensor) -> Tensor:
        """The sum of `nll` times `event_weights`, both [events].

        Where the weight is negative the NLL is capped, or the loss could fall without end.
        """
        capped = torch.where(event_weights < 0, nll.clamp(max=NEGATIVE_WEIGHT_NLL_CAP), nll)
        return (event_weights * capped).sum()
