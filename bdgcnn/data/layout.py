"""Sorting a block's branches into rows and points, whichever way the file lays them out.

A row is what gets classified: an entry or, with `data.objects`, each tau of an entry.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions import Name, Value
from bdgcnn.io.jagged import element, flat, ranges, starts_of, values_per_entry
from bdgcnn.io.trees import Tree


def is_per_tau(tree: Tree, patterns: Sequence[str], name: str) -> bool:
    """Whether the branch `name` of `tree` has one value for each tau, by the `patterns` of `data.objects`."""
    recipe = tree.recipe_of(name)
    if recipe and recipe.kind == "indexed":
        return is_per_tau(tree, patterns, recipe.parts[1])
    if recipe and recipe.kind == "formula":
        matches = any(is_per_tau(tree, patterns, part) for part in recipe.parts)
    else:
        matches = any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
    return matches and tree.type_of(name).depth == 1


@dataclass(frozen=True)
class Layout:
    """Which list branches have a value for each tau, and which for each point.

    Attributes:
        objects: the branches with a value for each tau. Empty if each entry is one row, or if `nested` needs
            none.
        points: the branches with a value for each point.
        index: the branch that says which tau each point belongs to, if any.
        nested: whether the point branches hold a list for each tau.
    """

    objects: tuple[str, ...]
    points: tuple[str, ...]
    index: str | None
    nested: bool

    @classmethod
    def of(cls, tree: Tree, names: Iterable[Name], patterns: Sequence[str], index: str | None) -> "Layout":
        """Work out the layout of `tree`, or raise InputError if its branches do not make clouds.

        Args:
            names: the branches that the config reads.
            patterns: `data.objects`, the names or wildcards of the per-tau branches.
            index: `points.index`.
        """
        whole = [name for name, position in names if position is None] + ([index] if index else [])
        depths = {name: tree.type_of(name).depth for name in whole}

        is_object = partial(is_per_tau, tree, patterns)
        objects = [name for name in depths if is_object(name)]
        nested = [name for name, depth in depths.items() if depth == 2]
        if patterns and not objects and not nested:
            # No per-tau branch is used, but one is needed to count the taus.
            spellings = [*tree.leaves, *(name.replace(".", "_") for name in tree.leaves)]
            objects = [name for name in spellings if name in tree and is_object(name)][:1]
            if not objects:
                raise InputError(
                    f"{tree.source}: no list branch matches data.objects: {', '.join(patterns)}. Name any "
                    "branch that has one value for each tau, as in --set data.objects=Tau_pt."
                )
        if index in objects:
            raise InputError(f"data.objects matches points.index ({index}). Narrow it, as in Tau_*.")
        points = [name for name, depth in depths.items() if depth and name not in objects]
        if not points or (index and not depths[index]):
            raise InputError(
                f"{tree.source}: points need branches with a list for each entry, but "
                f"{index or ', '.join(depths) or 'the config'} gives none. `bdgcnn inspect` shows them."
            )
        if nested and not patterns:
            raise InputError(
                f"{tree.source}: {nested[0]!r} holds several clouds for each entry. Name the branches that "
                "have one value for each cloud, such as the label, in data.objects."
            )
        per_entry = [name for name in points if name not in nested]
        if nested and (per_entry or index):
            stray = index or per_entry[0]
            raise InputError(
                f"{tree.source}: {nested[0]!r} has a list for each tau, but {stray!r} has one for each "
                "entry. Add per-tau branches to data.objects; points.index is for flat lists only."
            )
        return cls(tuple(objects), tuple(points), index, bool(nested))

    @property
    def shares_points(self) -> bool:
        """Whether each tau starts with all the points of its entry."""
        return bool(self.objects) and not self.index and not self.nested

    def load(self, arrays: Mapping[str, ak.Array]) -> np.ndarray:
        """[entries]: how many points each entry of the branches in `arrays` will have in memory."""
        sizes = values_per_entry(arrays[self.points[0]])
        return sizes * values_per_entry(arrays[self.objects[0]]) if self.shares_points else sizes


class Table:
    """Some consecutive entries, as flat arrays over rows and over points.

    Args:
        layout: says which branches belong to rows, and which to points.
        arrays: each branch's values in these entries.
        first_entry: the number of the first of them in its tree.
    """

    def __init__(self, layout: Layout, arrays: Mapping[str, ak.Array], first_entry: int) -> None:
        self.layout = layout
        self.arrays = arrays
        self.first_entry = first_entry
        #: Which stored point each point in use is; None for all of them in order.
        self._chosen: np.ndarray | None = None
        #: Values that stand in for the stored ones.
        self.replaced: dict[Name, Value] = {}
        outer = self._agreed_lengths(layout.points, axis=1)
        #: [entries]
        self.rows_per_entry = np.ones_like(outer)
        #: [rows]: how many points each has.
        self.sizes = outer
        if layout.nested:
            self.rows_per_entry = self._agreed_lengths([*layout.objects, layout.points[0]], axis=1)
            self.sizes = self._agreed_lengths(layout.points, axis=2)
        elif layout.objects:
            self.rows_per_entry = self._agreed_lengths(layout.objects, axis=1)
            if layout.index:
                self._group_by_index(layout.index, outer)
            else:
                # Every tau sees all the entry's points, and points.cut picks its own.
                self.sizes = self.to_rows(outer)
                self._chosen = ranges(self.to_rows(starts_of(outer)), self.sizes)

    def to_rows(self, per_entry: np.ndarray) -> np.ndarray:
        """[rows]: each value of `per_entry[entries]`, repeated for the rows of its entry."""
        return np.repeat(per_entry, self.rows_per_entry)

    @property
    def entries(self) -> np.ndarray:
        """[rows]: the number of each one's entry."""
        return self.to_rows(self.first_entry + np.arange(len(self.rows_per_entry)))

    def keep_points(self, keep: np.ndarray) -> None:
        """Drop the points for which the mask `keep[points]` is false."""
        kept_so_far = np.concatenate([[0], np.cumsum(keep)])
        self.sizes = np.diff(kept_so_far[np.cumsum(self.sizes)], prepend=0)
        self._chosen = np.flatnonzero(keep) if self._chosen is None else self._chosen[keep]
        self.replaced = {
            name: Value(value.array[keep], True) if value.per_point else value
            for name, value in self.replaced.items()
        }

    def branch(self, name: Name) -> Value:
        """The values of the branch `name`: [points] if it has one for each point, and otherwise [rows]."""
        if name in self.replaced:
            return self.replaced[name]
        array = self.arrays[name.name]
        if name.position is not None:
            values = element(array, name.position)
            if array.ndim == 3:
                self._agreed_lengths([*self.layout.objects, name.name], axis=1)
            return Value(values if array.ndim == 3 else self.to_rows(values), per_point=False)
        if array.ndim == 1:
            return Value(self.to_rows(flat(array)), per_point=False)
        if name.name in self.layout.objects:
            return Value(flat(array), per_point=False)
        return Value(flat(array) if self._chosen is None else flat(array)[self._chosen], per_point=True)

    def per_entry(self, name: str) -> np.ndarray:
        """[entries]: the event id in the branch `name`. EDM4hep and Delphes store theirs as lists of one."""
        array = self.arrays[name]
        sizes = values_per_entry(array)
        if (sizes != 1).any():
            entry = np.argmax(sizes != 1)
            raise InputError(
                f"data.event_id needs one value for each entry, but {name!r} has {sizes[entry]} in entry "
                f"{self.first_entry + entry}."
            )
        return flat(array)

    def _agreed_lengths(self, names: Sequence[str], axis: int) -> np.ndarray:
        """The lengths of the lists along `axis`, which all these branches must share."""
        expected, *others = (flat(ak.num(self.arrays[name], axis=axis)) for name in names)
        for name, lengths in zip(names[1:], others, strict=True):
            if (lengths != expected).any():
                at = np.argmax(lengths != expected)
                entry = at if axis == 1 else np.searchsorted(np.cumsum(self.rows_per_entry), at, side="right")
                raise InputError(
                    f"the branches {names[0]!r} and {name!r} must be of one collection, but in entry "
                    f"{self.first_entry + entry} they have {expected[at]} and {lengths[at]} values. For "
                    "values from another list, write name[0] or name[index]; per-tau branches belong in "
                    "data.objects."
                )
        return expected

    def _group_by_index(self, name: str, points_per_entry: np.ndarray) -> None:
        """Give each point to the tau that the branch `name` says it belongs to."""
        index = np.nan_to_num(flat(self.arrays[name]), nan=-1)
        if index.dtype.kind == "u":
            index = np.where(index == np.iinfo(index.dtype).max, -1, index.astype(np.int64))
        entry = np.repeat(np.arange(len(points_per_entry)), points_per_entry)
        is_invalid = (index >= self.rows_per_entry[entry]) | (index != np.floor(index))
        if is_invalid.any():
            at = is_invalid.argmax()
            raise InputError(
                f"points.index: in entry {self.first_entry + entry[at]}, {name!r} holds {index[at]}, but "
                f"{self.layout.objects[0]!r} has {self.rows_per_entry[entry[at]]} values. An index counts "
                "among the taus as they were stored, so select none beforehand. If that is a truth branch "
                "which this file leaves empty, take it out of data.label or data.observers."
            )
        # A negative or null index, or an unsigned −1, is the usual mark of a point that belongs to no tau.
        owned = np.flatnonzero(index >= 0)
        row = starts_of(self.rows_per_entry)[entry[owned]] + index[owned].astype(int)
        self.sizes = np.bincount(row, minlength=self.rows_per_entry.sum())
        self._chosen = owned[np.argsort(row, kind="stable")]
