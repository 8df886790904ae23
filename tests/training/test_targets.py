import json

import awkward as ak
import numpy as np
import pytest
import torch
from crepes import ConformalRegressor
from toy import predicted, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.onnx.check import Exported
from bdgcnn.stats.regression import LOG_WIDTH_LIMIT, Intervals, Regressed
from bdgcnn.stats.resolution import RECORD, quality
from bdgcnn.training.likelihood import target_nll

TARGETS = {
    "visible": {"value": "truth", "ratio_to": "sum(hit_e)", "channels": ["narrow", "hot"]},
    "signed": "offset",
}


def with_truth(count, seed):
    """The truth is twice the light, with a smearing that falls with the number of hits."""
    events = toy_events(count, seed)
    random, sizes = np.random.default_rng(seed + 100), np.asarray(ak.num(events["hit_e"]))
    smearing = 1 + 0.2 * random.normal(size=count) / np.sqrt(sizes)
    light = np.asarray(ak.sum(events["hit_e"], axis=1))
    return events | {
        "truth": 2 * light * smearing,
        "offset": np.log(sizes) - 2 + 0.1 * random.normal(size=count),
    }


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("targets") / "train.root", with_truth(4000, 1))


@pytest.fixture(scope="module")
def regressing(file):
    return bdgcnn.train(toy_config(file, file.parent / "run", targets=TARGETS, points__max=None))


def test_the_likelihood_is_torchs_gaussian_and_skips_what_is_missing():
    outputs, truths = torch.randn(1, 6, 4, requires_grad=True), torch.randn(6, 2)
    widths = torch.exp(LOG_WIDTH_LIMIT * torch.tanh(outputs[0, :, 2:] / LOG_WIDTH_LIMIT))
    expected = -torch.distributions.Normal(outputs[0, :, :2], widths).log_prob(truths) - np.log(2 * np.pi) / 2
    truths[2, 1], expected[2, 1] = np.nan, 0
    nll = target_nll(outputs, truths, is_steadied=False)
    torch.testing.assert_close(nll, expected)
    (gradient,) = torch.autograd.grad(nll.sum(), outputs)
    assert gradient.isfinite().all() and not gradient[0, 2, [1, 3]].any()


def test_the_intervals_are_those_of_crepes():
    random = np.random.default_rng(0)
    known, new = (Regressed(*np.float32(random.uniform(0.5, 2, (2, 3, count, 1)))) for count in (333, 20))
    truths = random.normal(known.mean, known.total)
    theirs = ConformalRegressor().fit((truths - known.mean)[:, 0], sigmas=known.total[:, 0])
    expected = theirs.predict_int(new.mean[:, 0], sigmas=new.total[:, 0], confidence=0.9)
    ours = Intervals(known, truths, np.ones(333), draws=3).ends(new, 0.1)
    np.testing.assert_allclose(np.hstack(ours), expected, atol=1e-5)


def test_response_resolution_and_pulls_of_a_gaussian():
    records = np.zeros(40_000, RECORD)
    records["truth"], records["error"] = 10, 0.5
    records["mean"] = np.random.default_rng(0).normal(11, 1, len(records))
    records["low"], records["high"] = records["mean"] - 1, records["mean"] + 1
    found = quality(records, np.ones(len(records)), is_ratio=True)
    for name, expected in {
        "response": 1.1,
        "resolution": 0.0994,
        "pull_mean": 2,
        "pull_width": 2,
        "coverage": 0.4772,
    }.items():
        value, error = getattr(found, name)
        assert abs(value - expected) < 3.5 * error < 0.05 * expected, name


def test_the_interval_covers_and_widens_where_the_truth_is_smeared(regressing, tmp_path):
    events = with_truth(3000, 2)
    truth, has_it = events.pop("truth"), events["label"] != 1
    del events["offset"]
    ntuple = predicted(regressing, events, tmp_path, save_draws=True)
    mean, std, epistemic, low, high = (
        np.asarray(ntuple[f"bdgcnn_target_visible{suffix}"])
        for suffix in ("", "_std", "_std_epistemic", "_low", "_high")
    )
    assert np.median((mean / truth)[has_it]) == pytest.approx(1, abs=0.01)
    assert ((low <= truth) & (truth <= high))[has_it].mean() == pytest.approx(0.95, abs=0.025)
    assert ((mean - truth) / std)[has_it].std() == pytest.approx(1, abs=0.15)
    sizes, relative = np.asarray(ak.num(events["hit_e"])), (high - low) / mean
    assert np.median(relative[sizes < 3]) > 1.8 * np.median(relative[sizes > 15])
    draws = np.asarray(ntuple["bdgcnn_draws_target__visible"])
    np.testing.assert_allclose([draws.mean(axis=1), draws.std(axis=1)], [mean, epistemic], rtol=1e-2)
    again = predicted(bdgcnn.load(regressing.folder, "cpu"), events, tmp_path / "again")
    assert ak.array_equal(again["bdgcnn_target_visible_high"], high)


def test_the_report_has_each_target_by_channel_and_observer(regressing):
    metrics = json.loads((regressing.folder / "metrics.json").read_text())
    visible, signed = metrics["targets"]["visible"], metrics["targets"]["signed"]
    assert visible["is_ratio"] and not signed["is_ratio"]
    assert visible["channels"]["wide"]["events"] == 0 < signed["channels"]["wide"]["events"]
    assert sum(part["events"] for part in visible["observers"]["energy"]) == visible["events"]
    assert 0.09 < signed["resolution"] < 0.25  # the smearing is 0.1, and the spread 0.8
    assert metrics["accuracy"] > 0.7
    assert (regressing.folder / "figures" / "targets.png").exists()


def test_a_reference_of_zero_leaves_the_row_unscored(regressing, tmp_path):
    events = toy_events(5, 3)
    events["hit_e"] = events["hit_e"] * np.float32([1, 0, 1, 1, 1])
    ntuple = predicted(regressing, events, tmp_path)
    assert np.isnan(ntuple["bdgcnn_target_visible"]).tolist() == [False, True, False, False, False]


def test_targets_export(regressing, tmp_path):
    events = toy_events(1, 4, sizes=[9])
    model = Exported(bdgcnn.export(regressing, output=tmp_path / "m.onnx").read_bytes(), cmssw=False)
    eta, phi, energy = (np.asarray(events[name][0], float) for name in ("hit_eta", "hit_phi", "hit_e"))
    points = {"u": eta - eta.mean(), "v": phi - phi.mean(), "log(hit_e)": np.log(energy), "hit_e": energy}
    outputs, ntuple = (
        model(points, {"sum(hit_e)": energy.sum(keepdims=True)}),
        predicted(regressing, events, tmp_path),
    )
    for name in ("visible", "visible_low", "signed_std"):
        np.testing.assert_allclose(outputs[f"target_{name}"], ntuple[f"bdgcnn_target_{name}"], rtol=1e-3)


@pytest.mark.parametrize("method", ["bootstrap", "laplace"])
def test_a_pure_regression(file, new_file, tmp_path, refusal, method):
    config = toy_config(
        file, tmp_path / "run", targets={"signed": "offset"}, data__label=None, posterior__method=method
    )
    del config["channels"]
    run = bdgcnn.train(config)
    metrics = bdgcnn.evaluate(run, output=tmp_path / "report")
    assert "accuracy" not in metrics and metrics["targets"]["signed"]["resolution"] < 0.2
    assert "Confusion" not in (tmp_path / "report" / "report.html").read_text()
    ntuple = predicted(run, toy_events(20, 2), tmp_path)
    assert "bdgcnn_target_signed_low" in ntuple and "bdgcnn_pred" not in ntuple
    assert "only targets" in refusal("fractions", run.folder, new_file, "--output", tmp_path / "fit")
    assert bdgcnn.export(run, output=tmp_path / "m.onnx", cmssw=True).exists()


def test_a_target_that_no_file_has_is_refused(training_file, tmp_path):
    with pytest.raises(bdgcnn.InputError, match="no file has its branches"):
        bdgcnn.train(toy_config(training_file, tmp_path / "run", targets={"e": "true_enregy"}))
