"""Regressed targets under each posterior draw: their errors, and their conformal intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bdgcnn.data.target_scale import wrapped
from bdgcnn.stats.predictions import mean_over_draws
from bdgcnn.stats.ranks import Ranks

#: A network's width is exp(L tanh(output / L)) of the target's own spread, with this L.
LOG_WIDTH_LIMIT = 6.0
# One wild event must not choose the epoch.
LARGEST_PULL = 5.0


@dataclass(frozen=True)
class Regressed:
    """Each draw's Gaussian for each target: its `means` and `widths`, [draws, events, targets].

    They are in the target's units, or are its logarithm if it spans decades. `periods[targets]` are those of
    the angles, and 0 for the others.
    """

    means: np.ndarray
    widths: np.ndarray
    periods: np.ndarray | float = 0.0

    @classmethod
    def joined(cls, parts: Sequence["Regressed"]) -> "Regressed":
        """The events of all the `parts`, one after another."""
        means = np.concatenate([part.means for part in parts], axis=1)
        return cls(means, np.concatenate([part.widths for part in parts], axis=1), parts[0].periods)

    def misses(self, truths: np.ndarray) -> np.ndarray:
        """[events, targets]: how far the `truths` are from the mean; for an angle, the shorter way round."""
        return np.abs(wrapped(truths - self.mean, self.periods))

    def nll(self, truths: np.ndarray, units: np.ndarray) -> np.ndarray:
        """[events, targets]: ½ pull² + ln(total error / `units`), and 0 where the `truths` are not known."""
        pulls = np.minimum(self.misses(truths) / self.total, LARGEST_PULL)
        return np.where(np.isnan(truths), 0, pulls**2 / 2 + np.log(self.total / units))

    def first(self, draws: int) -> "Regressed":
        """Those of the first `draws` draws."""
        return Regressed(self.means[:draws], self.widths[:draws], self.periods)

    def scaled(self, factors: np.ndarray) -> "Regressed":
        """With each target's widths times its `factors[targets]`."""
        return Regressed(self.means, self.widths * factors.astype(np.float32), self.periods)

    @cached_property
    def mean(self) -> np.ndarray:
        """[events, targets]: the average over draws, which is the model's answer."""
        return self.means.mean(axis=0) if self.means.dtype == np.float64 else mean_over_draws(self.means)

    @cached_property
    def epistemic(self) -> np.ndarray:
        """[events, targets]: the standard deviation of the means over draws."""
        return self.means.std(axis=0, dtype=np.float64).astype(np.float32)

    @cached_property
    def total(self) -> np.ndarray:
        """[events, targets]: the standard deviation of the mixture of all the draws' Gaussians."""
        return np.hypot(
            np.sqrt(np.square(self.widths, dtype=np.float64).mean(axis=0)), self.epistemic
        ).astype(np.float32)


def fit_width_factors(regressed: Regressed, truths: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[targets]: the factors on the widths that give the pulls a mean square of 1, as a temperature would.

    Args:
        regressed, truths, weights: some events, their [events, targets] with NaN where one is not known, and
            their weights.
    """
    candidates = np.geomspace(0.1, 10, 461)
    factors = np.ones(truths.shape[1])
    for at, distances in enumerate(regressed.misses(truths).T):
        known = np.isfinite(distances) & (weights > 0)
        if known.any():
            misses = np.square(distances[known], dtype=np.float64)
            own, between = (
                np.square(part, dtype=np.float64)
                for part in (regressed.widths[:, known, at], regressed.epistemic[known, at])
            )
            own = own.mean(axis=0)
            squares = [
                np.average(misses / (factor**2 * own + between), weights=weights[known])
                for factor in candidates
            ]
            factors[at] = candidates[np.argmin(np.abs(np.subtract(squares, 1)))]
    return factors


class Intervals:
    """Split conformal intervals, mean ± q × total error (Lei et al. 2018, arXiv:1604.04173).

    Args:
        regressed, truths, weights: the calibration events, as for `fit_width_factors`.
        draws: how many the predictions will have. Both use the draws that both have.
    """

    def __init__(self, regressed: Regressed, truths: np.ndarray, weights: np.ndarray, draws: int) -> None:
        self.draws = min(draws, len(regressed.means))
        known = regressed.first(self.draws)
        scores = -known.misses(truths) / known.total
        self.ranks = [Ranks(own[np.isfinite(own)], weights[np.isfinite(own)]) for own in scores.T]

    def reaches(self, alpha: float) -> np.ndarray:
        """[targets]: q at the error rate `alpha`. It is infinite if the calibration events are too few."""
        return np.array([-ranks.threshold(alpha) for ranks in self.ranks], np.float32)

    def ends(self, regressed: Regressed, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends, each [events, targets], for the `regressed` events at that `alpha`."""
        own = regressed.first(self.draws)
        reach = self.reaches(alpha) * own.total
        return own.mean - reach, own.mean + reach
