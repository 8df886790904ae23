"""What a row is known by: hashes of its id and of its stored inputs, and a rough sum of those."""

from collections.abc import Sequence

import numpy as np

from bdgcnn.data.layout import Table
from bdgcnn.data.splits import FEWEST_POINTS_OF_A_UNIQUE_CLOUD, hash_groups
from bdgcnn.errors import InputError
from bdgcnn.expressions import Name
from bdgcnn.expressions.functions import Groups
from bdgcnn.hashing import hash_columns, hash_ids, id_integers, text_codes
from bdgcnn.jit import compiled

# Many points are not enough if they hold only a few small integers, as a cluster of pixels does.
FEWEST_NUMBERS_OF_A_UNIQUE_CLOUD = 12
#: The fields of a row by which a run finds it again.
FINGERPRINT = np.dtype(
    [
        *((name, np.uint64) for name in ("content_hash", "event_hash", "split_hash")),
        ("entry", np.int64),
        ("outline", np.float32),
        *((name, np.int32) for name in ("source", "slot", "channel")),
        *((name, np.uint32) for name in ("id_number", "status")),
        ("is_tiny", np.bool_),
    ]
)


def fingerprints_of(rows: np.ndarray) -> np.ndarray:
    """A compact copy of `rows` with only the fields of `FINGERPRINT`."""
    return rows[list(FINGERPRINT.names or ())].astype(FINGERPRINT)


@compiled
def _count_distinct(values: np.ndarray, sizes: np.ndarray, most: int) -> np.ndarray:
    """[clouds]: how many different numbers each has in `values[branches, points]`, counted up to `most`."""
    counts = np.zeros(len(sizes), np.int64)
    found = np.empty(most)
    start = 0
    for cloud, size in enumerate(sizes):
        count = 0
        for at in range(size * len(values)):
            value = values[at % len(values), start + at // len(values)]
            is_new = not np.isnan(value)
            for earlier in found[:count]:
                is_new &= earlier != value
            if is_new:
                found[count] = value
                count += 1
            if count == most:
                break
        counts[cloud] = count
        start += size
    return counts


def add_fingerprints(
    rows: np.ndarray, table: Table, inputs: Sequence[Name], ids: Sequence[str], spreads_tiny_clouds: bool
) -> None:
    """Fill in the hashes, `id_number`, `outline` and `is_tiny` of the `rows` of `table`.

    Args:
        inputs, ids: the branches that the network's inputs read, and those of the event id, if there is one.
        spreads_tiny_clouds: whether, without an id, the entry's number enters the split of a tiny cloud.
            Otherwise all the empty clouds, or all the one-particle taus, would share one split.
    """
    # Taken before any arithmetic, whose last bits could differ between machines.
    of_points: list[np.ndarray] = []
    of_rows: list[np.ndarray] = []
    for array, per_point, *_ in map(table.branch, inputs):
        numbers = text_codes(array) if array.dtype.kind == "U" else array.astype(float)
        (of_points if per_point else of_rows).append(numbers)
    sizes = np.array(table.sizes, np.int64)
    of_clouds = hash_groups(hash_columns(of_points, int(sizes.sum())), sizes)
    rows["content_hash"] = hash_columns([of_clouds, *of_rows], len(rows))

    points = np.array(of_points, np.float64).reshape(len(of_points), sizes.sum())
    numbers = _count_distinct(points, sizes, FEWEST_NUMBERS_OF_A_UNIQUE_CLOUD)
    rows["is_tiny"] = (sizes < FEWEST_POINTS_OF_A_UNIQUE_CLOUD) | (numbers < FEWEST_NUMBERS_OF_A_UNIQUE_CLOUD)
    with np.errstate(invalid="ignore"):
        sums = np.arcsinh([*map(Groups(sizes).sum, of_points), *of_rows])
    rows["outline"] = np.nan_to_num(sums, posinf=0, neginf=0).sum(axis=0)

    if ids:
        columns = [id_integers(_known_id(table, name)) for name in ids]
        event_hashes = split_hashes = hash_ids(columns)
        rows["id_number"] = table.to_rows(_id_numbers(columns))
    else:
        event_hashes = hash_groups(rows["content_hash"], table.rows_per_entry)
        entries = table.first_entry + np.arange(len(event_hashes), dtype=np.int64)
        can_recur = spreads_tiny_clouds & (Groups(table.rows_per_entry).sum(~rows["is_tiny"]) == 0)
        split_hashes = np.where(can_recur, hash_columns([event_hashes, entries], len(entries)), event_hashes)
    rows["event_hash"], rows["split_hash"] = table.to_rows(event_hashes), table.to_rows(split_hashes)


def _id_numbers(columns: list[np.ndarray]) -> np.ndarray:
    """[entries]: the last of the id's `columns`, counted from a start that the others give."""
    *others, counter = columns
    return hash_columns(others, len(counter)).astype(np.uint32) + counter.astype(np.uint32)


def _known_id(table: Table, name: str) -> np.ndarray:
    values = table.per_entry(name)
    if values.dtype.kind == "f" and np.isnan(values).any():
        entry = table.first_entry + np.isnan(values).argmax()
        raise InputError(f"data.event_id: {name!r} is null or NaN in entry {entry}.")
    return values
