"""Cutting the cells of a fit finer, by the values of some observers."""

from dataclasses import dataclass

import numpy as np

from bdgcnn.stats.templates import TIERS, Grid


@dataclass(frozen=True)
class Regions:
    """Ranges of one observer, whose spectrum is fitted, and slices of others, which constrain nuisances.

    Attributes:
        edges: of the ranges, or none. Events outside them, or with NaN, are in one last range.
        medians: [constraining observers, predicted channels]. Each observer halves each channel there.
    """

    edges: np.ndarray
    medians: np.ndarray

    @classmethod
    def fit(
        cls, edges: np.ndarray, cells: np.ndarray, observers: np.ndarray, weights: np.ndarray, predicted: int
    ) -> "Regions":
        """Find the medians in some simulated events.

        Args:
            edges: as the attribute.
            cells, weights: [events], as `templates.cells` gives them, and the weights to count them with.
            observers: [events, ·], as for `refine`.
            predicted: the number of channels that can be predicted.
        """
        constraining = observers.T[1:] if len(edges) else observers.T
        medians = np.zeros((len(constraining), predicted), np.float32)
        for at, channel in np.ndindex(medians.shape):
            own = (cells // TIERS == channel) & np.isfinite(constraining[at]) & (weights > 0)
            if own.any():
                values = constraining[at][own]
                median = np.quantile(values, 0.5, weights=weights[own], method="inverted_cdf")
                # A count can have its median at its largest value, and nothing would lie above that.
                medians[at, channel] = median if median < values.max() else np.nextafter(median, -np.inf)
        return cls(np.asarray(edges, np.float32), medians)

    @property
    def grid(self) -> Grid:
        """The numbering of the finer cells."""
        return Grid(max(1, len(self.edges)), self.medians.shape[1], 2 ** len(self.medians), TIERS)

    def refine(self, cells: np.ndarray, observers: np.ndarray) -> np.ndarray:
        """The cells of `grid`, for `cells[..., events]` from `templates.cells`. The cell −1 stays.

        `observers` is [events, ·]: the one that has `edges`, if any does, and then the constraining ones.
        """
        predicted, tiers = np.divmod(cells.clip(min=0), TIERS)
        columns = list(observers.T)
        ranges = np.zeros(len(observers), int)
        if len(self.edges):
            # NaN sorts above all, and the remainder takes those below the first edge to the last range too.
            ranges = (np.searchsorted(self.edges, columns.pop(0), side="right") - 1) % len(self.edges)
        slices = np.zeros(cells.shape, int)
        for values, medians in zip(columns, self.medians, strict=True):
            slices = 2 * slices + (values > medians[predicted])
        finer = np.ravel_multi_index((ranges, predicted, slices, tiers), self.grid)
        return np.where(cells < 0, -1, finer).astype(np.int32)
