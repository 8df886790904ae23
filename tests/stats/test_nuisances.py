"""The fit with nuisances, on a toy whose network and detector are a few lines of NumPy."""

import numpy as np
import pyhf
import pytest
from scipy.special import softmax

from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.morphing import Variation
from bdgcnn.stats.predictions import Predictions
from bdgcnn.stats.regions import Regions
from bdgcnn.stats.templates import Counts, Placed, Simulation, cells

TRUTH = np.array([0.6, 0.3, 0.1])
TWO_SIDED, ONE_SIDED = (-2, -1, 1, 2), (1, 2)


class Events:
    """Each has three logits, a mass that rises with its channel, and the luck that a smearing will use."""

    def __init__(self, random, counts):
        self.channels = np.repeat(np.arange(3), counts)
        self.logits = 2.2 * np.eye(3)[self.channels] + random.normal(size=(len(self.channels), 3))
        self.luck = random.normal(size=self.logits.shape)
        self.mass = np.exp(random.normal(0.3 * self.channels, 0.4))

    def seen(self, gain=0.0, smear=0.0, shuffle=0.0, bend=0.0):
        """`shuffle` turns the noise into other noise: events move, and no distribution does."""
        signal = 2.2 * np.eye(3)[self.channels]
        noise = np.cos(0.3 * shuffle) * (self.logits - signal) + np.sin(0.3 * shuffle) * self.luck
        logits = (
            signal
            + noise
            + 0.4 * smear * self.luck
            + np.array([0, 0.15 * gain + 0.04 * gain**2, 0.2 * abs(bend)])
        )
        mass = self.mass * (1 + 0.05 * gain)
        found = cells(Predictions(np.float32(softmax(2 * logits, axis=1))[None]), None)[:1]
        return np.where(mass > 0.6, found, -1), np.float32(mass)[:, None]


def fit(random, events, simulated, true, declared, constrain=False, edges=(), expected_for=None):
    simulation, data = Events(random, [simulated] * 3), Events(random, random.poisson(events * TRUTH))
    columns = slice(int(constrain or len(edges) > 0))
    found, mass = simulation.seen()
    weights = np.ones(3 * simulated)
    regions = Regions.fit(np.array(edges), found[0], mass[:, columns], weights, 3)

    def placed(sample, **shifts):
        found, mass = sample.seen(**shifts)
        return Placed(regions.refine(found[0], mass[:, columns]), sample.channels, np.ones(len(mass)))

    nominal, observed = placed(simulation), placed(data, **true)
    kept = nominal.cells >= 0
    fates = Counts.of(3 * kept + nominal.channels, weights, 6).reshaped(2, 3)
    grid = regions.grid
    templates = Simulation(
        nominal.cells[None, kept],
        nominal.channels[kept],
        weights[kept],
        fates,
        False,
        grid.ranges,
        grid.slices,
    )
    variations = {
        name: Variation(
            {0: nominal} | {at: placed(simulation, **{name: at}) for at in knots}, True, knots == ONE_SIDED
        )
        for name, knots in declared.items()
    }
    scored = observed.cells[None, observed.cells >= 0]
    result = FractionFit(
        templates, Counts.of(scored, np.ones(scored.size), grid.size), np.arange(3), variations, expected_for
    )
    return result, observed


@pytest.mark.parametrize(("events", "constrain"), [(1500, False), (12_000, True)])
def test_pulls_are_standard_when_the_nuisances_are_drawn_from_their_priors(events, constrain):
    random = np.random.default_rng(0)
    declared = {"gain": TWO_SIDED, "smear": ONE_SIDED}
    pulls = []
    for _ in range(120):
        true = {"gain": random.normal(), "smear": abs(random.normal())}
        result, _ = fit(random, events, 2500, true, declared, constrain)
        off = np.append(result.fractions.values - TRUTH, result.nuisances.values - [*true.values()])
        pulls.append(off / np.append(result.fractions.errors(), result.nuisances.errors()))
    assert np.abs(np.mean(pulls, axis=0)[:3]).max() < 0.25
    assert np.std(pulls, axis=0)[:3] == pytest.approx(1, abs=0.2)
    assert np.std(pulls, axis=0)[3:] == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("gain", [-2, 2])
def test_the_interpolation_holds_at_two_sigma_where_ignoring_the_shift_fails(gain):
    profiled, _ = fit(np.random.default_rng(1), 60_000, 30_000, {"gain": gain}, {"gain": TWO_SIDED}, True)
    assert (np.abs(profiled.fractions.values - TRUTH) < 3 * profiled.fractions.errors()).all()
    assert (
        profiled.nuisances.values[0] == pytest.approx(gain, abs=0.2) and profiled.nuisances.errors()[0] < 0.1
    )
    assert profiled.goodness_of_fit().passed
    blind, _ = fit(np.random.default_rng(1), 60_000, 30_000, {"gain": gain}, {}, True)
    assert (np.abs(blind.fractions.values - TRUTH) / blind.fractions.errors()).max() > 5
    assert not blind.goodness_of_fit().passed


def test_a_shift_that_only_reshuffles_the_simulation_is_not_constrained():
    random = np.random.default_rng(2)
    fits = [fit(random, 100_000, 600, {}, {"shuffle": TWO_SIDED})[0].nuisances for _ in range(20)]
    assert np.median([own.errors()[0] for own in fits]) > 0.95
    assert np.median([abs(own.values[0]) for own in fits]) < 0.1


def test_a_shift_that_acts_alike_on_both_sides_is_an_error_even_if_it_is_not_known_to_be_one_sided():
    result, _ = fit(np.random.default_rng(3), 3000, 20_000, {}, {"bend": TWO_SIDED})
    moved, still = (
        fit(np.random.default_rng(3), 3000, 20_000, {"bend": at}, {})[0].fractions for at in (1, 0)
    )
    assert result.fractions.errors("systematic")[2] == pytest.approx(
        (moved.values - still.values)[2], rel=0.4
    )


def test_an_observer_narrows_the_nuisance_and_the_impacts_add_up_to_the_systematic_error():
    plain, constrained = (
        fit(np.random.default_rng(4), 3000, 20_000, {}, {"gain": TWO_SIDED}, own)[0] for own in (False, True)
    )
    assert constrained.nuisances.errors()[0] < 0.8 * plain.nuisances.errors()[0]
    np.testing.assert_allclose(
        np.abs(plain.impacts[0]), plain.fractions.errors("systematic"), rtol=0.1, atol=2e-4
    )


def test_the_expected_errors_are_those_that_fits_then_get():
    real, observed = fit(np.random.default_rng(5), 8000, 5000, {}, {"gain": TWO_SIDED})
    yields = np.bincount(observed.channels[observed.cells >= 0]).astype(float)
    expected, _ = fit(np.random.default_rng(5), 8000, 5000, {}, {"gain": TWO_SIDED}, expected_for=yields)
    np.testing.assert_allclose(expected.fractions.errors(), real.fractions.errors(), rtol=0.1)
    np.testing.assert_allclose(expected.yields.values, yields, rtol=1e-4)


def test_a_spectrum_closes_in_every_range():
    random = np.random.default_rng(6)
    pulls = []
    for _ in range(60):
        result, observed = fit(
            random, 6000, 3000, {"gain": random.normal()}, {"gain": TWO_SIDED}, edges=(0.6, 1, 1.5, 2.2, 3.5)
        )
        scored = observed.cells >= 0
        ranges = result.binning.grid.locate(observed.cells[scored])[0]
        true = np.bincount(observed.channels[scored] * 5 + ranges, minlength=15)
        # The truth is this sample's own, so its Poisson variance is no part of the difference.
        errors = result.spectrum.errors()
        pulls.append(
            (result.spectrum.values - true) / [errors, np.sqrt(np.maximum(errors**2 - true, 0.1 * true + 1))]
        )
    assert np.abs(np.mean(pulls, axis=0)[0]).max() < 0.35 and np.std(np.array(pulls)[:, 1]) == pytest.approx(
        1, abs=0.25
    )
    assert result.is_tied[0, 4] and not result.is_tied[:, 1].any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("edges", [(), (0.6, 1.2, 9)])
def test_pyhf_finds_the_same_maximum_in_the_workspace(edges):
    declared = {"gain": TWO_SIDED, "smear": ONE_SIDED}
    result, _ = fit(np.random.default_rng(7), 3000, 400, {"gain": 1.2, "smear": 0.5}, declared, edges=edges)
    workspace = pyhf.Workspace(result.workspace(["a", "b", "c"]))
    model = workspace.model()
    best = pyhf.infer.mle.fit(workspace.data(model), model, tolerance=1e-10)
    found = {name: best[model.config.par_slice(name)][0] for name in model.config.par_order}
    fractions = [
        sum(value for name, value in found.items() if name.partition("-")[0] == own) for own in "abc"
    ]
    assert (np.abs(fractions - result.fractions.values) < 0.02 * result.fractions.errors()).all()
    np.testing.assert_allclose([found["gain"], found["smear"]], result.best.nuisances, atol=0.01)
