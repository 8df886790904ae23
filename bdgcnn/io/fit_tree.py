"""A second tree in each ntuple, with all that the fit of fractions needs. It has an entry for each row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import uproot

from bdgcnn.config.shifts import ShiftSection

FIT_TREE = "bdgcnn_fit"
#: The fields of a row that it stores, beside the row's split and its `FitRows`.
ROW_FIELDS = ("entry", "event_hash", "content_hash", "size", "status", "channel")
ROWS_AT_ONCE = 65_536
#: A systematic's name, and a value of its nuisance.
Knot = tuple[str, int]


def knots_of(systematics: Mapping[str, ShiftSection]) -> list[Knot]:
    """The knots of those `systematics` that act on the same events, and not through other files."""
    return [(name, knot) for name, shift in systematics.items() if not shift.files for knot in shift.knots]


class Seen(NamedTuple):
    """Some rows at one value of the systematics.

    Attributes:
        cells: [1 + draws, rows], the cell of the fit under the mean probabilities and under each draw; −1 for
            a row that is not scored.
        weights, observers: [rows] and [rows, observers].
    """

    cells: np.ndarray
    weights: np.ndarray
    observers: np.ndarray

    def take(self, chosen: np.ndarray) -> "Seen":
        """The rows that `chosen` selects."""
        return Seen(self.cells[:, chosen], self.weights[chosen], self.observers[chosen])

    @classmethod
    def joined(cls, parts: Sequence["Seen"]) -> "Seen":
        """The rows of all the `parts`, in turn."""
        cells, weights, observers = zip(*parts, strict=True)
        return cls(np.concatenate(cells, axis=1), np.concatenate(weights), np.concatenate(observers))


@dataclass(frozen=True)
class FitRows:
    """Some rows as they are stored (`nominal`), and at some knots (`varied`)."""

    nominal: Seen
    varied: dict[Knot, Seen]

    @property
    def everything(self) -> list[tuple[Knot | None, Seen]]:
        """The nominal rows, under the knot None, and then the varied ones."""
        return [(None, self.nominal), *self.varied.items()]

    def with_weights_times(self, factors: np.ndarray | float) -> "FitRows":
        """These rows with all their weights multiplied by the `factors[rows]`."""
        nominal, *varied = (seen._replace(weights=seen.weights * factors) for _, seen in self.everything)
        return FitRows(nominal, dict(zip(self.varied, varied, strict=True)))

    def columns(self, rows: np.ndarray, splits: np.ndarray, samples: np.ndarray) -> dict[str, np.ndarray]:
        """The branches of the tree, for these `rows`, which the run saw in those `splits` and `samples`."""
        columns = {name: rows[name].copy() for name in ROW_FIELDS}
        columns |= {"split": splits.astype(np.int8), "seen_in": samples.astype(np.int8)}
        for knot, seen in self.everything:
            suffix = _suffix(knot)
            columns |= {f"cells{suffix}": seen.cells.T.copy(), f"weight{suffix}": seen.weights}
            columns |= {f"observer_{at}{suffix}": own.copy() for at, own in enumerate(seen.observers.T)}
        return columns


def _suffix(knot: Knot | None) -> str:
    return "" if knot is None else f"__{knot[0]}_{'up' if knot[1] > 0 else 'down'}{abs(knot[1])}"


def read_fit_tree(
    path: Path, knots: Sequence[Knot], observers: Sequence[int]
) -> Iterator[tuple[dict[str, np.ndarray], FitRows]]:
    """The branches of the ntuple `path`, some rows at a time, and their `FitRows`.

    Those have the given `knots`, and the `observers` that were stored at those positions.
    """

    def seen(suffix: str) -> Seen:
        weights = columns[f"weight{suffix}"]
        values = np.array([columns[f"observer_{at}{suffix}"] for at in observers], np.float32)
        return Seen(
            columns[f"cells{suffix}"].reshape(len(weights), -1).T, weights, values.reshape(-1, len(weights)).T
        )

    with path.open("rb") as handle, uproot.open(handle, array_cache=None) as file:
        for columns in file[FIT_TREE].iterate(step_size=ROWS_AT_ONCE, library="np"):
            yield columns, FitRows(seen(""), {knot: seen(_suffix(knot)) for knot in knots})
