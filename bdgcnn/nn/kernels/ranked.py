"""Each event's distance to its r-th nearest of some known ones. It does not depend on the batch."""

import numpy as np

from bdgcnn.jit import compiled
from bdgcnn.nn.kernels.matmul import affine
from bdgcnn.nn.kernels.simd import address, ahead

EVENTS_AT_ONCE = 24
#: The known events come in panels of this many, each of which stays in cache.
PANEL = 64


@compiled
def _count_up_to(bits: np.ndarray, limit: np.int32) -> np.int32:
    count = np.int32(0)
    for at in range(len(bits)):
        count = np.int32(count + np.int32(bits[at] <= limit))
    return count


@compiled
def _ranked(bits: np.ndarray, rank: int) -> np.int32:
    """The one of that `rank`, counted from 1. Bisection only counts, which is done eight at a time."""
    low, high = np.int32(2**31 - 1), np.int32(0)
    for at in range(len(bits)):
        low, high = min(low, bits[at]), max(high, bits[at])
    while low < high:
        middle = np.int32(low + (high - low) // 2)
        count = _count_up_to(bits, middle)
        if count == rank:
            low = np.int32(0)
            for at in range(len(bits)):
                low = max(low, np.int32(bits[at] * np.int32(bits[at] <= middle)))
            break
        low, high = (np.int32(middle + 1), high) if count < rank else (low, middle)
    return low


@compiled
def ranked_distances(events: np.ndarray, panels: np.ndarray, known: int, rank: int, out: np.ndarray) -> None:
    """Fill `out[events]` with the distances of that `rank` from `events[events, width]`.

    `panels[·, width + 1, PANEL]` has −2 b and then |b|² for each of the `known` events b.
    """
    width, columns = events.shape[1], len(panels) * PANEL
    squares, found = np.empty((EVENTS_AT_ONCE, columns), np.float32), np.empty(1, np.int32)
    for first in range(0, len(events), EVENTS_AT_ONCE):
        count, own = min(EVENTS_AT_ONCE, len(events) - first), ahead(address(events), first * width)
        for panel in range(len(panels)):
            matrix = ahead(address(panels), panel * (width + 1) * PANEL)
            target = ahead(address(squares), panel * PANEL)
            affine(count, width, PANEL, own, width, matrix, ahead(matrix, width * PANEL), target, columns)
        for event in range(count):
            row, length = squares[event, :known], np.float32(0)
            for value in events[first + event]:
                length += value * value
            for at in range(known):
                row[at] = abs(row[at] + length)
            # The bits of floats that are not negative have the floats' order.
            found[0] = _ranked(row.view(np.int32), rank)
            out[first + event] = np.sqrt(found.view(np.float32)[0])
