"""Robust scaling of the inputs."""

from dataclasses import astuple, dataclass

import numpy as np

# A unit Gaussian's central 90% is this wide.
CENTRAL_WIDTH = 3.29
LINEAR_RANGE = 5.0
# The training range leaves this share out at each end.
TAIL_SHARE = 0.001
# A sentinel is one value that makes up this share of a column, this many typical distances from the rest.
SENTINEL_SHARE = 0.002
SENTINEL_DISTANCE = 10


def without_sentinels(column: np.ndarray) -> np.ndarray:
    """The values of `column`, less any spike far from the rest, such as −999 for "not measured"."""
    distinct, counts = np.unique(column, return_counts=True)
    # Among the distinct values a spike counts once, so it cannot move their median however large it is.
    distances = np.abs(distinct - np.quantile(distinct, 0.5, method="lower"))
    typical = np.quantile(distances, 0.5, method="lower")
    is_spike = counts > max(1, SENTINEL_SHARE * len(column))
    suspects = distinct[is_spike & (distances > SENTINEL_DISTANCE * typical)]
    if typical == 0 or not len(suspects):
        return column
    # Small counts are spikes too, and lie far from most distinct counts, but not from most values.
    centre, spread = centre_and_spread(column[~np.isin(column, suspects)])
    sentinels = suspects[np.abs(suspects - centre) > SENTINEL_DISTANCE * spread]
    return without_sentinels(column[~np.isin(column, sentinels)]) if len(sentinels) else column


def centre_and_spread(column: np.ndarray) -> tuple[float, float]:
    """The median of a `column`, and the width of its central 90% as a Gaussian's σ."""
    lower, centre, upper = np.quantile(column, [0.05, 0.5, 0.95], method="nearest")
    if upper > lower:
        return centre, (upper - lower) / CENTRAL_WIDTH
    # A rare flag is scaled by its typical step; a constant is left alone.
    steps = np.abs(column[column != centre] - centre)
    return centre, float(np.median(steps)) if len(steps) else 1.0


@dataclass(frozen=True)
class Scaling:
    """How to bring each input column to a size of about 1.

    Attributes:
        centre: [columns], the median, with sentinels left out.
        spread: [columns], the width of the central 90% over 3.29. That is σ for a Gaussian, but no outlier or
            sentinel can move it.
        low, high: [columns], the training range: the 0.1% and 99.9% quantiles.
    """

    centre: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> "Scaling":
        """Measure the scaling on the training's `values[points or rows, columns]`."""
        if not values.shape[1]:
            return cls(*np.zeros((4, 0), np.float32))
        low, high = np.quantile(values, [TAIL_SHARE, 1 - TAIL_SHARE], axis=0, method="nearest")
        fits = [centre_and_spread(without_sentinels(column.astype(float))) for column in values.T]
        centre, spread = np.transpose(fits)
        spread = spread.clip(np.finfo(np.float32).tiny, np.finfo(np.float32).max)
        return cls(*(part.astype(np.float32) for part in (centre, spread, low, high)))

    @classmethod
    def fit_finite(cls, values: np.ndarray) -> "Scaling":
        """As `fit`, with each column of `values` measured where it is finite."""
        finite = [column[np.isfinite(column)] for column in values.T]
        fits = [cls.fit(column[:, None] if len(column) else np.zeros((1, 1))) for column in finite]
        return cls(*np.reshape([astuple(own) for own in fits], (-1, 4)).T.astype(np.float32))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Scale `values[..., columns]` to z = (x − centre) / spread, with far values drawn in.

        Beyond ±5 the result is ±(5 + asinh(|z| − 5)), so no finite input can overflow.
        """
        with np.errstate(over="ignore"):
            scaled = (values - self.centre) / self.spread
        flat = scaled.reshape(-1)
        far = np.flatnonzero(np.abs(flat) > LINEAR_RANGE)
        edge = np.copysign(np.float32(LINEAR_RANGE), flat[far])
        flat[far] = edge + np.arcsinh((flat[far] - edge).clip(-1e30, 1e30))
        return flat.reshape(values.shape)

    def __getitem__(self, columns: slice) -> "Scaling":
        return Scaling(self.centre[columns], self.spread[columns], self.low[columns], self.high[columns])


#: For no columns.
NO_SCALING = Scaling.fit(np.zeros((0, 0)))
