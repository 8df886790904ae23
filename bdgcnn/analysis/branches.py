"""Sorting a tree's branches into collections, and guessing at its label."""

import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.io.jagged import flat
from bdgcnn.io.trees import Tree

ENTRIES_SURVEYED = 500
# A file that is sorted by class shows only one label at its start.
ENTRIES_COUNTED = 2_000_000
MOST_LABEL_VALUES = 30
MOST_COLUMNS = 32
#: From this score on, a branch's name is reason enough to take it for the label.
SURE = 3
_LABEL_HINTS = (
    (re.compile(r"label|channel|decay_?mode$|class$|truth$|target$"), 4),
    (re.compile(r"flav"), SURE),
    (re.compile(r"pdg|pid$|mode$|type$|tag$|status$"), 1),
)


@dataclass
class Collection:
    """List branches that describe the same things: they have one prefix and equal lengths.

    Attributes:
        prefix: such as `Tau_`; it can be empty.
        depth: 1 for a list in each entry, 2 for a list of lists.
        sizes: [lists], the lengths of the innermost lists in the surveyed entries.
        values: by branch, all its values in those entries, flattened.
    """

    prefix: str
    depth: int
    sizes: np.ndarray
    values: dict[str, np.ndarray] = field(default_factory=dict)

    def leaf(self, name: str) -> str:
        """A branch's `name` without the prefix."""
        return name.removeprefix(self.prefix)


@dataclass(frozen=True)
class Label:
    """A branch that could be the label.

    Attributes:
        name, collection: the branch, and what it belongs to; None if it has one value for each entry.
        values: its distinct values, in up to `ENTRIES_COUNTED` entries.
        counts: how many of those have each.
        score: the higher, the more its name sounds like a label's. With 0 there is no reason to take it for
            one.
    """

    name: str
    collection: Collection | None
    values: np.ndarray
    counts: np.ndarray
    score: int


@dataclass(frozen=True)
class Survey:
    """What the first entries of a `tree` show of its branches.

    Attributes:
        scalars: the branches with one value for each entry.
        collections: the list branches, the collection with most values first.
        unreadable: the branches that cannot be used, such as those of objects.
        labels: the candidates for the label, likeliest first.
    """

    tree: Tree
    scalars: list[str]
    collections: list[Collection]
    unreadable: list[str]
    labels: list[Label]


def survey(tree: Tree) -> Survey:
    """Read the first `ENTRIES_SURVEYED` entries of `tree`, and sort its branches."""
    stop = min(tree.entries, ENTRIES_SURVEYED)
    scalars = []
    unreadable = []
    groups: dict[tuple[str, int, bytes], Collection] = {}
    for name in dict.fromkeys(own for leaf in tree.leaves for own in _usable_as(tree, leaf)):
        try:
            depth = tree.type_of(name).depth
        except InputError:
            unreadable.append(name)
            continue
        if depth == 0:
            scalars.append(name)
            continue
        array = tree.read(name, 0, stop)
        prefix = _prefix(name)
        sizes = flat(ak.num(array, axis=depth))
        collection = groups.setdefault((prefix, depth, sizes.tobytes()), Collection(prefix, depth, sizes))
        collection.values[name] = flat(array)
    collections = sorted(groups.values(), key=lambda collection: -collection.sizes.sum())
    return Survey(tree, scalars, collections, unreadable, _labels(tree, scalars, collections))


def _usable_as(tree: Tree, leaf: str) -> list[str]:
    """The names under which a config reads a `leaf`: a vector's components, members, columns, or itself."""
    parent = re.sub(r"\.(fCoordinates\.\w+|fP\.f[XYZ]|fE)$", "", leaf)
    try:
        if components := [
            name for own in ("pt", "eta", "phi", "mass") if (name := f"{parent}.{own}") in tree
        ]:
            return components
        example = tree.raw(leaf, 0, 0)
    except Exception:  # uproot has many ways to say that it cannot interpret a class
        return [leaf]
    inner = getattr(example.type.content, "content", None)
    if isinstance(inner, ak.types.RegularType) and inner.size <= MOST_COLUMNS:
        return [f"{leaf}[:, {column}]" for column in range(inner.size)]
    return [f"{leaf}.{field}" for field in example.fields if field.isidentifier()] or [leaf]


def _prefix(name: str) -> str:
    """Up to the first dot or colon, or else up to the first underscore."""
    match = re.match(r"[^.:\[]+[.:\[]|[^_]+_", name.replace("_p4.", "_", 1))
    return match[0] if match else ""


def _counted(tree: Tree, name: str) -> Counter | None:
    """How often each value of a branch comes; None as soon as they are many, or not whole."""
    counts: Counter = Counter()
    for start, stop in chain([(0, min(tree.entries, ENTRIES_SURVEYED))], tree.blocks([name])):
        values, times = np.unique(flat(tree.read(name, start, stop)), return_counts=True)
        counts = counts if start else Counter()
        if values.dtype.kind == "f" and not (np.isfinite(values) & (values == np.floor(values))).all():
            return None
        counts.update(
            dict(
                zip((values if values.dtype.kind == "U" else values.astype(int)).tolist(), times, strict=True)
            )
        )
        if len(counts) > MOST_LABEL_VALUES:
            return None
        if stop >= ENTRIES_COUNTED:
            break
    return counts


def _labels(tree: Tree, scalars: list[str], collections: list[Collection]) -> list[Label]:
    """The branches that have a few whole values, and are neither a count nor an id; likeliest first."""
    owners: dict[str, Collection | None] = dict.fromkeys(scalars)
    owners |= {name: part for part in collections if part.depth == 1 for name in part.values}
    found = []
    prefixes = {part.prefix for part in collections}
    for name, owner in owners.items():
        score = max((points for hint, points in _LABEL_HINTS if hint.search(name.lower())), default=0)
        counts_another = name[0] == "n" and (name[1:] in tree or f"{name[1:]}_" in prefixes)
        if counts_another or re.match(r"n[A-Z_]|.*(_size|fBits|fUniqueID)$", name) or id_rank(name):
            continue
        if not (score or (owner is None and tree.type_of(name).dtype.kind in "iuU")):
            continue
        if (counts := _counted(tree, name)) and len(counts) > 1:
            bonus = 1 if score and "tau" in name.lower() else 0
            values = sorted(counts)
            found.append(
                Label(name, owner, np.array(values), np.array([counts[own] for own in values]), score + bonus)
            )
    return sorted(found, key=lambda label: -label.score)


def id_rank(name: str) -> int:
    """1 if the branch `name` is a run number's, 2 a luminosity block's, 3 an event number's; otherwise 0."""
    plain = re.sub(r"^(eventheader|eventinfoauxdyn|\w+\.(?=run|ev|lumi))|[^a-z0-9]", "", name.lower())
    patterns = (r"run(number|id)?", r"lumi(nosity)?(block)?", r"(event|evt)(number|id|no)?")
    return next((rank for rank, pattern in enumerate(patterns, 1) if re.fullmatch(pattern, plain)), 0)
