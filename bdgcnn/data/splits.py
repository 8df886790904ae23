"""Hashes of events, and the four splits that follow from them. Stored runs depend on these never changing."""

import numpy as np

from bdgcnn.config.schema import SplitSection
from bdgcnn.hashing import hash_columns, scramble

SPLITS = ("train", "validation", "calibration", "test")
TRAIN, VALIDATION, CALIBRATION, TEST = range(len(SPLITS))
# A cloud with fewer points can come about twice.
FEWEST_POINTS_OF_A_UNIQUE_CLOUD = 4
TINY = np.uint64(1)
DIGEST_RANGE = 2**48  # exact in any JSON reader


def hash_groups(hashes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[groups]: a hash of each group of `sizes[group]` consecutive `hashes`, blind to the order within it."""
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(hashes)])
    ends = np.cumsum(sizes)
    return scramble(running[ends] - running[ends - sizes])


def identities(content_hashes: np.ndarray, id_hashes: np.ndarray) -> np.ndarray:
    """One hash of each row's cloud and id together, from its `content_hashes` and `id_hashes`."""
    return content_hashes ^ scramble(id_hashes)


def repeat_keys(rows: np.ndarray) -> np.ndarray:
    """Hashes that are equal for scored `rows` that are one event.

    A tiny cloud must have the same id too, and its hash has the bit TINY set.
    """
    is_large = rows["size"] >= FEWEST_POINTS_OF_A_UNIQUE_CLOUD
    with_id = identities(rows["content_hash"], rows["event_hash"])
    return np.where(is_large, rows["content_hash"] & ~TINY, with_id | TINY)


def assign_splits(event_hashes: np.ndarray, split: SplitSection, trains_on_test: bool = False) -> np.ndarray:
    """[rows]: each row's position in SPLITS, from its `event_hashes` and the shares and seed in `split`.

    Nothing else enters, so an event stays in its split when files are added or reordered. With
    `trains_on_test`, the test split's rows are TRAIN.
    """
    uniform = scramble(event_hashes ^ np.uint64(split.seed)) / 2.0**64
    edges = np.cumsum([split.test, split.calibration, split.validation])
    splits = (TEST - np.searchsorted(edges, uniform, side="right")).astype(np.int8)
    if trains_on_test:
        splits[splits == TEST] = TRAIN
    return splits


def assign_folds(event_hashes: np.ndarray, folds: int) -> np.ndarray:
    """[rows]: each row's fold, from 0 to `folds` − 1. It is the remainder of its `event_hashes`."""
    return (event_hashes % np.uint64(folds)).astype(np.int32)


def digest(rows: np.ndarray) -> int:
    """One number that stands for the contents, channels and weights of a set of `rows`, in any order.

    The digests of a set's parts add up to its own, modulo DIGEST_RANGE.
    """
    truth = (rows["channel"].astype(np.int64), rounded_weights(rows).astype(np.float64))
    return int(hash_columns([rows["content_hash"], *truth], len(rows)).sum()) % DIGEST_RANGE


def rounded_weights(rows: np.ndarray) -> np.ndarray:
    """The weights of `rows` in float32, for hashing: their last bits can differ between machines."""
    with np.errstate(over="ignore"):
        return rows["weight"].astype(np.float32)


def among(known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Whether each of `wanted` is in the sorted array `known`."""
    return np.searchsorted(known, wanted, side="right") > np.searchsorted(known, wanted)
