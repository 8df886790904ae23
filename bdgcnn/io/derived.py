"""Branches that are not stored as such: members, columns, vectors' components, x[index] and ROOT's sums."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions import RootScope, parse
from bdgcnn.expressions.functions import REDUCTIONS, Groups
from bdgcnn.expressions.parse import indexed
from bdgcnn.expressions.root import entry_reduction
from bdgcnn.io.entries import EntryScope
from bdgcnn.io.jagged import element, flat, gathered, starts_of, values_per_entry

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
#: Beside one of the first, the second are a place and a time, such as a track's vertex.
_MOMENTUM_NAMES = {"pt", "px", "py", "pz", "p", "fPt"}
_GEOMETRIC_NAMES = {"x", "y", "z", "t", "rho", "tau", "fX", "fY", "fZ", "fT"}
_COORDINATE_SETS = (("px", "py"), ("pt", "phi")), (("pz",), ("eta",), ("theta",)), (("energy",), ("mass",))


@dataclass(frozen=True)
class Recipe:
    """`make` takes the arrays of the branches `parts`, and gives the derived one.

    Its `kind` says how its values go with theirs:
        "member": they are a member of the one part, which holds objects.
        "alias": they are the one part's, under another name.
        "aligned": there is one for each element of the parts' lists.
        "indexed": they are the first part's, at the positions that the second holds.
        "formula": they are worked out from whole lists.
        "merged": they are those of several collections in turn.
    """

    parts: Sequence[str]
    make: Callable[..., ak.Array]
    kind: Literal["member", "alias", "aligned", "indexed", "formula", "merged"]


class Branches(Protocol):
    """What a recipe may ask of a tree. `as_in_format_3` is as `Tree` has it."""

    as_in_format_3: bool

    def is_stored(self, name: str) -> bool:
        """Whether there is a branch of that very `name`."""

    def raw(self, name: str, start: int, stop: int) -> ak.Array:
        """The branch `name` from entry `start` to `stop`."""


def recipe_for(name: str, tree: Branches) -> Recipe | None:
    """How to make the branch `name`, which `tree` does not store; None if there is no way."""
    if reduction := entry_reduction(name):
        return _formula(reduction[1], partial(_reduced, reduction[0], not tree.as_in_format_3))
    if match := re.fullmatch(r"Length\$\((.+)\)\.outer", name):
        return Recipe([match[1]], partial(_outer_length, tree.as_in_format_3), "formula")
    if match := re.fullmatch(r"\((.+)\)", name, re.DOTALL):
        return _formula(match[1], EntryScope.as_branch)
    if parts := indexed(name):
        source, index = parts
        return Recipe([source, parse(index).bare_name or f"({index})"], _indexed, "indexed")
    if match := re.fullmatch(r"(.+)\[:, (\d+)\]", name):
        return Recipe([match[1]], partial(_column, int(match[2])), "aligned")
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
                if not (example := tree.raw(parent, 0, 0)).fields:
                    return None
                take(example)
            except Exception:  # no such member, or a class that uproot cannot read
                return None
            return Recipe([parent], take, "member")
    return None


def _component(parent: str, component: str, tree: Branches) -> Recipe | None:
    members = [
        member for member in _MEMBERS if tree.is_stored(name := f"{parent}.{member}") or _member(name, tree)
    ]
    if not tree.as_in_format_3 and _MOMENTUM_NAMES & {member.rpartition(".")[2] for member in members}:
        members = [member for member in members if member.rpartition(".")[2] not in _GEOMETRIC_NAMES]
    stored = {_MEMBERS[member]: f"{parent}.{member}" for member in members}
    if component in stored:
        return Recipe([stored[component]], lambda array: array, "alias")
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

    return Recipe([stored[name] for name in chosen[:needed]], make, "aligned")


def _column(position: int, array: ak.Array) -> ak.Array:
    if array.ndim != 3 or array.fields:
        raise InputError("a column needs a branch with a list of numbers for each point, such as hit[n][4].")
    inner = array.type.content.content
    if isinstance(inner, ak.types.RegularType) and position >= inner.size:
        raise InputError(f"it has only {inner.size} columns, counted from 0.")
    return ak.unflatten(element(array, position), ak.num(array))


def _formula(text: str, work_out: Callable[[EntryScope, str], ak.Array]) -> Recipe:
    names = parse(text).names
    parts = list(dict.fromkeys(name for name, _ in names))

    def make(*arrays: ak.Array) -> ak.Array:
        if not arrays:
            raise InputError("it needs a branch.")
        with np.errstate(all="ignore"):
            return work_out(EntryScope(dict(zip(parts, arrays, strict=True)), names), text)

    return Recipe(parts, make, "formula")


def _reduced(function: str, as_root: bool, scope: EntryScope, text: str) -> ak.Array:
    """As in `TTree::Draw`: over all that an entry stores, and 0 where it has no value."""
    if not scope.lists:
        raise InputError("it needs a branch with a list for each entry.")
    groups, has_values = Groups(scope.sizes), scope.sizes > 0
    if not (as_root and parse(text).root_steps):
        return ak.Array(np.where(has_values, REDUCTIONS[function, 1](groups, scope.per_point(text)), 0.0))
    value = RootScope(scope).evaluate(text)
    if value.is_missing is not None:
        has_values &= groups.sum(value.is_missing) == 0
    if function in ("min", "max"):
        # ROOT starts from the first value, and no later NaN can beat that.
        reduced = groups.reduce(np.fmin if function == "min" else np.fmax, value.array, 0.0)
        reduced[has_values] += 0 * np.sign(value.array[starts_of(scope.sizes)[has_values]])
    else:
        reduced = REDUCTIONS[function, 1](groups, value.array)
    return ak.Array(np.where(has_values, reduced, 0.0))


def _outer_length(counts_all_values: bool, array: ak.Array) -> ak.Array:
    if array.ndim < 2:
        raise InputError("it needs a branch with a list for each entry.")
    return ak.values_astype(values_per_entry(array) if counts_all_values else ak.num(array, axis=1), float)


def _indexed(source: ak.Array, index: ak.Array) -> ak.Array:
    if source.ndim != 2 or source.fields or index.fields or flat(index).dtype.kind not in "iuf":
        raise InputError("x[index] needs one list for each entry in x, and numbers in the index.")
    return gathered(source, index)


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
    return {name: Recipe(branches, partial(make, name), "merged") for name in names}
