"""The report's errors on repeated samples, on repeated events, and without sets."""

import numpy as np
import pytest
from toy import hashes

from bdgcnn.config.schema import ConformalSection
from bdgcnn.reporting.metrics import metrics
from bdgcnn.stats.conformal import CalibrationEvents, Conformal
from bdgcnn.stats.paired import SET_SIZE, paired_differences
from bdgcnn.stats.performance import Scoreboard
from bdgcnn.stats.predictions import Predictions, softmax

ALPHA = 0.1
ROW = np.dtype(
    [
        ("probability", np.float32, (3,)),
        ("channel", np.int32),
        ("weight", np.float64),
        ("observers", np.float32, (1,)),
        ("content_hash", np.uint64),
        ("event_hash", np.uint64),
        ("size", np.int32),
    ]
)
KINDS = {
    "channel": ConformalSection(),
    "aps": ConformalSection(score="aps"),
    "marginal": ConformalSection(coverage="marginal"),
    "binned": ConformalSection(observer="x", edges=[0.5, 1.5]),
}


def sample(count, seed):
    """Weighted rows with their probabilities. Channel and observer both make some harder."""
    random = np.random.default_rng(seed)
    rows = np.zeros(count, ROW)
    rows["channel"] = random.integers(0, 3, count)
    rows["observers"] = random.integers(0, 3, (count, 1))
    signal = np.diag([2.0, 1.5, 1.0])[rows["channel"]] * (0.7 + 0.3 * rows["observers"])
    rows["probability"] = softmax(signal + random.normal(size=(count, 3)))
    rows["weight"] = random.uniform(0.2, 2, count)
    rows["content_hash"] = hashes(count, seed)
    rows["event_hash"] = np.arange(count)
    rows["size"] = 9
    return rows


def scoreboard(known, rows, settings=KINDS["channel"], **options):
    """The rows' results, with sets calibrated on `known`."""
    calibration = CalibrationEvents(
        known["probability"][None],
        known["channel"],
        known["weight"],
        known["observers"],
        known["content_hash"],
        np.zeros((0, len(known))),
    )
    conformal = Conformal(calibration, settings, 1, known["observers"][:, 0])
    board = Scoreboard(conformal, ALPHA, 1, observers=1, **options)
    predictions = Predictions(rows["probability"][None])
    observer = rows["observers"][:, 0]
    board.add(predictions, conformal.pvalues(predictions, rows["content_hash"], observer), rows, observer)
    return board


def flat(item, path=""):
    """Every number in nested dicts and lists, by its path."""
    if isinstance(item, list | np.ndarray):
        item = dict(enumerate(item))
    if not isinstance(item, dict):
        return {path: item}
    return {name: value for key, part in item.items() for name, value in flat(part, f"{path}/{key}").items()}


def figures(board):
    return flat(metrics(board.performance([0.8]), "abc", ["x"]))


@pytest.mark.parametrize("kind", KINDS)
def test_errors_on_sets_match_the_spread_over_calibration_and_test_samples(kind):
    estimates = []
    for seed in range(60):
        result = scoreboard(sample(900, seed), sample(6000, 1000 + seed), KINDS[kind]).performance(())
        parts = [result, *result.channels, *result.observers[0]]
        estimates.append([[part.set_size for part in parts], [part.coverage for part in parts]])
    values, errors = np.moveaxis(estimates, -1, 0)
    ratios = np.sqrt(np.square(errors).mean(axis=0)) / values.std(axis=0, ddof=1)
    # A spread over 60 samples is itself uncertain by 9%. Without the calibration's noise, these are near 0.4.
    np.testing.assert_allclose(ratios, 1, atol=0.35)
    np.testing.assert_allclose(ratios.mean(axis=1), 1, atol=0.2)


@pytest.mark.parametrize("shared", [0, 450])
def test_one_network_calibrated_on_two_samples_agrees_with_itself(shared):
    rows, estimates = sample(1500, 999), []
    for seed in range(40):
        known = sample(1200 - shared, seed)
        boards = [scoreboard(part, rows) for part in (known[:600], known[-600:])]
        estimates.append(paired_differences(boards, rows["event_hash"])[1][SET_SIZE])
    values, errors = np.transpose(estimates)
    assert np.sqrt(np.square(values / errors).mean()) == pytest.approx(1, abs=0.3)


def test_a_run_does_not_differ_from_its_copy():
    known, rows = sample(600, 0), sample(500, 1)
    boards = [scoreboard(known, rows), scoreboard(known[::-1], rows)]
    np.testing.assert_allclose(paired_differences(boards, rows["event_hash"]), 0, atol=1e-12)


def test_a_calibration_that_kept_no_hashes_has_its_noise_too():
    known, rows = sample(900, 0), sample(6000, 1)
    expected = scoreboard(known, rows).performance(()).set_size
    known["content_hash"] = 0
    assert scoreboard(known, rows).performance(()).set_size == pytest.approx(expected, rel=0.2)


def test_repeats_count_as_one_event_with_their_summed_weight():
    known, rows = sample(600, 0), sample(400, 1)
    times = np.random.default_rng(0).integers(1, 5, 400)
    repeated = rows.repeat(times)
    repeated["event_hash"] = np.arange(len(repeated))
    rows["weight"] *= times
    board = scoreboard(known, repeated)
    expected = figures(scoreboard(known, rows)) | {"/repeated_events": times.sum() - 400}
    assert figures(board) == pytest.approx(expected)
    assert np.array_equal(board.events["weight"], repeated["weight"])


def test_repeated_calibration_events_do_not_shrink_the_errors():
    known, rows = sample(900, 0), sample(6000, 1)
    once, tenfold = (scoreboard(np.tile(known, times), rows).performance(()) for times in (1, 10))
    assert tenfold.coverage.error == pytest.approx(once.coverage.error, rel=0.05)
    assert tenfold.set_size.error == pytest.approx(once.set_size.error, rel=0.1)


@pytest.mark.parametrize(("first_channel", "expected"), [(1, (3, 2)), (0, (5, 0))])
def test_a_tiny_cloud_is_a_repeat_only_with_its_id_and_where_large_ones_repeat_too(first_channel, expected):
    rows = sample(1, 1).repeat(5)
    rows["channel"] = [first_channel, 1, 2, 2, 2]
    rows["size"] = [9, 9, 1, 1, 1]
    rows["event_hash"] = [0, 0, 1, 2, 2]
    result = scoreboard(sample(600, 0), rows).performance(())
    assert (result.events, result.repeated) == expected


def test_renumbered_repeats_do_not_shrink_the_paired_errors():
    known, rows = sample(600, 0), sample(400, 1)
    rows["event_hash"] //= 2

    def differences(rows):
        blurred = rows.copy()
        blurred["probability"] = softmax(np.log(rows["probability"]) * [1, 0.5, 2])
        boards = [scoreboard(known, rows), scoreboard(known, blurred)]
        return paired_differences(boards, rows["event_hash"])[1]

    # Each copy takes the id of another event.
    repeated = np.tile(rows, 4)
    repeated["event_hash"] += np.arange(4, dtype=np.uint64).repeat(400)
    np.testing.assert_allclose(differences(repeated), differences(rows), atol=1e-7)


def test_without_sets_only_the_figures_about_sets_are_missing():
    known, rows = sample(600, 0), sample(400, 1)
    boards = [scoreboard(known, rows), scoreboard(known, rows, has_sets=False)]
    usual, without = map(figures, boards)
    for path, value in usual.items():
        is_about_sets = any(
            word in path for word in ("coverage", "set_size", "calibration_events", "alone", "in_sets")
        )
        is_about_sets |= path.endswith("threshold") and "working_points" not in path
        assert np.isnan(without[path]) if is_about_sets else np.array_equal(without[path], value, True), path
    assert np.isnan(boards[1].performance(()).set_sizes).all()
    missing = np.isnan(paired_differences(boards, rows["event_hash"])[1])
    assert missing[SET_SIZE].all() and missing.sum() == 2
