"""Noticing a file whose inputs are in other units."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from bdgcnn.data.sample import Sample
from bdgcnn.data.scaling import Scaling
from bdgcnn.data.sources import Source

FAR_SHARE = 0.2
# Fewer rows of a file cannot tell its range; more are not needed.
FEWEST_ROWS, MOST_ROWS = 20, 500


def _limits(scalings: Sequence[Scaling], name: str) -> np.ndarray:
    return np.concatenate([getattr(scaling, name) for scaling in scalings])


class RangeCheck:
    """Counts the values outside the training range, for each file, point column and event feature."""

    def __init__(self, names: Sequence[str], scalings: Sequence[Scaling], sources: Sequence[Source]) -> None:
        self.names, self.scalings, self.sources = names, scalings, sources
        self.outside, self.seen = np.zeros((2, len(sources), len(names)), int)

    def add(self, sample: Sample) -> None:
        for source in np.unique(sample.rows["source"]):
            own = sample.take(np.flatnonzero((sample.rows["source"] == source) & sample.is_scored))
            tables = (own.points, own.rows["event_features"])
            beyond = [
                ((x < fit.low) | (x > fit.high)).sum(axis=0)
                for x, fit in zip(tables, self.scalings, strict=True)
            ]
            self.outside[source] += np.concatenate(beyond)
            self.seen[source] += np.repeat(
                [len(table) for table in tables], [table.shape[1] for table in tables]
            )

    def warnings(self) -> list[str]:
        low, high = _limits(self.scalings, "low"), _limits(self.scalings, "high")
        found = (
            f"{self.sources[source]}: {self.outside[source, at] / self.seen[source, at]:.0%} of the "
            f"values of {self.names[at]!r} lie outside its training range, {low[at]:.4g} to {high[at]:.4g}. "
            "Check its units."
            for source, at in np.argwhere(self.outside > FAR_SHARE * self.seen).tolist()
        )
        return list(dict.fromkeys(found))


def odd_files_out(sample: Sample, names: Sequence[str], sources: Sequence[Source]) -> Iterator[str]:
    """A training file in other units widens the training range itself, so it is held against the others."""
    fits = {}
    edges = np.searchsorted(sample.rows["source"], np.arange(len(sources) + 1))
    for source, (start, stop) in zip(sources, pairwise(edges), strict=True):
        if stop - start >= FEWEST_ROWS:
            part = sample.take(np.arange(start, stop, 1 + (stop - start) // MOST_ROWS))
            scalings = Scaling.fit(part.points), Scaling.fit(part.rows["event_features"])
            fits[source] = [_limits(scalings, name) for name in ("low", "centre", "high")]
    table = np.array(list(fits.values()))
    for index, source in enumerate(fits if len(fits) > 1 else ()):
        (low, _, high), centre = np.median(np.delete(table, index, axis=0), axis=0), table[index, 1]
        for at in np.flatnonzero((centre < low) | (centre > high)).tolist():
            yield (
                f"{source}: the median of {names[at]!r}, {centre[at]:.4g}, lies outside its range in the "
                f"other files, {low[at]:.4g} to {high[at]:.4g}. Check its units."
            )
