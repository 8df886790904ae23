"""Lists of lists as flat arrays."""

import awkward as ak
import numpy as np


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each group begins, if groups of these `sizes` lie end to end: [2, 3, 1] gives [0, 2, 5]."""
    return np.cumsum(sizes) - sizes


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges that begin at `starts` and have `sizes`, joined: [5, 0] and [2, 3] give [5, 6, 0, 1, 2]."""
    return np.repeat(starts - starts_of(sizes), sizes) + np.arange(sizes.sum())


def flat(array: ak.Array) -> np.ndarray:
    """All the numbers of a nested `array`, in one dimension."""
    while array.ndim > 1:
        array = ak.flatten(array)
    return np.asarray(array)


def element(array: ak.Array, position: int) -> np.ndarray:
    """Element `position` of each innermost list of `array`, or NaN where the list is too short."""
    sizes = flat(ak.num(array, axis=-1))
    present = sizes > position
    values = flat(array)[starts_of(sizes)[present] + position]
    if present.all():
        return values
    out = np.full(len(sizes), np.nan)
    out[present] = values
    return out
