"""Finding a run's own events in a file, as it is read."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bdgcnn.data.evidence import evidence_of, in_proven_series
from bdgcnn.data.fingerprints import FINGERPRINT
from bdgcnn.data.sample import NOT_SCORED
from bdgcnn.data.seen import SeenSample
from bdgcnn.data.splits import TEST, assign_folds
from bdgcnn.errors import InputError
from bdgcnn.hashing import hash_columns

# A row is judged among at least this many others, and this many with known ids, if its file has them.
ROWS_AROUND, KNOWN_IDS_AROUND = 2048, 512
# Where the run's events are shuffled with others, at most this share of the rows may be left in doubt.
LARGEST_DOUBTFUL_SHARE = 0.02
NEW = -1
#: A fingerprint, with where and how often the record has its cloud, and whether it has its id.
_LOOKED_UP = np.dtype(
    [*FINGERPRINT.descr, ("first_copy", np.int64), ("copies", np.int64), ("has_known_id", np.bool_)]
)


class Recognised(NamedTuple):
    """What a run makes of some rows. Each attribute is [rows].

    Attributes:
        splits, folds: those in which it saw each. A new row is TEST, and in the fold that its hash gives.
        samples: the position of the first of the run's samples that has each; NEW for a new row.
        is_copy: whether the run saw these very inputs, and not the same event digitised in another way.
    """

    splits: np.ndarray
    folds: np.ndarray
    samples: np.ndarray
    is_copy: np.ndarray

    @classmethod
    def nothing(cls, rows: np.ndarray, folds: int) -> "Recognised":
        """All the `rows` are new to a run with that many `folds`."""
        return cls(
            np.full(len(rows), TEST, np.int8),
            assign_folds(rows["event_hash"], folds),
            np.full(len(rows), NEW, np.int8),
            np.zeros(len(rows), bool),
        )


@dataclass(frozen=True)
class Reading:
    """How one file is read.

    Attributes:
        name: what messages call it.
        event_id: the branches of its ids. They are empty if it has none.
        has_labels: whether its rows' channels are true ones.
        folds: how many the run has.
        may_thin: whether new events may be left out with the run's, by their ids. That costs statistics, and
            biases nothing. Without it, only a row that is known is given a split.
        needs_dropped_rows: whether rows count that the run had dropped, as under a looser cut.
        is_own: whether it is one of the files of the run's last sample.
        rows_from: gives its rows from an entry on, some at a time.
    """

    name: str
    event_id: tuple[str, ...]
    has_labels: bool
    folds: int
    may_thin: bool
    needs_dropped_rows: bool
    is_own: bool
    rows_from: Callable[[int], Generator[np.ndarray]]


class Recogniser:
    """Finds the events of the samples `seen` in the file of a `reading`. Give it the rows in order."""

    def __init__(self, seen: Sequence[SeenSample], reading: Reading) -> None:
        self._folds = reading.folds
        self._searches = [_Search(sample, reading, reading.is_own and sample is seen[-1]) for sample in seen]

    def __call__(self, rows: np.ndarray) -> Recognised:
        result = Recognised.nothing(rows, self._folds)
        for position, search in enumerate(self._searches) if len(rows) else ():
            found = search(rows)
            is_found = found.samples != NEW
            is_first = is_found & (result.samples == NEW)
            result.splits[:] = np.minimum(result.splits, found.splits)
            result.folds[is_first], result.samples[is_first] = found.folds[is_first] % self._folds, position
            result.is_copy[:] |= found.is_copy
        return result


def _context(rows: np.ndarray) -> np.ndarray:
    """The first of `rows`, and the first that have known ids: as many as a judgement needs."""
    is_known = rows["has_known_id"]
    return rows[(np.arange(len(rows)) < ROWS_AROUND) | (is_known & (np.cumsum(is_known) <= ROWS_AROUND))]


def _are_enough(*parts: np.ndarray) -> bool:
    known_ids = sum(rows["has_known_id"].sum() for rows in parts)
    return sum(map(len, parts)) >= ROWS_AROUND and not 0 < known_ids < KNOWN_IDS_AROUND


def _follows(is_found: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[rows]: whether the last row that `counts`, or else the first, is one that `is_found`."""
    if not counts.any():
        return counts
    return is_found[counts][np.maximum(np.cumsum(counts) - 1, 0)]


class _Search:
    """The search of one file for one sample. It keeps the last few rows, and reads ahead where it must."""

    def __init__(self, seen: SeenSample, reading: Reading, is_own: bool) -> None:
        self._seen, self._reading = seen, reading
        #: Without ids on either side, an entry's inputs and number stand in for one.
        self._ids_compare = seen.event_id == reading.event_id
        self._has_ids = self._ids_compare and bool(reading.event_id)
        self._holds_seen_events = is_own and self._ids_compare
        self._before = self._ahead = np.zeros(0, _LOOKED_UP)
        self._has_read_to_the_end = False

    def __call__(self, fingerprints: np.ndarray) -> Recognised:
        rows = self._looked_up(fingerprints)
        found = Recognised.nothing(rows, self._reading.folds)
        window = np.concatenate([self._before, rows])
        if rows["has_known_id"].any() or rows["copies"].any():
            try:
                in_window = self._find(np.concatenate([window, self._rows_after(window)]))
            except InputError as error:
                raise InputError(f"{self._reading.name}: {error}") from None
            found = Recognised(*(column[len(self._before) : len(window)] for column in in_window))
            self._holds_seen_events |= self._reading.needs_dropped_rows and (in_window.samples != NEW).any()
        if self._holds_seen_events and not self._seen.has_dropped_rows:
            self._place_unrecorded(rows, found)
        self._before = _context(window[::-1])[::-1]
        return found

    def _looked_up(self, fingerprints: np.ndarray) -> np.ndarray:
        rows = np.zeros(len(fingerprints), _LOOKED_UP)
        for name in FINGERPRINT.names or ():
            rows[name] = fingerprints[name]
        rows["first_copy"], rows["copies"] = self._seen.by_content.find(rows["content_hash"])
        if self._has_ids and self._seen.split_hashes is not None:
            rows["has_known_id"] = self._seen.by_id.find(rows["split_hash"]).rows > 0
        return rows

    def _rows_after(self, window: np.ndarray) -> np.ndarray:
        """As many of the file's rows that follow the `window` as are needed to judge its own."""
        after = int(window["entry"][-1]) + 1
        self._ahead = self._ahead[self._ahead["entry"] >= after]
        if self._has_read_to_the_end or _are_enough(window, self._ahead):
            return self._ahead
        self._ahead = self._ahead[:0]
        with closing(self._reading.rows_from(after)) as parts:
            for rows in parts:
                self._ahead = _context(np.concatenate([self._ahead, self._looked_up(rows)]))
                if _are_enough(window, self._ahead):
                    return self._ahead
        self._has_read_to_the_end = True
        return self._ahead

    def _find(self, rows: np.ndarray) -> Recognised:
        """Look for the rows by their ids first, and then for the rest by their clouds alone."""
        seen = self._seen
        result = Recognised.nothing(rows, self._reading.folds)

        def place(chosen: np.ndarray, splits: np.ndarray, folds: np.ndarray, is_copy: bool) -> None:
            result.splits[chosen], result.folds[chosen] = np.minimum(splits, TEST), folds
            result.samples[chosen], result.is_copy[chosen] = 0, is_copy

        first, copies, has_known_id = rows["first_copy"], rows["copies"], rows["has_known_id"]
        is_exact, own_splits = np.zeros(len(rows), bool), np.zeros(len(rows), np.int8)
        if self._ids_compare:
            is_exact[copies > 0], own_splits[copies > 0] = seen.exact_copies(rows[copies > 0])
        own_folds = assign_folds(rows["split_hash"], self._reading.folds)
        should_match = ~self._may_be_unrecorded(rows)

        by_id = np.zeros(len(rows), bool)
        is_shuffled = False
        if has_known_id.any() and self._are_digitised_again(rows[has_known_id & ~is_exact]):
            by_id = has_known_id
            recorded = seen.by_id.rows(seen.by_id.find(rows["split_hash"][by_id]).first)
            place(by_id, seen.splits[recorded], own_folds[by_id], is_copy=False)
        elif self._has_ids:
            breaks = ~is_exact & (should_match if seen.split_hashes is None else has_known_id)
            by_id, is_shuffled = self._in_series(rows, is_exact, breaks, copies, is_exact)
            place(by_id, own_splits[by_id], own_folds[by_id], is_copy=True)

        # Without ids, a tiny cloud that is still in its entry is as telling as one that has its id.
        is_in_its_entry = is_exact & (rows["split_hash"] != rows["event_hash"])
        matches, breaks = (copies > 0) & ~by_id, (copies == 0) & ~by_id & should_match
        by_content, is_mixed = self._in_series(rows, matches, breaks, copies, is_in_its_entry)
        recorded = self._one_copy(rows[by_content], first[by_content], copies[by_content])
        place(by_content, seen.splits[recorded], seen.folds[recorded], is_copy=True)
        in_place = by_content & is_exact
        place(in_place, own_splits[in_place], own_folds[in_place], is_copy=True)

        if seen.split_hashes is None and self._ids_compare:
            # Before format 4 the test split was not recorded. Its rows lie among those that were.
            is_found = result.samples != NEW
            is_among = _follows(is_found, should_match) & ~is_found & (seen.splits_by_id(rows) == TEST)
            place(is_among, np.array(TEST), own_folds[is_among], is_copy=True)
        if (is_shuffled or is_mixed) and self._can_thin:
            # The others may be the run's too, changed in one kind of point. So all are thinned alike.
            is_new = result.samples == NEW
            place(is_new, seen.splits_by_id(rows[is_new]), own_folds[is_new], is_copy=False)
            result.is_copy[:] = False
        return result

    @property
    def _can_thin(self) -> bool:
        """Not if the record lacks rows, since those break a series as other events do."""
        return self._reading.may_thin and self._seen.split_hashes is not None and self._seen.has_dropped_rows

    def _in_series(
        self,
        rows: np.ndarray,
        matches: np.ndarray,
        breaks: np.ndarray,
        copies: np.ndarray,
        has_same_id: np.ndarray,
    ) -> tuple[np.ndarray, bool]:
        """`in_proven_series`, with an answer for a shuffle, in which a row's neighbours tell nothing."""
        recurs = rows["is_tiny"] & (copies > 1)
        evidence = evidence_of(rows, copies, has_same_id, len(self._seen))
        found, is_shuffled = in_proven_series(matches, breaks, evidence, recurs)
        if not is_shuffled:
            return found, False
        # To take the large clouds alone would favour the channels that have small ones.
        if (matches & ~found & recurs).mean() > LARGEST_DOUBTFUL_SHARE and not self._can_thin:
            raise InputError(
                "it has some events of the run among others, and many tiny clouds that could be either. Give "
                "the run's events and the others in separate files, or with a data.event_id that tells them "
                "apart."
            )
        return found | (matches & ~recurs), True

    def _are_digitised_again(self, changed: np.ndarray) -> bool:
        if not len(changed):
            return False
        verdict = self._seen.recorded_ids.judge(changed, self._reading.has_labels)
        if verdict.some and not (verdict.all or self._reading.may_thin):
            raise InputError(
                "by their ids, some of its events are the run's, digitised again, and others may be new. "
                "Give the two kinds in separate files, with their labels."
            )
        return verdict.some

    def _one_copy(self, rows: np.ndarray, first: np.ndarray, copies: np.ndarray) -> np.ndarray:
        """For each row, the position in the record of a row with its cloud.

        The copies of a tiny cloud are different events, so one is taken at random. Those of any other cloud
        are one event, and the earliest split that it was in counts.
        """
        index, splits = self._seen.by_content, self._seen.splits
        random = hash_columns([rows["content_hash"], rows["entry"]], len(rows))
        chosen = index.rows(first + (random % copies.astype(np.uint64)).astype(int))
        for at in np.flatnonzero(~rows["is_tiny"] & (copies > 1)):
            candidates = index.rows(first[at] + np.arange(copies[at]))
            chosen[at] = candidates[splits[candidates].argmin()]
        return chosen

    def _may_be_unrecorded(self, rows: np.ndarray) -> np.ndarray:
        """Which rows the record would lack even if they were of the sample."""
        unrecorded = np.zeros(len(rows), bool)
        if not self._seen.has_dropped_rows:
            unrecorded |= (rows["status"] & NOT_SCORED > 0) | (rows["channel"] < 0)
        if self._seen.split_hashes is None and self._ids_compare:
            unrecorded |= self._seen.splits_by_id(rows) == TEST
        return unrecorded

    def _place_unrecorded(self, rows: np.ndarray, found: Recognised) -> None:
        """Thin the rows that the run had dropped like the others, by their ids, so that the rest is fair."""
        if not self._ids_compare:
            raise InputError(
                f"{self._reading.name} holds events that the run was fitted on, before a recalibration or a "
                "fine-tuning, or under another data.event_id, and the rest would be no fair sample. Give "
                "other files."
            )
        is_new = found.samples == NEW
        found.splits[is_new], found.samples[is_new] = self._seen.splits_by_id(rows[is_new]), 0
