"""One order for the points of a cloud, however they were stored. Ties at the cap and in graphs follow it."""

import numpy as np

from bdgcnn.jit import compiled


@compiled
def _precedes(priority: np.ndarray, columns: np.ndarray, a: int, b: int) -> bool:
    if priority[a] != priority[b]:
        return priority[a] > priority[b]
    for column in range(columns.shape[1]):
        if columns[a, column] != columns[b, column]:
            return columns[a, column] < columns[b, column]
    return True


@compiled
def leading_points(
    priority: np.ndarray, columns: np.ndarray, sizes: np.ndarray, wanted: np.ndarray, out: np.ndarray
) -> None:
    """Fill `out` with the first `wanted[c]` points of each cloud: by falling priority, then by `columns`.

    A merge sort per cloud; `np.lexsort` over all points and columns takes longer than reading the file.
    """
    order, merged = np.empty(len(priority), np.int64), np.empty(len(priority), np.int64)
    start = written = 0
    for cloud in range(len(sizes)):
        size, run = sizes[cloud], 1
        for i in range(size):
            order[i] = start + i
        while run < size and wanted[cloud]:
            for low in range(0, size, 2 * run):
                middle, high = min(low + run, size), min(low + 2 * run, size)
                left, right = low, middle
                for at in range(low, high):
                    if right == high or (
                        left < middle and _precedes(priority, columns, order[left], order[right])
                    ):
                        merged[at], left = order[left], left + 1
                    else:
                        merged[at], right = order[right], right + 1
            order, merged, run = merged, order, 2 * run
        for i in range(wanted[cloud]):
            out[written + i] = order[i]
        start, written = start + size, written + wanted[cloud]
