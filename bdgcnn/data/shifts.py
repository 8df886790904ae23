"""Changing stored values as they are read, to stand for a detector that differs from the simulation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from bdgcnn.config.shifts import STRENGTH, ShiftSection
from bdgcnn.data.layout import Table
from bdgcnn.errors import InputError, suggestion
from bdgcnn.expressions import Name, Scope, Value, needs, truth
from bdgcnn.expressions.root import entry_reduction
from bdgcnn.hashing import uniform
from bdgcnn.io.derived import COMPONENTS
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


def check_reaches(name: str, shift: ShiftSection, used: list[Name]) -> None:
    """Raise InputError unless the inputs and cuts read each branch that the `shift` of that `name` sets.

    `used` is what they read. A shift that missed them would pass for robustness.
    """
    for branch in shift.set:
        if any(own == branch and position is not None for own, position in used):
            raise InputError(f"{name}.set: {branch!r} cannot be shifted, since the config picks one element.")
        if Name(branch) not in used:
            hint = suggestion(branch, [own for own, _ in used])
            raise InputError(f"{name}.set: no input or cut reads a branch called {branch!r}.{hint}")


def check_reaches_derived(
    name: str, shift: ShiftSection, used: list[Name], tree: Tree, of_points: Sequence[str]
) -> None:
    """Raise InputError if the `shift` of that `name` should change one of the `used` branches, and would not.

    Those that `tree` derives see what is stored. `of_points` are the branches that `keep` thins.
    """
    changed = {*shift.set, *(of_points if shift.keep else ())}
    changed |= {part for own in changed if own in tree.merged for part in tree.merged[own].parts}
    shifted = [own.rpartition(".") for own in shift.set]
    for own, _ in used:
        if (reduction := entry_reduction(own)) and changed & {
            read for read, _ in needs(reduction[1:], {})[1]
        }:
            raise InputError(
                f"{name}: {own} reads what is stored, and so would not be shifted. Write "
                f"{reduction[0]}({reduction[1]})."
            )
        vector, _, component = own.rpartition(".")
        if component in COMPONENTS and own not in shift.set:
            for parent, _, other in shifted:
                is_derived = not (tree.is_stored(own) and tree.is_stored(f"{parent}.{other}"))
                if (
                    vector
                    and parent == vector
                    and other in COMPONENTS
                    and is_derived
                    and not {other, component} < POLAR
                ):
                    raise InputError(
                        f"{name}.set shifts {vector}.{other}, and {own} would not follow. Set that too."
                    )


@dataclass(frozen=True)
class Shifted:
    """One declared shift at one strength.

    Attributes:
        name: its key under `systematics` or `stress.shifts`.
        shift: its spec, which says what branches to set and what points to keep.
        strength: the value of `strength` in its expressions: one number, or [rows].
    """

    name: str
    shift: ShiftSection
    strength: float | np.ndarray

    def apply(self, table: Table) -> None:
        """Drop points from `table` and replace its values. Every expression sees the values from before."""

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

    def event_weights(self, scope: Scope) -> np.ndarray:
        """[rows]: the weights of the rows of `scope`, for a shift of the weight at a strength of ±1."""
        assert self.shift.weight
        text = self.shift.weight.up if self.strength > 0 else self.shift.weight.down
        return scope.per_row(str(text), f"{self.name}.weight")


def drawn_from_priors(shifts: Shifts, event_hashes: np.ndarray, version: int) -> list[Shifted]:
    """All the `shifts`, each with a random strength for each row.

    The strengths follow from `event_hashes[rows]` and the number `version` alone.
    """
    drawn = []
    for position, (name, shift) in enumerate(shifts.items()):
        nuisances = ndtri(uniform(event_hashes, FIRST_SEED + version * len(shifts) + position))
        sized = np.abs(nuisances) if shift.one_sided else nuisances
        drawn.append(Shifted(name, shift, shift.strength(1) * sized))
    return drawn
