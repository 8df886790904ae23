"""The maximum of a HistFactory likelihood, and how it moves with the counts.

pyhf's model gives the expected counts, and interpolates them in the nuisances. The maximum is found by Fisher
scoring, since pyhf's minimisers take minutes where there are hundreds of bins. Each bin has a factor γ for
the finite simulation, which is profiled in closed form (Conway 2011, arXiv:1103.0354).

Counts are in effective events: weighted ones are divided by their typical weight.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyhf
from scipy.optimize import nnls
from scipy.special import xlogy
from scipy.stats import gamma

from bdgcnn.stats.templates import Templates
from bdgcnn.stats.workspace import NUISANCE_LIMIT, Histograms

TOYS = 300
# In weighing a bin, each component's prediction is taken as uncertain by this many more simulated events.
DOUBTED_EVENTS = 2
FAILING_P_VALUE = 0.01
# No bin expects fewer events, or has a smaller error.
LEAST_EXPECTED, LEAST_ERROR = 1e-6, 1e-3
NUISANCE_STEP = 1e-4
MOST_STEPS = 100


@dataclass(frozen=True)
class GoodnessOfFit:
    """How well the fitted templates describe the data.

    Attributes:
        deviance: −2 ln of the likelihood over that of a perfect fit. It plays the part of χ².
        degrees_of_freedom: the bins less the free yields.
        p_value: the chance of a larger deviance if the templates are right; NaN with no degree of freedom.
    """

    deviance: float
    degrees_of_freedom: int
    p_value: float

    @property
    def passed(self) -> bool:
        """Whether the p-value is at least 1%, or there was nothing to test."""
        return bool(np.isnan(self.p_value) or self.p_value >= FAILING_P_VALUE)

    def __str__(self) -> str:
        if not self.degrees_of_freedom:
            return "not tested, since the simulation fills no more bins than there are channels"
        freedom = f"{self.degrees_of_freedom} degrees of freedom"
        return f"deviance {self.deviance:.1f} for {freedom}, p = {self.p_value:.2g}"


class Point(NamedTuple):
    """The model at some values of its parameters.

    Attributes:
        yields, nuisances: [components] and [nuisances], those values.
        shares: [bins, components], the events to expect for a yield of 1.
        slopes: [nuisances, bins, components], their derivatives.
    """

    yields: np.ndarray
    nuisances: np.ndarray
    shares: np.ndarray
    slopes: np.ndarray

    @property
    def expected(self) -> np.ndarray:
        """[bins]"""
        return np.maximum(self.shares @ self.yields, LEAST_EXPECTED)

    @property
    def jacobian(self) -> np.ndarray:
        """[bins, parameters]: the derivatives of `expected` by the yields, and then by the nuisances."""
        return np.hstack([self.shares, (self.slopes @ self.yields).T])


def best_factors(
    observed: np.ndarray, expected: np.ndarray, variances: np.ndarray, centres: np.ndarray | float
) -> np.ndarray:
    """[bins]: the likeliest γ for `observed` counts, if `expected` ones have `variances` and γ has `centres`.

    An expected count μ rests on m = μ²/variance simulated events, and then γ = (n + m · centre)/(μ + m).
    """
    simulated = np.square(expected) / variances
    return (observed + simulated * centres) / (expected + simulated)


class Likelihood:
    """The likelihood of the yields and the nuisances, for the counts `observed[bins]`.

    Args:
        histograms: the model, for yields of 1.
        templates: the same at nuisances of 0, with the simulation's errors.
        noise: [bins, components], what the nuisances add to the variances of the shares.
    """

    def __init__(
        self, histograms: Histograms, templates: Templates, noise: np.ndarray, observed: np.ndarray
    ) -> None:
        self.histograms = histograms
        self.templates = templates
        self.observed = observed
        self._noise = noise
        #: [bins]: of the constraints on the simulation's factors.
        self.centres = np.ones(len(observed))
        self._model = pyhf.Model(
            {"channels": histograms.model(np.ones(len(observed)))}, poi_name=None, validate=False
        )
        config = self._model.config
        self._nuisances_at = [config.par_slice(name).start for name in histograms.nuisances]
        self._samples = [config.samples.index(name) for name in histograms.channels]

    def _shares(self, nuisances: np.ndarray) -> np.ndarray:
        parameters = np.ones(self._model.config.npars)
        parameters[self._nuisances_at] = nuisances
        by_sample = np.asarray(self._model.main_model.expected_data(parameters, return_by_sample=True))
        binning = self.histograms.binning
        return by_sample[self._samples].T[:, binning.channel_of_component] * binning.reaches

    def at(self, yields: np.ndarray, nuisances: np.ndarray) -> Point:
        """The model at those `yields` and `nuisances`."""
        shares = self._shares(nuisances)
        moved = [self._shares(nuisances + step) for step in NUISANCE_STEP * np.eye(len(nuisances))]
        return Point(
            yields, nuisances, shares, (np.reshape(moved, (-1, *shares.shape)) - shares) / NUISANCE_STEP
        )

    def cautious_variances(self, point: Point) -> np.ndarray:
        """[bins]: the simulation's variance at that `point`, as the likelihood has it.

        No bin is trusted just because a large channel misses it. Every event counts with its sample's typical
        weight: a bin's own would move with its count.
        """
        one_event = self.templates.one_event * point.yields
        seen = (point.shares @ (point.yields * one_event)).clip(min=0) + self._noise @ np.square(point.yields)
        return seen + DOUBTED_EVENTS * self.histograms.binning.reaches @ np.square(one_event) + LEAST_ERROR**2

    def _step(
        self, point: Point, observed: np.ndarray, centres: np.ndarray | float, pulled_to: np.ndarray
    ) -> np.ndarray:
        """[parameters]: the top of the quadratic with the likelihood's gradient and mean curvature."""
        expected, jacobian = point.expected, point.jacobian
        errors = np.sqrt(expected + self.cautious_variances(point))
        residuals = (observed - centres * expected) / errors
        # Counted from their lower limits, all the parameters must be positive.
        count = len(point.yields)
        now = np.concatenate([point.yields, point.nuisances + NUISANCE_LIMIT])
        design = np.vstack([jacobian / errors[:, None], np.eye(len(now))[count:]])
        wanted = design @ now + np.concatenate([residuals, pulled_to - point.nuisances])
        sizes = np.linalg.norm(design, axis=0)
        better = nnls(design / sizes, wanted, maxiter=100 * len(now))[0] / sizes
        return np.concatenate([better[:count], (better[count:] - NUISANCE_LIMIT).clip(max=NUISANCE_LIMIT)])

    def maximum(self, start: Point | None = None) -> Point:
        """The likeliest parameters, found from the point `start` if there is one. It sets `centres`.

        Those are worked out once, at the maximum without them. If they followed the yields, a template of few
        events that resembles the others would grow without end, since its correction grows with it.
        """
        self.centres = np.ones(len(self.observed))
        uncorrected = self._climb(start)
        self.centres = self._unbiasing_centres(uncorrected)
        return self._climb(uncorrected)

    def _climb(self, start: Point | None) -> Point:
        count, nuisances = self.histograms.binning.shape[1], len(self.histograms.nuisances)
        point = (
            self.at(*start[:2])
            if start
            else self.at(np.full(count, max(self.observed.sum(), 1) / count), np.zeros(nuisances))
        )
        for step in range(MOST_STEPS):
            now = np.concatenate(point[:2])
            better = self._step(point, self.observed, self.centres, np.zeros(nuisances))
            tolerance = np.concatenate([1e-6 * np.sqrt(1 + point.yields), np.full(nuisances, 1e-4)])
            if (np.abs(better - now) <= tolerance * (100 if nuisances else 1)).all():
                break
            # Shorter steps settle the rare fit that swings between two answers.
            better = now + (better - now) * min(1, 10 / (step + 1))
            point = self.at(better[:count], better[count:]) if nuisances else point._replace(yields=better)
        return self.at(better[:count], better[count:])

    def best_start(self, yields: np.ndarray) -> Point:
        """The likeliest of some whole values of each nuisance in turn, with the `yields` fitted anew.

        A search from 0 can stop at a lesser maximum, which explains a large shift by wrong yields.
        """
        count, flat = len(yields), np.zeros_like(self.histograms.ups)

        def with_nuisances(nuisances: np.ndarray) -> Point:
            point = Point(yields, nuisances, self._shares(nuisances), flat)
            for _ in range(2):
                point = point._replace(yields=self._step(point, self.observed, 1.0, nuisances)[:count])
            return point

        best = with_nuisances(np.zeros(len(flat)))
        for step in np.eye(len(flat)):
            tried = [best, *(with_nuisances(best.nuisances + value * step) for value in (-2, -1, 1, 2))]
            best = min(tried, key=lambda point: self._deviance(point, self.observed, 0 * step, np.ones(1)))
        return best

    def response(self, point: Point, profiled: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """How the maximum near that `point` moves, if no yield is held at zero.

        Returns its derivatives by the counts, [parameters, bins], and by the centres of the nuisances'
        constraints, [parameters, nuisances]. Unless they are `profiled`, the nuisances stay where they are.
        """
        errors = np.sqrt(point.expected + self.cautious_variances(point))
        jacobian = point.jacobian
        count = len(point.yields)
        design = np.vstack([jacobian / errors[:, None], np.eye(jacobian.shape[1])[count:]])
        if not profiled:
            design[:, count:] = 0
        sizes = np.linalg.norm(design, axis=0) + 1e-300
        inverse = np.linalg.pinv(design / sizes) / sizes[:, None]
        return inverse[:, : len(errors)] / errors, inverse[:, len(errors) :]

    def _unbiasing_centres(self, point: Point) -> np.ndarray:
        """[bins]: the centres of the constraints on the simulation's factors that leave the yields unbiased.

        With centres of 1, the likelihood's gradient at the true `point` does not average to zero. A simulated
        event both predicts its bin and sets the bin's weight, and the two fluctuate together. The centres
        cancel that mean gradient, as found by leaving out one event at a time.
        """
        yields, shares, expected = point.yields, point.shares, point.expected
        total = expected + self.cautious_variances(point)
        # By bin and component: the covariance of the share with the expected count, over the variance that
        # the bin would have without one of those events.
        of_one = yields * (1 + yields * self.templates.one_event)
        without = np.maximum(total[:, None] - of_one * self.templates.one_event, total[:, None] / 3)
        together = self.templates.seen_variances * yields / without
        response = self.response(point, profiled=False)[0][: len(yields)]
        # A bin that alone decides a yield is met exactly, whatever its weight.
        freedom = 1 - np.einsum("bc,cb->b", shares, response)
        gradient = freedom @ (shares * (together @ of_one / total)[:, None] - together)
        shift = shares @ (response * total) @ response.T @ gradient
        return 1 + (shift / expected).clip(-0.5, 0.5)

    def constraints(self, best: Point, centres: np.ndarray) -> np.ndarray:
        """[bins]: the widths of Gaussian constraints on γ, at `centres`, whose maximum is `best` too.

        That is the form which HistFactory has. It pulls like the simulation's Poisson count at a variance
        γ/m.
        """
        variances = self.cautious_variances(best)
        widths = (
            np.sqrt(best_factors(self.observed, best.expected, variances, centres) * variances)
            / best.expected
        )
        # A bin that is empty, and expected to be, would have its γ at the limit of 0, which stalls Minuit.
        return np.where(
            self.observed > 0, widths, np.minimum(widths, np.sqrt(0.8 / np.maximum(best.expected, 1)))
        )

    def simulation_variances(self, point: Point) -> np.ndarray:
        """[bins]: the variance of the expected counts at that `point`, from the finite simulation."""
        return (self.templates.variances + self._noise) @ np.square(point.yields) + LEAST_ERROR**2

    def goodness_of_fit(self, best: Point, scales: np.ndarray) -> GoodnessOfFit:
        """Test whether the model at its maximum, `best`, describes the data.

        Sparse bins and yields at zero bend the χ² law, so the p-value is from a gamma distribution with the
        mean and variance of the deviance in toy experiments. One event of the data weighs `scales[bins]`.
        """
        expected = best.expected
        deviance = self._deviance(best, self.observed, np.zeros(len(best.nuisances)), scales)
        freedom = len(expected) - len(best.yields)
        if not freedom:
            return GoodnessOfFit(deviance, 0, np.nan)
        simulated = np.square(expected) / self.simulation_variances(best)
        random = np.random.default_rng(0)
        true = random.gamma(simulated, expected / simulated, (TOYS, len(expected)))
        pulled_to = random.normal(best.nuisances, size=(TOYS, len(best.nuisances)))
        toys = [
            self._deviance(self._toy_fit(best, *toy), *toy, scales)
            for toy in zip(scales * random.poisson(true / scales), pulled_to, strict=True)
        ]
        scale = np.var(toys) / np.mean(toys)
        return GoodnessOfFit(deviance, freedom, float(gamma.sf(deviance, np.mean(toys) / scale, scale=scale)))

    def _toy_fit(self, best: Point, observed: np.ndarray, pulled_to: np.ndarray) -> Point:
        """A few steps from the true point `best`, along its slopes, are enough."""
        point = best
        count = len(best.yields)
        for _ in range(3):
            better = self._step(point, observed, 1.0, pulled_to)
            shares = best.shares + np.tensordot(better[count:] - best.nuisances, best.slopes, 1)
            point = Point(better[:count], better[count:], shares, best.slopes)
        return point

    def _deviance(
        self, point: Point, observed: np.ndarray, pulled_to: np.ndarray, scales: np.ndarray
    ) -> float:
        """2 Σ (n ln(n/γμ) − m ln γ) over the bins, and the square of each nuisance's pull."""
        seen, expected = observed / scales, np.maximum(point.expected / scales, 0.01)
        variances = self.simulation_variances(point) / np.square(scales)
        factors = best_factors(seen, expected, variances, 1.0)
        of_bins = xlogy(seen, seen / (factors * expected)) - np.square(expected) / variances * np.log(factors)
        return float(2 * of_bins.sum() + np.square(point.nuisances - pulled_to).sum())
