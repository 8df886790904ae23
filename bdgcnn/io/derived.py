"""Branches that are not stored as such: members, columns, four-vectors' components, and ROOT's sums."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions import Name, Scope, Value, parse
from bdgcnn.expressions.functions import REDUCTIONS, Groups
from bdgcnn.expressions.root import entry_reduction
from bdgcnn.io.jagged import element, flat

COMPONENTS = ("pt", "eta", "phi", "theta", "mass", "energy", "px", "py", "pz", "p", "rapidity", "et", "mt")
#: How ROOT's classes and the package `vector` store a vector. Each pair is the member and the coordinate.
_ROOT_NAMES = {
    "fX": "px",
    "fY": "py",
    "fZ": "pz",
    "fT": "energy",
    "fE": "energy",
    "fPt": "pt",
    "fEta": "eta",
    "fPhi": "phi",
    "fM": "mass",
}
_MEMBERS = {
    **{
        prefix + member: own for prefix in ("", "fP.", "fCoordinates.") for member, own in _ROOT_NAMES.items()
    },
    **{"x": "px", "y": "py", "z": "pz", "t": "energy", "E": "energy", "rho": "pt", "tau": "mass"},
    **{name: name for name in COMPONENTS[:9]},
}
_COORDINATE_SETS = (("px", "py"), ("pt", "phi")), (("pz",), ("eta",), ("theta",)), (("energy",), ("mass",))


@dataclass(frozen=True)
class Recipe:
    """`make` takes the arrays of the branches `parts`, and gives the derived one."""

    parts: Sequence[str]
    make: Callable[..., ak.Array]


class Branches(Protocol):
    """What a recipe may ask of a tree."""

    def is_stored(self, name: str) -> bool:
        """Whether there is a branch of that very `name`."""

    def raw(self, name: str, start: int, stop: int) -> ak.Array:
        """The branch `name` from entry `start` to `stop`."""


def recipe_for(name: str, tree: Branches) -> Recipe | None:
    """How to make the branch `name`, which `tree` does not store; None if there is no way."""
    if reduction := entry_reduction(name):
        names = list(dict.fromkeys(own for own, _ in parse(reduction[1]).names))
        return Recipe(names, partial(_reduced, *reduction, names))
    if match := re.fullmatch(r"(.+)\[:, (\d+)\]", name):
        return Recipe([match[1]], partial(_column, int(match[2])))
    parent, _, last = name.rpartition(".")
    return _member(name, tree) or (_component(parent, last, tree) if parent and last in COMPONENTS else None)


def _field(path: Sequence[str], array: ak.Array) -> ak.Array:
    # With no entries, uproot leaves an object's members in one flat record.
    return array["/".join(path)] if "/".join(path) in array.fields else array[tuple(path)]


def _member(name: str, tree: Branches) -> Recipe | None:
    """A leaf of a leaf list, or a member of an object that is stored whole."""
    words = name.split(".")
    for count in range(len(words) - 1, 0, -1):
        if tree.is_stored(parent := ".".join(words[:count])):
            take = partial(_field, words[count:])
            try:
                take(tree.raw(parent, 0, 0))
            except Exception:  # no such member, or a class that uproot cannot read
                return None
            return Recipe([parent], take)
    return None


def _component(parent: str, component: str, tree: Branches) -> Recipe | None:
    stored = {
        own: name
        for member, own in _MEMBERS.items()
        if tree.is_stored(name := f"{parent}.{member}") or _member(name, tree)
    }
    if component in stored:
        return Recipe([stored[component]], lambda array: array)
    chosen: list[str] = []
    for choices in _COORDINATE_SETS:
        if not (found := next((own for own in choices if all(name in stored for name in own)), None)):
            break
        chosen += found
    needed = (
        2 if component in ("pt", "phi", "px", "py") else 3 if component in ("eta", "theta", "pz", "p") else 4
    )
    if len(chosen) < needed:
        return None

    def make(*arrays: ak.Array) -> ak.Array:
        import vector

        with np.errstate(all="ignore"):
            return getattr(
                vector.zip(
                    {name: ak.values_astype(own, float) for name, own in zip(chosen, arrays, strict=False)}
                ),
                component,
            )

    return Recipe([stored[name] for name in chosen[:needed]], make)


def _column(position: int, array: ak.Array) -> ak.Array:
    if array.ndim != 3 or array.fields:
        raise InputError("a column needs a branch with a list of numbers for each point, such as hit[n][4].")
    inner = array.type.content.content
    if isinstance(inner, ak.types.RegularType) and position >= inner.size:
        raise InputError(f"it has only {inner.size} columns, counted from 0.")
    return ak.unflatten(element(array, position), ak.num(array))


def _reduced(function: str, text: str, names: Sequence[str], *arrays: ak.Array) -> ak.Array:
    """As in `TTree::Draw`: over all that an entry stores, and 0 for an empty list."""
    by_name = dict(zip(names, arrays, strict=True))
    lists = [
        by_name[name] for name, position in parse(text).names if position is None and by_name[name].ndim > 1
    ]
    lengths = [
        np.asarray(ak.num(own) if own.ndim == 2 else ak.sum(ak.num(own, axis=2), axis=1)) for own in lists
    ]
    if not lists or any((own != lengths[0]).any() for own in lengths):
        raise InputError("it needs lists of one collection, with equal lengths. Sum each collection apart.")

    def branch(name: Name) -> Value:
        array = by_name[name.name]
        if name.position is None:
            return Value(flat(array), array.ndim > 1)
        if array.ndim != 2:
            raise InputError(f"{name.name}[{name.position}] needs one list for each entry.")
        return Value(element(array, name.position), False)

    values = Scope(lengths[0], branch).per_point(text)
    return ak.Array(np.where(lengths[0] > 0, REDUCTIONS[function, 1](Groups(lengths[0]), values), 0.0))


def merged_recipes(collections: Mapping[str, Mapping[str, float | str]]) -> dict[str, Recipe]:
    """For `points.collections`: each column over all the `collections`, and a flag under each one's name."""
    branches = list(
        dict.fromkeys(
            value for own in collections.values() for value in own.values() if isinstance(value, str)
        )
    )

    def make(column: str, *arrays: ak.Array) -> ak.Array:
        by_name, parts = dict(zip(branches, arrays, strict=True)), []
        for name, columns in collections.items():
            first = next(value for value in columns.values() if isinstance(value, str))
            value, like = columns.get(column, float(column == name)), by_name[first]
            part = by_name[value] if isinstance(value, str) else ak.full_like(like, value, dtype=float)
            if (
                part.ndim < 2
                or part.ndim != like.ndim
                or not ak.array_equal(ak.num(part, axis=-1), ak.num(like, axis=-1), check_regular=False)
            ):
                raise InputError(
                    f"in points.collections.{name}, {first!r} and {value!r} must be lists of equal lengths."
                )
            parts.append(ak.from_regular(ak.values_astype(part, float), axis=None))
        return ak.concatenate(parts, axis=-1)

    names = [*collections, *(name for own in collections.values() for name in own)]
    return {name: Recipe(branches, partial(make, name)) for name in names}
