"""Weighted means with their statistical errors. Weights may be negative; no positive total gives NaN."""

import math
from typing import NamedTuple

import numpy as np

OBSERVER_BINS = 8


class Estimate(NamedTuple):
    """A measured `value` with its statistical `error`, which is one standard deviation."""

    value: float
    error: float


UNKNOWN = Estimate(math.nan, math.nan)


def effective_count(weights: np.ndarray) -> float:
    """How many unweighted events have the same statistical power as these `weights`: (Σw)² / Σw²."""
    total = weights.sum()
    return float(total**2 / np.square(weights).sum()) if total > 0 else 0.0


def factors_for_mix(mix: np.ndarray, channels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[channels]: what to multiply each channel's weights by, so that they add up to its share of `mix`.

    `channels` and `weights` are [events]. A channel with no positive total gets 0.
    """
    sums = np.bincount(channels, weights, len(mix))
    return np.divide(mix, sums, out=np.zeros(len(sums)), where=sums > 0)


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> Estimate:
    """The mean m = Σwx / Σw of `values` under `weights`, both [events], with the error √Σw²(x − m)² / Σw."""
    total = weights.sum()
    if not total > 0:
        return UNKNOWN
    mean = (values * weights).sum() / total
    return Estimate(float(mean), float(np.sqrt(np.square((values - mean) * weights).sum()) / total))


def efficiency(passed: np.ndarray, weights: np.ndarray) -> Estimate:
    """The share of `weights[events]` that `passed[events]`.

    The error is that of `weighted_mean`, with 1/(n + 1) added in quadrature for n effective events. So at 0
    and 1 it is the reach of Wilson's interval, and not zero.
    """
    share, error = weighted_mean(passed, weights)
    if math.isnan(share):
        return UNKNOWN
    return Estimate(share, math.hypot(error, 1 / (effective_count(weights) + 1)))


def wilson_interval(share: np.ndarray, variance: np.ndarray, count: float) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends of Wilson's 68% interval for weighted shares (Wilson 1927, JASA 22, 209).

    With n events, they are (share + 1/2n ± √(share · (1 − share)/n + 1/4n²)) / (1 + 1/n).

    Args:
        share, variance: arrays of one shape. The variance is Σw²(passed − share)² / (Σw)².
        count: the sample's effective number of events.
    """
    share = share.clip(0, 1)
    binomial = share * (1 - share)
    # 1/n is the value that gives this variance. Where all pass or none does, only the whole sample tells it.
    step = np.divide(variance, binomial, out=np.full(share.shape, 1 / count), where=binomial > 1e-12)
    centre = (share + step / 2) / (1 + step)
    reach = np.sqrt(binomial * step + step**2 / 4) / (1 + step)
    # A few light events that pass do not rule out that the next one is of the usual weight.
    high = np.maximum(centre + reach, share + (1 - share) / (count + 1))
    return (centre - reach).clip(0, share), high.clip(share, 1)


def bin_starts(values: np.ndarray) -> np.ndarray:
    """The lower edges of bins that share `values` about equally, or of one bin for each if they are few.

    A value that is not finite is in no bin.
    """
    finite = values[np.isfinite(values)]
    lows = np.unique(finite)
    if len(lows) <= 2 * OBSERVER_BINS:
        return lows
    return np.unique(np.quantile(finite, np.arange(OBSERVER_BINS) / OBSERVER_BINS, method="lower"))
