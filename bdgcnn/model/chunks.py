"""One chunk's results, as it is stored and under the systematics. Nothing is scored twice."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bdgcnn.data.sample import FITTED, Sample
from bdgcnn.data.shifts import Shifted
from bdgcnn.data.splits import TRAIN
from bdgcnn.data.streams import Events
from bdgcnn.io.fit_tree import FitRows, Knot, Seen
from bdgcnn.model.scoring import Scored, Scorer


class Outcome(NamedTuple):
    """A chunk's rows at one value of the systematics.

    Attributes:
        status: [rows], as the ntuple has it.
        mean, targets: the means over draws, [rows, channels] and [rows] for each target; NaN if a row is not
            scored.
        seen: what the fit of fractions takes.
    """

    status: np.ndarray
    mean: np.ndarray
    targets: list[np.ndarray]
    seen: Seen


class ScoredChunk:
    """What a `scorer` makes of the chosen rows of `events`. Each part is worked out when first asked for."""

    def __init__(self, scorer: Scorer, events: Events) -> None:
        self.scorer = scorer
        self.events = events
        self._varied: dict[Knot, Outcome] = {}

    @cached_property
    def batches(self) -> list[Scored]:
        """The rows as they are stored."""
        return list(self.scorer.score(self.events.sample, self.events.chosen))

    def status(self, sample: Sample) -> np.ndarray:
        """[rows]: the status of the chunk's rows as `sample` has them, with the bit for training events."""
        return (
            np.where(sample.is_scored & (self.events.splits == TRAIN), FITTED, 0).astype(np.uint32)
            | sample.rows["status"]
        )

    def _outcome(self, sample: Sample, batches: Iterable[Scored], draws: int) -> Outcome:
        cells = np.full((1 + draws, len(sample)), -1, np.int16)
        mean = np.full((len(sample), len(self.scorer.model.channels)), np.nan, np.float32)
        targets = [
            np.full(len(sample), np.nan, scale.dtype) for scale in self.scorer.model.inputs.target_scales
        ]
        for scored in batches:
            for column, target in zip(targets, scored.targets, strict=True):
                column[scored.positions] = target.columns[""]
            cells[:, scored.positions] = scored.cells[: 1 + draws]
            mean[scored.positions] = scored.predictions.mean
        return Outcome(
            self.status(sample),
            mean,
            targets,
            Seen(cells, sample.rows["weight"].copy(), sample.rows["observers"].copy()),
        )

    @cached_property
    def _nominal(self) -> Outcome:
        return self._outcome(self.events.sample, self.batches, self.scorer.draws)

    def under(self, shifts: Sequence[Shifted]) -> Outcome:
        """The rows under all those `shifts` together. Their cells are the mean's alone."""
        sample = self.events.under(shifts)
        if all(shifted.shift.weight for shifted in shifts):
            return self._outcome(sample, self.batches, draws=0)
        chosen = np.flatnonzero(sample.is_scored & self.events.held_out)
        return self._outcome(sample, self.scorer.score(sample, chosen), draws=0)

    def at(self, knot: Knot) -> Outcome:
        """The rows at that `knot` of one of the config's systematics."""
        if knot not in self._varied:
            name, nuisance = knot
            shift = self.scorer.config.systematics[name]
            acts = shift.strength(nuisance) and (shift.kind == "inputs" or nuisance in shift.knots)
            self._varied[knot] = self.under([Shifted(name, shift, shift.strength(nuisance))] if acts else [])
        return self._varied[knot]

    def fit_rows(self, knots: Sequence[Knot]) -> FitRows:
        """What the fit of fractions needs, with those `knots`."""
        return FitRows(self._nominal.seen, {knot: self.at(knot).seen for knot in knots})
