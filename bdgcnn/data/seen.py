"""The record of the events that a run was made from, by which it finds them again."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bdgcnn.config.schema import Config, SplitSection
from bdgcnn.data.redigitised import RecordedIds
from bdgcnn.data.splits import TEST, TRAIN, among, assign_folds, assign_splits, identities

#: The split of a row that is in a run's files, but that an earlier run had used.
LEFT_OUT = TEST + 1


class Matches(NamedTuple):
    """For some keys: the `first` place of each in an `Index`, and how many recorded `rows` have it."""

    first: np.ndarray
    rows: np.ndarray


class Index:
    """Finds recorded rows by their `keys`. Rows with equal keys stay in the order of the record."""

    def __init__(self, keys: np.ndarray) -> None:
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def find(self, keys: np.ndarray) -> Matches:
        """Where those `keys` are."""
        # In their order, the searches stay in the processor's cache.
        order = np.argsort(keys)
        first, after = np.empty((2, len(keys)), np.int64)
        first[order], after[order] = (
            np.searchsorted(self._keys, keys[order], side) for side in ("left", "right")
        )
        return Matches(first, after - first)

    def rows(self, places: np.ndarray) -> np.ndarray:
        """The positions in the record of the rows at those `places` of the index."""
        return self._order[places]


@dataclass(frozen=True)
class SeenSample:
    """The rows of one sample that a run was trained or calibrated on, in the order of its files.

    Formats 1 to 3 kept less: each cloud once, no row of the test split, and `identities` in place of ids.

    Attributes:
        event_id: the branches of its ids. None if those were not recorded.
        split, trains_on_test: how its ids gave the splits, as for `assign_splits`.
        has_dropped_rows: whether the rows that it cut, or that no channel claimed, are recorded too.
        content_hashes, splits, folds: [rows].
        split_hashes, id_numbers, outlines, channels: [rows]; None before format 4.
        identities: before format 4, the sorted hashes of its rows' clouds and ids together.
    """

    event_id: tuple[str, ...] | None
    split: SplitSection
    trains_on_test: bool
    has_dropped_rows: bool
    content_hashes: np.ndarray
    splits: np.ndarray
    folds: np.ndarray
    split_hashes: np.ndarray | None = None
    id_numbers: np.ndarray | None = None
    outlines: np.ndarray | None = None
    channels: np.ndarray | None = None
    identities: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        splits: np.ndarray,
        config: Config,
        trains_on_test: bool,
        has_dropped_rows: bool,
    ) -> "SeenSample":
        """Record the fingerprints `rows`, which `config` read and put in those `splits`.

        `trains_on_test` and `has_dropped_rows` are as the attributes.
        """
        return cls(
            config.data.event_id,
            config.data.split,
            trains_on_test,
            has_dropped_rows,
            content_hashes=rows["content_hash"].copy(),
            splits=splits.astype(np.int8),
            folds=assign_folds(rows["split_hash"], config.training.folds).astype(np.int8),
            split_hashes=rows["split_hash"].copy(),
            id_numbers=rows["id_number"].copy(),
            outlines=rows["outline"].copy(),
            channels=rows["channel"].astype(np.int16),
        )

    def __len__(self) -> int:
        return len(self.content_hashes)

    @cached_property
    def by_content(self) -> Index:
        """Its rows by their clouds."""
        return Index(self.content_hashes)

    @cached_property
    def by_id(self) -> Index:
        """Its rows by their event ids."""
        assert self.split_hashes is not None
        return Index(self.split_hashes)

    @cached_property
    def recorded_ids(self) -> RecordedIds:
        """What its rows were like under each event id."""
        assert self.split_hashes is not None
        assert self.id_numbers is not None
        assert self.outlines is not None
        assert self.channels is not None
        return RecordedIds(self.split_hashes, self.id_numbers, self.outlines, self.channels)

    @cached_property
    def _by_identity(self) -> Index:
        assert self.split_hashes is not None
        return Index(identities(self.content_hashes, self.split_hashes))

    def splits_by_id(self, rows: np.ndarray) -> np.ndarray:
        """[rows]: the split that the id of each of `rows` gives."""
        return assign_splits(rows["split_hash"], self.split, self.trains_on_test)

    def exact_copies(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[rows]: whether each of `rows` has both the cloud and the id of a recorded one; and its split."""
        keys, splits = identities(rows["content_hash"], rows["split_hash"]), self.splits_by_id(rows)
        if self.split_hashes is None:
            return among(np.zeros(0, np.uint64) if self.identities is None else self.identities, keys), splits
        first, count = self._by_identity.find(keys)
        splits[count > 0] = self.splits[self._by_identity.rows(first[count > 0])]
        return count > 0, splits

    def share_held_out(self, first_split: int, out_of_fold: bool) -> float:
        """The share of its events that are in `first_split` or a later one.

        With `out_of_fold`, the training events count too, since a run with folds scores them fairly.
        """
        shares = np.array([0, self.split.validation, self.split.calibration, self.split.test])
        shares[TRAIN] = 1 - shares.sum()
        if self.trains_on_test:
            shares[[TRAIN, TEST]] = shares[TRAIN] + shares[TEST], 0
        return float(
            shares[first_split:].sum() + (shares[TRAIN] if out_of_fold and first_split > TRAIN else 0)
        )
