"""What turns clouds into probabilities. It knows nothing of folders or files."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.config.channels import Channels
from bdgcnn.data.ranges import Distributions
from bdgcnn.data.sample import Sample
from bdgcnn.errors import Diverged
from bdgcnn.model.inputs import Inputs, batches
from bdgcnn.model.members import Member, by_fold, draw_places, fold_rows
from bdgcnn.model.reference import Reference
from bdgcnn.model.stacks import MemberDraws, Stack
from bdgcnn.stats.conformal import CalibrationEvents
from bdgcnn.stats.predictions import Predictions, probabilities
from bdgcnn.stats.regression import Regressed
from bdgcnn.stats.unusual import Usual


class Outputs(NamedTuple):
    """What some networks make of one batch.

    Attributes:
        batch, positions: its rows, and where they are in the sample that it was taken from.
        logits: [draws, rows, channels], in float64.
        regressed: the targets, before their widths are calibrated.
        embeddings: [rows, width] under a member's first draw, by the member's place within its fold.
    """

    batch: Sample
    positions: np.ndarray
    logits: np.ndarray
    regressed: Regressed
    embeddings: dict[int, Tensor]


class Draws:
    """The first `count` networks of a mixture of `members`. `parts` has them by the member's position.

    With folds, a draw has one network for each, and a row goes through that of its own fold.
    """

    def __init__(self, members: Sequence[Member], count: int) -> None:
        self.count = count
        self._members = members
        self._channel_count = len(members[0].config.channels)
        self._output_count = members[0].network.architecture.classes
        self.parts = {
            index: MemberDraws.of(members[index], places)
            for index, places in draw_places(members, count).items()
        }
        #: By fold, one for each architecture.
        self.stacks: dict[int, list[Stack]] = {}
        for fold, positions in by_fold(members).items():
            alike = defaultdict(list)
            for place, index in enumerate(positions):
                if index in self.parts:
                    alike[members[index].network.architecture].append((place, self.parts[index]))
            self.stacks[fold] = [Stack.of(parts) for parts in alike.values()]

    @property
    def distinct(self) -> int:
        """How many different networks an event goes through."""
        return sum(len(part.weights) for part in self.parts.values()) // len(by_fold(self._members))

    def over(self, inputs: Inputs, sample: Sample, chosen: np.ndarray) -> Iterator[Outputs]:
        """Put some rows through every network, in order, batch by batch.

        Args:
            inputs: turns rows into clouds.
            sample, chosen: the rows, and the positions of those to score.
        """
        for positions in batches(sample, chosen, self.count):
            batch = sample.take(positions)
            logits = np.empty((self.count, len(batch), self._output_count))
            parts = defaultdict(list)
            order = []
            for members, rows in fold_rows(self._members, batch.rows["fold"]):
                clouds = inputs.clouds(
                    batch if len(rows) == len(batch) else batch.take(rows), self._members[0].device
                )
                for stack in self.stacks[self._members[members[0]].fold or 0]:
                    logits[stack.places[:, None], rows], embeddings = stack.outputs(clouds)
                    for place, embedding in embeddings.items():
                        parts[place].append(embedding)
                order.append(rows)
            if not np.isfinite(logits).all():
                raise Diverged("The network's output is not finite: its training diverged.")
            back = np.argsort(np.concatenate(order))
            joined = {
                place: own[0] if len(own) == 1 else torch.cat(own)[back]
                for place, own in sorted(parts.items())
            }
            logits, of_targets = np.split(logits, [self._channel_count], axis=2)
            yield Outputs(batch, positions, logits, inputs.regressed(of_targets, batch.rows), joined)


@dataclass(frozen=True, repr=False)
class Model:
    """A trained and calibrated posterior.

    Attributes:
        inputs: its config, and how it scales the inputs.
        members: the independently trained networks, each with its posterior, of which it is a mixture.
        temperature: divides every draw's logits.
        width_factors: [targets], which multiply every draw's widths.
        class_priors: the mix that the probabilities assume: each channel's share of the training's event
            weights.
        calibration: the events that give the p-values.
        reference: the known events that an unusual one is far from; format 1 stored none.
        usual: the mean and spread of each measure of unusualness, by channel; format 1 stored none.
        distributions: of the training's inputs; formats 1 and 2 stored none.
        hash: covers everything that decides a prediction.
    """

    inputs: Inputs
    members: tuple[Member, ...]
    temperature: float
    class_priors: dict[str, float]
    calibration: CalibrationEvents
    reference: Reference | None
    usual: Usual | None
    distributions: Distributions | None
    hash: str
    width_factors: tuple[float, ...] = ()

    def __repr__(self) -> str:
        return f"<Model {self.hash[:12]}: {self.description}>"

    @property
    def config(self) -> Config:
        """The config that it was trained and calibrated with."""
        return self.inputs.config

    @property
    def channels(self) -> Channels:
        """The decay channels, in the order that they have in every array."""
        return self.config.channel_order

    @property
    def device(self) -> torch.device:
        """Where its networks are."""
        return self.members[0].device

    @property
    def of_one_fold(self) -> list[Member]:
        """The members of its first fold; without folds, all. Every fold has as many, with the same shares."""
        return [member for member in self.members if member.fold == self.members[0].fold]

    @property
    def description(self) -> str:
        """The posterior in a few words."""
        kinds = Counter(member.config.posterior.description for member in self.of_one_fold)
        folds = f", in each of {self.config.training.folds} folds" if self.config.training.folds > 1 else ""
        return " + ".join(f"{count} × {kind}" for kind, count in kinds.items()) + folds

    def predict(
        self, sample: Sample, chosen: np.ndarray, networks: Draws | None = None
    ) -> Iterator[tuple[Outputs, Predictions]]:
        """The probabilities softmax(logits / temperature) of some rows, in order, batch by batch.

        Each batch gives the networks' outputs, and the probabilities [draws, rows, channels].

        Args:
            sample: preprocessed rows.
            chosen: the positions of those to score.
            networks: by default its own, as many as `posterior.draws`.
        """
        networks = networks or Draws(self.members, self.config.posterior.draws)
        for outputs in networks.over(self.inputs, sample, chosen):
            yield outputs, probabilities(outputs.logits, self.temperature)
