"""Channel fractions from a template fit, with each source of error counted once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import norm

from bdgcnn.stats.likelihood import GoodnessOfFit, Likelihood, Point
from bdgcnn.stats.morphing import Curve, Variation, added_covariance, denoise
from bdgcnn.stats.templates import Binning, Counts, Simulation, Templates
from bdgcnn.stats.workspace import Histograms

LIMIT_CONFIDENCE = 0.95
# A cut all but removes a channel that it keeps less of than this, relative to the channel that it keeps best.
LEAST_RELATIVE_EFFICIENCY = 0.2
# Of one simulated event. The likelihood cannot take a bin in which nothing is expected.
LEAST_SHARE = 1e-6
MOST_ROUNDS = 6
# A range with less of its component than this is said to be tied to its neighbours.
LEAST_OWN_SHARE = 0.95
SOURCES = ("data", "simulation", "posterior", "systematic")


class Measured(NamedTuple):
    """Some `values`, with the `parts` of their covariance under the names of `SOURCES`."""

    values: np.ndarray
    parts: dict[str, np.ndarray]

    @property
    def covariance(self) -> np.ndarray:
        """From all sources."""
        return np.sum([*self.parts.values()], axis=0)

    def errors(self, *sources: str) -> np.ndarray:
        """The standard deviation of each value, from those `sources`; by default from all."""
        return np.sqrt(np.sum([np.diag(self.parts[name]) for name in sources or SOURCES], axis=0).clip(min=0))

    def mapped(self, values: np.ndarray, jacobian: np.ndarray) -> "Measured":
        """Other `values`, whose derivatives by these are `jacobian`."""
        return Measured(values, {name: jacobian @ part @ jacobian.T for name, part in self.parts.items()})

    def as_shares(self) -> "Measured":
        """Each value over their sum."""
        total = self.values.sum()
        return self.mapped(
            self.values / total, (np.eye(len(self.values)) - self.values[:, None] / total) / total
        )

    def plus(self, source: str, variances: np.ndarray) -> "Measured":
        """With independent `variances` added to that `source`."""
        return Measured(self.values, self.parts | {source: self.parts[source] + np.diag(variances)})


@dataclass(frozen=True)
class FractionFit:
    """The fraction of each channel in some data, from a fit of the simulation's templates to its counts.

    The fit gives yields y of scored events. With efficiencies ε, the fractions are f_c = (y_c/ε_c) / Σ y/ε.

    Attributes:
        simulation: the labelled events that give the templates and efficiencies.
        data: [1 + draws, cells], the counts under the mean probabilities and then under each draw.
        fitted: the positions of the channels to fit. The others are held at zero. Results have these
            channels, in this order.
        variations: the simulation under each systematic, by name.
        expected_for: [channels], scored events. If given, what they are expected to show replaces `data`.
    """

    simulation: Simulation
    data: Counts
    fitted: np.ndarray
    variations: Mapping[str, Variation] = field(default_factory=dict)
    expected_for: np.ndarray | None = None

    @cached_property
    def binning(self) -> Binning:
        """The fit's bins and components."""
        return self.simulation.binning(
            self.fitted,
            [
                own
                for variation in self.variations.values()
                if variation.is_paired
                for own in variation.knots.values()
            ],
        )

    @cached_property
    def templates(self) -> Templates:
        """Under the mean probabilities, with every nuisance at 0."""
        return self.simulation.templates(self.binning)

    @property
    def can_tell_channels_apart(self) -> bool:
        """Whether the templates are linearly independent, without which the fit has no single answer."""
        return np.linalg.matrix_rank(self.templates.shares) == self.binning.shape[1]

    @cached_property
    def typical_weight(self) -> float:
        """What one effective event of the data weighs (Bohm and Zech 2014, arXiv:1309.1287)."""
        return (
            float(self.data.squares[0].sum() / self.data.sums[0].sum()) if self.expected_for is None else 1.0
        )

    @cached_property
    def _scales(self) -> np.ndarray:
        """[bins]: what one event weighs in each, in typical weights. In an empty bin it is 1."""
        counts, typical = self.data[0].merged(self.binning.bin_of_cell), self.typical_weight
        return (counts.squares / typical**2 + 1) / (counts.sums.clip(min=0) / typical + 1)

    @cached_property
    def _of_components(self) -> np.ndarray:
        """[channels, components]: 1 where the component is of the channel."""
        return np.eye(len(self.fitted))[:, self.binning.channel_of_component]

    def _likelihood(self, curves: Mapping[str, Curve], values: np.ndarray, reaches: np.ndarray) -> Likelihood:
        """HistFactory has a template at ±1 alone, so those are chosen to meet the curves at ±`reaches`.

        The simulation's errors are those at the nuisances' `values`.
        """
        templates, binning = self.templates, self.binning
        nominal = templates.shares + LEAST_SHARE * templates.one_event * binning.reaches * (
            templates.shares == 0
        )
        sides = np.zeros((2, len(curves), *binning.shape))
        noise = np.zeros(binning.shape)
        for at, curve in enumerate(curves.values()):
            nominal = nominal + curve.change(curve.centre)
            sides[:, at] = curve.sides(reaches[at])
            noise += curve.noise(curve.centre + curve.width * values[at])
        names = [f"channel-{channel}" for channel in self.fitted]
        histograms = Histograms(binning, names, list(curves), nominal, *(nominal + sides))
        if self.expected_for is None:
            observed = self.data[0].merged(binning.bin_of_cell).sums.clip(min=0) / self.typical_weight
        else:
            observed = (nominal @ self._expected_yields).clip(min=0)
        return Likelihood(histograms, templates, noise, observed)

    @property
    def _expected_yields(self) -> np.ndarray:
        assert self.expected_for is not None
        sums = self.simulation.by_range.sums[self.fitted]
        scaled = sums * (self.expected_for[self.fitted] / sums.sum(axis=1))[:, None]
        return np.bincount(self.binning.components.ravel(), scaled.ravel())

    def _maximum(self, likelihood: Likelihood, start: Point | None) -> Point:
        if self.expected_for is None:
            return likelihood.maximum(start)
        return likelihood.at(self._expected_yields, np.zeros(len(likelihood.histograms.nuisances)))

    @cached_property
    def _solution(self) -> tuple[Likelihood, Point, dict[str, Curve]]:
        """A fit without nuisances shows what is noise. Then each round bends the model through the last."""
        likelihood = self._likelihood({}, np.zeros(0), np.zeros(0))
        best = self._maximum(likelihood, None)
        curves = {name: Curve(variation, self.binning) for name, variation in self.variations.items()}
        denoise(
            list(curves.values()),
            best.shares,
            best.yields,
            best.expected + likelihood.cautious_variances(best),
        )
        best = best._replace(nuisances=np.zeros(len(curves)))
        if curves and self.expected_for is None:
            best = self._likelihood(curves, best.nuisances, np.full(len(curves), 2.0)).best_start(best.yields)
        reaches = np.abs(best.nuisances).clip(min=1)
        for _ in range(MOST_ROUNDS if curves else 0):
            before = best.nuisances
            likelihood = self._likelihood(curves, before, reaches)
            best = self._maximum(likelihood, best)
            # The diagonal of this response is a nuisance's variance.
            variances = np.diag(likelihood.response(best)[1][len(best.yields) :])
            used, reaches = reaches, np.sqrt(np.square(best.nuisances) + variances)
            if (np.square(best.nuisances - before) < 0.01 * variances).all() and np.allclose(
                used, reaches, atol=0.1
            ):
                break
        return likelihood, best, curves

    @property
    def likelihood(self) -> Likelihood:
        """Under the mean probabilities, which give the central values."""
        return self._solution[0]

    @property
    def best(self) -> Point:
        """Its maximum, in effective events."""
        return self._solution[1]

    def goodness_of_fit(self) -> GoodnessOfFit:
        """Test whether the templates describe the data."""
        return self.likelihood.goodness_of_fit(self.best, self._scales)

    def _statistical_parts(self, response: np.ndarray) -> dict[str, np.ndarray]:
        """The covariances from the data and from the simulation, for a `response[parameters, bins]`."""
        _, best, curves = self._solution
        count = len(best.yields)
        # [bins, components, parameters]. A template's sum is fixed: its sample's size says nothing of a
        # yield.
        moves = -best.yields[:, None] * response.T[:, None, :]
        centred = moves - np.einsum("bc,bcp->cp", self.templates.shares, moves)
        simulation = np.tensordot(centred * self.templates.variances[:, :, None], centred, ([0, 1], [0, 1]))
        if curves:
            simulation += added_covariance(
                list(curves.values()), self._nuisance_values, moves.reshape(-1, len(response))
            )
        # A channel with no events still has the error of one.
        lacking = np.pad((1 - best.yields).clip(min=0), (0, len(response) - count))
        data = (response * self._scales * best.expected) @ response.T + np.diag(lacking)
        return {"data": data, "simulation": _positive_part(simulation)}

    @property
    def _nuisance_values(self) -> np.ndarray:
        _, best, curves = self._solution
        return np.array(
            [own.centre + own.width * at for own, at in zip(curves.values(), best.nuisances, strict=True)]
        )

    @cached_property
    def parameters(self) -> Measured:
        """The components' yields in effective events, and then the nuisances as the workspace has them.

        The systematic part is what the covariance gains when the nuisances are set free.
        """
        likelihood, best, curves = self._solution
        count = len(best.yields)
        parts = self._statistical_parts(likelihood.response(best, profiled=False)[0])
        systematic = np.zeros_like(parts["data"])
        if curves:
            by_counts, by_constraints = likelihood.response(best)
            total = sum(self._statistical_parts(by_counts).values()) + by_constraints @ by_constraints.T
            for at, (curve, value) in enumerate(zip(curves.values(), self._nuisance_values, strict=True)):
                # What moves a yield the same way on both sides has no slope, and is an error all the same.
                reach = curve.width * np.sqrt(total[count + at, count + at])
                total += np.outer(*[by_counts @ curve.bend(value, reach) @ best.yields] * 2)
            systematic = _positive_part(total - sum(parts.values()), np.sqrt(np.diag(total)))
        posterior = np.zeros_like(systematic)
        # With nuisances, the draws' disagreement would count the declared differences a second time.
        if not curves and self.expected_for is None and len(self.simulation.cells) > 1:
            posterior = self._posterior_covariance()
        return Measured(np.concatenate(best[:2]), parts | {"posterior": posterior, "systematic": systematic})

    @cached_property
    def efficiencies(self) -> np.ndarray:
        """[channels]: the chance that an event passes the cut and can be scored, with no shift."""
        return self.simulation.efficiencies()[0][self.fitted]

    @cached_property
    def _to_produced(self) -> np.ndarray:
        """[channels, parameters]"""
        by_yield = self._of_components * (self.typical_weight / self.efficiencies)[:, None]
        return np.pad(by_yield, ((0, 0), (0, len(self.variations))))

    @cached_property
    def produced(self) -> Measured:
        """[channels]: the yields before any event was cut or lost."""
        values = self._to_produced @ self.parameters.values
        of_efficiencies = (
            np.square(values / self.efficiencies) * self.simulation.efficiencies()[1][self.fitted]
        )
        return self.parameters.mapped(values, self._to_produced).plus("simulation", of_efficiencies)

    @cached_property
    def fractions(self) -> Measured:
        """[channels]: the shares of the produced events, which add up to 1."""
        return self.produced.as_shares()

    @cached_property
    def _to_fractions(self) -> np.ndarray:
        """[channels, parameters]: the derivatives of the fractions."""
        shares = self.fractions.values
        return (np.eye(len(shares)) - shares[:, None]) @ self._to_produced / self.produced.values.sum()

    @cached_property
    def _in_ranges(self) -> Measured:
        best, binning = self.best, self.binning
        of_bins = np.eye(binning.grid.ranges)[binning.range_of_bin].T
        # [channels, ranges, parameters]
        by_yield = self._of_components[:, None, :] * (of_bins @ best.shares)
        by_nuisance = np.einsum("cg,krg->crk", self._of_components * best.yields, of_bins @ best.slopes)
        jacobian = self.typical_weight * np.concatenate([by_yield, by_nuisance], axis=2)
        values = self.typical_weight * by_yield @ best.yields
        return self.parameters.mapped(values.ravel(), jacobian.reshape(values.size, -1))

    @property
    def is_tied(self) -> np.ndarray:
        """[channels, ranges]: whether a yield rests on how the simulation shares out its component."""
        components = self.binning.components
        sums = self.simulation.by_range.sums[self.fitted]
        return sums < LEAST_OWN_SHARE * np.bincount(components.ravel(), sums.ravel())[components]

    @cached_property
    def spectrum(self) -> Measured:
        """[channels × ranges]: the data's scored events of each channel in each range, channel by channel."""
        components = self.binning.components.ravel()
        whole = self.typical_weight * self.best.yields[components]
        values = self._in_ranges.values
        # A tied range is known only as well as the simulation, and chance, share out its component.
        one_event = whole * self.templates.one_event[components]
        rest = (1 - values / np.maximum(whole, 1e-300)).clip(0, 1) * (np.bincount(components)[components] > 1)
        spectrum = self._in_ranges.plus("simulation", rest * one_event * (values + one_event))
        return spectrum.plus("data", rest * values * self.typical_weight)

    @cached_property
    def yields(self) -> Measured:
        """[channels]: the data's scored events of each channel. The errors have the total's Poisson error."""
        summing = np.repeat(np.eye(len(self.fitted)), self.binning.grid.ranges, axis=1)
        return self._in_ranges.mapped(summing @ self._in_ranges.values, summing)

    @cached_property
    def nuisances(self) -> Measured:
        """[nuisances]: in units of each one's sigma."""
        widths = [curve.width for curve in self._solution[2].values()]
        jacobian = np.pad(np.diag(widths), ((0, 0), (len(self.best.yields), 0)))
        return self.parameters.mapped(self._nuisance_values, jacobian)

    @property
    def priors(self) -> np.ndarray:
        """[nuisances, 2]: the mean and the standard deviation of each before the fit."""
        return np.reshape([(curve.centre, curve.width) for curve in self._solution[2].values()], (-1, 2))

    @property
    def impacts(self) -> np.ndarray:
        """[nuisances, channels]: how far each fraction moves when a nuisance rises by its fitted error."""
        count = len(self.best.yields)
        together = self.parameters.covariance[count:] @ self._to_fractions.T
        return together / self.parameters.errors()[count:, None]

    @cached_property
    def response(self) -> np.ndarray:
        """[channels, bins]: how much each fraction moves for one more unit of weight in a bin."""
        return self._to_fractions @ self.likelihood.response(self.best)[0] / self.typical_weight

    @property
    def counted(self) -> np.ndarray:
        """[all channels, ranges]: the weight for which each is the most probable. Migration biases these."""
        sums = self.data.sums[0].reshape(self.binning.grid).sum(axis=(2, 3)).T
        return np.pad(sums, ((0, int(self.simulation.has_unclaimed)), (0, 0)))

    @property
    def all_but_removed(self) -> np.ndarray:
        """The channels whose efficiency is so small that dividing by it spoils every fraction."""
        return self.fitted[self.efficiencies < LEAST_RELATIVE_EFFICIENCY * self.efficiencies.max()]

    @property
    def upper_limits(self) -> np.ndarray:
        """[channels]: one-sided 95% upper limits on the fractions.

        As in Wilson's interval, the variance is that at the limit u and not at the estimate f. So u solves
        (u − f)² = z² (σ² + k (u − f)), where k is the variance that a unit of fraction adds and z = 1.64.
        """
        z = norm.ppf(LIMIT_CONFIDENCE)
        shares = (
            self._of_components @ self.templates.shares.T / self._of_components.sum(axis=1, keepdims=True)
        )
        of_one_event = (np.square(self.response) * self._scales * self.typical_weight * shares).sum(axis=1)
        half = z**2 * of_one_event.clip(min=0) * self.efficiencies * self.produced.values.sum() / 2
        return np.minimum(self.fractions.values + half + np.hypot(half, z * self.fractions.errors()), 1)

    def workspace(self, names: Sequence[str]) -> dict[str, Any]:
        """The likelihood for pyhf, with the fitted channels' `names`. Its factors are fractions."""
        likelihood, best, _ = self._solution
        own = likelihood.histograms
        units = self.produced.values.sum() / self._to_produced.sum(axis=0)[: len(best.yields)]
        scaled = replace(
            own, channels=names, nominal=own.nominal * units, ups=own.ups * units, downs=own.downs * units
        )
        centres = likelihood.centres
        return scaled.workspace(
            likelihood.observed, best.yields / units, likelihood.constraints(best, centres), centres
        )

    def _posterior_covariance(self) -> np.ndarray:
        """How much more the yields move from draw to draw than chance would move them.

        Each draw makes its own templates, so any network gives an unbiased fit, and the draws' fits differ
        only because they bin the same finite samples otherwise. The other two parts hold that already.
        What exceeds it is the draws' disagreement about events that the simulation does not describe.
        """
        simulation, binning = self.simulation, self.binning
        rows = range(1, len(simulation.cells))
        points = [self.best._replace(shares=simulation.templates(binning, row).shares) for row in rows]
        responses = np.array([self.likelihood.response(point)[0] for point in points])
        fits = np.einsum(
            "scb,sb->sc", responses, self.data[1:].merged(binning.bin_of_cell).sums / self.typical_weight
        )
        fits -= fits.mean(axis=0)
        excess = fits.T @ fits / len(fits)
        places, used = binning.places(simulation.cells[0], simulation.channels)
        components, weights = places % binning.shape[1], simulation.weights[used]
        stands_for = (self.best.yields / np.bincount(components, weights))[components] * weights
        for part in np.array_split(np.arange(len(used)), 1 + len(used) * responses[:, :, 0].size // 2**21):
            bins = binning.bin_of_cell[simulation.cells[1:, used[part]]]
            moves = responses[np.arange(len(bins))[:, None], :, bins]
            moves -= moves.mean(axis=0)
            # A simulated event fluctuates itself, and so do the data events that it stands for.
            squares = stands_for[part] * (stands_for[part] + self._scales[bins[0]])
            excess -= np.tensordot(moves * squares[:, None], moves, ([0, 1], [0, 1])) / len(bins)
        return _positive_part(excess)


def _positive_part(matrix: np.ndarray, units: np.ndarray | float = 1.0) -> np.ndarray:
    """Noise can leave a difference of covariances negative in some directions, which no covariance is.

    Those directions are found with the values in their `units`.
    """
    scales = np.outer(units, units)
    values, vectors = np.linalg.eigh(matrix / scales)
    return (vectors * values.clip(min=0)) @ vectors.T * scales
