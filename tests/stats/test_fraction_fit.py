import numpy as np
import pytest
from scipy import optimize, stats

from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.likelihood import Likelihood
from bdgcnn.stats.predictions import Predictions, softmax
from bdgcnn.stats.templates import TIERS, Binning, Counts, Grid, Simulation, Templates, cells
from bdgcnn.stats.workspace import Histograms

TRUTH, EFFICIENCIES, DRAWS = np.array([0.7, 0.25, 0.05]), np.array([0.9, 0.6, 0.8]), 6


def sample(random, produced, weights="none", disagreement=0.0, noise=0.4):
    """Events under a network that is overconfident and favours the last channel. Some are lost."""
    channels = np.repeat(np.arange(3), produced)
    scored = random.random(len(channels)) < EFFICIENCIES[channels]
    logits = 2.2 * np.eye(3)[channels] + random.normal(size=(len(channels), 3)) + [0, 0, 0.7]
    draws = 2 * logits + noise * random.normal(size=(DRAWS, *logits.shape))
    draws[:, :, 0] += disagreement * np.linspace(-1, 1, DRAWS)[:, None]
    weight = np.ones(len(channels)) if weights == "none" else random.uniform(0.2, 1.8, len(channels))
    if weights == "signed":
        weight *= np.where(random.random(len(channels)) < 0.2, -1, 1)
    if weights == "uneven":
        weight = random.lognormal(0, 1, len(channels))
    fates = Counts.of(scored * 3 + channels, weight, 6)
    found = cells(Predictions(np.float32(softmax(draws[:, scored]))), None)
    return Simulation(
        found, channels[scored], weight[scored], Counts(fates.sums.reshape(2, 3), fates.squares.reshape(2, 3))
    )


def fit_to(data, simulation):
    return FractionFit(simulation, Counts.of(data.cells, data.weights, 3 * TIERS), np.arange(3))


@pytest.mark.parametrize(
    ("events", "simulated", "weights"),
    [(1000, 3000, "none"), (6000, 500, "none"), (2000, 2000, "signed"), (4000, 1500, "uneven")],
)
def test_pulls_are_standard_whichever_sample_limits_the_fit(events, simulated, weights):
    random = np.random.default_rng(0)
    fits = [
        fit_to(
            sample(random, random.poisson(events * TRUTH), weights), sample(random, [simulated] * 3, weights)
        )
        for _ in range(400)
    ]
    pulls = np.array([(fit.fractions.values - TRUTH) / fit.fractions.errors() for fit in fits])
    assert np.abs(pulls.mean(axis=0)).max() < 0.2
    assert pulls.std(axis=0) == pytest.approx(1, abs=0.15)
    assert np.mean([fit.counted[2, 0] / fit.counted.sum() for fit in fits]) > 2 * TRUTH[2]
    correlation = np.mean(
        [fit.fractions.covariance[0, 1] / fit.fractions.errors()[:2].prod() for fit in fits]
    )
    assert correlation == pytest.approx(np.corrcoef(pulls.T)[0, 1], abs=0.08)


def test_separate_channels_have_multinomial_errors_however_small_the_simulation():
    def separate(counts):
        channels = np.repeat(np.arange(3), counts)
        fates = np.array([[0, 0, 0], counts], float)
        return Simulation(
            np.tile(channels * TIERS + 5, (3, 1)), channels, np.ones(len(channels)), Counts(fates, fates)
        )

    fit = fit_to(separate([700, 250, 50]), separate([2000] * 3))
    np.testing.assert_allclose(fit.fractions.values, TRUTH, atol=1e-9)
    np.testing.assert_allclose(
        fit.fractions.parts["data"], (np.diag(TRUTH) - np.outer(TRUTH, TRUTH)) / 1000, rtol=1e-6
    )
    assert np.abs(fit.fractions.parts["simulation"]).max() < 1e-3 * fit.fractions.parts["data"].max()
    assert not fit.fractions.parts["posterior"].any()
    absent = fit_to(separate([700, 300, 0]), separate([10**5] * 3))
    assert (absent.fractions.values[2], absent.fractions.errors()[2]) == (
        0,
        pytest.approx(1 / 1000, rel=0.01),
    )
    assert 1000 * absent.upper_limits[2] == pytest.approx(-np.log(0.05), rel=0.2)


@pytest.mark.parametrize("seed", range(8))
def test_with_exact_templates_it_is_the_poisson_maximum(seed):
    random = np.random.default_rng(seed)
    shares = random.dirichlet(np.ones(12), 3).T
    counts = random.poisson(shares @ [900, 300, 10]).astype(float)
    binning = Binning(Grid(1, 12, 1, 1), np.arange(12), np.arange(3), np.arange(3)[:, None])
    histograms = Histograms(binning, ["a", "b", "c"], [], shares, *np.zeros((2, 0, 12, 3)))
    yields = (
        Likelihood(
            histograms,
            Templates(shares, 0 * shares, 0 * shares),
            0 * shares,
            counts,
        )
        .maximum()
        .yields
    )

    def cost(guess):
        return -stats.poisson.logpmf(counts, shares @ guess).sum()

    best = optimize.minimize(cost, np.full(3, 400.0), bounds=[(1e-9, None)] * 3, tol=1e-12)
    assert cost(yields) == pytest.approx(best.fun, abs=1e-4)


def test_a_fraction_at_zero_stays_there_with_a_limit_that_covers():
    random = np.random.default_rng(1)
    for true, at_zero in ((0.0, 0.5), (0.015, 0.0)):
        fits = [
            fit_to(
                sample(random, random.poisson(1000 * np.array([0.7, 0.3 - true, true]))),
                sample(random, [1000] * 3),
            )
            for _ in range(150)
        ]
        found, errors, limits = np.transpose(
            [[fit.fractions.values[2], fit.fractions.errors()[2], fit.upper_limits[2]] for fit in fits]
        )
        assert found.min() >= 0 and errors.min() > 0
        assert np.mean(found == 0) == pytest.approx(at_zero, abs=0.15)
        assert np.mean(limits >= true) > 0.92 and np.mean(found > true + 2 * errors) < 0.06
        assert np.median(limits) < true + 0.02


def test_the_posterior_part_is_only_the_disagreement_beyond_chance():
    random = np.random.default_rng(2)

    def share_of_variance(disagreement):
        data = sample(random, random.poisson(5000 * TRUTH), disagreement=disagreement, noise=1.5)
        fit = fit_to(data, sample(random, [2000] * 3, noise=1.5))
        return np.trace(fit.fractions.parts["posterior"]) / np.trace(fit.fractions.covariance)

    assert np.mean([share_of_variance(0) for _ in range(20)]) < 0.08
    assert share_of_variance(1.5) > 0.6


@pytest.mark.parametrize("events", [60, 5000])
def test_the_goodness_of_fit_is_uniform_when_the_simulation_is_right(events, monkeypatch):
    monkeypatch.setattr("bdgcnn.stats.likelihood.TOYS", 60)
    random = np.random.default_rng(3)
    fits = [
        fit_to(sample(random, random.poisson(events * TRUTH)), sample(random, [600] * 3)) for _ in range(60)
    ]
    assert stats.kstest([fit.goodness_of_fit().p_value for fit in fits], "uniform").pvalue > 0.01


def test_the_scale_of_the_weights_does_not_matter():
    random = np.random.default_rng(4)
    data, simulation = sample(random, [700, 250, 50], "positive"), sample(random, [500] * 3, "positive")
    factors = np.array([1e-6, 1.0, 40.0])
    fates = Counts(simulation.fates.sums * factors, simulation.fates.squares * factors**2)
    scaled = fit_to(
        Simulation(data.cells, data.channels, 1e-9 * data.weights, data.fates),
        Simulation(
            simulation.cells, simulation.channels, simulation.weights * factors[simulation.channels], fates
        ),
    )
    plain = fit_to(data, simulation)
    np.testing.assert_allclose(scaled.fractions.values, plain.fractions.values, rtol=1e-5)
    np.testing.assert_allclose(scaled.fractions.covariance, plain.fractions.covariance, rtol=1e-5)
    np.testing.assert_allclose(scaled.upper_limits, plain.upper_limits, rtol=1e-5)
    assert scaled.goodness_of_fit().p_value == pytest.approx(plain.goodness_of_fit().p_value, abs=0.02)
