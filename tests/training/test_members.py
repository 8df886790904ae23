"""Mixtures, every method through the whole chain, and the priors."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from toy import predicted, read_metadata, table, toy_config, toy_events, write_config

import bdgcnn
from bdgcnn.commands import prior_check
from bdgcnn.data.streams import EventStream
from bdgcnn.model.members import owners
from bdgcnn.nn.backends.cpu import CompiledTrunk
from bdgcnn.posterior import METHODS
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.problem import bootstrap_weights
from bdgcnn.training.start import default_gain
from bdgcnn.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_figures")
EVENTS = toy_events(600, 2)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_predicts_evaluates_and_covers(method, training_file, new_file, tmp_path):
    settings = {
        "method": method,
        "members": 2,
        "draws": 8,
        "hmc": {"warmup": 15, "samples": 10},
        "swag": {"epochs": 1},
        "dropout": {"rate": 0.1},
    }
    trained = bdgcnn.train(
        toy_config(training_file, tmp_path / "run", posterior=settings, training__epochs=4)
    )
    ntuple = predicted(tmp_path / "run", EVENTS, tmp_path, save_draws=True)
    draws = table(ntuple, "draws")
    assert np.array_equal(
        table(predicted(trained, EVENTS, tmp_path, "b", save_draws=True, draws=3), "draws"), draws[:, :3]
    )
    assert len(np.unique(draws, axis=1)[0]) == (2 if method == "point" else 8)
    result = bdgcnn.evaluate(tmp_path / "run", new_file, output=tmp_path, alpha=0.1)
    assert result["accuracy"] > 0.65
    assert result["coverage"] == pytest.approx(0.9, abs=0.05)
    assert ("R-hat" in (tmp_path / "report.html").read_text()) == (method == "hmc")


def test_only_the_variational_method_has_several_members_by_default():
    def members(**posterior):
        return bdgcnn.load_config(toy_config("a", "b", posterior=posterior)).posterior.members

    assert (members(), members(method="point"), members(method="point", members=3)) == (4, 1, 3)


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=6), st.integers(1, 80))
def test_draws_follow_the_shares_and_keep_their_owners(shares, count):
    chosen = owners(shares, count)
    assert np.array_equal(owners(shares, count + 5)[:count], chosen)
    assert (
        np.abs(np.bincount(chosen, minlength=len(shares)) - count * np.divide(shares, sum(shares))).max()
        < 1.5
    )


def test_members_from_separate_jobs_join_into_the_same_run(run, training_file, tmp_path, cli, refusal):
    parts = [tmp_path / "1", tmp_path / "2"]
    for number, folder in enumerate(parts, 1):
        assert (
            len(bdgcnn.train(toy_config(training_file, folder, posterior__member=number)).model.members) == 1
        )
    assert cli("join", *parts, "--output", tmp_path / "joined")[0] == 0
    assert bdgcnn.load(tmp_path / "joined").model_hash == run.model_hash
    assert "given twice" in refusal("join", parts[0], run.folder, "--output", tmp_path / "other")
    assert "none of them" in refusal("join", *parts, "--output", parts[0], "--overwrite")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"data__split__seed": 3}, "other events, weights or splits"),
        ({"data__weight": "w"}, "other events, weights or splits"),
        ({"points__max": 10}, "other `points`"),
    ],
)
def test_runs_on_other_events_or_inputs_are_never_mixed(run, training_file, tmp_path, refusal, change, says):
    config = toy_config(training_file, tmp_path / "other", seed=2, training__epochs=1, **change)
    bdgcnn.train(config)
    assert says in refusal("join", run.folder, tmp_path / "other", "--output", tmp_path / "joined")
    warm = ["--set", f"posterior.warm_start={run.folder}", "--overwrite"]
    assert says in refusal("train", "--config", write_config(tmp_path / "c.yaml", config), *warm)


def test_a_warm_start_begins_where_the_point_run_ended(training_file, tmp_path):
    point = bdgcnn.train(toy_config(training_file, tmp_path / "point", posterior__method="point"))
    changes = {
        "posterior__warm_start": str(point.folder),
        "training__learning_rate": 1e-9,
        "training__epochs": 1,
    }
    warm = bdgcnn.train(toy_config(training_file, tmp_path / "warm", **changes))
    for pair in zip(warm.model.members, point.model.members, strict=True):
        torch.testing.assert_close(*(bdgcnn.nn.mean_weights(member.network) for member in pair))
    with pytest.raises(bdgcnn.InputError, match="a start of its own"):
        bdgcnn.train(toy_config(training_file, tmp_path / "more", posterior__members=3, **changes))


def test_events_of_zero_weight_do_not_narrow_the_posterior(training_file, tmp_path):
    posterior, spreads = {"method": "hmc", "hmc": {"warmup": 30, "samples": 40}}, []
    for key, epochs in (("data__weight", 2), ("data__cut", 10)):
        changes = {key: "energy > 37", "training__epochs": epochs}
        trained = bdgcnn.train(toy_config(training_file, tmp_path / key, posterior=posterior, **changes))
        spreads.append(
            table(predicted(trained, EVENTS, tmp_path / key, settings="data.cut=null"), "std").mean()
        )
    assert spreads[0] == pytest.approx(spreads[1], rel=0.3)


def test_too_few_draws_for_the_members_are_told(run, new_file, tmp_path):
    (output,) = bdgcnn.predict(run, new_file, tmp_path, draws=1)
    assert "1 of the run's 2 members go unused" in read_metadata(output)["warnings"][0]


def test_a_very_deep_network_gets_a_prior(training_file, tmp_path):
    changes = {"model__edge_layers": 16, "model__widths": [8] * 4, "points__max": 4}
    config = bdgcnn.load_config(toy_config(training_file, tmp_path / "run", **changes))
    dataset = Dataset.for_training(EventStream.of_config(config))
    assert 0.5 < default_gain(dataset.inputs(config), dataset) < 3


def test_annealing_raises_beta_and_keeps_no_epoch_from_before(training_file, tmp_path, monkeypatch):
    # The first two epochs look best, as they can while the prior hardly counts.
    nll = iter([0.1, 0.2, 0.7, 0.5, 0.8, 0.9])

    def validate(trainer):
        return {"validation_nll": next(nll), "validation_nll_error": 0.01, "validation_accuracy": 0.5}

    monkeypatch.setattr(Trainer, "validate", validate)
    posterior = {"method": "variational", "members": 1, "beta": 30, "anneal": 0.5, "objective": "predictive"}
    trained = bdgcnn.train(toy_config(training_file, tmp_path / "run", posterior=posterior))
    events = trained.provenance.splits["train"]
    betas = [(record["loss"] - record["nll"]) * events / record["kl"] for record in trained.history]
    np.testing.assert_allclose(betas, [5, 15, 25, 30, 30, 30], atol=0.8)
    assert [record["epoch"] for record in trained.history if record["kept"]] == [4]


def test_bootstrap_weights_are_exponential_by_event_and_change_the_fit(run, training_file, tmp_path):
    ids = np.arange(20_000, dtype=np.uint64).repeat(2)
    first, second = bootstrap_weights(ids, 1), bootstrap_weights(ids, 2)
    assert np.array_equal(first[::2], first[1::2])
    assert stats.kstest(first[::2], "expon").pvalue > 0.01 and abs(np.corrcoef(first, second)[0, 1]) < 0.03
    plain, resampled = (
        bdgcnn.train(
            toy_config(training_file, tmp_path / str(on), posterior__method="point", posterior__bootstrap=on)
        )
        for on in (False, True)
    )
    # The default method's epochs are those of a point estimate on a bootstrap.
    assert plain.history[-1]["nll"] != resampled.history[-1]["nll"] == run.history[-1]["nll"]


@pytest.mark.parametrize("variance", [1, 9])
def test_default_priors_give_the_stated_logit_variance(
    run, training_file, tmp_path, cli, monkeypatch, variance
):
    monkeypatch.undo()  # this one draws its figure
    config = write_config(
        tmp_path / "c.yaml", toy_config(training_file, tmp_path / "run", model__logit_variance=variance)
    )
    assert cli("prior-check", "--config", config, "--output", tmp_path)[0] == 0
    result = json.loads((tmp_path / "prior_check.json").read_text())
    assert result["logit_variance"] == pytest.approx(variance, rel=0.35)
    assert (tmp_path / "figures" / "prior.png").exists() and not (tmp_path / "run").exists()
    trained_with = json.loads((run.folder / "run.json").read_text())["members"][1]["layer_priors"]
    assert (result["layer_priors"] == trained_with) == (variance == run.config.model.logit_variance)


def test_prior_check_reports_the_largest_probability_among_the_channels(training_file, tmp_path):
    result = prior_check.prepare(toy_config(training_file, tmp_path / "run"), tmp_path).run()
    largest = special.softmax(result.logits.reshape(-1, 3), axis=1).max(axis=1)
    written = json.loads((tmp_path / "prior_check.json").read_text())
    assert written["mean_largest_probability"] == pytest.approx(largest.mean(), rel=1e-5)


def test_draws_that_share_a_trunk_are_whole_networks_and_pay_for_it_once(run, monkeypatch):
    dataset = Dataset.for_training(EventStream.of_config(run.config))
    model, chosen, passes = run.model, dataset.test[:20], []
    run_trunk = CompiledTrunk.__call__
    with monkeypatch.context() as patch:
        patch.setattr(
            CompiledTrunk, "__call__", lambda *given: (passes.append(len(given[2])), run_trunk(*given))[1]
        )
        ((outputs, _),) = model.predict(dataset.sample, chosen)
    assert passes == [2]
    clouds = model.inputs.clouds(outputs.batch)
    for index, member in enumerate(model.members):
        alone = member.network.logits(clouds, member.posterior.draws(member.config.seed, 4))
        np.testing.assert_allclose(outputs.logits[index::2], alone.detach(), atol=1e-4)
    assert len(np.unique(outputs.logits[:, 0, 0])) == 8


def test_laplace_is_no_worse_than_its_point_estimate(training_file, new_file, tmp_path):
    runs = [
        bdgcnn.train(toy_config(training_file, tmp_path / method, posterior={"method": method}))
        for method in ("point", "laplace")
    ]
    _, laplace = bdgcnn.compare(runs, new_file, output=tmp_path)["runs"].values()
    assert laplace["difference"]["nll"]["value"] < 2 * laplace["difference"]["nll"]["error"] < 0.01
    assert laplace["epistemic"] > 1e-3


def test_joined_members_are_as_wide_as_if_their_number_had_been_planned(run, training_file, tmp_path):
    parts = [
        bdgcnn.train(toy_config(training_file, tmp_path / str(n), posterior={"members": 8, "member": n}))
        for n in (1, 2)
    ]
    before = parts[0].model.members[0].posterior.offsets.clone()
    joined = bdgcnn.join(parts, tmp_path / "joined")
    for ours, planned in zip(joined.model.members, run.model.members, strict=True):
        assert torch.allclose(ours.posterior.offsets, planned.posterior.offsets, atol=1e-6)
    assert torch.equal(parts[0].model.members[0].posterior.offsets, before)


def test_asking_for_a_bootstrap_changes_nothing_in_the_method_that_has_one(run, training_file, tmp_path):
    asked = bdgcnn.train(toy_config(training_file, tmp_path / "run", posterior__bootstrap=True))
    assert torch.equal(asked.model.members[0].posterior.offsets, run.model.members[0].posterior.offsets)


def test_joining_more_members_than_a_run_had_draws_gives_each_a_draw(training_file, tmp_path, no_figures):
    options = {"posterior": {"members": 1, "draws": 2}, "training__epochs": 1}
    runs = [
        bdgcnn.train(toy_config(training_file, tmp_path / f"{seed}", seed=seed, **options))
        for seed in (1, 2, 3)
    ]
    assert bdgcnn.join(runs, output=tmp_path / "joined").config.posterior.draws >= 3
