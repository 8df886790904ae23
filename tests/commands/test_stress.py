import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from toy import predicted, table, take, toy_config, toy_events, write_config, write_tree

import bdgcnn
from bdgcnn.expressions import Scope, Value
from bdgcnn.reporting.plots.stress import quality_under_shifts
from bdgcnn.training import problem
from bdgcnn.training.likelihood import label_nll

SHIFTS = {
    "gain <b>$\\x$": {
        "strengths": [0, -0.5],
        "keep": "hit_e * (1 + strength) >= 5",
        "set": {"hit_e": "hit_e * (1 + strength)"},
    },
    "dead": {"strengths": 1, "keep": "uniform(hit_eta, hit_phi) >= strength"},
}
GAIN = next(iter(SHIFTS))


@pytest.fixture
def config(tmp_path):
    return write_config(tmp_path / "c.yaml", {"stress": {"shifts": SHIFTS}})


def test_a_shift_gives_what_a_shifted_file_gives(run, config, tmp_path, no_figures):
    events, cut = toy_events(1500, 30), ["data.cut=sum(hit_e) > 60"]
    events["hit_e"] = np.maximum(events["hit_e"], np.float32(5))
    stored, kept = write_tree(tmp_path / "a.root", events), events["hit_e"] >= 10
    changed = events | {name: events[name][kept] for name in ("hit_eta", "hit_phi")}
    changed = write_tree(tmp_path / "b.root", changed | {"hit_e": events["hit_e"][kept] / 2})
    (result,) = bdgcnn.stress(run, stored, output=tmp_path, config=config, only="shifts", settings=cut)[
        "runs"
    ].values()
    halved, unshifted = result["shifts"][GAIN]
    assert unshifted == result["nominal"] | {"strength": 0}
    assert [channel["fraction_shift"] for channel in unshifted["channels"].values()] == [0, 0, 0]
    assert result["shifts"]["dead"] == [{"strength": 1, "events": 0}]

    metrics = bdgcnn.evaluate(run, changed, output=tmp_path / "metrics", settings=cut)
    for key in ("events", "accuracy", "ece", "coverage", "aleatoric", "epistemic"):
        assert halved[key] == pytest.approx(metrics[key], rel=1e-6)
    fit = bdgcnn.fractions(run, changed, output=tmp_path / "fit", simulation=stored, settings=cut)
    for name, channel in halved["channels"].items():
        assert channel["fraction"] == pytest.approx(fit["channels"][name]["fraction"], abs=1e-6)
    assert (
        halved["channels"]["hot"]["fraction_shift"]
        < -10 * halved["channels"]["hot"]["fraction_shift_error"]
        < 0
    )


def test_a_file_beside_its_copy_has_the_errors_of_the_file(run, new_file, config, tmp_path, no_figures):
    def halved(files, output):
        result = bdgcnn.stress(run, files, output=output, config=config, only="shifts")
        return result["runs"]["toy"]["shifts"][GAIN][0]

    once = halved(new_file, tmp_path / "once")
    twice = halved([new_file, shutil.copy(new_file, tmp_path / "copy.root")], tmp_path)
    for key in ("events", "accuracy_error", "coverage_error"):
        assert twice[key] == pytest.approx(once[key], rel=1e-5)
    # The fit may bin the doubled sample differently. Counted twice, the error would be 29% smaller.
    errors = [result["channels"]["hot"]["fraction_shift_error"] for result in (once, twice)]
    assert errors[1] == pytest.approx(errors[0], rel=0.1)
    assert "900 more rows repeat" in (tmp_path / "stress.html").read_text(encoding="utf-8")
    assert "rows repeat" not in (tmp_path / "once" / "stress.html").read_text(encoding="utf-8")


def test_without_sets_there_is_no_coverage(cut_run, new_file, config, tmp_path):
    options = {"config": config, "only": "shifts", "settings": "data.cut=null"}
    runs = bdgcnn.stress(cut_run, new_file, output=tmp_path, **options)["runs"]
    halved = runs["toy"]["shifts"][GAIN][0]
    assert halved["coverage"] is None and halved["accuracy"] > 0
    page = (tmp_path / "stress.html").read_text(encoding="utf-8")
    assert "toy has no sets" in page and "bdgcnn recalibrate" in page
    labels = {axes.get_ylabel() for axes in quality_under_shifts(runs).axes}
    assert "Accuracy" in labels and "Coverage" not in labels


def test_fitted_files_and_their_copies_give_the_test_split_with_its_share_of_cut_events(
    training_file, config, tmp_path, no_figures
):
    changes = {"data__cut": "sum(hit_e) > 200", "data__split": {"test": 0.3}, "training__epochs": 3}
    run = bdgcnn.train(toy_config(training_file, tmp_path / "run", **changes))
    copy, options = (
        write_tree(tmp_path / "a.root", toy_events(1500, 1)),
        {"output": tmp_path, "overwrite": True},
    )
    own, named, copied = (
        bdgcnn.stress(run, files, config=config, only="shifts", **options)["runs"]["run"]["shifts"]
        for files in (None, training_file, copy)
    )
    assert own == named == copied and own[GAIN][0]["channels"]["hot"]["fraction_shift"]
    loosened = [
        bdgcnn.evaluate(run, file, settings=["data.cut=null"], **options)["events"]
        for file in (training_file, copy)
    ]
    assert loosened[0] == loosened[1] == pytest.approx(0.3 * 1500, rel=0.15)


def test_a_channel_at_zero_is_free_in_the_fit_and_too_few_events_are_told(
    run, new_file, config, tmp_path, no_figures
):
    def study(*settings, **options):
        options |= {
            "output": tmp_path,
            "overwrite": True,
            "config": config,
            "only": "shifts",
            "settings": settings,
        }
        return bdgcnn.stress(run, new_file, **options)["runs"]["toy"]

    brighter, mix = (
        "stress.shifts={up: {strengths: 1.5, set: {hit_e: hit_e * strength}}}",
        {"narrow": 1, "wide": 1, "hot": 0},
    )
    assert study(brighter, priors=mix)["shifts"]["up"][0]["channels"]["hot"]["fraction_shift"] > 0.1
    assert "fraction" not in study(brighter, priors=mix, without=["hot"])["nominal"]["channels"]["hot"]
    assert (
        "No fractions are fitted, since hot has only"
        in study("data.cut=label < 2 || event < 9")["warnings"][-1]
    )


def test_several_runs_with_priors_refits_and_a_page(run, training_file, config, tmp_path):
    point = bdgcnn.train(
        toy_config(training_file, tmp_path / "point", posterior={"method": "point"}, training__epochs=2)
    )
    settings = ["stress.prior_scales=[1, 0.001]", "stress.label_noise=0.3"]
    mix = {"narrow": 0.7, "wide": 0.3, "hot": 0}
    result = bdgcnn.stress(run, output=tmp_path, also=[point], config=config, priors=mix, settings=settings)
    first, second = result["runs"].values()
    assert first["nominal"]["events"] == run.provenance.splits["test"]
    assert first["nominal"]["channels"]["narrow"]["fraction"] == pytest.approx(0.7, abs=0.03)
    assert second["refits"]["probability_spread"] == 0 < first["refits"]["probability_spread"]
    unchanged, shuffled, same, narrow, noisy = (
        change["probability_shift"] for change in first["refits"]["changes"]
    )
    assert unchanged == same == 0 < shuffled < narrow and noisy > 0
    page = (tmp_path / "stress.html").read_text()
    assert page.count("data:image/png") == 3 and "gain &lt;b&gt;" in page and "<b>" not in page


def test_refits_give_the_spreads_of_the_ntuple_and_the_direction_of_a_shift(run, tmp_path, no_figures):
    events = toy_events(600, 31)
    events = take(events, events["label"] == 2)
    draws = table(predicted(run, events, tmp_path, save_draws=True), "draws").astype(float)
    settings = ["data.weight=w", "stress={epochs: 4, prior_scales: [0.001], label_noise: []}"]
    result = bdgcnn.stress(run, tmp_path / "in.root", output=tmp_path, only="refits", settings=settings)
    refits = result["runs"]["toy"]["refits"]
    variances = np.average(draws.var(axis=1), axis=0, weights=events["w"])
    assert refits["probability_spread"] == pytest.approx(np.sqrt(variances.mean()), rel=1e-4)
    shares = np.average(draws, axis=0, weights=events["w"])
    assert refits["yield_spread"] == pytest.approx(np.sqrt(shares.var(axis=0).mean()), rel=1e-4)
    # All these events are hot, and a very narrow prior makes the network less sure of it.
    shifts = refits["changes"][-1]["yield_shifts"]
    assert shifts["hot"] < -0.01 and sum(shifts.values()) == pytest.approx(0, abs=1e-6)


def test_priors_are_the_mix_before_a_tighter_cut(run, new_file, config, tmp_path, no_figures):
    mix = {"narrow": 0.5, "wide": 0.3, "hot": 0.2}
    options = {"config": config, "only": "shifts", "priors": mix, "settings": "data.cut=sum(hit_e) > 300"}
    channels = bdgcnn.stress(run, new_file, output=tmp_path, **options)["runs"]["toy"]["nominal"]["channels"]
    assert {name: channel["fraction"] for name, channel in channels.items()} == pytest.approx(mix, abs=0.01)


@pytest.mark.parametrize(
    ("shift", "says"),
    [
        ("{strengths: 1, set: {hit_ee: hit_e * strength}}", "Did you mean 'hit_e'"),
        ("{strengths: 1, set: {w: w * strength}}", "no input or cut reads a branch called 'w'"),
        ("{strengths: 1, set: {hit_e: hit_e * 2}}", "must use strength"),
        ("{strengths: 1, keep: hit_q > strength}", "no branch 'hit_q'"),
    ],
)
def test_a_shift_that_would_do_nothing_is_refused(run, tmp_path, refusal, shift, says):
    assert says in refusal("stress", run.folder, "--output", tmp_path, "--set", f"stress.shifts.a={shift}")


def test_refits_say_when_the_training_files_are_gone(tmp_path, new_file, refusal, no_figures):
    file = write_tree(tmp_path / "a.root", toy_events(300, 1))
    run = bdgcnn.train(toy_config(file, tmp_path / "run", training__epochs=1))
    file.unlink()
    assert "--only shifts" in refusal("stress", run.folder, new_file, "--output", tmp_path)
    assert "No shift is declared" in refusal(
        "stress", run.folder, new_file, "--output", tmp_path, "--only", "shifts"
    )


def test_random_functions_have_their_distribution_and_depend_on_their_keys_alone():
    keys = np.append(np.arange(5000.0), [-0.0, np.nan])
    scope = Scope(np.array([len(keys)]), lambda name: Value(keys, True))
    flat, bell, other = (scope.per_point(text) for text in ("uniform(x)", "normal(x, 1)", "normal(x, 2)"))
    assert stats.kstest(flat[:-2], "uniform").pvalue > 0.01 < stats.kstest(bell[:-2], "norm").pvalue
    assert abs(np.corrcoef(bell[:-2], other[:-2])[0, 1]) < 0.05
    assert flat[-2] == flat[0] and np.isnan(flat[-1]) and scope.per_point("uniform(17)")[0] == flat[17]


def test_label_noise_is_a_confusion_matrix_in_the_likelihood():
    logits, labels = 3 * torch.randn(2, 50, 4), torch.randint(4, (50,))
    confusion = torch.full((4, 4), 0.1).fill_diagonal_(0.7)
    expected = torch.distributions.Categorical(logits.softmax(dim=2).mean(dim=0) @ confusion).log_prob(labels)
    torch.testing.assert_close(label_nll(logits, labels, 0.3), -expected)


def test_another_shuffle_keeps_each_members_bootstrap(run, new_file, tmp_path, no_figures, monkeypatch):
    seeds = set()
    monkeypatch.setattr(problem, "bootstrap_weights", lambda ids, seed: seeds.add(seed) or np.ones(len(ids)))
    settings = ["stress={epochs: 1, prior_scales: [], label_noise: []}"]
    result = bdgcnn.stress(run, new_file, output=tmp_path, only="refits", settings=settings)
    assert seeds == {member.config.seed for member in run.model.members}
    assert result["runs"]["toy"]["refits"]["changes"][-1]["probability_shift"] > 0
