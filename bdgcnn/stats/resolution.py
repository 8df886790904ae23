"""How well a target is regressed on labelled events: response, resolution, pulls and coverage."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bdgcnn.stats.weighted import UNKNOWN, Estimate, bin_starts, effective_count, efficiency, weighted_mean

#: What is kept of each event and target. The baseline is its `ratio_to` times the training's median ratio.
RECORD = np.dtype(
    [
        *((name, np.float64) for name in ("truth", "mean", "pull", "low", "high", "baseline")),
        ("is_angle", bool),
    ]
)
PULL_EDGES = np.linspace(-5, 5, 41)


@dataclass(frozen=True)
class Quality:
    """A target in some events.

    Attributes:
        events: how many have it.
        response, resolution: the median of predicted / true, and half its central 68%. For a target that is
            periodic or not always positive, they are of predicted − true.
        pull_mean, pull_width: the mean and the standard deviation of (predicted − true) / total error.
            For a target that is regressed in its logarithm, all three are those of the logarithm.
        coverage: the share of the intervals that hold the truth. Its error is from these events alone.
        baseline_response, baseline_resolution: the same two figures for the baseline, which needs no network.
    """

    events: int
    response: Estimate
    resolution: Estimate
    pull_mean: Estimate
    pull_width: Estimate
    coverage: Estimate
    baseline_response: Estimate
    baseline_resolution: Estimate


@dataclass(frozen=True)
class Binned:
    """The `quality` among the events from `low` to `high` in some quantity."""

    low: float
    high: float
    quality: Quality


@dataclass(frozen=True)
class TargetPerformance:
    """All the figures of one target.

    Attributes:
        is_ratio: whether response and resolution are of predicted / true, and not of the difference.
        overall, channels: in all the events, and in those of each true channel.
        thirds, observers: in thirds of the predicted value, and in bins of each observer.
        pulls: the share of the pulls between each two of `PULL_EDGES`.
    """

    is_ratio: bool
    overall: Quality
    channels: list[Quality]
    thirds: list[Binned]
    observers: list[list[Binned]]
    pulls: np.ndarray


def quantiles(values: np.ndarray, weights: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The least of `values` at which their `weights` add up to each of the `shares`."""
    order = np.argsort(values)
    below = np.maximum.accumulate(np.cumsum(weights[order])) / weights.sum()
    return values[order][np.searchsorted(below, shares).clip(max=len(values) - 1)]


def quality(records: np.ndarray, weights: np.ndarray, is_ratio: bool) -> Quality:
    """That of the `records` with those `weights`. `is_ratio` is as in `TargetPerformance`."""
    if not weights.sum() > 0:
        return Quality(len(records), *[UNKNOWN] * 7)
    truth, mean = records["truth"].astype(float), records["mean"]
    count = effective_count(weights)
    shares = np.array([0.16, 0.5, 0.84])
    # A quantile's error is how far it moves when its share moves by the binomial error.
    steps = np.sqrt(shares * (1 - shares) / count)

    def response_and_resolution(predicted: np.ndarray) -> tuple[Estimate, Estimate]:
        compared = predicted / truth if is_ratio else predicted - truth
        below, at, above = quantiles(compared, weights, shares + np.outer([-1, 0, 1], steps))
        errors = (above - below) / 2
        return Estimate(at[1], errors[1]), Estimate((at[2] - at[0]) / 2, math.hypot(errors[0], errors[2]) / 2)

    pulls = records["pull"]
    pull_mean = weighted_mean(pulls, weights)
    variance = weighted_mean(np.square(pulls - pull_mean.value), weights)
    width = math.sqrt(max(variance.value, 0))
    has_intervals = not np.isnan(records["low"]).any()
    return Quality(
        len(records),
        *response_and_resolution(mean),
        pull_mean,
        Estimate(width, variance.error / (2 * width) if width else math.nan),
        efficiency((records["low"] <= truth) & (truth <= records["high"]), weights)
        if has_intervals
        else UNKNOWN,
        *response_and_resolution(records["baseline"]),
    )


def target_performance(records: np.ndarray, events: np.ndarray, channel_count: int) -> TargetPerformance:
    """The figures of one target's `records[events]`, in `channel_count` channels.

    `events` gives each one's `weight`, `channel` and `observers`. Those with no true value are left out.
    """
    known = np.isfinite(records["truth"])
    records, events = records[known], events[known]
    weights = events["weight"]
    is_ratio = bool(((records["truth"] > 0) & ~records["is_angle"]).all())

    def among(chosen: np.ndarray) -> Quality:
        return quality(records[chosen], weights[chosen], is_ratio)

    def binned(values: np.ndarray, starts: np.ndarray) -> list[Binned]:
        masks = [(values >= low) & (values < above) for low, above in pairwise([*starts, math.inf])]
        return [Binned(float(values[mask].min()), float(values[mask].max()), among(mask)) for mask in masks]

    predicted = records["mean"]
    thirds = (
        np.unique(np.quantile(predicted, [0, 1 / 3, 2 / 3], method="lower")) if known.any() else predicted
    )
    pulls = np.histogram(records["pull"], PULL_EDGES, weights=weights)[0]
    return TargetPerformance(
        is_ratio,
        quality(records, weights, is_ratio),
        [among(events["channel"] == channel) for channel in range(channel_count)],
        binned(predicted, thirds),
        [binned(values, bin_starts(values)) for values in events["observers"].T],
        pulls / (weights.sum() or 1),
    )
