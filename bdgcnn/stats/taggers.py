"""Working points as taggers quote them: each background's rejection, and how a cut sculpts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bdgcnn.stats.roc import Roc, roc
from bdgcnn.stats.weighted import Estimate, bin_starts, efficiency

#: Sculpting is shown for the working point whose signal efficiency is nearest to this.
SCULPTING_EFFICIENCY = 0.8


def discriminant(mean: np.ndarray, signal: np.ndarray, background: np.ndarray) -> np.ndarray:
    """[events]: P(signal) / (P(signal) + P(background)), from the probabilities `mean[events, channels]`.

    `signal` and `background` are masks of the channels. Where both groups are ruled out, it is ½.
    """
    of_signal, of_background = (
        mean[:, group].sum(axis=1, dtype=np.float64) + 1e-300 for group in (signal, background)
    )
    return (of_signal / (of_signal + of_background)).astype(np.float32)


@dataclass(frozen=True)
class Rejection:
    """What a cut does to one background channel.

    Attributes:
        rate: the share of it that passes.
        rejection: one over that. If none passes it is NaN, and `least` is all that can be said.
        least: the rejection at the rate's upper error.
    """

    rate: Estimate
    rejection: Estimate
    least: float

    @classmethod
    def of(cls, passed: np.ndarray, weights: np.ndarray) -> "Rejection":
        """From whether each of the channel's events `passed`, and their `weights`."""
        rate = efficiency(passed, weights)
        inverse = 1 / rate.value if rate.value > 0 else math.nan
        return cls(rate, Estimate(inverse, rate.error * inverse**2), 1 / (max(rate.value, 0) + rate.error))


@dataclass(frozen=True)
class Sculpted:
    """The shares of the `signal` and `background` that a cut passes, from `low` to `high` in an observer."""

    low: float
    high: float
    signal: Estimate
    background: Estimate


@dataclass(frozen=True)
class Tagger:
    """Cuts on one score, for some channels against others.

    Attributes:
        roc: with all the background channels together.
        rejections: for each of its working points, that of each background channel by its position.
        sculpting_point: the position of the working point that `sculpting` is for.
        sculpting: [observers][bins]. Equal shares in all bins mean that the cut leaves a spectrum alone.
    """

    roc: Roc
    rejections: list[dict[int, Rejection]]
    sculpting_point: int
    sculpting: list[list[Sculpted]]

    @classmethod
    def of(
        cls,
        score: np.ndarray,
        events: np.ndarray,
        signal: np.ndarray,
        background: np.ndarray,
        efficiencies: Sequence[float],
    ) -> "Tagger":
        """Measure it.

        Args:
            score, events: [events]. The records give each one's `channel`, `weight` and `observers`.
            signal, background: masks of the channels. Events of any other are left out.
            efficiencies: of the signal, at the working points.
        """
        used = (signal | background)[events["channel"]]
        score, channels, weights = score[used], events["channel"][used], events["weight"][used]
        is_signal = signal[channels]
        curve = roc(score, is_signal, weights, efficiencies)
        passes = [score >= point.threshold for point in curve.working_points]
        masks = {channel: channels == channel for channel in np.flatnonzero(background).tolist()}
        rejections = [
            {at: Rejection.of(own[mask], weights[mask]) for at, mask in masks.items()} for own in passes
        ]
        shown = min(
            range(len(passes)), key=lambda at: abs(efficiencies[at] - SCULPTING_EFFICIENCY), default=0
        )
        sculpting = []
        for values in events["observers"][used].T:
            bins = []
            for low, above in pairwise([*bin_starts(values), math.inf] if passes else []):
                inside = (values >= low) & (values < above)
                shares = (
                    efficiency(passes[shown][inside & own], weights[inside & own])
                    for own in (is_signal, ~is_signal)
                )
                bins.append(Sculpted(float(low), float(values[inside].max()), *shares))
            sculpting.append(bins)
        return cls(curve, rejections, shown, sculpting)
