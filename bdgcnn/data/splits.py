"""Hashes of events, and the four splits that follow from them. Stored runs depend on these never changing."""

from collections.abc import Iterable

import numpy as np

from bdgcnn.config.schema import Split

SPLITS = ("train", "validation", "calibration", "test")
DIGEST_RANGE = 2**48  # exact in any JSON reader


def mix(words: np.ndarray) -> np.ndarray:
    """SplitMix64: each bit of the result depends on every bit of the input."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def hash_columns(columns: Iterable[np.ndarray], length: int) -> np.ndarray:
    """One hash for each position of some 64-bit columns."""
    hashes = np.zeros(length, np.uint64)
    for column in columns:
        hashes = mix(hashes ^ column.view(np.uint64))
    return hashes


def hash_ids(columns: list[np.ndarray]) -> np.ndarray:
    """Equal ids hash alike, whichever type each file stores them in."""

    def word(column: np.ndarray) -> np.ndarray:
        if column.dtype.kind != "f":
            return column.astype(np.int64)
        whole = (column == np.floor(column)) & (np.abs(column) < 2.0**63)
        return np.where(
            whole, np.where(whole, column, 0).astype(np.int64), column.astype(float).view(np.int64)
        )

    return hash_columns(map(word, columns), len(columns[0]))


def hash_groups(hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """One hash for each run of `sizes` consecutive hashes, blind to the order within it."""
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
    ends = np.cumsum(sizes)
    return mix(running[ends] - running[ends - sizes])


def assign_splits(event_hashes: np.ndarray, split: Split) -> np.ndarray:
    """Each row's position in SPLITS. An event stays in its split when files are added or reordered."""
    uniform = mix(event_hashes ^ np.uint64(split.seed)) / 2.0**64
    edges = np.cumsum([split.test, split.calibration, split.validation])
    return (3 - np.searchsorted(edges, uniform, side="right")).astype(np.int8)


def digest(rows: np.ndarray) -> int:
    """Stands for a set of rows. The digests of its parts add up to its own, modulo DIGEST_RANGE."""
    # Weights are rounded, since the last bits of an expression can differ between machines.
    truth = (rows["channel"].astype(np.int64), rows["weight"].astype(np.float32).astype(np.float64))
    return int(hash_columns([rows["content_hash"], *truth], len(rows)).sum()) % DIGEST_RANGE


class FittedEvents:
    """The rows that a run was fitted on, known by content so that renaming or merging files hides none."""

    def __init__(self, by_content: np.ndarray, by_content_and_id: np.ndarray) -> None:
        self.by_content, self.by_content_and_id = by_content, by_content_and_id

    @classmethod
    def of(cls, content_hashes: np.ndarray, event_hashes: np.ndarray) -> "FittedEvents":
        return cls(np.sort(content_hashes), np.sort(content_hashes ^ mix(event_hashes)))

    def contains(self, rows: np.ndarray, same_ids: bool) -> np.ndarray:
        """With `same_ids`, the rows were hashed with the run's event id, and it has to match too."""
        known, wanted = self.by_content, rows["content_hash"]
        if same_ids:
            known, wanted = self.by_content_and_id, wanted ^ mix(rows["event_hash"])
        return known[np.minimum(np.searchsorted(known, wanted), len(known) - 1)] == wanted
