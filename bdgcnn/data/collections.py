"""Which lists of a tree belong together. Equal lengths are no proof: a table of links has them too."""

import re
from collections import defaultdict
from collections.abc import Sequence

import awkward as ak
import numpy as np
from scipy.special import gammaln

from bdgcnn.data.names import words
from bdgcnn.errors import InputError
from bdgcnn.io.jagged import flat, have_equal_lengths, ranges, values_per_entry
from bdgcnn.io.trees import Tree

ENTRIES_LOOKED_AT, ENOUGH_FILLED_ENTRIES = 1000, 30
# The logarithm of the number of orders that a branch's lists must allow, before its being one is no accident.
LEAST_LOG_ORDERS = 20
_OF_AN_INDEX, _OF_A_RANK = {"idx", "index", "indices"}, {"rank", "order", "sort", "sorted"}


def prefix_of(name: str) -> str:
    """The part of a branch's `name` that names its collection: "Jet" for both Jet_pt and Jet.pt."""
    parts = re.split(r"[._/]", name, maxsplit=1)
    return parts[0] if len(parts) > 1 else ""


def filled_entries(tree: Tree, name: str) -> tuple[int, int]:
    """The first range of entries of `tree` in which the branch `name` has enough values to judge by."""
    best, most = (0, 0), 0
    for start in range(0, min(tree.entries, 50 * ENTRIES_LOOKED_AT), ENTRIES_LOOKED_AT):
        entries = start, min(start + ENTRIES_LOOKED_AT, tree.entries)
        filled = np.count_nonzero(values_per_entry(tree.read_unmerged(name, *entries)))
        if filled > most:
            best, most = entries, int(filled)
        if most >= ENOUGH_FILLED_ENTRIES:
            break
    return best


def are_one_collection(tree: Tree, first: str, second: str) -> bool:
    """Whether the lists `first` and `second` of `tree` are equally long, and not by accident."""
    arrays = [tree.read_unmerged(name, *filled_entries(tree, first)) for name in (first, second)]
    if not have_equal_lengths(*arrays):
        return False
    lengths = values_per_entry(arrays[0])
    is_telling = np.count_nonzero(lengths) >= ENOUGH_FILLED_ENTRIES and lengths.min() < lengths.max()
    shorter, longer = sorted((re.split(r"[._/]", name)[:-1] for name in (first, second)), key=len)
    are_named_alike = longer[: len(shorter)] == shorter and bool(shorter) == bool(longer)
    return is_telling or are_named_alike


def check_line_up(tree: Tree, names: Sequence[str], index: str | None) -> None:
    """Raise InputError if the lists `names` of a `tree` are of two collections that an index links.

    If they go with a `points.index`, only the collection of that `index` can be the table of links.
    """
    by_prefix: dict[str, list[str]] = defaultdict(list)
    for name in names:
        recipe = tree.recipe_of(name)
        while recipe and recipe.kind == "indexed":
            name = recipe.parts[1]
            recipe = tree.recipe_of(name)
        if name not in tree.merged and not (recipe and recipe.kind == "formula"):
            by_prefix[prefix_of(name)].append(name)
    for prefix, linking in by_prefix.items():
        others = [name for other, group in by_prefix.items() if other != prefix for name in group]
        if not (prefix and others) or (index and index not in linking):
            continue
        if link := _link_beside(tree, linking[0], plain=[name for name in names if name in tree.leaves]):
            raise InputError(
                f"{tree.source}: {linking[0]!r} and {others[0]!r} are of two collections. Their lists may be "
                f"equally long, but {link!r} says that they are in another order. Take the values as "
                f"x[index], as in {others[0]}[{link}]."
            )


def _link_beside(tree: Tree, name: str, plain: Sequence[str]) -> str | None:
    """A branch beside `name` that reorders another collection. None of those read as `plain` numbers."""
    siblings = [other for other in tree.leaves if prefix_of(other) == prefix_of(name) and other not in plain]
    entries = None
    for sibling in siblings:
        try:
            held = tree.type_of(sibling)
        except InputError:  # it holds objects
            continue
        if held.depth == 1 and held.dtype.kind in "iuf" and not _OF_A_RANK & {*words(sibling)}:
            entries = entries or filled_entries(tree, name)
            is_named_so = bool(_OF_AN_INDEX & {*words(sibling)})
            if _reorders(tree.read_unmerged(sibling, *entries), is_named_so):
                return sibling
    return None


def _reorders(array: ak.Array, is_named_as_an_index: bool) -> bool:
    """Whether each list holds each of its own positions once, and not always in their order."""
    lengths = values_per_entry(array)
    positions = ranges(np.zeros_like(lengths), lengths)
    if np.array_equal(flat(array), positions) or not np.array_equal(flat(ak.sort(array)), positions):
        return False
    return is_named_as_an_index or bool(gammaln(lengths + 1).sum() > LEAST_LOG_ORDERS)
