import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve
from toy import calibration_of, hashes

from bdgcnn.config.schema import ConformalSection
from bdgcnn.outputs import to_json
from bdgcnn.reporting.metrics import metrics as as_metrics
from bdgcnn.stats.conformal import Conformal
from bdgcnn.stats.performance import Scoreboard
from bdgcnn.stats.predictions import Predictions, softmax
from bdgcnn.stats.reliability import fit_temperature, reliability
from bdgcnn.stats.roc import EFFICIENCIES, DrawHistograms, roc
from bdgcnn.stats.weighted import efficiency


def calibrated(count, seed, draws=4):
    """Logits, predictions around them, and channels that really have those probabilities."""
    random = np.random.default_rng(seed)
    logits = 2 * random.normal(size=(count, 3))
    channels = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    noisy = softmax(logits + 0.3 * random.normal(size=(draws, count, 3)))
    return logits, Predictions(noisy.astype(np.float32)), channels


def performance(predictions, channels, weights):
    _, others, their_channels = calibrated(300, 99)
    conformal = Conformal(calibration_of(others.draws, their_channels), ConformalSection(), 4)
    board = Scoreboard(conformal, 0.1, 4, observers=1)
    for part in np.array_split(np.arange(len(channels)), 3):
        observers = (predictions.mean[part, :1] * 4).round()
        own, rows = (
            Predictions(predictions.draws[:, part]),
            {"channel": channels[part], "weight": weights[part]},
        )
        ids = hashes(len(channels))[part]
        rows |= {
            "observers": observers,
            "content_hash": ids,
            "event_hash": ids,
            "size": np.full(len(part), 9),
        }
        board.add(own, conformal.pvalues(own, ids), rows, None)
    return board.performance([0.5, 0.9])


@given(st.integers(0, 999), st.integers(1, 4))
def test_roc_equals_scikit_learn_with_weights_and_ties(seed, digits):
    _, predictions, channels = calibrated(200, seed)
    score, weights = predictions.mean[:, 0].round(digits), np.random.default_rng(seed).uniform(0.1, 3, 200)
    result = roc(score, channels == 0, weights, [0.8])
    assert result.auc.value == pytest.approx(
        metrics.roc_auc_score(channels == 0, score, sample_weight=weights)
    )
    false, true, cuts = metrics.roc_curve(
        channels == 0, score, sample_weight=weights, drop_intermediate=False
    )
    np.testing.assert_allclose(result.background_rate, false[np.searchsorted(true, EFFICIENCIES - 1e-9)])
    (point,), at = result.working_points, np.searchsorted(true, 0.8)
    assert point.threshold == cuts[at]
    assert (point.efficiency.value, point.background_rate.value) == pytest.approx((true[at], false[at]))
    purity = metrics.precision_score(channels == 0, score >= cuts[at], sample_weight=weights)
    assert point.purity.value == pytest.approx(purity)


def test_errors_match_the_spread_over_pseudo_experiments():
    estimates = []
    for seed in range(400):
        _, predictions, channels = calibrated(500, seed, draws=1)
        weights = np.random.default_rng([seed, 1]).exponential(size=500)
        correct = predictions.mean.argmax(axis=1) == channels
        estimates.append(
            [roc(predictions.mean[:, 0], channels == 0, weights, []).auc, efficiency(correct, weights)]
        )
    values, errors = np.transpose(estimates)
    np.testing.assert_allclose(errors.mean(axis=1), values.std(axis=1), rtol=0.1)


def test_the_spread_of_auc_over_draws_equals_scikit_learn():
    _, predictions, channels = calibrated(2000, 0, draws=12)
    histograms, weights = DrawHistograms(12, 3), np.random.default_rng(0).uniform(0, 2, 2000)
    histograms.add(predictions.draws, channels, weights)
    areas = [
        metrics.roc_auc_score(channels == 1, draw[:, 1], sample_weight=weights) for draw in predictions.draws
    ]
    assert histograms.auc_spread(1) == pytest.approx(np.std(areas), rel=0.02)


def test_reliability_equals_scikit_learn():
    _, predictions, channels = calibrated(3000, 1)
    probability = predictions.mean[:, 2]
    observed, stated = calibration_curve(channels == 2, probability, n_bins=15, strategy="uniform")
    result = reliability(probability, channels == 2, np.ones(3000))
    np.testing.assert_allclose([result.observed, result.stated], [observed, stated], atol=1e-6)
    shares = np.histogram(probability, 15, (0, 1))[0] / 3000
    assert result.ece == pytest.approx(shares @ np.abs(observed - stated), abs=1e-6)


def test_a_known_temperature_is_recovered_and_few_events_do_not_run_away():
    logits, _, channels = calibrated(20_000, 2)
    assert fit_temperature(2.5 * logits[None], channels, np.ones(20_000)) == pytest.approx(2.5, rel=0.03)
    assert 0.4 < fit_temperature(logits[None, :3], logits[:3].argmax(axis=1), np.ones(3)) < 1


def test_uncertainty_splits_as_the_entropies_say():
    _, predictions, _ = calibrated(50, 3)
    total = stats.entropy(predictions.draws.mean(axis=0), axis=1)
    np.testing.assert_allclose(predictions.entropy, total, atol=1e-6)
    expected = total - stats.entropy(predictions.draws, axis=2).mean(axis=0)
    np.testing.assert_allclose(predictions.mutual_information, expected, atol=1e-6)
    certain_but_at_odds = Predictions(np.eye(2, dtype=np.float32)[:, None])
    assert certain_but_at_odds.mutual_information == pytest.approx(np.log(2))


def test_overall_figures_equal_scikit_learn():
    _, predictions, channels = calibrated(800, 4)
    weights, mean = np.random.default_rng(4).uniform(0, 3, 800), predictions.mean
    result, weighted = performance(predictions, channels, weights), {"sample_weight": weights}
    assert result.accuracy.value == pytest.approx(
        metrics.accuracy_score(channels, mean.argmax(1), **weighted)
    )
    assert result.nll.value == pytest.approx(metrics.log_loss(channels, mean, **weighted))
    assert result.brier.value == pytest.approx(metrics.brier_score_loss(channels, mean, **weighted))
    for matrix, score in ((result.efficiency_matrix, "recall"), (result.purity_matrix, "precision")):
        expected = getattr(metrics, f"{score}_score")(channels, mean.argmax(1), average=None, **weighted)
        np.testing.assert_allclose(matrix.diagonal(), expected)


def central_values(result):
    def walk(item, key=""):
        if isinstance(item, dict):
            return [number for name, part in item.items() for number in walk(part, name)]
        if isinstance(item, list | np.ndarray):
            return [number for part in item for number in walk(part, key)]
        return [] if key.endswith(("error", "events", "least_rejection")) else [item]

    return walk(as_metrics(result, "abc", ["x"])) + walk(result.set_sizes)


@pytest.mark.parametrize("signed", [False, True])
def test_every_figure_treats_a_weight_as_that_many_events(signed):
    _, predictions, channels = calibrated(600, 5)
    times = np.random.default_rng(5).integers(1, 4, 600)
    chosen, weights = np.arange(600), times.astype(float)
    if signed:  # each event once too often, and once taken away
        chosen, weights = np.tile(chosen, 2), np.concatenate([weights + 1, -np.ones(600)])
    weighted = performance(Predictions(predictions.draws[:, chosen]), channels[chosen], weights)
    repeated = performance(
        Predictions(predictions.draws.repeat(times, 1)), channels.repeat(times), np.ones(times.sum())
    )
    np.testing.assert_allclose(central_values(weighted), central_values(repeated), atol=1e-9)


def test_negative_weights_give_no_nan_and_a_missing_channel_gives_null():
    _, predictions, channels = calibrated(600, 6)
    result = performance(
        predictions, channels, np.random.default_rng(6).choice([1.0, -1.0], 600, p=[0.75, 0.25])
    )
    for channel in result.channels:
        curves = (
            channel.roc.background_rate,
            channel.roc.low,
            channel.roc.high,
            channel.reliability.observed,
            channel.roc.auc,
        )
        assert all(np.isfinite(curve).all() for curve in curves)
    assert np.isfinite(result.accuracy_by_entropy).all()
    without = performance(predictions, channels.clip(0, 1), np.ones(600))
    assert '"auc": null' in to_json(as_metrics(without, "abc", ["x"])["channels"]["c"])
