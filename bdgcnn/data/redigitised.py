"""Whether rows that have a run's ids, but other inputs, are its events digitised again.

Each row is compared with the rows that the run recorded under its id, and with those of a neighbouring id.
An independent event is as likely to be nearer to either, whatever the two samples are like. The distance is
that between the rows' outlines, which are sums of their inputs.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import bdtr

from bdgcnn.data.id_pairs import IdPairs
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


def _occurrences(ids: np.ndarray) -> np.ndarray:
    """[rows]: how many earlier rows have the same one of the `ids`."""
    order = np.argsort(ids, kind="stable")
    counts = np.empty(len(ids), np.int64)
    counts[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return counts


def _is_beyond_chance(is_nearer: np.ndarray, is_farther: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """[groups]: a sign test in each of the `groups` of rows."""
    nearer, farther = (np.bincount(groups, chosen).astype(int) for chosen in (is_nearer, is_farther))
    return bdtr(farther, nearer + farther, 0.5) < LARGEST_CHANCE


class RecordedIds:
    """The `outlines` and `labels` of a sample's rows, whose ids have those `hashes` and `numbers`."""

    def __init__(
        self, hashes: np.ndarray, numbers: np.ndarray, outlines: np.ndarray, labels: np.ndarray
    ) -> None:
        order = np.argsort(hashes, kind="stable")
        self._outlines, self._labels = outlines[order].astype(float), labels[order].astype(np.int32)
        self._ids, self._starts, self._counts = np.unique(
            hashes[order], return_index=True, return_counts=True
        )
        means = np.add.reduceat([self._outlines, self._labels], self._starts, axis=1) / self._counts
        first_rows = order[self._starts]
        # Ids that are text have only the order of the files, and shuffled files only that of the ids.
        orders = np.argsort(np.argsort(first_rows)), numbers[first_rows].astype(np.int64)
        self._pairings = [IdPairs(own, means, in_cycles) for in_cycles in (False, True) for own in orders]

    def judge(self, rows: np.ndarray, has_labels: bool) -> Verdict:
        """The verdict on some `rows`, all with recorded ids. Only with `has_labels` do channels count.

        An id can fix an event's channel or energy. So rows must be nearer to their own id than to each of
        several neighbours, of which one will have the same settings.
        """
        ids = np.searchsorted(self._ids, rows["split_hash"])
        is_proven, are_all = np.array(True), True
        for pairs in self._pairings:
            in_groups, are_pure = self._compare(
                rows, np.column_stack([ids, pairs.neighbours(ids)]), has_labels
            )
            is_proven, are_all = is_proven & in_groups, are_all and are_pure
            if not is_proven.any():
                return Verdict(some=False, all=False)
        return Verdict(some=True, all=are_all)

    def _compare(self, rows: np.ndarray, ids: np.ndarray, has_labels: bool) -> tuple[np.ndarray, bool]:
        """In which groups the `rows` are nearer to the first of their `ids[rows, 2]`; and whether all are."""
        starts, stops = self._starts[ids], self._starts[ids] + self._counts[ids]
        outlines, labels = rows["outline"].astype(float), rows["channel"].astype(np.int32)
        # Rows of one id meet the same recorded ones, so they are no independent trials, and are tested apart.
        occurrences = _occurrences(ids[:, 0])
        blocks = np.arange(len(rows)) // ROWS_OF_A_BLOCK
        groupings = occurrences, occurrences * (blocks[-1] + 1) + blocks

        tests, are_all = [], False
        # Another calibration, or another unit, adds about the same to every outline.
        for offset in (0.0, np.median(outlines - self._outlines[starts[:, 0]])):
            for of_labels in (0.0, DISTANCE_OF_UNLIKE_LABELS) if has_labels else (0.0,):
                distances = _nearest(
                    outlines - offset, labels, starts, stops, self._outlines, self._labels, of_labels
                )
                is_nearer, is_farther = distances[:, 0] < distances[:, 1], distances[:, 0] > distances[:, 1]
                tests.append(
                    np.concatenate([_is_beyond_chance(is_nearer, is_farther, by) for by in groupings])
                )
                are_all |= is_nearer.sum() > LEAST_SHARE_NEARER * (is_nearer | is_farther).sum()
                unlike_own, unlike_other = (distances >= DISTANCE_OF_UNLIKE_LABELS).sum(axis=0)
                are_all |= unlike_own < LARGEST_SHARE_OF_UNLIKE_LABELS * unlike_other
        return np.any(tests, axis=0), bool(are_all)
