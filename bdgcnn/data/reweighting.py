"""Factors on the training's event weights, which balance the channels and make their spectra alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bdgcnn.config import Config
from bdgcnn.errors import InputError

EVENTS_PER_BIN, MOST_BINS = 50, 30
FEW_VALUES = 10
LEAST_OVERLAP = 0.1
BINS_SHOWN = 20


def flattened_columns(config: Config) -> list[int]:
    """Where each of `training.flatten` is among the observers of `config`. It must be there."""
    for text in config.training.flatten:
        if text not in config.data.observers:
            raise InputError(f"training.flatten: add {text!r} to data.observers too.")
    return [config.data.observers.index(text) for text in config.training.flatten]


@dataclass(frozen=True)
class Reweighting:
    """What `training.flatten` and `training.balance` ask for.

    Attributes:
        columns, edges: the flattened ones of the rows' observers, and where the bins of each meet.
        flattening: [channels, cells]. In each bin, it gives the channels that are there the sample's mix.
        balancing: [channels].
    """

    columns: list[int]
    edges: list[np.ndarray]
    flattening: np.ndarray
    balancing: np.ndarray

    @classmethod
    def fit(cls, config: Config, rows: np.ndarray) -> "Reweighting":
        """Measure the spectra and the mix that `config` asks about, in those `rows`.

        The common spectrum is the harmonic mean of the channels', which needs the least spread of weights.
        In a bin that some channels lack, it is that of the others, so that every event is trained on.
        """
        channels = len(config.channels)
        columns = flattened_columns(config)
        fewest = np.unique(rows["channel"], return_counts=True)[1].min()
        bins = int(np.clip((fewest / EVENTS_PER_BIN) ** (1 / max(len(columns), 1)), 2, MOST_BINS))
        edges = [_edges(rows["observers"][:, at], bins) for at in columns]
        sums = np.zeros((channels, int(np.prod([len(own) + 2 for own in edges]))))
        np.add.at(sums, (rows["channel"], _cells(rows, columns, edges)), rows["weight"])
        totals = sums.sum(axis=1)
        present = totals > 0
        balancing = np.ones(channels)
        if config.training.balance:
            balancing[present] = totals.sum() / present.sum() / totals[present]
        spectra = sums[present] / totals[present, None]
        shared = (spectra > 0).all(axis=0)
        if spectra[:, shared].sum(axis=1).min() < LEAST_OVERLAP:
            raise InputError(
                f"training.flatten: the channels hardly overlap in {', '.join(config.training.flatten)}, so "
                "no weights can make them alike. Flatten fewer observers, or leave out a channel that lies "
                "apart."
            )
        is_filled = spectra > 0
        inverses = np.divide(1, spectra, where=is_filled, out=np.zeros_like(spectra))
        factors = inverses * is_filled.sum(axis=0) / np.where(is_filled.any(axis=0), inverses.sum(axis=0), 1)
        flattening = np.ones_like(sums)
        flattening[present] = np.where(
            is_filled, factors * totals[present].sum() / (factors * sums[present]).sum(), 1
        )
        return cls(columns, edges, flattening, balancing)

    def flattened(self, rows: np.ndarray) -> np.ndarray:
        """[rows]: the weights of those `rows`, flattened but not balanced."""
        if not self.columns:
            return rows["weight"]
        return rows["weight"] * self.flattening[rows["channel"], _cells(rows, self.columns, self.edges)]

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """[rows]: the weights that those `rows` are trained with."""
        return self.flattened(rows) * self.balancing[rows["channel"]]

    def spectra(self, config: Config, rows: np.ndarray) -> dict[str, Any]:
        """For each observer that `config` flattens: `edges`, and the channels' shares `before` and `after`.

        They are those of the `rows`.
        """
        found = {}
        for text, column in zip(config.training.flatten, self.columns, strict=True):
            known = rows[np.isfinite(rows["observers"][:, column])]
            values = known["observers"][:, column]
            edges = np.histogram_bin_edges(
                values, BINS_SHOWN, (values.min(), np.quantile(values, 0.995)) if len(values) else None
            )
            found[text] = {"edges": edges.tolist()}
            for name, weights in (("before", known["weight"]), ("after", self.flattened(known))):
                own = [weights * (known["channel"] == channel) for channel in range(len(config.channels))]
                found[text][name] = [
                    (np.histogram(values, edges, weights=one)[0] / (one.sum() or 1)).tolist() for one in own
                ]
        return found


def _edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Of about that many `bins` of equal population. A common value, or one of a few, has its own."""
    known = values[np.isfinite(values)]
    distinct, counts = np.unique(known, return_counts=True)
    if len(distinct) <= FEW_VALUES:
        return distinct[1:]
    after_spikes = distinct[1:][counts[:-1] >= len(known) / bins]
    return np.union1d(np.quantile(known, np.linspace(0, 1, bins + 1)[1:-1], method="lower"), after_spikes)


def _cells(rows: np.ndarray, columns: list[int], edges: list[np.ndarray]) -> np.ndarray:
    """NaN has a bin of its own."""
    cells = np.zeros(len(rows), int)
    for column, own in zip(columns, edges, strict=True):
        values = rows["observers"][:, column]
        cells = cells * (len(own) + 2) + np.where(
            np.isnan(values), len(own) + 1, np.searchsorted(own, values, "right")
        )
    return cells
