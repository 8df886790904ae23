"""Putting a sample's rows into splits, given what the networks have seen before."""

from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from bdgcnn.data.fingerprints import fingerprints_of
from bdgcnn.data.provenance import Provenance
from bdgcnn.data.recogniser import NEW, Reading, Recognised, Recogniser
from bdgcnn.data.seen import LEFT_OUT, SeenSample
from bdgcnn.data.splits import TEST, TRAIN, assign_splits
from bdgcnn.data.streams import EventStream
from bdgcnn.progress import log

# Each takes 28 bytes of the run. Past this many, rows that were dropped are not recorded.
MOST_DROPPED_ROWS = 2_000_000
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Origin:
    """What some networks have seen before they meet a sample.

    Attributes:
        earlier: the samples of the run that they come from, if any.
        trains: whether they are trained on this sample, and not just calibrated.
        recorded: the provenance of a run that was made from this very sample, whose splits are to be kept.
    """

    earlier: tuple[SeenSample, ...] = ()
    trains: bool = True
    recorded: Provenance | None = None

    @classmethod
    def as_recorded(cls, provenance: Provenance) -> "Origin":
        """For reading again the files of a run with that `provenance`."""
        return cls(provenance.seen[:-1], provenance.has_training_events, provenance)

    def split(
        self, stream: EventStream, usable: np.ndarray, dropped: np.ndarray
    ) -> tuple[np.ndarray, tuple[SeenSample, ...]]:
        """The split of each of the `usable` rows of `stream`, and the record of all that is seen by then.

        `dropped` has the fingerprints of its other rows. An event that an earlier run had keeps its split.
        """
        config = stream.config
        has_dropped_rows = len(dropped) <= MOST_DROPPED_ROWS
        rows = np.concatenate([fingerprints_of(usable), dropped if has_dropped_rows else dropped[:0]])
        order = np.lexsort([rows["slot"], rows["entry"], rows["source"]])
        rows, is_usable = rows[order], order < len(usable)
        trains_on_test = config.training.folds > 1 and not self.earlier
        if self.recorded:
            splits = self.recorded.own_splits(rows)
        else:
            splits = assign_splits(rows["split_hash"], config.data.split, trains_on_test)
        if self.earlier and not self.recorded:
            found = self._recognise(stream, rows)
            is_known = found.samples != NEW
            splits[is_known] = found.splits[is_known]
            if config.training.folds > 1:
                # A recalibration scores these by the fold that did not see them.
                splits[is_known & ~found.is_copy & (splits == TRAIN)] = TEST
            # The networks have learnt all that they can from the very same inputs.
            splits[found.is_copy & (splits < TEST) if self.trains else splits == TRAIN] = LEFT_OUT
            is_left_out = splits == LEFT_OUT
            _tell(int((is_known & ~is_left_out & is_usable).sum()), int((is_left_out & is_usable).sum()))
        seen = SeenSample.of(rows, splits, config, trains_on_test, has_dropped_rows)
        return splits[is_usable], (*self.earlier, seen)

    def _recognise(self, stream: EventStream, rows: np.ndarray) -> Recognised:
        parts: list[Recognised] = []
        edges = np.searchsorted(rows["source"], np.arange(len(stream.sources) + 1))
        for source, (start, stop) in zip(stream.sources, pairwise(edges), strict=True):
            rows_from = partial(_in_parts, rows[start:stop])
            reading = Reading(
                name=str(source),
                event_id=stream.config.data.event_id,
                has_labels=True,
                folds=stream.config.training.folds,
                may_thin=True,
                needs_dropped_rows=False,
                is_own=False,
                rows_from=rows_from,
            )
            parts += map(Recogniser(self.earlier, reading), rows_from(0))
        return Recognised(*map(np.concatenate, zip(*parts, strict=True)))


def _in_parts(rows: np.ndarray, first_entry: int) -> Generator[np.ndarray]:
    """One file's `rows` from an entry on, in parts that end with an entry."""
    entries = rows["entry"].copy()
    first = np.searchsorted(entries, first_entry)
    starts = np.unique(np.searchsorted(entries, entries[first::ROWS_AT_ONCE]))
    for start, stop in pairwise([*starts, len(rows)]):
        yield rows[start:stop]


def _tell(kept: int, left_out: int) -> None:
    if kept:
        log.info("%s events are the earlier run's, and each keeps its split.", f"{kept:,}")
    if left_out:
        log.info("%s events that the earlier run has seen are left out.", f"{left_out:,}")
