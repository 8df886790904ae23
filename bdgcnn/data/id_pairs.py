"""Pairing each event id of a sample with a neighbour that was generated with the same settings."""

import numpy as np

from bdgcnn.jit import compiled

# Each stretch of ids has its own cycle, since a sample can hold the files of several particle guns.
IDS_OF_A_STRETCH, LONGEST_CYCLE = 2048, 512
UNPAIRED = -1


@compiled
def _best_cycle(numbers: np.ndarray, ranks: np.ndarray) -> int:
    """The cycle under which ids are most like the last one at their place in it, by their `ranks[·, ids]`."""
    best, least = 1, np.inf
    for cycle in range(1, min(LONGEST_CYCLE, len(numbers) // 4) + 1):
        last = np.full(cycle, UNPAIRED)
        total, steps = 0.0, 0
        for at, number in enumerate(numbers):
            place = number % cycle
            if last[place] != UNPAIRED:
                steps += 1
                for column in range(len(ranks)):
                    total += (ranks[column, at] - ranks[column, last[place]]) ** 2
            last[place] = at
        if total / steps < least:
            best, least = cycle, total / steps
    return best


@compiled
def _pair_off(numbers: np.ndarray, cycle: int) -> np.ndarray:
    """[ids]: the position of each one's partner, at the same place in the `cycle`.

    The first two at a place are a pair, and so on. One that is left over takes the one before it.
    """
    partners = np.arange(len(numbers))
    last, counts = np.full(cycle, UNPAIRED), np.zeros(cycle, np.int64)
    for at, number in enumerate(numbers):
        place = number % cycle
        if counts[place]:
            partners[at] = last[place]
        if counts[place] % 2:
            partners[last[place]] = at
        last[place] = at
        counts[place] += 1
    return partners


class IdPairs:
    """Pairs of ids that follow each other in the order of their `numbers`.

    With `in_cycles`, they follow each other at one place in a cycle, as the settings of a particle gun do
    that takes them in turn. The cycle is found from `means[·, ids]`, which describe each id's rows.
    """

    def __init__(self, numbers: np.ndarray, means: np.ndarray, in_cycles: bool) -> None:
        self._numbers, self._means, self._in_cycles = numbers, means, in_cycles
        self._stretches = np.array_split(
            np.argsort(numbers, kind="stable"), max(1, len(numbers) // IDS_OF_A_STRETCH)
        )
        self._stretch_of = np.empty(len(numbers), np.int32)
        for stretch, ids in enumerate(self._stretches):
            self._stretch_of[ids] = stretch
        self._neighbours = np.full(len(numbers), UNPAIRED)

    def neighbours(self, ids: np.ndarray) -> np.ndarray:
        """The partner of each of the `ids`. Only the stretches that are asked for are worked out."""
        for stretch in np.unique(self._stretch_of[ids[self._neighbours[ids] == UNPAIRED]]):
            own = self._stretches[stretch]
            numbers, cycle = self._numbers[own], 1
            if self._in_cycles:
                ranks = [np.searchsorted(np.sort(column), column) for column in self._means[:, own]]
                cycle = _best_cycle(numbers, np.array(ranks, float))
            self._neighbours[own] = own[_pair_off(numbers, cycle)]
        return self._neighbours[ids]
