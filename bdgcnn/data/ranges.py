"""Noticing a file whose inputs are unlike the training's: in other units, unfilled, or otherwise far off."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bdgcnn.data.sample import Sample
from bdgcnn.data.scaling import Scaling
from bdgcnn.io.sources import Source

# An input is far off if this share of its values is out of place.
FAR_SHARE = 0.2
# Fewer rows of a file cannot tell its distribution; more, at a time, are not needed.
FEWEST_ROWS, MOST_ROWS = 20, 500
# An input is stuck if it has one value, where any channel would have shown this many others.
EXPECTED_OTHER_VALUES = 10
EDGE_SHARES = np.linspace(0, 1, 11).clip(0.001, 0.999)


def _columns(sample: Sample) -> list[np.ndarray]:
    """The values of each input: the point columns, then the event features."""
    return [*sample.points.T, *sample.rows["event_features"].T]


def _limits(scalings: Sequence[Scaling], name: str) -> np.ndarray:
    return np.concatenate([getattr(scaling, name) for scaling in scalings])


def _histograms(sample: Sample, edges: np.ndarray) -> np.ndarray:
    """[inputs, bins]: each input's counts between its `edges[inputs, bins − 1]`."""
    bins = (np.searchsorted(own, column) for own, column in zip(edges, _columns(sample), strict=True))
    return np.array([np.bincount(found, minlength=edges.shape[1] + 1) for found in bins])


def _edges(column: np.ndarray) -> np.ndarray:
    """Bin edges on both sides of some quantiles, halfway to the next value, so no spike sits on an edge."""
    distinct = np.unique(column).astype(np.float64)
    at = np.searchsorted(distinct, np.quantile(column, EDGE_SHARES, method="nearest"))
    padded = np.concatenate([[-np.inf], distinct, [np.inf]])
    halfway = (padded[1:] + padded[:-1]) / 2
    return np.sort(halfway[np.concatenate([at, at + 1])])


@dataclass(frozen=True)
class Distributions:
    """Each input's histogram in each channel of the training events.

    A file may hold any mix of channels, or one alone, so it is odd only if it is unlike every mix.

    Attributes:
        edges: [inputs, bins − 1]. The first and last bins are open.
        shares: [channels, inputs, bins], which add up to 1 over the bins.
    """

    edges: np.ndarray
    shares: np.ndarray

    @classmethod
    def fit(cls, by_channel: Sequence[Sample]) -> "Distributions":
        """Fill the histograms from `by_channel`, which has some training events of each channel."""
        inputs = zip(*map(_columns, by_channel), strict=True)
        edges = np.array([_edges(np.concatenate(columns)) for columns in inputs])
        counts = np.array([_histograms(sample, edges) for sample in by_channel])
        return cls(edges, counts / counts.sum(axis=2, keepdims=True))

    def misplaced(self, at: int, counts: np.ndarray) -> float:
        """The share of the input at position `at` that no mix of channels explains, given `counts[bins]`.

        With cumulative shares F for the counts and F_c for each channel, it is the largest of F − max F_c and
        min F_c − F over the bins: a Kolmogorov–Smirnov distance to the band between the channels.
        """
        known = self.shares[:, at].cumsum(axis=1)
        seen = counts.cumsum() / counts.sum()
        return float(np.maximum(seen - known.max(axis=0), known.min(axis=0) - seen).max())

    def least_chance_of_another(self, at: int, value: float) -> float:
        """The share of the input at position `at` outside the bin of `value`, in the channel with least."""
        return float(1 - self.shares[:, at, np.searchsorted(self.edges[at], value)].max())


class InputCheck:
    """Holds each file's inputs against the training's.

    Args:
        names: of the point columns and the event features.
        scalings: of those two kinds, with the training range.
        distributions: None for a run that stored none.
        sources: the files that the rows' `source` counts.
    """

    def __init__(
        self,
        names: Sequence[str],
        scalings: Sequence[Scaling],
        distributions: Distributions | None,
        sources: Sequence[Source],
    ) -> None:
        self._names = names
        self._distributions = distributions
        self._sources = sources
        self._low, self._high = _limits(scalings, "low"), _limits(scalings, "high")
        shape = (len(sources), len(names))
        self._rows = np.zeros(len(sources), int)
        # [files, inputs]: how many values were seen, and how many lay outside the training range.
        self._values, self._outside = np.zeros((2, *shape), int)
        self._least, self._most = np.full(shape, np.inf), np.full(shape, -np.inf)
        self._counts = np.zeros((*shape, 2 * len(EDGE_SHARES) + 1), int)

    def add(self, sample: Sample, chosen: np.ndarray) -> None:
        """Take in the rows of `sample` at the positions `chosen`, which must be scored ones."""
        for source in np.unique(sample.rows["source"][chosen]):
            own = chosen[sample.rows["source"][chosen] == source]
            # Once a file is well known, a few rows of each part of it will do.
            most = MOST_ROWS if self._rows[source] < 10 * MOST_ROWS else MOST_ROWS // 10
            part = sample.take(own[:: math.ceil(len(own) / most)])
            self._rows[source] += len(part)
            for at, column in enumerate(_columns(part)):
                self._values[source, at] += len(column)
                self._outside[source, at] += ((column < self._low[at]) | (column > self._high[at])).sum()
                self._least[source, at] = min(self._least[source, at], column.min())
                self._most[source, at] = max(self._most[source, at], column.max())
            if self._distributions:
                self._counts[source] += _histograms(part, self._distributions.edges)

    def warnings(self) -> list[str]:
        """A message for each file and input that is odd."""
        found = []
        for source, at in np.argwhere(self._values > 0).tolist():
            if complaint := self._complaint(source, at):
                found.append(f"{self._sources[source]}: {complaint}")
        return list(dict.fromkeys(found))

    def _complaint(self, source: int, at: int) -> str | None:
        name = self._names[at]
        rows = self._rows[source]
        outside = self._outside[source, at] / self._values[source, at]
        if outside > FAR_SHARE:
            return (
                f"{outside:.0%} of the values of {name!r} lie outside its training range, "
                f"{self._low[at]:.4g} to {self._high[at]:.4g}. Check its units."
            )
        if rows < FEWEST_ROWS:
            return None
        if self._least[source, at] == self._most[source, at] and self._should_vary(source, at):
            return (
                f"{name!r} is always {self._least[source, at]:.4g}, unlike in training. Check that its "
                "branches are filled, unless your cut does this."
            )
        if not self._distributions:
            return None
        misplaced = self._distributions.misplaced(at, self._counts[source, at])
        # The second term is what chance allows: the Kolmogorov–Smirnov limit at 1%.
        if misplaced > FAR_SHARE + 1.63 / math.sqrt(rows):
            return (
                f"{name!r} is distributed unlike any mix of the training's channels, with {misplaced:.0%} of "
                "its values out of place. Check its units and its branches, unless your cut does this."
            )
        return None

    def _should_vary(self, source: int, at: int) -> bool:
        if not self._distributions:
            return bool(self._low[at] < self._high[at])
        chance = self._distributions.least_chance_of_another(at, self._least[source, at])
        return bool(chance * self._rows[source] > EXPECTED_OTHER_VALUES)


def odd_files_out(sample: Sample, names: Sequence[str], sources: Sequence[Source]) -> Iterator[str]:
    """Warn of each training file in which an input's median lies outside its range in the other files.

    A file in other units widens the training range itself, so `InputCheck` would miss it.

    Args:
        sample: the rows of all the files, in the files' order.
        names: of the point columns and the event features.
        sources: the files that the rows' `source` counts.
    """
    fits = {}
    edges = np.searchsorted(sample.rows["source"], np.arange(len(sources) + 1))
    for source, (start, stop) in zip(sources, pairwise(edges), strict=True):
        if stop - start >= FEWEST_ROWS:
            part = sample.take(np.arange(start, stop, 1 + (stop - start) // MOST_ROWS))
            scalings = Scaling.fit(part.points), Scaling.fit(part.rows["event_features"])
            fits[source] = [_limits(scalings, name) for name in ("low", "centre", "high")]
    if len(fits) < 2:
        return
    table = np.array(list(fits.values()))  # [files, low or centre or high, inputs]
    for index, source in enumerate(fits):
        low, _, high = np.median(np.delete(table, index, axis=0), axis=0)
        centre = table[index, 1]
        for at in np.flatnonzero((centre < low) | (centre > high)).tolist():
            yield (
                f"{source}: the median of {names[at]!r}, {centre[at]:.4g}, lies outside its range in the "
                f"other files, {low[at]:.4g} to {high[at]:.4g}. Check its units."
            )
