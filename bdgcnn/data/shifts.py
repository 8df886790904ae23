"""Changing stored values as they are read, to stand for a detector that differs from the simulation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from bdgcnn.config.shifts import STRENGTH, ShiftSection
from bdgcnn.data.layout import Layout, Table, is_per_tau
from bdgcnn.data.shifted_entries import BranchGraph, ShiftedEntries
from bdgcnn.errors import InputError, suggestion
from bdgcnn.expressions import Name, Scope, Value, needs, parse, truth
from bdgcnn.expressions.functions import REDUCTIONS
from bdgcnn.hashing import uniform
from bdgcnn.io.derived import COMPONENTS
from bdgcnn.io.jagged import starts_of
from bdgcnn.io.trees import Tree

Shifts = Mapping[str, ShiftSection]
# Far from the seeds of the other numbers that follow from an event's hash.
FIRST_SEED = 2**40
#: Components of a vector that do not depend on each other.
POLAR = {"pt", "eta", "phi", "mass"}


def branches_of(shift: ShiftSection) -> list[Name]:
    """The branches that `set` and `keep` of a `shift` read."""
    return [name for name in needs(shift.expressions, {})[1] if name != STRENGTH]


def weights_of(shift: ShiftSection) -> list[str]:
    """The expressions that a `shift` has in place of `data.weight`."""
    return [text for text in (shift.weight.up, shift.weight.down) if text] if shift.weight else []


def needs_taus(shift: ShiftSection, tree: Tree, patterns: Sequence[str]) -> bool:
    """Whether a `shift` can be worked out only once the points of `tree` are sorted into taus.

    That is so if it reduces over a tau's points, or lets a tau's value decide about its points. `patterns` is
    `data.objects`.
    """

    def levels_in(text: str) -> set[str]:
        reduces = any(step in REDUCTIONS for step in parse(text).steps)
        names = [name for name in parse(text).names if name != STRENGTH]
        return {"tau", "point"} if reduces else levels_of(names)

    def levels_of(names: list[Name]) -> set[str]:
        levels: set[str] = set()
        for name, position in names:
            depth = tree.type_of(name).depth - (position is not None)
            is_of_tau = depth == 1 and (position is not None or is_per_tau(tree, patterns, name))
            levels |= {"tau" if is_of_tau else "point"} if depth else set()
        return levels

    if not patterns:
        return False
    of_keep = levels_in(shift.keep) | {"point"} if shift.keep else set()
    of_set = [levels_in(text) | levels_of([Name(branch)]) for branch, text in shift.set.items()]
    return {"tau", "point"} in (of_keep, *of_set)


def _check_reaches(name: str, shift: ShiftSection, used: Sequence[Name], graph: BranchGraph) -> None:
    """Raise InputError unless the inputs and cuts read each branch that the `shift` of that `name` sets.

    `used` is what they read, and `graph` says what that is made of. A shift that missed them would pass for
    robustness.
    """
    read = set().union(*(graph.behind(branch) for branch, _ in used))
    for branch in shift.set:
        if not graph.changed_with(branch) & read:
            hint = suggestion(branch, read)
            raise InputError(f"{name}.set: no input or cut reads a branch called {branch!r}.{hint}")


def _check_all_follow(name: str, shift: ShiftSection, used: Sequence[Name], graph: BranchGraph) -> None:
    """Raise InputError if the `shift` of that `name` sets a derived branch, and not all that share its parts.

    Those are looked for in `graph`, behind the branches that are `used`.
    """
    read = set().union(*(graph.behind(branch) for branch, _ in used)).intersection(graph.names)
    for branch in shift.set:
        recipe = graph.recipes.get(branch)
        if recipe and recipe.kind == "indexed":
            raise InputError(f"{name}.set: shift {recipe.parts[0]} itself, and {branch} follows.")
        vector, _, component = branch.rpartition(".")
        if not (recipe and recipe.kind == "aligned" and component in COMPONENTS):
            continue
        directly = {other for other, _ in used} | {
            part for other in read if other in graph.recipes and graph.recipes[other].kind != "aligned"
            for part in graph.parts_of(other)
        }  # fmt: skip
        for other in sorted(directly - shift.set.keys()):
            parent, _, other_component = other.rpartition(".")
            is_related = other in graph.behind(branch) or (parent == vector and other_component in COMPONENTS)
            if is_related and not {component, other_component} < POLAR:
                raise InputError(f"{name}.set shifts {branch}, and {other} would not follow. Set that too.")


def _check_reaches_by_tau(name: str, shift: ShiftSection, used: Sequence[Name], graph: BranchGraph) -> None:
    """Raise InputError if the `shift` of that `name`, which `needs_taus`, would miss one of the `used` names.

    It changes each tau's values and not the entry's lists, of which `graph` makes the derived branches.
    """
    changed = set().union(*map(graph.changed_with, shift.set))
    thinned = graph.collection_of(graph.points[0]) if shift.keep else set()
    for branch, position in used:
        if position is None and branch in shift.set:
            continue
        reads_lists = position is not None or branch not in graph.points
        if graph.behind(branch) & (changed | thinned if reads_lists else changed):
            shown = branch if position is None else f"{branch}[{position}]"
            raise InputError(
                f"{name} is worked out for each tau, so {shown}, which reads the entry's whole list, "
                "would not follow. Use sum, max or the like there; or, in the shift, take a tau's value as "
                "x[index] and use no reduction."
            )


@dataclass(frozen=True)
class Shifted:
    """One declared shift at one strength.

    Attributes:
        name: its key under `systematics` or `stress.shifts`.
        shift: its spec, which says what branches to set and what points to keep.
        strength: the value of `strength` in its expressions: one number, or [rows] with one for each entry.
    """

    name: str
    shift: ShiftSection
    strength: float | np.ndarray

    def apply(self, table: Table) -> None:
        """Drop points from `table` and replace its values, for a shift that `needs_taus`."""

        def look_up(name: Name) -> Value:
            return Value(np.asarray(self.strength), False) if name == STRENGTH else table.branch(name)

        if self.shift.keep:
            table.keep_points(truth(Scope(table.sizes, look_up).per_point(self.shift.keep)))
        scope = Scope(table.sizes, look_up)
        changed = {}
        for branch, text in self.shift.set.items():
            per_point = table.branch(Name(branch)).per_point
            values = scope.per_point(text) if per_point else scope.per_row(text, f"{self.name}.set")
            changed[Name(branch)] = Value(values, per_point)
        table.replaced |= changed

    @property
    def weight(self) -> str:
        """What stands in for `data.weight`, for a shift of the weight at a strength of ±1."""
        assert self.shift.weight
        return str(self.shift.weight.up if self.strength > 0 else self.shift.weight.down)


@dataclass(frozen=True)
class Shifter:
    """Puts the entries of one tree under shifts.

    Attributes:
        graph, layout: the tree's branches, and how they make rows.
        by_tau: the shifts that `needs_taus`. The others change the entries' own lists.
    """

    graph: BranchGraph
    layout: Layout
    by_tau: Shifts

    def check(self, shifts: Shifts, deciding: Sequence[Name], observed: Sequence[Name]) -> None:
        """Raise InputError unless each of the `shifts` reaches all that it should.

        `deciding` is what the inputs and the cuts read, and `observed` what the observers do.
        """
        for name, shift in shifts.items():
            _check_reaches(name, shift, deciding, self.graph)
            _check_all_follow(name, shift, [*deciding, *observed], self.graph)
            if name in self.by_tau:
                _check_reaches_by_tau(name, shift, [*deciding, *observed], self.graph)

    def table_under(self, shifts: Sequence[Shifted], stored: Table) -> Table:
        """The entries of the table `stored`, under all those `shifts` of the inputs."""
        entries = ShiftedEntries(self.graph, stored.arrays)
        has_rows = stored.rows_per_entry > 0
        for shifted in shifts:
            if shifted.name not in self.by_tau:
                of_rows = np.broadcast_to(shifted.strength, stored.sizes.shape)
                strength = np.zeros(len(has_rows))
                strength[has_rows] = of_rows[starts_of(stored.rows_per_entry)[has_rows]]
                entries.apply(shifted.name, shifted.shift, strength)
        table = Table(self.layout, entries.arrays, stored.first_entry)
        for shifted in shifts:
            if shifted.name in self.by_tau:
                shifted.apply(table)
        return table


def drawn_from_priors(shifts: Shifts, split_hashes: np.ndarray, version: int) -> list[Shifted]:
    """All the `shifts`, each with a random strength for each row.

    The strengths follow from `split_hashes[rows]` and the number `version` alone.
    """
    drawn = []
    for position, (name, shift) in enumerate(shifts.items()):
        nuisances = ndtri(uniform(split_hashes, FIRST_SEED + version * len(shifts) + position))
        sized = np.abs(nuisances) if shift.one_sided else nuisances
        drawn.append(Shifted(name, shift, shift.strength(1) * sized))
    return drawn
