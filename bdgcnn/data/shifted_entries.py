"""Shifting the branches of some entries, so that everything which is made of them follows."""

import re
from collections.abc import Iterable, Mapping

import awkward as ak
import numpy as np

from bdgcnn.config.shifts import STRENGTH, ShiftSection
from bdgcnn.data.collections import are_one_collection
from bdgcnn.data.layout import Layout
from bdgcnn.errors import InputError
from bdgcnn.expressions import Name, Value, parse, truth
from bdgcnn.io.derived import Recipe
from bdgcnn.io.entries import EntryScope
from bdgcnn.io.jagged import flat, gathered, have_equal_lengths, starts_of, values_per_entry, with_values
from bdgcnn.io.trees import Tree

Collections = Mapping[str, Mapping[str, float | str]]
#: Follows the name of a stored branch that a column of `points.collections` hides.
HIDDEN = " (as stored)"


class BranchGraph:
    """The branches `names` of a `tree`, with all that they are made of.

    Args:
        layout: says which of the `names` have a value for each point, and which for each tau.
        collections: the config's `points.collections`.

    Attributes:
        points: the branches with a value for each point.
        names: all the branches, each after its parts.
        recipes: of those that are made of others.
        columns: for each of the `collections`, the branch behind each of its columns.
    """

    def __init__(self, tree: Tree, names: Iterable[str], layout: Layout, collections: Collections) -> None:
        self.tree, self.points, self._of_taus = tree, layout.points, set(layout.objects)
        self.names: list[str] = []
        self.recipes: dict[str, Recipe] = {}
        for name in names:
            self._add(name)
        is_merged = any(name in tree.merged for name in self.names)
        self.columns = {
            collection: {column: self._key(part) for column, part in parts.items() if isinstance(part, str)}
            for collection, parts in (collections.items() if is_merged else ())
        }
        for collection in self.columns:
            self._add(collection)
        self._collections: dict[str, set[str]] = {}

    def _key(self, part: str) -> str:
        return part + HIDDEN if part in self.tree.merged else part

    def _add(self, name: str) -> None:
        if name in self.names:
            return
        recipe = None if name.endswith(HIDDEN) else self.tree.recipe_of(name)
        if recipe and recipe.kind != "member":
            self.recipes[name] = Recipe([*map(self._key, recipe.parts)], recipe.make, recipe.kind)
            for part in self.recipes[name].parts:
                self._add(part)
        self.names.append(name)

    def read(self, name: str, start: int, stop: int) -> ak.Array:
        """One of its branches, by its `name`, from entry `start` up to `stop`."""
        if name.endswith(HIDDEN):
            return self.tree.read_unmerged(name.removesuffix(HIDDEN), start, stop)
        return self.tree.read(name, start, stop)

    def parts_of(self, name: str) -> list[str]:
        """The branches whose values enter those of `name` directly."""
        recipe = self.recipes.get(name)
        if recipe and recipe.kind == "merged":
            return [columns[name] for columns in self.columns.values() if name in columns]
        return list(recipe.parts) if recipe else []

    def behind(self, name: str) -> set[str]:
        """The branch `name`, and all those whose values enter it."""
        return {name}.union(*map(self.behind, self.parts_of(name)))

    def changed_with(self, name: str) -> set[str]:
        """The branch `name`, and those that are the same values under other names."""
        recipe = self.recipes.get(name)
        parts = self.parts_of(name) if recipe and recipe.kind in ("alias", "merged") else []
        return {name}.union(*map(self.changed_with, parts))

    def _is_list(self, name: str) -> bool:
        return self.read(name, 0, 0).ndim > 1

    def collection_of(self, name: str) -> set[str]:
        """The lists that lose an element whenever the list `name` does."""
        if name not in self._collections:
            groups = self._known_groups()
            found = next(group for group in groups if name in group)
            for group in groups:
                if group is not found and self._belong_together(found, group):
                    found = found | group
            self._collections[name] = found
        return self._collections[name]

    def _known_groups(self) -> list[set[str]]:
        """The lists in groups that the config itself uses side by side."""
        together = [set(self.points), {name for name in self.names if name in self.tree.merged}]
        together += [set(columns.values()) for columns in self.columns.values()]
        for name, recipe in self.recipes.items():
            if recipe.kind in ("alias", "aligned", "indexed"):
                together.append({name, *(recipe.parts[1:] if recipe.kind == "indexed" else recipe.parts)})
        lists = [name for name in self.names if self._is_list(name)]
        groups = [{name} for name in lists]
        for members in together:
            if touched := [group for group in groups if group & members]:
                groups = [group for group in groups if not group & members] + [set().union(*touched)]
        return groups

    def _belong_together(self, *groups: set[str]) -> bool:
        """Taus and points never do, nor two of `points.collections`, nor a table of links and its target."""
        of_columns = {part for columns in self.columns.values() for part in columns.values()}
        links = [recipe.parts for recipe in self.recipes.values() if recipe.kind == "indexed"]
        first, second = groups
        if second & self._of_taus or any(
            first & {*apart} and second & {*apart} for apart in (of_columns, *links)
        ):
            return False
        stored = [sorted(group - self.recipes.keys()) for group in groups]
        return all(stored) and are_one_collection(
            self.tree, *(names[0].removesuffix(HIDDEN) for names in stored)
        )


class ShiftedEntries:
    """Some entries under one shift after another. `arrays` has all the branches of their `graph`."""

    def __init__(self, graph: BranchGraph, arrays: Mapping[str, ak.Array]) -> None:
        self._graph = graph
        self.arrays = dict(arrays)

    def apply(self, name: str, shift: ShiftSection, strength: np.ndarray) -> None:
        """Drop elements and replace values, as the `shift` of that `name` asks at a `strength[entries]`."""

        def work_out(text: str, like: str) -> np.ndarray:
            names = [used for used in parse(text).names if used != STRENGTH]
            scope = EntryScope(self.arrays, [Name(like), *names], {STRENGTH: Value(strength, False)})
            return scope.per_point(text) if self.arrays[like].ndim > 1 else scope.per_row(text, f"{name}.set")

        if shift.keep:
            thinned = self._thinned_by(shift.keep)
            self._keep(thinned, truth(work_out(shift.keep, thinned)))
        # Every expression sees the values from before any of them is replaced.
        replaced = {branch: work_out(text, branch) for branch, text in shift.set.items()}
        changed: set[str] = set()
        for branch, values in replaced.items():
            self._set(branch, values)
            changed |= self._graph.changed_with(branch)
        self._follow(changed)

    def _thinned_by(self, keep: str) -> str:
        """A list of the collection that `keep` is about: the points, unless it reads another."""
        whole = [name for name, position in parse(keep).names if position is None and name != STRENGTH.name]
        return next((name for name in whole if self.arrays[name].ndim > 1), self._graph.points[0])

    def _is_of(self, collection: str) -> np.ndarray:
        """[merged points]: whether each comes from that one of `points.collections`."""
        return flat(self.arrays[collection]) == 1

    def _set(self, name: str, values: np.ndarray) -> None:
        self.arrays[name] = with_values(self.arrays[name], values)
        recipe = self._graph.recipes.get(name)
        if recipe and recipe.kind == "alias":
            self._set(recipe.parts[0], values)
        for collection, columns in self._graph.columns.items():
            if name in columns:
                self._set(columns[name], values[self._is_of(collection)])

    def _follow(self, changed: set[str]) -> None:
        """Make again whatever is made of the `changed` branches."""
        for name in self._graph.names:
            if name not in changed and changed.intersection(self._graph.parts_of(name)):
                recipe = self._graph.recipes[name]
                self.arrays[name] = recipe.make(*(self.arrays[part] for part in recipe.parts))
                changed = changed | {name}

    def _keep(self, name: str, passes: np.ndarray) -> None:
        """Drop the elements that fail `passes` from the collection of the list `name`."""
        masks = dict.fromkeys(self._graph.collection_of(name), with_values(self.arrays[name], passes))
        self._add_merged(masks)
        positions = self._follow_links(masks)
        self.arrays |= positions
        for mask in {id(mask): mask for mask in masks.values()}.values():
            self.arrays |= _thinned(
                {other: self.arrays[other] for other in masks if masks[other] is mask}, mask
            )
        # An indexed list that has lost elements of its own must still be looked up again.
        looked_up = {name for name, recipe in self._graph.recipes.items() if recipe.kind == "indexed"}
        self._follow({*masks, *positions} - looked_up)

    def _add_merged(self, masks: dict[str, ak.Array]) -> None:
        """Carry `masks` from the merged points to their collections, or from a collection to the points."""
        graph = self._graph
        for collection, columns in graph.columns.items():
            first, is_of = next(iter(columns.values())), self._is_of(collection)
            if collection in masks and first not in masks:
                mask = with_values(self.arrays[first], flat(masks[collection])[is_of])
                masks |= dict.fromkeys(graph.collection_of(first), mask)
            elif first in masks and collection not in masks:
                passes = ~is_of
                passes[is_of] = flat(masks[first])
                masks |= dict.fromkeys(
                    graph.collection_of(collection), with_values(self.arrays[collection], passes)
                )

    def _follow_links(self, masks: dict[str, ak.Array]) -> dict[str, ak.Array]:
        """The indices into the lists that `masks` thin, renumbered. A point goes with what it points to."""
        graph, renumbered = self._graph, {}
        for name, recipe in graph.recipes.items():
            source, index = recipe.parts[0], recipe.parts[-1]
            if recipe.kind != "indexed" or source not in masks:
                continue
            mask = masks[source]
            if name in graph.points and name not in masks:
                stays = gathered(ak.values_astype(mask, float), self.arrays[index]) != 0
                masks |= dict.fromkeys(graph.collection_of(name), stays)
            # In x[a[b]] and in x[a[0]], the positions are stored in a.
            while index in graph.recipes and (
                graph.recipes[index].kind == "indexed" or _is_one_element(index)
            ):
                index = graph.recipes[index].parts[0]
            if index in graph.recipes and graph.recipes[index].kind == "formula":
                if any(part.startswith("Length$(") for part in graph.behind(index)):
                    continue  # it counts the list, and so follows by itself
                raise InputError(
                    f"`keep` moves the elements of {source!r}, and the index of {name} cannot be renumbered, "
                    "since it is no plain branch. Write `keep` with that x[index] in place of x."
                )
            counts = values_per_entry(mask)
            kept_before = np.cumsum(flat(mask)) - flat(mask)
            starts = starts_of(np.asarray(ak.sum(mask, axis=1)))
            places = np.where(flat(mask), kept_before - np.repeat(starts, counts), -1)
            moved = gathered(with_values(mask, places), self.arrays[index])
            renumbered[index] = ak.nan_to_num(moved, nan=-1.0)
        return renumbered


def _is_one_element(name: str) -> bool:
    return re.fullmatch(r"\([\w.]+\[\d+\]\)", name) is not None


def _thinned(arrays: Mapping[str, ak.Array], mask: ak.Array) -> dict[str, ak.Array]:
    """The elements that pass the `mask`, in each of the `arrays` of one collection."""
    like, places = mask[mask], np.flatnonzero(flat(mask))
    thinned = {}
    for name, array in arrays.items():
        if array.ndim > mask.ndim:  # each element is a list of columns
            thinned[name] = ak.from_regular(array, axis=1)[mask]
        elif have_equal_lengths(array, mask):
            thinned[name] = with_values(like, flat(array).take(places))
        else:
            raise InputError(f"{name!r} must lose the points that `keep` drops, but has other lengths.")
    return thinned
