"""p-values from an event's rank among weighted calibration events."""

import numpy as np

from bdgcnn.stats.weighted import effective_count


def typical_weight(weights: np.ndarray) -> float:
    """Σw²/Σw of `weights`: what one effective event weighs, or 0 without a positive total.

    A new event's weight is not known, and is taken to be this.
    """
    total = weights.sum()
    return float(np.square(weights).sum() / total) if total > 0 else 0.0


class Ranks:
    """Ranks new scores among those of some calibration events.

    A score s has the p-value (w₀ + Σ w of the events that score at most s) / (w₀ + Σ w).

    Args:
        scores, weights: [events], of the calibration events. A higher score is a better fit.
        own_weight: w₀, the weight of the new event. By default it is the `typical_weight`.
    """

    def __init__(self, scores: np.ndarray, weights: np.ndarray, own_weight: float | None = None) -> None:
        #: The position of each sorted score among those given.
        self.order = np.argsort(scores, kind="stable")
        self.scores = scores[self.order]
        self.count = effective_count(weights)
        self._own_weight = typical_weight(weights) if own_weight is None else own_weight
        self.levels = _levels(weights[self.order], self._own_weight)

    def pvalues(self, scores: np.ndarray) -> np.ndarray:
        """The p-value of each of `scores`, in float32."""
        return self.levels[np.searchsorted(self.scores, scores, side="right")]

    def threshold(self, alpha: float) -> float:
        """The score from which the p-value is above `alpha`; −∞ if it always is."""
        return float(np.concatenate([[-np.inf], self.scores])[np.argmax(in_set(self.levels, alpha))])

    def cut_if_weighted(self, weights: np.ndarray, alpha: float) -> float:
        """The lowest of the present p-values that would be in the set if the events had other weights.

        Args:
            weights: one for each of the sorted `scores`, on the same scale as before.
            alpha: the set's error rate.
        """
        # With too few events to rule anything out, another sample of this size would be no different.
        if in_set(self.levels[0], alpha):
            return 0.0
        below = np.cumsum(weights)
        passes = below + self._own_weight > alpha * (below[-1] + self._own_weight)
        return float(self.levels[1 + np.argmax(passes)])


def in_set(pvalues: np.ndarray, alpha: float | np.ndarray) -> np.ndarray:
    """Whether each of `pvalues` is above `alpha`. They are compared in float64, so alpha is not rounded."""
    return np.asarray(pvalues, np.float64) > alpha


def _levels(weights: np.ndarray, own: float) -> np.ndarray:
    """The p-value of an event that scores at least as high as 0, 1, 2, ... of the calibration events."""
    total = weights.sum()
    if not total > 0:
        return np.ones(len(weights) + 1, np.float32)
    below = np.maximum.accumulate(np.concatenate([[0.0], np.cumsum(weights)]))
    exact = np.minimum((below + own) / (total + own), 1.0)
    exact[-1] = 1.0
    # Rounded down, so that a p-value of exactly alpha fails `pvalue > alpha` in float32 and in double alike.
    rounded = exact.astype(np.float32)
    return np.where(rounded > exact, np.nextafter(rounded, np.float32(0)), rounded)
