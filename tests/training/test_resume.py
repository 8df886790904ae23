"""An interrupted training goes on, and ends where an undisturbed one does."""

import json
import os
import shutil
import signal
import uuid
from itertools import count

import pytest
import torch
from toy import snapshot, toy_config, toy_events, write_config, write_tree

import bdgcnn
from bdgcnn.locking import locked_folder
from bdgcnn.training import loop
from bdgcnn.training.optimiser import Optimiser
from bdgcnn.training.problem import Classification

pytestmark = pytest.mark.usefixtures("no_figures")

SMALL = {
    "data__cut": "event < 200",
    "data__weight": "w",
    "training__epochs": 3,
    "training__augment": {"flip": ["u"], "drop_points": 0.1},
    "posterior__swag": {"epochs": 2, "rank": 3},
    "posterior__hmc": {"warmup": 2, "samples": 4},
    "posterior__members": 1,
    "posterior__draws": 2,
}
VARIATIONAL = {"posterior__method": "variational"}
STEPS = 4
LAST_PASS = STEPS  # the default method goes through the events once more, after the epochs


class Killed(BaseException):
    """Like SIGKILL, it gives the training no chance to save."""


def kill():
    raise Killed


@pytest.fixture
def at_step(monkeypatch):
    """Does something during the n-th step from now. Returns the list that grows by one at each step."""
    outputs = Classification.outputs
    # Two batches at a time, so that an epoch can be entered both between and within groups.
    monkeypatch.setattr("bdgcnn.training.problem.POINTS_PREPARED_AT_ONCE", {"cpu": 1000})

    def arm(number=0, action=None):
        steps, taken = count(1), []

        def counted(self, *arguments):
            taken.append(next(steps))
            if number in taken[-1:]:
                action()
            return outputs(self, *arguments)

        monkeypatch.setattr(Classification, "outputs", counted)
        return taken

    return arm


def without_times(run):
    return [{key: record[key] for key in record.keys() - {"seconds", "elapsed"}} for record in run.history]


def interrupted(config, at_step, step=STEPS + 2):
    at_step(step, kill)
    with pytest.raises(Killed):
        bdgcnn.train(config)
    at_step()


@pytest.mark.parametrize(
    "changes",
    [
        VARIATIONAL
        | {"model__prior": {"scale": "learned"}, "posterior__anneal": 0.5, "posterior__bootstrap": True},
        VARIATIONAL
        | {"posterior__objective": "predictive", "training__keep": "best", "training__learning_rate": 0.2},
        *({"posterior__method": method} for method in ("point", "dropout", "swag")),
    ],
    ids=["variational", "predictive", "point", "dropout", "swag"],
)
def test_stopped_after_every_single_step_it_ends_bit_for_bit(training_file, tmp_path, at_step, cli, changes):
    taken = at_step()
    whole = bdgcnn.train(toy_config(training_file, tmp_path / "whole", **SMALL | changes))
    config = write_config(tmp_path / "c.yaml", toy_config(training_file, tmp_path / "run", **SMALL | changes))
    for step in range(len(taken)):
        how = (signal.SIGTERM, signal.SIGUSR1)[step % 2]
        now = at_step(1, lambda how=how: signal.raise_signal(how))
        with pytest.raises(SystemExit) as stopped:
            cli("train", "--config", config)
        assert (stopped.value.code, len(now)) == (128 + how, 1)
    now = at_step()
    resumed = bdgcnn.train(config)
    assert not now and len(taken) >= 3 * STEPS
    assert resumed.model_hash == whole.model_hash
    assert without_times(resumed) == without_times(whole)
    assert {path.name for path in snapshot(resumed.folder)} == {path.name for path in snapshot(whole.folder)}


@pytest.mark.parametrize("method", ["bootstrap", "laplace", "hmc"])
def test_killed_after_the_epochs_it_does_only_the_rest_again(
    training_file, tmp_path, at_step, monkeypatch, method
):
    monkeypatch.setattr("bdgcnn.posterior.laplace.FEWEST_GRADIENTS", 8)
    whole, config = (
        toy_config(training_file, tmp_path / name, **SMALL, posterior__method=method) for name in "ab"
    )
    taken = at_step()
    expected = bdgcnn.train(whole).model_hash
    interrupted(config, at_step, 3 * STEPS + 2)
    again = at_step()
    assert bdgcnn.train(config).model_hash == expected
    assert len(again) == len(taken) - 3 * STEPS


@pytest.mark.parametrize(("seconds", "lost"), [(240, 2), (0, 0)])
def test_a_kill_loses_at_most_an_epoch_or_the_time_between_saves(
    training_file, tmp_path, at_step, monkeypatch, seconds, lost
):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", seconds)
    whole, config = (toy_config(training_file, tmp_path / name, **SMALL) for name in "ab")
    interrupted(config, at_step, STEPS + 3)
    taken = at_step()
    resumed = bdgcnn.train(config, overwrite=True)
    assert len(taken) == 3 * STEPS - (STEPS + 2) + lost + LAST_PASS
    assert resumed.model_hash == bdgcnn.train(whole).model_hash


def test_members_that_train_side_by_side_all_save(training_file, tmp_path, at_step, monkeypatch):
    monkeypatch.setattr("bdgcnn.cores.job_cores", lambda: 2)
    changes = SMALL | {"posterior__members": 4, "posterior__draws": 4}
    whole, config = (toy_config(training_file, tmp_path / name, **changes) for name in "ab")
    before = at_step(4 * STEPS + 1, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        bdgcnn.train(config)
    after = at_step()
    resumed = bdgcnn.train(config)
    assert len(before) + len(after) == 4 * (3 * STEPS + LAST_PASS)
    assert resumed.model_hash == bdgcnn.train(whole).model_hash


@pytest.mark.parametrize(
    ("setting", "says"),
    [
        ("training.epochs=4", "training.epochs was 3 and is 4"),
        ("seed=2", "seed was 1 and is 2"),
        ("channels={wide: 1, narrow: 0, hot: 2}", "the order of channels was"),
        ("points.define.u=hit_eta", 'points.define.u was "hit_eta - mean(hit_eta)" and is "hit_eta"'),
        ("data.files=[a.root]", "b.root is no longer among the files"),
        ("data.files=[a.root, b.root, c.root]", "c.root has been added"),
        ("data.files=[b.root, a.root]", "the files are in another order"),
        ("rewrite", "b.root has been changed"),
        ("damage", "checkpoint.pt cannot be read"),
    ],
)
def test_a_changed_job_is_refused_by_name(tmp_path, at_step, refusal, cli, monkeypatch, setting, says):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("abc"):
        write_tree(tmp_path / f"{name}.root", toy_events(200, seed))
    config = write_config(tmp_path / "c.yaml", toy_config(["a.root", "b.root"], "run", **SMALL))
    interrupted(config, at_step)
    if setting == "rewrite":
        write_tree(tmp_path / "b.root", toy_events(200, 9))
    if setting == "damage":
        os.truncate(tmp_path / "run" / "checkpoint.pt", 5000)
    before, command = (
        snapshot(tmp_path / "run"),
        ["train", "--config", config, *["--set", setting] * ("=" in setting)],
    )
    assert says in refusal(*command)
    assert snapshot(tmp_path / "run") == before
    status, text = cli(*command, "--overwrite")
    assert status == 0 and "Starting afresh" in text and "epoch 1/" in text


def test_it_goes_on_after_the_run_and_its_files_have_moved(training_file, tmp_path, at_step):
    interrupted(toy_config(training_file, tmp_path / "first", **SMALL), at_step)
    moved = shutil.copy(training_file, tmp_path / "moved.root")
    taken = at_step()
    bdgcnn.train(toy_config(moved, (tmp_path / "first").rename(tmp_path / "second"), **SMALL))
    assert len(taken) == 2 * STEPS + LAST_PASS


def test_an_unfinished_run_is_not_used_or_written_over(run, training_file, tmp_path, at_step, refusal):
    interrupted(toy_config(training_file, tmp_path / "run", **SMALL), at_step)
    assert "will finish it" in refusal("predict", tmp_path / "run", training_file, "--output", tmp_path)
    assert "checkpoint.pt exists" in refusal("recalibrate", run.folder, "--output", tmp_path / "run")


def test_two_jobs_cannot_write_one_run(run, training_file, tmp_path, refusal):
    folder = tmp_path / "new" / "run"
    config = write_config(tmp_path / "c.yaml", toy_config(training_file, folder))
    with locked_folder(folder):
        for command in (
            ["train", "--config", config],
            *([name, run.folder, "--output", folder] for name in ("join", "recalibrate")),
        ):
            assert "Another job is writing" in refusal(*command, "--overwrite")
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize("seconds", [240, 0])
def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(
    training_file, tmp_path, monkeypatch, cli, seconds
):
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", seconds)
    whole, config = (toy_config(training_file, tmp_path / name, **SMALL) for name in "ab")
    steps, total = count(1), Classification.total
    with monkeypatch.context() as patch:
        spoilt = staticmethod(lambda *given: total(*given) * (torch.nan if next(steps) == STEPS + 2 else 1))
        patch.setattr(Classification, "total", spoilt)
        status, text = cli("train", "--config", write_config(tmp_path / "c.yaml", config))
    assert status == 1 and "not finite in epoch 2" in text and "last good state is kept" in text
    shutil.copytree(tmp_path / "b", tmp_path / "slower")
    assert bdgcnn.train(config).model_hash == bdgcnn.train(whole).model_hash
    status, text = cli(
        "train",
        "--config",
        tmp_path / "c.yaml",
        f"--set=output={tmp_path / 'slower'}",
        "--set=training.learning_rate=1e-3",
    )
    assert status == 0 and "epoch 1/" not in text and "epoch 2/" in text


def test_files_with_one_uuid_are_told_apart(tmp_path, at_step, refusal):
    same = uuid.uuid4()
    files = [
        str(
            write_tree(
                tmp_path / f"{seed}.root",
                toy_events(200, seed, sizes=[9] * 200),
                uuid_function=lambda: same,
                compression=None,
            )
        )
        for seed in (1, 2)
    ]
    interrupted(toy_config(files, tmp_path / "run", **SMALL), at_step)
    swapped = write_config(tmp_path / "c.yaml", toy_config(files[::-1], tmp_path / "run", **SMALL))
    assert "order" in refusal("train", "--config", swapped)


def test_a_run_is_no_warm_start_for_itself_and_tells_of_its_unfinished_successor(
    run, training_file, new_file, tmp_path, at_step, cli, refusal
):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    command = (
        "train",
        "--config",
        write_config(tmp_path / "c.yaml", toy_config(training_file, folder, **SMALL)),
        "--overwrite",
    )
    assert "is the output itself" in refusal(*command, f"--set=posterior.warm_start={folder}")
    at_step(STEPS + 2, kill)
    with pytest.raises(Killed):
        cli(*command)
    status, text = cli("predict", folder, new_file, "--output", tmp_path)
    assert status == 0 and "is unfinished" in text


def test_running_out_of_gpu_memory_is_a_message(training_file, tmp_path, at_step, cli):
    def run_out():
        raise torch.OutOfMemoryError

    at_step(1, run_out)
    status, text = cli(
        "train",
        "--config",
        write_config(tmp_path / "c.yaml", toy_config(training_file, tmp_path / "run", **SMALL)),
    )
    assert status == 1 and "error: Out of memory" in text


def test_tensorboard_shows_each_epoch_once_across_a_restart(training_file, tmp_path, at_step):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = toy_config(training_file, tmp_path / "run", **SMALL, training__tensorboard=True)
    interrupted(config, at_step, 2 * STEPS + 2)
    bdgcnn.train(config)
    history = json.loads((tmp_path / "run" / "history.json").read_text())
    shown = (
        EventAccumulator(str(tmp_path / "run" / "tensorboard" / "member_1"))
        .Reload()
        .Scalars("validation_nll")
    )
    assert [event.step for event in shown] == [1, 2, 3]
    assert [event.value for event in shown] == pytest.approx([record["validation_nll"] for record in history])


def test_a_checkpoint_from_another_device_leaves_the_optimisers_settings_alone(run):
    """A GPU's optimiser must be capturable and a CPU's must not, whichever wrote the checkpoint."""
    posterior = run.model.members[0].posterior
    optimiser = Optimiser(posterior.start_fitting(), posterior.layout)
    state = optimiser.state()
    moments = {"step": torch.tensor(7.0), "exp_avg": torch.ones_like(optimiser.output)}
    state["adam"]["state"] = {0: moments | {"exp_avg_sq": torch.ones_like(optimiser.output)}}
    for group in state["adam"]["param_groups"]:
        group["capturable"] = True
    optimiser.restore(state)
    assert [group["capturable"] for group in optimiser.adam.param_groups] == [False]
    assert optimiser.adam.state[optimiser.output]["step"] == 7


@pytest.mark.cuda
@pytest.mark.parametrize(("first", "then"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_training_goes_on_on_another_device(training_file, tmp_path, monkeypatch, first, then):
    config = toy_config(training_file, tmp_path / "run", **SMALL)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("bdgcnn.training.journal._log", lambda *_: kill())
        bdgcnn.train(config, settings=f"training.device={first}")
    assert (tmp_path / "run" / "checkpoint.pt").exists()
    resumed = bdgcnn.train(config, settings=f"training.device={then}")
    assert [record["epoch"] for record in resumed.history] == [1, 2, 3]
    assert resumed.model.members[0].trained_on["device"].startswith(then)
