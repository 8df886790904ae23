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

Shifts = Mapping[str, ShiftSection]
# Far from the seeds of the other numbers that follow from an event's hash.
FIRST_SEED = 2**40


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


def check_reaches_sums(name: str, shift: ShiftSection, used: list[Name], of_points: Sequence[str]) -> None:
    """Raise InputError if the `shift` of that `name` changes what one of ROOT's sums among `used` reads.

    Those see the branches as they are stored. `of_points` are the branches that `keep` thins.
    """
    changed = {*shift.set, *(of_points if shift.keep else ())}
    for own, _ in used:
        if (reduction := entry_reduction(own)) and changed & {
            read for read, _ in needs(reduction[1:], {})[1]
        }:
            raise InputError(
                f"{name}: {own} reads what is stored, and so would not be shifted. Write "
                f"{reduction[0]}({reduction[1]})."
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
