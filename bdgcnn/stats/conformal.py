"""Conformal p-values, calibrated in each channel apart, so that coverage holds for any mix of channels."""

import math
from dataclasses import dataclass

import numpy as np

from bdgcnn.stats.predictions import Predictions, mean_over_draws
from bdgcnn.stats.weighted import effective_count


@dataclass(frozen=True)
class Calibration:
    """For each calibration event: its true channel's probability in each draw, the channel, its weight."""

    true_probabilities: np.ndarray
    channels: np.ndarray
    weights: np.ndarray


class Conformal:
    """p-values for predictions that have `draws` draws.

    Coverage needs calibration and new events to be scored alike, so both use the draws that both have.
    """

    def __init__(self, calibration: Calibration, channel_count: int, draws: int) -> None:
        self.draws = min(draws, len(calibration.true_probabilities))
        scores = mean_over_draws(calibration.true_probabilities[: self.draws])
        self.counts: list[float] = []
        self._scores: list[np.ndarray] = []
        self._levels: list[np.ndarray] = []
        for channel in range(channel_count):
            own = np.flatnonzero(calibration.channels == channel)
            own = own[np.argsort(scores[own], kind="stable")]
            self.counts.append(effective_count(calibration.weights[own]))
            self._scores.append(scores[own])
            self._levels.append(_levels(calibration.weights[own]))

    def pvalues(self, predictions: Predictions) -> np.ndarray:
        """[events, channels]: the share of that channel's calibration events that looked no more like it."""
        mean = mean_over_draws(predictions.draws[: self.draws])
        columns = zip(self._levels, self._scores, mean.T, strict=True)
        return np.stack(
            [levels[np.searchsorted(scores, p, side="right")] for levels, scores, p in columns], 1
        )

    def thresholds(self, alpha: float) -> list[float]:
        """A channel is in the set from this probability upwards."""
        return [
            float(np.concatenate([[0.0], scores])[np.argmax(in_set(levels, alpha))])
            for levels, scores in zip(self._levels, self._scores, strict=True)
        ]

    def always_in_set(self, alpha: float) -> list[bool]:
        """Whether each channel has too few calibration events ever to be ruled out."""
        return [bool(in_set(levels[0], alpha)) for levels in self._levels]

    def coverage_errors(self, alpha: float) -> list[float]:
        """How much each channel's true coverage varies from one calibration sample to another."""
        return [math.sqrt(alpha * (1 - alpha) / (count + 2)) for count in self.counts]


def in_set(pvalues: np.ndarray, alpha: float) -> np.ndarray:
    return np.asarray(pvalues, np.float64) > alpha


def _levels(weights: np.ndarray) -> np.ndarray:
    """The p-value of an event that scores at least as high as 0, 1, 2, ... of the calibration events."""
    total = weights.sum()
    if not total > 0:
        return np.ones(len(weights) + 1, np.float32)
    # A new event's weight is not known; it counts as one effective event.
    own = np.square(weights).sum() / total
    below = np.maximum.accumulate(np.concatenate([[0.0], np.cumsum(weights)]))
    exact = np.minimum((below + own) / (total + own), 1.0)
    exact[-1] = 1.0
    # Rounded down, so that a p-value of exactly alpha fails `pvalue > alpha` in float32 and in double alike.
    rounded = exact.astype(np.float32)
    return np.where(rounded > exact, np.nextafter(rounded, np.float32(0)), rounded)
