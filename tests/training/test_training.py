import json
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from ranks import free_port
from scipy.special import softmax
from toy import (
    assert_same,
    predicted,
    read_ntuple,
    snapshot,
    table,
    toy_config,
    toy_events,
    write_config,
    write_tree,
)

import bdgcnn
from bdgcnn.data.streams import EventStream
from bdgcnn.model.devices import torch_settings
from bdgcnn.model.run import RUN_FILES
from bdgcnn.nn import kl_divergence
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.likelihood import label_nll
from bdgcnn.training.problem import Classification
from bdgcnn.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_figures")


def stored(folder, name):
    return json.loads((folder / name).read_text())


def test_it_learns_and_logs_the_parts_of_the_loss(variational_run):
    run = variational_run
    assert stored(run.folder, "metrics.json")["accuracy"] > 0.7
    history = [record for record in stored(run.folder, "history.json") if record["member"] == 1]
    assert history[-1]["nll"] < 0.7 * history[0]["nll"]
    events, beta = run.provenance.splits["train"], run.config.posterior.beta
    for record in history:
        assert record["loss"] == pytest.approx(record["nll"] + beta * record["kl"] / events)
    (kept,) = (record for record in history if record["kept"])
    assert kl_divergence(run.model.members[0].network).item() == pytest.approx(kept["kl"], rel=0.05)


@pytest.mark.parametrize(("keep", "epoch"), [("latest", 3), ("best", 2)])
def test_which_epochs_weights_are_kept(training_file, tmp_path, monkeypatch, keep, epoch):
    nll, weights = iter([0.9, 0.50, 0.54, 0.58]), []

    def validate(trainer):
        weights.append(bdgcnn.nn.mean_weights(trainer.member.network).detach())
        return {"validation_nll": next(nll), "validation_nll_error": 0.05, "validation_accuracy": 0.5}

    monkeypatch.setattr(Trainer, "validate", validate)
    changes = {"training__keep": keep, "training__epochs": 4, "posterior__members": 1}
    trained = bdgcnn.train(toy_config(training_file, tmp_path / "run", **changes))
    assert [record["epoch"] for record in trained.history if record["kept"]] == [epoch]
    assert torch.equal(bdgcnn.nn.mean_weights(trained.model.members[0].network), weights[epoch - 1])


def test_a_steps_gradient_is_that_of_the_elbo(variational_run, monkeypatch):
    run = variational_run
    member = bdgcnn.load(run.folder, "cpu").model.members[0]
    dataset = Dataset.for_training(EventStream.of_config(run.config))
    trainer, network = Trainer(member, run.model.inputs, dataset), member.network
    batch = next(trainer.problem.epoch(0))
    monkeypatch.setattr(trainer.optimiser, "step", lambda rate: None)
    trainer.step(batch, torch.Generator().manual_seed(3), 0)

    mean, log_sigma = (
        part.detach().requires_grad_() for part in (trainer.fitting.mean, *trainer.fitting.log_sigmas)
    )
    q = torch.distributions.Normal(mean, log_sigma.exp())
    layers = [module for module in network.modules() if isinstance(module, bdgcnn.nn.BayesianLinear)]
    scale = torch.cat(
        [torch.full([layer.mean.numel()], layer.prior_log_scale.exp().item()) for layer in layers]
    )
    kl = torch.distributions.kl_divergence(q, torch.distributions.Normal(0, scale)).sum()
    weights = mean + q.scale * torch.randn(1, len(mean), generator=torch.Generator().manual_seed(3))
    logits = network.logits(batch.inputs, weights)[0]
    nll = (
        batch.event_weights
        * torch.nn.functional.cross_entropy(logits, batch.targets[:, 0].long(), reduction="none")
    ).mean()
    (nll + run.config.posterior.beta * kl / len(dataset.train)).backward()
    torch.testing.assert_close(trainer.fitting.mean.grad, mean.grad)
    torch.testing.assert_close(trainer.fitting.log_sigmas[0].grad, log_sigma.grad)


@pytest.mark.parametrize("granted", [1, 4])
def test_the_same_seed_gives_the_same_bytes_on_any_number_of_cores(
    run, training_file, tmp_path, monkeypatch, granted
):
    monkeypatch.setattr("bdgcnn.cores.job_cores", lambda: granted)
    again, other = (
        bdgcnn.train(toy_config(training_file, tmp_path / str(seed), seed=seed)) for seed in (1, 2)
    )
    assert again.model_hash == run.model_hash != other.model_hash
    for name in ("model.safetensors", "metrics.json"):
        assert (again.folder / name).read_bytes() == (run.folder / name).read_bytes()


def test_a_moved_run_needs_nothing_else(tmp_path):
    source = write_tree(tmp_path / "data" / "a.root", toy_events(300, 1))
    trained = bdgcnn.train(toy_config(source, tmp_path / "runs" / "a", event_features="energy"))
    before = predicted(trained, toy_events(20, 5), tmp_path / "before")
    trained.folder.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "data"), shutil.rmtree(tmp_path / "runs")
    assert_same(predicted(tmp_path / "moved", toy_events(20, 5), tmp_path / "after"), before)
    assert bdgcnn.load_config(tmp_path / "moved" / "resolved_config.yaml") == trained.config


@pytest.mark.parametrize("name", [*RUN_FILES[:4]])
def test_a_damaged_run_is_refused(run, tmp_path, name):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    (copy / name).write_bytes((copy / name).read_bytes()[:-9] + b"123456789")
    with pytest.raises(bdgcnn.InputError, match="damaged"):
        bdgcnn.load(copy)


@pytest.mark.parametrize(
    ("change", "says"), [({"temperature": 9}, "edited"), ({"format_version": 99}, "Upgrade")]
)
def test_an_edited_or_later_run_is_refused(run, tmp_path, change, says):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    (copy / "run.json").write_text(json.dumps(stored(copy, "run.json") | change))
    with pytest.raises(bdgcnn.InputError, match=says):
        bdgcnn.load(copy)


def test_a_point_estimate_has_no_spread(training_file, tmp_path):
    point = bdgcnn.train(
        toy_config(training_file, tmp_path / "run", posterior={"method": "point", "draws": 8})
    )
    ntuple = predicted(point, toy_events(50, 4), tmp_path, save_draws=True)
    assert not table(ntuple, "std").any() and not np.any(ntuple["bdgcnn_mutual_info"] > 1e-6)
    assert table(ntuple, "draws").shape == (50, 8, 3)
    assert stored(point.folder, "metrics.json")["accuracy"] > 0.7


def test_priors_are_set_by_layer_learned_and_saved(training_file, tmp_path):
    priors = {"edge*": {"scale": 0.7}, "edge2": {"mean": 0.1}, "output": {"scale": "fan_in"}}
    changes = {"model__prior": {"scale": "learned"}, "model__priors": priors, "training__epochs": 2}
    with pytest.raises(bdgcnn.InputError, match=r"a learned prior needs posterior\.method: variational"):
        bdgcnn.train(toy_config(training_file, tmp_path / "run", **changes))
    trained = bdgcnn.train(
        toy_config(training_file, tmp_path / "run", posterior__method="variational", **changes)
    )
    saved = stored(trained.folder, "run.json")["members"][0]["layer_priors"]
    assert saved["edge1"] == pytest.approx({"mean": 0, "scale": 0.7})
    assert saved["edge2"] == pytest.approx({"mean": 0.1, "scale": 0.7})
    assert saved["output"]["scale"] == pytest.approx(0.25)
    assert abs(saved["mix1"]["scale"] - 0.25) > 0.01
    assert kl_divergence(bdgcnn.load(trained.folder).model.members[0].network) == kl_divergence(
        trained.model.members[0].network
    )


@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_the_layer_by_layer_path_trains(training_file, tmp_path, precision):
    changes = {"model__edge_layers": 2, "model__aggregation": "mean", "training__precision": precision}
    trained = bdgcnn.train(toy_config(training_file, tmp_path / "run", **changes))
    assert stored(trained.folder, "metrics.json")["accuracy"] > 0.7


def test_signed_weights_set_the_probabilities(tmp_path):
    # The clouds say nothing, so the right answer is each class's share of the signed weight.
    events, random = toy_events(4000, 1), np.random.default_rng(0)
    label = random.integers(0, 3, 4000)
    weight = np.select([label == 0, label == 1], [3.0, 1.0], random.choice([1.0, -1.0], 4000, p=[0.75, 0.25]))
    source = write_tree(tmp_path / "a.root", events | {"label": label, "w": weight})
    trained = bdgcnn.train(toy_config(source, tmp_path / "run", data__weight="w", training__epochs=3))
    expected = np.array([3, 1, 0.5]) / 4.5
    np.testing.assert_allclose(list(trained.class_priors.values()), expected, atol=0.03)
    np.testing.assert_allclose(
        table(predicted(trained, toy_events(200, 2), tmp_path), "prob").mean(0), expected, atol=0.05
    )


def test_a_negative_weight_cannot_drive_the_loss_down_without_end():
    nll = torch.tensor([1000.0, 1000.0, 2.0])
    assert Classification.total(nll, torch.tensor([-1.0, 0.5, -1.0])) == -7 + 500 - 2


def test_the_nll_of_several_draws_is_that_of_their_mean_probability():
    logits, channels = torch.randn(3, 5, 4), torch.tensor([0, 1, 2, 3, 0])
    expected = -np.log(softmax(logits.numpy(), axis=2).mean(axis=0)[range(5), channels])
    np.testing.assert_allclose(label_nll(logits, channels, 0.0), expected, rtol=1e-5)


def test_one_class_per_file_and_event_features(tmp_path):
    # Only the event feature tells the two files apart.
    groups = []
    for seed, name in enumerate(("low", "high")):
        events = toy_events(300, seed)
        del events["label"]
        source = write_tree(tmp_path / f"{name}.root", events | {"energy": events["energy"] + 60 * seed})
        groups.append({"files": str(source), "channel": name})
    changes = {
        "channels": ["low", "high"],
        "data__label": None,
        "data__event_id": None,
        "event_features": "energy",
    }
    trained = bdgcnn.train(toy_config(groups, tmp_path / "run", training__epochs=12, **changes))
    assert stored(trained.folder, "metrics.json")["accuracy"] > 0.9
    result = bdgcnn.evaluate(
        trained, (tmp_path / "high.root").replace(tmp_path / "low.root"), output=tmp_path / "a"
    )
    assert result["channels"]["high"]["events"] == result["events"] > 0
    unknown = write_tree(tmp_path / "high.root", toy_events(50, 7))
    with pytest.raises(bdgcnn.InputError, match="does not know"):
        bdgcnn.evaluate(trained, unknown, output=tmp_path / "b")
    told = f"data.files={{files: {unknown}, channel: low}}"
    assert bdgcnn.evaluate(trained, output=tmp_path / "b", settings=told)["channels"]["low"]["events"] == 50


def test_one_file_in_other_units_among_many_is_named(run, tmp_path, caplog):
    files = []
    for seed in range(10, 16):
        events = toy_events(100, seed)
        events["hit_e"] = events["hit_e"] * (1000 if seed == 13 else 1)
        files.append(str(write_tree(tmp_path / f"{seed}.root", events)))
    bdgcnn.train(toy_config(files, tmp_path / "run", training__epochs=1))
    assert [line[: line.index(",")] for line in caplog.messages if "median" in line] == [
        f"{files[3]}: the median of 'log(hit_e)'"
    ]
    (warning,) = bdgcnn.evaluate(run, files, output=tmp_path)["warnings"]
    assert warning.startswith(f"{files[3]}: 100% of the values of 'log(hit_e)'")


def test_a_constant_feature_and_a_last_batch_of_one(run, training_file, tmp_path):
    changes = {
        "points__features": ["u", "0 * v + 3"],
        "training__batch_size": run.provenance.splits["train"] - 1,
    }
    trained = bdgcnn.train(toy_config(training_file, tmp_path / "run", **changes))
    assert np.isfinite([record["loss"] for record in trained.history]).all()


def test_unclaimed_labels_and_thin_channels_are_told(tmp_path, cli):
    label = np.repeat([0, 1, 2, 10, 11, 15], [200, 100, 100, 150, 20, 30])
    source = write_tree(tmp_path / "a.root", toy_events(600, 1) | {"label": label})
    config = toy_config(source, tmp_path / "run", channels={"c": 10, "b": [1, 2], "a": 0, "rare": 11})
    status, text = cli(
        "train", "--config", write_config(tmp_path / "c.yaml", config), "--set", "training.epochs=2"
    )
    assert status == 0
    assert "30 were left out for a label that no channel claims: 15 (30 times)" in text
    assert "warning: The channel rare is in every set" in text
    assert (
        "\r" not in text
        and len(re.findall(r"^member \d  epoch \d/2 .* NLL .* prior penalty ", text, re.MULTILINE)) == 4
    )
    assert sum(stored(tmp_path / "run", "run.json")["sample"]["splits"].values()) == 570
    ntuple = read_ntuple(bdgcnn.predict(tmp_path / "run", source, tmp_path / "out", score_fitted=True)[0])
    assert np.all(ntuple["bdgcnn_inset_rare"])
    assert ntuple["bdgcnn_pred"].tolist() == table(ntuple, "prob", ["c", "b", "a", "rare"]).argmax(1).tolist()


def test_clouds_of_5000_points_train_and_score(tmp_path):
    source = write_tree(tmp_path / "a.root", toy_events(120, 1, sizes=[5000] * 3 + [10] * 117))
    trained = bdgcnn.train(toy_config(source, tmp_path / "run", points__max=None, training__epochs=1))
    ntuple = predicted(trained, toy_events(2, 2, sizes=[5000, 5000]), tmp_path, draws=2)
    assert ntuple["bdgcnn_status"].tolist() == [0, 0]
    np.testing.assert_allclose(table(ntuple, "prob").sum(1), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("trainig.epochs=1", "Did you mean 'training'"),
        ("points.sort_by=hit_energy", "no branch 'hit_energy'"),
        ("data.files=nothing.root", "no file nothing.root"),
        ("data.observers=[energy * w, energy / w]", "which is taken"),
        ("data.observers=-energy", "under the name of the branch 'energy'"),
        ("output=2024.10", "Put quotes around it"),
        ("posterior.member=3", "member counts from 1"),
        ("data.label=null", "has no label"),
        ("data.cut=energy < 0", "1,500 failed the cut"),
        ("data.event_id=run", "1 distinct ids"),
        ("channels.none=7", "channels.none has no training events"),
        ("model.priors.edge9={scale: 1}", "They are edge1, mix1, edge2, mix2, fuse, head1, output"),
        ("training.device=cuda:99", "no device 'cuda:99'"),
    ],
)
def test_wrong_input_is_refused_with_nothing_overwritten(
    run, training_file, tmp_path, refusal, setting, says
):
    earlier = shutil.copytree(run.folder, tmp_path / "run")
    before, config = snapshot(earlier), write_config(tmp_path / "c.yaml", toy_config(training_file, earlier))
    assert says in refusal("train", "--config", config, "--set", setting, "--overwrite")
    assert snapshot(earlier) == before


DAMAGE = {
    "empty": lambda content: b"",
    "text": lambda content: b"version https://git-lfs.github.com/spec/v1\n" * 20,
    "truncated": lambda content: content[: len(content) // 2],
    "scrambled": lambda content: content[:-60_000] + bytes(2000) + content[-58_000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_damaged_file_among_many_stops_everything(run, training_file, tmp_path, refusal, damage):
    (tmp_path / "bad.root").write_bytes(DAMAGE[damage](training_file.read_bytes()))
    config = toy_config([str(training_file), str(tmp_path / "bad.root")], tmp_path / "run")
    assert "bad.root" in refusal("train", "--config", write_config(tmp_path / "c.yaml", config))
    assert "bad.root" in refusal("predict", run.folder, tmp_path / "bad.root", "--output", tmp_path / "out")
    assert {path.name for path in snapshot(tmp_path)} == {"bad.root", "c.yaml"}


def test_overwriting_needs_the_flag_and_spares_other_files(run, tmp_path, refusal):
    earlier = shutil.copytree(run.folder, tmp_path / "run")
    source = write_tree(earlier / "input.root", toy_events(300, 7))
    (earlier / "figures").mkdir(exist_ok=True)
    (earlier / "figures" / "mine.png").write_text("mine")
    config = write_config(tmp_path / "c.yaml", toy_config(source, earlier))
    assert "--overwrite" in refusal("train", "--config", config)
    assert (
        bdgcnn.train(config, overwrite=True).model_hash == bdgcnn.load(earlier).model_hash != run.model_hash
    )
    assert source.exists() and [path.name for path in (earlier / "figures").iterdir()] == ["mine.png"]


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bf16"])
def test_a_gpu_trains_repeatably_and_the_cpu_agrees(training_file, tmp_path, precision):
    changes = {"training__device": "cuda", "training__precision": precision}
    first, second = (bdgcnn.train(toy_config(training_file, tmp_path / name, **changes)) for name in "ab")
    assert first.model_hash == second.model_hash
    assert stored(first.folder, "metrics.json")["accuracy"] > 0.7
    on_gpu, on_cpu = (
        table(predicted(bdgcnn.load(first.folder, device), toy_events(200, 2), tmp_path / device), "prob")
        for device in ("cuda", "cpu")
    )
    assert np.abs(on_gpu - on_cpu).mean() < 1e-4


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_training_step_never_waits_for_the_gpu(run):
    dataset = Dataset.for_training(EventStream.of_config(run.config))
    trainer, generator = (
        Trainer(bdgcnn.load(run.folder, "cuda").model.members[0], run.model.inputs, dataset),
        torch.Generator("cuda"),
    )
    first, second, *_ = trainer.problem.epoch(0)
    with torch_settings(trainer.member.network, trainer.member.device):
        trainer.step(first, generator, 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses = trainer.step(second, generator, 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert losses.isfinite().all()


@pytest.mark.cuda
def test_on_a_gpu_it_resumes_runs_under_nccl_and_serves_every_command(
    training_file, new_file, tmp_path, monkeypatch
):
    whole, parts, ranked = (
        toy_config(training_file, tmp_path / name, training__device="cuda") for name in "abc"
    )
    run = bdgcnn.train(whole)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        step = Trainer.step
        patch.setattr(
            Trainer,
            "step",
            lambda *given: (given[-1] == 17 and signal.raise_signal(signal.SIGINT), step(*given))[1],
        )
        bdgcnn.train(parts)
    assert bdgcnn.train(parts).model_hash == run.model_hash
    for name, value in {
        "RANK": 0,
        "WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }.items():
        monkeypatch.setenv(name, str(value))
    assert bdgcnn.train(ranked).model_hash == run.model_hash

    on_cpu = bdgcnn.load(run.folder, "cpu")
    scores = [
        predicted(one, toy_events(200, 2), tmp_path / name)["bdgcnn_ood_score"]
        for one, name in ((run, "gpu"), (on_cpu, "cpu"))
    ]
    assert np.median(np.abs(scores[0] - scores[1])) < 1e-3
    assert bdgcnn.select(run, new_file, count=5, output=tmp_path / "best.root").exists()
    (study,) = bdgcnn.stress(run, output=tmp_path / "stress")["runs"].values()
    assert study["refits"]["changes"][1]["probability_shift"] > 0
