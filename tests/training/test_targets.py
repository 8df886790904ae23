import json

import awkward as ak
import numpy as np
import pytest
import torch
from crepes import ConformalRegressor
from toy import predicted, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.config.extras import TargetSection
from bdgcnn.data.target_scale import TargetScale, stand_ins
from bdgcnn.io.sources import Source
from bdgcnn.model.targets import target_values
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
    records["truth"] = 10
    records["mean"] = np.random.default_rng(0).normal(11, 1, len(records))
    records["pull"] = (records["mean"] - 10) / 0.5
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


def test_an_angles_likelihood_is_a_gaussian_in_its_distance_on_the_circle():
    outputs, truths = torch.randn(1, 6, 5), 3 * torch.randn(6, 2)
    widths = torch.exp(LOG_WIDTH_LIMIT * torch.tanh(outputs[0, :, 3] / LOG_WIDTH_LIMIT))
    distances = (
        torch.polar(torch.ones(6), truths[:, 1]) - torch.complex(outputs[0, :, 4], outputs[0, :, 1])
    ).abs()
    expected = -torch.distributions.Normal(0, widths).log_prob(distances) - np.log(2 * np.pi) / 2
    torch.testing.assert_close(target_nll(outputs, truths, False, periodic=[1])[:, 1], expected)


@pytest.mark.parametrize(
    ("true", "added", "expected"),
    [
        (np.linspace(5, 45, 99), [-999] * 5, [-999]),
        (np.linspace(5, 45, 99), [-999, -1, -1, 9999], [-999, -1, 9999]),
        (np.geomspace(1, 1e4, 99), [-0.999] * 3, [-0.999]),
        (np.linspace(-3, 3, 99), [-10, -10, 3e38], [-10, 3e38]),
        (np.arange(4), [-1] * 9, [-1]),
        (np.linspace(-800, 800, 999), [-999] * 50, [-999]),
        (np.linspace(-8000, 8000, 999), [-999] * 50, [-999]),
        (np.repeat(np.arange(2000), 20), [999] * 9, []),
        (np.linspace(5, 45, 99), [0] * 50, []),
        (np.linspace(0.1, 1.7, 99), [91.2] * 50, []),
        (np.linspace(-1, 1, 99), [-1] * 9, []),
        (np.arange(100), [99] * 9, []),
        ([10, 20, 30], [100] * 9, []),
        ([0, 1], [-1] * 9, []),
    ],
)
def test_which_values_stand_for_not_known(true, added, expected):
    assert sorted(stand_ins(np.append(true, added).astype(float))) == expected


def awkward_truths(count, seed):
    """Each truth is measured by an event feature, to 10% or to 0.1."""
    events, random = toy_events(count, seed), np.random.default_rng(seed)
    wide, phi, plain = (
        10 ** random.uniform(0, 4, count),
        random.uniform(-np.pi, np.pi, count),
        random.normal(size=count),
    )
    is_hot = events["label"] == 2
    return events | {
        "wide": wide,
        "phi": phi,
        "degrees": np.degrees(phi) % 360,
        "late": 1e9 + 10 * plain,
        "gappy": np.where(random.random(count) < 0.05, -999, 20 + plain),
        "photons": np.where(is_hot, np.where(random.random(count) < 0.05, -999, events["energy"]), 0),
        "true_photons": 2 * events["energy"] * random.normal(1, 0.02, count),
        "seen_wide": wide * random.normal(1, 0.1, count),
        "seen_phi": random.normal(phi, 0.1),
        "seen_plain": random.normal(plain, 0.1),
    }


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A run with one target of each awkward kind, some new events, and its columns for those."""
    folder = tmp_path_factory.mktemp("awkward")
    targets = {
        "wide": "wide",
        "phi": {"value": "phi", "periodic": True},
        "degrees": {"value": "degrees", "periodic": 360},
        "late": "late",
        "gappy": "gappy",
        "photons": {"value": "true_photons", "ratio_to": "photons", "channels": "hot"},
    }
    changes = {
        "event_features": ["log(seen_wide)", "cos(seen_phi)", "sin(seen_phi)", "seen_plain"],
        "model": {"widths": [16], "fused_width": 16, "head": [64], "k": 4},
        "training__epochs": 15,
    }
    file = write_tree(folder / "train.root", awkward_truths(4000, 1))
    run, events = (
        bdgcnn.train(toy_config(file, folder / "run", targets=targets, **changes)),
        awkward_truths(3000, 2),
    )
    ntuple = predicted(bdgcnn.load(run.folder), events, folder)
    return run, events, {name.removeprefix("bdgcnn_target_"): np.asarray(own) for name, own in ntuple.items()}


def test_a_target_of_four_decades_is_positive_and_as_good_in_each(awkward):
    _, events, found = awkward
    assert found["wide_low"].min() > 0
    for decade in range(4):
        ratios = (found["wide"] / events["wide"])[np.log10(events["wide"]) // 1 == decade]
        assert np.median(ratios) == pytest.approx(1, abs=0.06) and ratios.std() < 0.2


@pytest.mark.parametrize(("name", "period", "start"), [("phi", 2 * np.pi, -np.pi), ("degrees", 360, 0)])
def test_an_angle_is_as_good_where_it_wraps(awkward, name, period, start):
    run, events, found = awkward
    assert start <= found[name].min() and found[name].max() <= start + period
    misses = (events[name] - found[name] + period / 2) % period - period / 2
    at_the_seam = np.abs(events[name] - start - period / 2) > 0.47 * period
    assert np.sqrt(np.square(misses[at_the_seam]).mean()) < 0.15 * period / (2 * np.pi)
    truths = found[name] + misses
    covered = (found[f"{name}_low"] <= truths) & (truths <= found[f"{name}_high"])
    # The 1,000 calibration events and these 3,000 give an error of 0.008.
    assert covered.mean() == pytest.approx(0.95, abs=0.035)
    reported = json.loads((run.folder / "metrics.json").read_text())["targets"][name]
    assert not reported["is_ratio"] and reported["resolution"] < 0.15 * period / (2 * np.pi)


def test_a_target_far_from_zero_keeps_its_digits_and_the_report_its_coverage(awkward, tmp_path):
    run, events, found = awkward
    assert found["late"].dtype == np.float64 and found["wide"].dtype == np.float32
    assert (found["late"] - events["late"]).std() < 2
    covered = ((found["late_low"] <= events["late"]) & (events["late"] <= found["late_high"])).mean()
    reported = bdgcnn.evaluate(run, ak.Array(events), output=tmp_path)["targets"]
    assert reported["late"]["coverage"] == pytest.approx(covered) and covered == pytest.approx(
        0.95, abs=0.025
    )
    assert reported["gappy"]["events"] == (events["gappy"] > 0).sum()


def test_a_stand_in_is_not_learned(awkward):
    _, events, found = awkward
    misses = (found["gappy"] - events["gappy"])[events["gappy"] > 0]
    assert abs(np.median(misses)) < 0.05 and misses.std() < 0.2


def test_the_pulls_of_a_target_that_spans_decades_are_those_of_its_logarithm():
    random = np.random.default_rng(0)
    rows = np.ones(20_000, [("targets", float, 1), ("references", float, 1)])
    rows["targets"] = np.exp(random.normal(5, 2, (20_000, 1)))
    scale = TargetScale(centre=0, spread=1, knee=1e-3)
    means = np.full((1, 20_000, 1), np.arcsinh(np.exp(5) / 1e-3))
    (found,) = target_values([scale], Regressed(means, np.full_like(means, 2)), [], rows)
    assert (found.records["pull"].mean(), found.records["pull"].std()) == pytest.approx((0, 1), abs=0.03)


def test_a_stand_in_that_only_a_later_file_has_is_missing_too():
    truths = np.linspace(5, 2000, 99)
    scale = TargetScale.fit("energy", TargetSection(value="truth", ratio_to="seen"), truths, truths / 2)
    later = np.array([-999.9, -100, 9999, 999, 2500])
    is_missing = [True, True, True, False, False]
    assert np.isnan(scale.transformed(later, np.full(5, 500))).tolist() == is_missing
    assert np.isnan(scale.factors(later)).tolist() == is_missing


def test_a_row_whose_ratio_to_is_zero_is_classified_and_lacks_only_that_target(awkward):
    run, events, found = awkward
    assert sum(run.provenance.splits.values()) == 4000 and (found["bdgcnn_pred"] >= 0).all()
    assert np.array_equal(np.isnan(found["photons"]), events["photons"] <= 0)
    assert np.isfinite(found["wide"]).all()


def test_all_of_them_export(awkward, tmp_path):
    run, events, found = awkward
    model = Exported(bdgcnn.export(run, output=tmp_path / "m.onnx").read_bytes(), cmssw=False)
    (chunk,) = run.stream([Source.in_memory(ak.Array(events)[:6])], run.config, labelled=False).read("")
    starts = np.append(0, np.cumsum(chunk.scope.sizes))
    for row in range(6):
        points = {
            text: chunk.scope.per_point(text)[starts[row] : starts[row + 1]]
            for text in ("u", "v", "log(hit_e)", "hit_e")
        }
        outputs = model(
            points, {text: chunk.scope.per_row(text, "")[[row]] for text in run.config.event_inputs}
        )
        for name in ("wide", "wide_high", "wide_std", "phi", "degrees_low", "photons"):
            np.testing.assert_allclose(outputs[f"target_{name}"], found[name][row], rtol=2e-3, atol=1e-3)
        assert abs(outputs["target_late"] - found["late"][row]) < 0.01
    with pytest.raises(bdgcnn.InputError, match="would round the target late"):
        bdgcnn.export(run, output=tmp_path / "cmssw.onnx", cmssw=True)


def test_the_report_holds_a_target_against_its_ratio_to_alone(file, tmp_path):
    """Here that is the truth but for a constant factor and 0.1%, which no short training can match."""
    targets = {"visible": {"value": "truth", "ratio_to": "truth * (1 + 0.001 * normal(event, energy)) / 3"}}
    run = bdgcnn.train(toy_config(file, tmp_path / "run", targets=targets, training__epochs=1))
    metrics = json.loads((run.folder / "metrics.json").read_text())
    visible = metrics["targets"]["visible"]
    assert visible["baseline_response"] == pytest.approx(1, abs=2e-4)
    assert visible["baseline_resolution"] == pytest.approx(0.001, rel=0.15)
    is_worse = visible["resolution"] > visible["baseline_resolution"]
    assert is_worse and "is no better than that of" in metrics["warnings"][-1]
    assert "Baseline" in (run.folder / "report.html").read_text()


def test_the_history_has_the_labels_nll_apart_from_the_targets_loss(regressing):
    last, metrics = regressing.history[-1], json.loads((regressing.folder / "metrics.json").read_text())
    assert last["validation_nll"] == pytest.approx(metrics["nll"], abs=0.1)
    assert last["nll"] == pytest.approx(metrics["nll"], abs=0.1)
    assert last["validation_target_loss"] < 0
    assert last["target_loss"] == pytest.approx(last["validation_target_loss"], abs=0.1)
