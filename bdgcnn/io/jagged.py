"""Lists of lists as flat arrays."""

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions.parse import LARGEST_EXACT_INTEGER


def starts_of(sizes: np.ndarray) -> np.ndarray:
    """Where each group begins, if groups of these `sizes` lie end to end: [2, 3, 1] gives [0, 2, 5]."""
    return np.cumsum(sizes) - sizes


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges that begin at `starts` and have `sizes`, joined: [5, 0] and [2, 3] give [5, 6, 0, 1, 2]."""
    return np.repeat(starts - starts_of(sizes), sizes) + np.arange(sizes.sum())


def flat(array: ak.Array) -> np.ndarray:
    """All the numbers of a nested `array`, in one dimension."""
    if (offsets := _offsets(array)) is not None:
        return array.layout.content.data[offsets[0] : offsets[-1]]
    while array.ndim > 1:
        array = ak.flatten(array)
    return np.asarray(array)


def _offsets(array: ak.Array) -> np.ndarray | None:
    """Where its lists begin, if they are plain lists of numbers. With those, NumPy is ten times as fast."""
    layout = getattr(array, "layout", None)
    is_plain = (
        isinstance(layout, ak.contents.ListOffsetArray)
        and isinstance(layout.content, ak.contents.NumpyArray)
        and isinstance(layout.content.data, np.ndarray)
        and layout.content.data.ndim == 1
        and not layout.parameter("__array__")
    )
    return np.asarray(array.layout.offsets) if is_plain else None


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


def values_per_entry(array: ak.Array) -> np.ndarray:
    """[entries]: how many numbers each entry of `array` holds, in lists or in lists of lists."""
    if array.ndim == 1:
        return np.ones(len(array), np.int64)
    if (offsets := _offsets(array)) is not None:
        return np.diff(offsets).astype(np.int64)
    counts = ak.num(array, axis=array.ndim - 1)
    return np.asarray(ak.sum(counts, axis=1) if array.ndim == 3 else counts)


def have_equal_lengths(first: ak.Array, second: ak.Array) -> bool:
    """Whether the lists of `first` and `second` line up, at every depth."""
    if first.ndim == second.ndim == 2:
        return np.array_equal(values_per_entry(first), values_per_entry(second))
    return first.ndim == second.ndim and all(
        np.array_equal(flat(ak.num(first, axis=axis)), flat(ak.num(second, axis=axis)))
        for axis in range(1, first.ndim)
    )


def with_values(like: ak.Array, values: np.ndarray) -> ak.Array:
    """The flat `values` in lists of the same lengths as those of `like`."""
    array = ak.Array(np.ascontiguousarray(values))
    for axis in range(like.ndim - 1, 0, -1):
        array = ak.unflatten(array, flat(ak.num(like, axis=axis)))
    return array


def gathered(source: ak.Array, index: ak.Array) -> ak.Array:
    """The elements of each entry's list in `source` at the positions in that entry's `index`.

    The result has the shape of `index`. A position outside the list gives NaN, or empty text.
    """
    values, positions = flat(source), flat(index).astype(np.float64)
    if values.dtype.kind in "iu" and (np.abs(values.astype(np.float64)) >= LARGEST_EXACT_INTEGER).any():
        raise InputError("it holds integers of 2**53 or more, which would be rounded.")
    if (fractions := positions[np.abs(positions - np.floor(positions)) > 0]).size:
        raise InputError(f"an index must be a whole number, and this one holds {fractions[0]:g}.")
    lengths, counts = values_per_entry(source), values_per_entry(index)
    is_valid = (positions >= 0) & (positions < np.repeat(lengths, counts))
    found = (
        np.full(len(positions), "", values.dtype)
        if values.dtype.kind == "U"
        else np.full(len(positions), np.nan)
    )
    found[is_valid] = values[
        np.repeat(starts_of(lengths), counts)[is_valid] + positions[is_valid].astype(int)
    ]
    return with_values(index, found)
