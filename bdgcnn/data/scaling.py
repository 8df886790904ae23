"""Robust scaling of the inputs."""

from dataclasses import dataclass

import numpy as np

# A unit Gaussian's central 90% is this wide.
CENTRAL_WIDTH = 3.29
LINEAR_RANGE = 5.0
# The training range leaves this share out at each end.
TAIL_SHARE = 0.001


@dataclass(frozen=True)
class Scaling:
    """For each column: the median, a spread that outliers cannot move, and the training range."""

    centre: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> "Scaling":
        if not values.shape[1]:
            return cls(*np.zeros((4, 0), np.float32))
        shares = [TAIL_SHARE, 0.05, 0.5, 0.95, 1 - TAIL_SHARE]
        low, lower, centre, upper, high = np.quantile(values.astype(float), shares, axis=0, method="nearest")
        spread = (upper - lower) / CENTRAL_WIDTH
        for column in np.flatnonzero(spread == 0):
            # A rare flag is scaled by its typical step; a constant is left alone.
            steps = np.abs(values[:, column] - centre[column])
            spread[column] = np.median(steps[steps > 0]) if steps.any() else 1.0
        spread = spread.clip(np.finfo(np.float32).tiny, np.finfo(np.float32).max)
        return cls(*(part.astype(np.float32) for part in (centre, spread, low, high)))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """(x − centre) / spread, growing only as asinh beyond ±5, so no finite input can overflow."""
        with np.errstate(over="ignore"):
            scaled = (values - self.centre) / self.spread
        flat = scaled.reshape(-1)
        far = np.flatnonzero(np.abs(flat) > LINEAR_RANGE)
        edge = np.copysign(np.float32(LINEAR_RANGE), flat[far])
        flat[far] = edge + np.arcsinh((flat[far] - edge).clip(-1e30, 1e30))
        return flat.reshape(values.shape)

    def __getitem__(self, columns: slice) -> "Scaling":
        return Scaling(self.centre[columns], self.spread[columns], self.low[columns], self.high[columns])
