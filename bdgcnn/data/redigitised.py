"""Whether rows that have a run's ids, but other inputs, are its events digitised again.

Each row is compared with the rows that the run recorded under its id, and with those of a neighbouring id.
An independent event is as likely to be nearer to either, whatever the two samples are like. The distance is
that between the rows' outlines, which are sums of their inputs.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from bdgcnn.jit import compiled

LARGEST_CHANCE = 1e-12
# Rows are also judged in blocks, so that a few of the run's are not drowned by many others.
ROWS_OF_A_BLOCK = 256
# Below this share of rows that are nearer to their own id, other events are among them.
LEAST_SHARE_NEARER = 0.9
# Labels agree if they differ under the rows' own ids less than this share as often as under the others.
LARGEST_SHARE_OF_UNLIKE_LABELS = 0.04
# No two outlines are as far apart.
DISTANCE_OF_UNLIKE_LABELS = 1e6
LONGEST_CYCLE, IDS_SEARCHED_FOR_A_CYCLE = 512, 4096


class Verdict(NamedTuple):
    """Whether `some` of the rows are the run's events, and whether `all` of them are."""

    some: bool
    all: bool


@compiled
def _nearest(
    outlines: np.ndarray,
    labels: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    recorded_outlines: np.ndarray,
    recorded_labels: np.ndarray,
    of_unlike_labels: float,
) -> np.ndarray:
    """[rows, 2]: each row's distance to the nearest of the recorded rows from `starts` to `stops`."""
    distances = np.full(starts.shape, np.inf)
    for row in range(len(starts)):
        for nth in range(starts.shape[1]):
            for at in range(starts[row, nth], stops[row, nth]):
                distance = abs(outlines[row] - recorded_outlines[at])
                distance += of_unlike_labels * (labels[row] != recorded_labels[at])
                distances[row, nth] = min(distances[row, nth], distance)
    return distances


def _by_place_in_cycle(numbers: np.ndarray, cycle: int) -> np.ndarray:
    return np.argsort((numbers % cycle).astype(np.uint16), kind="stable")


def _cycle_of(numbers: np.ndarray, columns: np.ndarray) -> int:
    """After how many of the ids' `numbers` their `columns[·, ids]` repeat; 1 if they do not.

    A particle gun that takes its settings in turn gives every sample the same ones for each id.
    """
    ranks = np.array([np.searchsorted(np.sort(column), column) for column in columns], float)
    unlikeness = np.array(
        [
            np.square(np.diff(ranks.take(_by_place_in_cycle(numbers, cycle), axis=1))).sum()
            for cycle in range(1, min(LONGEST_CYCLE, len(numbers) // 2 + 1) + 1)
        ]
    )
    # The relative noise of each is about 1.2 / √ids.
    is_cycle = unlikeness.min() < unlikeness[0] * (1 - 8 / np.sqrt(len(numbers)))
    return int(unlikeness.argmin()) + 1 if is_cycle else 1


def _occurrences(ids: np.ndarray) -> np.ndarray:
    """[rows]: how many earlier rows have the same one of the `ids`."""
    order = np.argsort(ids, kind="stable")
    counts = np.empty(len(ids), np.int64)
    counts[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return counts


def _is_beyond_chance(is_nearer: np.ndarray, is_farther: np.ndarray, groups: np.ndarray) -> bool:
    """A sign test in each of the `groups` of rows."""
    nearer, farther = (np.bincount(groups, chosen).astype(int) for chosen in (is_nearer, is_farther))
    return bool((bdtr(farther, nearer + farther, 0.5) < LARGEST_CHANCE).any())


class RecordedIds:
    """The `outlines` and `labels` of a sample's rows, whose ids have those `hashes` and `sums`."""

    def __init__(
        self, hashes: np.ndarray, sums: np.ndarray, outlines: np.ndarray, labels: np.ndarray
    ) -> None:
        order = np.argsort(hashes, kind="stable")
        self._outlines, self._labels = outlines[order].astype(float), labels[order].astype(np.int32)
        self._ids, self._starts, self._counts = np.unique(
            hashes[order], return_index=True, return_counts=True
        )
        in_files = np.argsort(order[self._starts])
        numbers = sums[order[self._starts]][in_files]
        means = [
            np.add.reduceat(column, self._starts) / self._counts for column in (self._outlines, self._labels)
        ]
        searched = slice(IDS_SEARCHED_FOR_A_CYCLE)
        cycle = _cycle_of(numbers[searched], np.array(means)[:, in_files[searched]])
        # Ids are paired off in this order. One that is left over is its own neighbour, and tells nothing.
        in_pairs = in_files[_by_place_in_cycle(numbers, cycle)]
        self._neighbours = np.empty_like(in_pairs)
        self._neighbours[in_pairs] = in_pairs[np.minimum(np.arange(len(in_pairs)) ^ 1, len(in_pairs) - 1)]

    def judge(self, rows: np.ndarray, has_labels: bool) -> Verdict:
        """The verdict on some `rows`, all with recorded ids. Only with `has_labels` do channels count."""
        ids = np.searchsorted(self._ids, rows["split_hash"])
        compared = np.column_stack([ids, self._neighbours[ids]])
        starts, stops = self._starts[compared], self._starts[compared] + self._counts[compared]
        outlines, labels = rows["outline"].astype(float), rows["channel"].astype(np.int32)
        # Rows of one id meet the same recorded ones, so they are no independent trials, and are tested apart.
        occurrences = _occurrences(ids)
        blocks = np.arange(len(rows)) // ROWS_OF_A_BLOCK
        groupings = occurrences, occurrences * (blocks[-1] + 1) + blocks

        are_some = are_all = False
        # Another calibration, or another unit, adds about the same to every outline.
        for offset in (0.0, np.median(outlines - self._outlines[starts[:, 0]])):
            for of_labels in (0.0, DISTANCE_OF_UNLIKE_LABELS) if has_labels else (0.0,):
                distances = _nearest(
                    outlines - offset, labels, starts, stops, self._outlines, self._labels, of_labels
                )
                is_nearer, is_farther = distances[:, 0] < distances[:, 1], distances[:, 0] > distances[:, 1]
                are_some |= any(_is_beyond_chance(is_nearer, is_farther, groups) for groups in groupings)
                are_all |= is_nearer.sum() > LEAST_SHARE_NEARER * (is_nearer | is_farther).sum()
                unlike_own, unlike_other = (distances >= DISTANCE_OF_UNLIKE_LABELS).sum(axis=0)
                are_all |= unlike_own < LARGEST_SHARE_OF_UNLIKE_LABELS * unlike_other
        return Verdict(are_some, bool(are_some and are_all))
