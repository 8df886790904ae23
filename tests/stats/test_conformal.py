import crepes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bdgcnn.stats.conformal import Calibration, Conformal, in_set
from bdgcnn.stats.predictions import Predictions


def one_channel(scores, weights=None):
    weights = np.ones(len(scores)) if weights is None else weights
    return Conformal(Calibration(np.float32(scores)[None], np.zeros(len(scores), int), weights), 1, draws=1)


def pvalues(conformal, scores):
    return conformal.pvalues(Predictions(np.float32(scores)[None, :, None]))[:, 0]


@given(st.integers(0, 999))
def test_pvalues_equal_crepes_with_ties(seed):
    random = np.random.default_rng(seed)
    scores, channels = np.float32(random.random(150).round(2)), np.arange(150) % 3
    new = np.float32(random.random((40, 3)).round(2))
    actual = Conformal(Calibration(scores[None], channels, np.ones(150)), 3, 1).pvalues(
        Predictions(new[None])
    )
    reference = crepes.ConformalClassifier().fit(-scores, bins=channels)
    for channel in range(3):
        expected = reference.predict_p(-new, bins=np.full(40, channel), smoothing=False)[:, channel]
        np.testing.assert_allclose(actual[:, channel], expected, rtol=2e-7)


@given(st.integers(1, 120), st.sampled_from([0.01, 0.05, 0.1, 0.32]))
def test_coverage_over_all_ranks_meets_both_finite_sample_bounds(count, alpha):
    # A new event is equally likely to fall into each of the count + 1 gaps.
    conformal, gaps = one_channel((np.arange(count) + 1) / 128), (np.arange(count + 1) + 0.5) / 128
    levels = pvalues(conformal, gaps)
    inside = in_set(levels, alpha)
    assert 1 - alpha - 1e-9 <= inside.mean() <= 1 - alpha + 1 / (count + 1)
    assert np.array_equal(inside, levels > np.float32(alpha))
    assert np.array_equal(inside, gaps >= conformal.thresholds(alpha)[0])


@pytest.mark.parametrize(("count", "always"), [(0, True), (18, True), (19, False)])
def test_a_channel_with_too_few_events_is_always_in_the_set(count, always):
    conformal = one_channel(np.full(count, 0.9))
    assert conformal.always_in_set(0.05) == [always]
    assert in_set(pvalues(conformal, [0.0]), 0.05) == always


@pytest.mark.parametrize("negative_share", [0, 0.2])
def test_weighted_coverage_holds(negative_share):
    random = np.random.default_rng(0)
    scores, new = random.random((2, 40_000))
    signs = np.where(random.random(40_000) < negative_share, -1, 1)
    levels = pvalues(one_channel(scores, signs * scores**2), new)
    assert np.average(in_set(levels, 0.1), weights=new**2) == pytest.approx(0.9, abs=0.01)
    assert (np.diff(levels[np.argsort(new)]) >= 0).all()
    assert 0 < levels.min() < levels.max() <= 1


@pytest.mark.parametrize("draws", [1, 8, 50])
def test_coverage_holds_for_any_number_of_draws(draws):
    random = np.random.default_rng(1)
    calibration = Calibration(np.float32(random.random((8, 5000))), np.zeros(5000, int), np.ones(5000))
    levels = Conformal(calibration, 1, draws).pvalues(
        Predictions(np.float32(random.random((draws, 5000, 1))))
    )
    assert in_set(levels, 0.1).mean() == pytest.approx(0.9, abs=0.02)
