"""Weighted means with their statistical errors. Weights may be negative; no positive total gives NaN."""

import math
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    value: float
    error: float


UNKNOWN = Estimate(math.nan, math.nan)


def effective_count(weights: np.ndarray) -> float:
    """How many unweighted events have the same statistical power: (Σw)² / Σw²."""
    total = weights.sum()
    return float(total**2 / np.square(weights).sum()) if total > 0 else 0.0


def factors_for_mix(mix: np.ndarray, channels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What each channel's weights are multiplied by to have that mix; 0 if it has no positive total."""
    sums = np.bincount(channels, weights, len(mix))
    return np.divide(mix, sums, out=np.zeros(len(sums)), where=sums > 0)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> Estimate:
    total = weights.sum()
    if not total > 0:
        return UNKNOWN
    mean = (values * weights).sum() / total
    return Estimate(float(mean), float(np.sqrt(np.square((values - mean) * weights).sum()) / total))


def efficiency(passed: np.ndarray, weights: np.ndarray) -> Estimate:
    """The weighted share that passed. At 0 and 1 its error is the reach of Wilson's interval, 1/(n + 1)."""
    share, error = weighted_mean(passed, weights)
    if math.isnan(share):
        return UNKNOWN
    return Estimate(share, math.hypot(error, 1 / (effective_count(weights) + 1)))
