"""The written scripts, run by bash. tests/cluster has the real schedulers."""

import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from range_server import RangeHandler
from toy import (
    assert_same,
    read_metadata,
    read_ntuple,
    snapshot,
    toy_config,
    toy_events,
    write_config,
    write_tree,
)

import bdgcnn
from bdgcnn.batch import resources, submission
from bdgcnn.data.streams import EventStream
from bdgcnn.io.ntuple import read_friends
from bdgcnn.training.checkpoint import Checkpoint, inputs_of

ODD = "a b'c\"d $HOME `touch x` %j #;τ"
ODDER = f"{ODD} $(touch x) \\ \n#SBATCH -x"
both = pytest.mark.parametrize("scheduler", ["slurm", "condor"])


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    """An empty working directory, and a PATH with no scheduler. Returns a way to add a program."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bash", "date", "env", "sleep", "timeout", "touch"):
        (folder / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(folder))
    (tmp_path / ODD).mkdir()
    monkeypatch.chdir(tmp_path / ODD)

    def add(name, body=""):
        """It notes its arguments. Returns a function that gives those of its last call."""
        notes = folder / f"{name}.called"
        (folder / name).write_text(f'#!/bin/bash\nprintf "%s\\0" "$@" >{notes}\n{body}\n')
        (folder / name).chmod(0o755)
        return lambda: notes.read_text().split("\0")[:-1] if notes.exists() else None

    return add


@pytest.fixture
def write(cli):
    """Writes a job whose Python is the stand-in `python`. Returns the job's folder."""

    def call(scheduler, *words):
        status, text = cli("submit", scheduler, "--dry-run", "--python", "python", *words)
        assert status == 0, text
        return Path(text.split("logs are in ")[1].splitlines()[0])

    return call


@pytest.fixture
def play(programs, cli):
    """Runs a script, then in this process the command that it gave to Python, which saves importing torch."""

    def call(script, task=""):
        called = programs("python", "echo called >&3")
        environment = os.environ | {"SLURM_ARRAY_TASK_ID": str(task)}
        words = ["bash", "-c", '"$@" 3>&1 >/dev/null', "-", script, str(task)]
        if not subprocess.run(words, cwd="/", env=environment, check=True, capture_output=True).stdout:
            return None
        assert called()[:2] == ["-m", "bdgcnn"]
        status, text = cli(*called()[2:])
        assert status == 0, text
        return called()[2:]

    return call


@pytest.fixture
def config(training_file):
    return write_config(Path("c.yaml"), toy_config(training_file, "out", training__epochs=1))


@pytest.fixture
def gpu_config(training_file):
    return write_config(Path("c.yaml"), toy_config(training_file, "out", training__device="auto"))


@pytest.fixture
def inputs():
    names = ["one/a.root", f"one/{ODDER}.root", "two/a.root"]
    return [write_tree(Path("in", name), toy_events(20, seed)) for seed, name in enumerate(names, 5)]


@both
def test_shards_equal_one_job_and_keep_their_file_list(scheduler, run, inputs, write, play):
    expected = bdgcnn.predict(run, inputs, "whole", save_draws=True)
    folder = write(
        scheduler,
        "--shards",
        2,
        "--",
        "predict",
        run.folder,
        "in/*/*.root",
        "--output",
        ODDER,
        "--save-draws",
    )
    write_tree(Path("in/one/0-late.root"), toy_events(5, 1))
    play(folder / "predict.sh", 2)
    assert len(list(Path(ODDER).rglob("*.root"))) == 1
    play(folder / "predict.sh", 1)
    assert set(snapshot(Path(ODDER))) == {
        ODDER / path.relative_to("whole") for path in Path("whole").rglob("*.*")
    }
    assert read_friends(Path(ODDER)) == read_friends(Path("whole"))
    for path in expected:
        assert_same(read_ntuple(path), read_ntuple(ODDER / path.relative_to("whole")))
    assert not Path("x").exists()


def test_only_missing_shards_are_sent(run, inputs, write, cli):
    command = ["--shards", 9, "--", "predict", run.folder, *inputs, "--output", "out"]
    assert "--array=1-3\n" in (write("slurm", *command) / "predict.sh").read_text()
    first, _, last = bdgcnn.predict(run, inputs, "out")
    assert cli("submit", "slurm", *command) == (0, "0 of 3 output(s) missing.\n")
    first.unlink(), last.unlink()
    before = snapshot(Path())
    listing = f"2 of 3 output(s) missing.\nmissing: {first}\nmissing: {last}\n"
    assert cli("submit", "slurm", "--list-missing", *command) == (0, listing)
    assert snapshot(Path()) == before
    assert "--array=1,3%1\n" in (write("slurm", "--at-once", 1, *command) / "predict.sh").read_text()
    assert "queue task in (1 3)" in (write("condor", *command) / "predict.sub").read_text()
    assert before.items() <= snapshot(Path()).items()


def test_overwriting_goes_on_after_a_requeue(run, inputs, write, play, refusal):
    outputs = bdgcnn.predict(run, inputs, "out", draws=2)
    command = ["--", "predict", run.folder, *inputs, "--output", "out"]
    assert "another draws" in refusal("submit", "slurm", "--dry-run", *command)
    script = write("slurm", *command, "--overwrite") / "predict.sh"
    assert read_metadata(outputs[0])["draws"] == 2
    play(script, 1)
    assert [read_metadata(path)["draws"] for path in outputs] == [8] * 3
    outputs[2].unlink()
    written = outputs[0].stat().st_mtime_ns
    play(script, 1)
    assert outputs[2].exists() and outputs[0].stat().st_mtime_ns == written


def test_a_file_may_be_named_like_another_argument(run, new_file, write, play):
    shutil.copy(new_file, "8")
    play(
        write("slurm", "--", "bdgcnn", "predict", "--draws", "8", run.folder, "8", "--output=o")
        / "predict.sh",
        1,
    )
    assert read_metadata(Path("o/8.bdgcnn.root"))["entries"] == 900


def test_members_then_join_equal_one_job(config, write, play, cli, no_figures):
    whole = bdgcnn.train(bdgcnn.load_config(config, ["output=whole"]))
    command = ["--members", "--", "train", "--config", config, "--set", f"output={json.dumps(ODDER)}"]
    first = write("slurm", *command)
    play(first / "train.sh", 2)
    assert play(first / "train.sh", 2) is None

    assert "seed was 1 and is 5" in cli("submit", "condor", *command, "--set", "seed=5")[1]
    second = write("condor", *command)
    assert "train-1 CHILD join" in (second / "job.dag").read_text()
    assert "JOB train-2" not in (second / "job.dag").read_text()
    kept = config.read_text()
    config.write_text("edited while the job waits")
    play(second / "train.sh", 1)
    config.write_text(kept)

    assert not (write("slurm", *command, "--overwrite") / "train.sh").exists()
    play(second / "join.sh")
    (Path(ODDER) / "metrics.json").unlink()
    assert "1 of 3" in cli("submit", "slurm", "--list-missing", *command)[1]
    play(second / "join.sh")
    assert play(second / "join.sh") is None
    (second / "join.sh").touch()
    assert subprocess.run([second / "join.sh"], capture_output=True).stdout.count(b"already finished") == 0
    assert bdgcnn.load(ODDER).model_hash == whole.model_hash
    assert cli("submit", "slurm", *command) == (0, "0 of 3 output(s) missing.\n")
    assert "0 of 3" in cli("submit", "slurm", "--list-missing", *command, "--overwrite")[1]
    again = write("slurm", *command, "--overwrite")
    assert "--array=1-2\n" in (again / "train.sh").read_text()
    assert play(again / "join.sh")[-1] == "--overwrite"


def test_a_run_whose_warm_start_has_changed_is_not_finished(config, cli, refusal, no_figures):
    bdgcnn.train(bdgcnn.load_config(config, ["output=base"]))
    bdgcnn.train(bdgcnn.load_config(config, ["posterior.warm_start=base"]))
    command = (
        "submit",
        "slurm",
        "--dry-run",
        "--",
        "train",
        "--config",
        config,
        "--set=posterior.warm_start=base",
    )
    assert "0 of 1" in cli(*command)[1]
    bdgcnn.train(bdgcnn.load_config(config, ["output=base", "seed=2"]), overwrite=True)
    assert "another warm start" in refusal(*command)


def test_another_jobs_run_does_not_pass_for_this_ones(config, run, write, programs):
    called = programs("python")
    script = write("slurm", "--", "train", "--config", config) / "train.sh"
    shutil.copytree(run.folder, "out", copy_function=shutil.copy)
    subprocess.run([script], check=True)
    assert "train" in called()


@both
def test_any_other_command_keeps_its_words(scheduler, run, new_file, write, programs):
    words = ["evaluate", str(run.folder), str(new_file), "--output", ODDER, "--set", "data.cut=9 < `energy`"]
    called = programs("python", 'echo "$GREETING $PWD" >where')
    folder = write(
        scheduler, "--setup", "GREETING='hi there' # note", "--setup", "export GREETING; cd /", "--", *words
    )
    subprocess.run([folder / "evaluate.sh"], cwd="/", check=True)
    assert called() == ["-m", "bdgcnn", *words]
    assert Path("where").read_text() == f"hi there {Path.cwd()}\n"


@pytest.mark.parametrize(
    "command",
    [
        "compare RUN copy --files FILE --output out",
        "demo",
        "export RUN --output m.onnx",
        "fractions RUN FILE --output out",
        "inspect FILE",
        "join RUN --output out",
        "prior-check --config c.yaml --output out",
        "recalibrate RUN FILE --output out",
        "select RUN FILE --count 3 --output f.root",
        "stress RUN --also copy --config RUN/resolved_config.yaml --output out",
    ],
)
def test_every_command_can_be_a_job(command, config, run, new_file, write, programs):
    words = command.replace("RUN", str(run.folder)).replace("FILE", str(new_file)).split()
    shutil.copytree(run.folder, "copy")
    called = programs("python")
    subprocess.run([write("slurm", "--", *words) / f"{words[0]}.sh"], check=True)
    assert called() == ["-m", "bdgcnn", *words]


@both
def test_a_failed_set_up_ends_the_job(scheduler, config, write, programs):
    called = programs("python")
    folder = write(scheduler, "--setup", "(exit 7)", "--", "train", "--config", config)
    assert subprocess.run([folder / "train.sh"]).returncode == 7
    assert called() is None


SAVES_SLOWLY = (
    "trap 'sleep 0.1; touch saved; exit 143' TERM USR1; touch started; while sleep 0.02; do :; done"
)


def signalled(script, send, **environment):
    with subprocess.Popen([script], env=os.environ | environment, start_new_session=True) as job:
        while not Path("started").exists():
            assert job.poll() is None
            time.sleep(0.02)
        time.sleep(0.05)
        send(job.pid)
    return job.returncode


@pytest.mark.parametrize(("restarts", "call"), [("1", ["requeue", "12"]), ("2", None)])
def test_slurm_requeues_after_saving(restarts, call, config, write, programs):
    programs("python", SAVES_SLOWLY)
    scontrol = programs("scontrol", "[[ -e saved ]] && touch in-order")
    script = write("slurm", "--requeues", 2, "--", "train", "--config", config) / "train.sh"
    status = signalled(
        script, lambda pid: os.kill(pid, signal.SIGUSR1), SLURM_JOB_ID="12", SLURM_RESTART_COUNT=restarts
    )
    assert (status, scontrol(), Path("in-order").exists()) == (143, call, bool(call))


def test_a_cancelled_slurm_job_saves_and_stays_cancelled(config, write, programs):
    programs("python", SAVES_SLOWLY)
    scontrol = programs("scontrol")
    script = write("slurm", "--", "train", "--config", config) / "train.sh"
    assert signalled(script, lambda pid: os.killpg(pid, signal.SIGTERM)) == 143
    assert Path("saved").exists() and scontrol() is None


def test_a_condor_job_saves_before_its_limit(config, write, programs):
    programs("python", SAVES_SLOWLY)
    folder = write("condor", "--time", "2s", "--", "train", "--config", config)
    assert subprocess.run([folder / "train.sh"]).returncode == 124
    assert Path("saved").exists()
    assert "on_exit_remove = ExitCode =!= 124 || NumJobStarts > 20" in (folder / "train.sub").read_text()


def test_slurm_resources(gpu_config, write, programs):
    options = [
        "--nodes",
        "2",
        "--gpus",
        "4",
        "--cpus",
        "3",
        "--memory",
        "1.5G",
        "--time",
        "1d2h",
        "--partition",
        "gpu",
        "--members",
    ]
    folder = write(
        "slurm", *options, "--directive", 'comment=a "b" #c', "--", "train", "--config", gpu_config
    )
    train, join = (set((folder / name).read_text().split("\n#SBATCH ")) for name in ("train.sh", "join.sh"))
    shared = {"--cpus-per-task=3", "--mem=1536M", "--time=26:00:00", "--partition=gpu", "--requeue"}
    assert shared | {"--nodes=2", "--ntasks-per-node=4", "--gres=gpu:4", "--signal=B:USR1@300"} < train
    assert shared | {"--nodes=1", "--ntasks-per-node=1", "--gres=gpu:1", "--kill-on-invalid-dep=yes"} < join
    assert '#SBATCH --comment="a \\"b\\" #c"\n' in (folder / "join.sh").read_text()
    srun = programs("srun")
    environment = os.environ | {"SLURM_ARRAY_TASK_ID": "1", "SLURM_CPUS_PER_TASK": "3"}
    subprocess.run([folder / "train.sh"], env=environment, check=True)
    assert srun()[:5] == ["--cpus-per-task=3", "python", "-m", "bdgcnn", "train"]


def test_condor_resources(gpu_config, write, programs):
    options = [
        "--gpus",
        2,
        "--cpus",
        3,
        "--requirements",
        'OpSys == "LINUX"',
        "--directive",
        "+MaxRuntime=60",
    ]
    folder = write("condor", *options, "--", "train", "--config", gpu_config)
    lines = set((folder / "train.sub").read_text().splitlines())
    assert {"request_gpus = 2", "request_cpus = 6", "request_memory = 8192M", "+MaxRuntime=60"} < lines
    assert 'requirements = OpSys == "LINUX"' in lines
    python = programs("python")
    subprocess.run([folder / "train.sh"], check=True)
    assert " ".join(python()).startswith(
        "-m torch.distributed.run --standalone --nproc-per-node=2 -m bdgcnn train"
    )


@both
@pytest.mark.parametrize(("gpus", "inherited", "seen"), [(2, "", "1"), (0, "1", "unset")])
def test_a_job_knows_whether_it_needs_a_gpu(scheduler, gpus, inherited, seen, gpu_config, write, programs):
    for name in ("python", "srun"):
        programs(name, 'echo "${BDGCNN_NEEDS_GPU-unset}" >>seen')
    folder = write(scheduler, "--gpus", gpus, "--members", "--", "train", "--config", gpu_config)
    environment = os.environ | {"BDGCNN_NEEDS_GPU": inherited, "SLURM_ARRAY_TASK_ID": "1"}
    for script in ("train.sh", "join.sh"):
        subprocess.run([folder / script, "1"], env=environment, check=True)
    assert Path("seen").read_text().split() == [seen, seen]


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ("--time 4h", 14_400),
        ("", 86_400),
        ("--directive +MaxRuntime=7200", 7200),
        ("--directive MY.maxruntime=7200", 7200),
        ('--directive +JobFlavour="workday"', 28_800),
        ('--time 4h --directive +JobFlavour="workday"', 14_400),
    ],
)
def test_cern_and_the_script_know_the_same_time_limit(options, seconds, config, write):
    folder = write("condor", *options.split(), "--", "train", "--config", config)
    text = (folder / "train.sub").read_text()
    assert f"\n+MaxRuntime = {seconds}\n" in text and "on_exit_remove" in text
    assert ("allowed_execute_duration" in text) == ("--time" in options)
    assert f"left=$(({seconds - 300} - SECONDS))" in (folder / "train.sh").read_text()


def test_condor_asks_for_a_gpu_that_this_torch_can_use(gpu_config, cli, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_100 sm_75 sm_90a", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    submit = ["submit", "condor", "--dry-run", "--gpus", 1]
    train = ["--", "train", "--config", gpu_config]

    assert "cannot use" not in cli(*submit, *train)[1]
    lines = Path("bdgcnn-jobs/train-1/train.sub").read_text().splitlines()
    assert {"gpus_minimum_capability = 7.5", "gpus_minimum_runtime = 13.0"} < set(lines)

    assert "--directive gpus_minimum_capability" in cli(*submit, "--python", "other", *train)[1]
    assert "gpus_minimum" not in Path("bdgcnn-jobs/train-2/train.sub").read_text()


def test_a_job_folder_must_suit_the_schedds_at_cern(config, write, refusal, monkeypatch):
    monkeypatch.setattr(submission, "EOS", Path.cwd() / "eos")
    train = ["--", "train", "--config", config]
    assert "module load" in refusal("submit", "condor", "--dry-run", "--job-folder", "eos/jobs", *train)
    monkeypatch.setenv("_myschedd_POOL", "eossubmit")
    assert "module unload" in refusal("submit", "condor", "--dry-run", *train)
    assert list(Path().iterdir()) == [config]
    assert (write("condor", "--job-folder", "eos/jobs", *train) / "train.sub").exists()


@pytest.fixture
def secret_url(training_file, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class NeedsToken(RangeHandler):
        def answer(self, send_body):
            return super().answer(send_body) if "SECRET" in self.path else self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), NeedsToken) as server:
        server.content, server.drops_at, server.honours_ranges = training_file.read_bytes(), -1, True
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"http://127.0.0.1:{server.server_port}/a.root?token=SECRET"
        server.shutdown()


def test_a_token_reaches_the_job_and_no_other_user(secret_url, config, write, play, no_figures):
    train = write(
        "condor", "--members", "--", "train", "--config", config, "--set", f"data.files={secret_url}"
    )
    seen = [play(train / "train.sh", 1), play(train / "train.sh", 2), play(train / "join.sh")]
    predict = write("slurm", "--", "predict", "out", secret_url, "--output", "predictions")
    evaluate = write("slurm", "--", "evaluate", "out", secret_url, "--output", "report")
    seen += [play(predict / "predict.sh", 1), play(evaluate / "evaluate.sh")]
    assert Path("predictions/a.bdgcnn.root").exists() and Path("report/metrics.json").exists()
    assert "SECRET" not in str(seen)
    holders = [path for path, content in snapshot(Path()).items() if b"SECRET" in content]
    assert {path.name for path in holders} == {"config.yaml", "arguments.json"}
    assert not any((path.stat().st_mode | path.parent.stat().st_mode) & 0o077 for path in holders)


@both
def test_a_folder_on_afs_is_closed_while_it_is_empty(scheduler, config, write, programs, monkeypatch):
    monkeypatch.setattr(submission, "AFS", Path.cwd())
    fs = programs("fs", 'echo "$3"/* >held')
    folder = write(scheduler, "--", "train", "--config", config)
    assert fs() == ["setacl", "-dir", str(folder), "-acl", getpass.getuser(), "all", "-clear"]
    assert Path("held").read_text() == f"{folder}/*\n"


@pytest.mark.parametrize("place", ["AFS", "EOS", "no permissions"])
def test_no_token_is_written_where_others_may_read(place, secret_url, config, cli, programs, monkeypatch):
    if place == "no permissions":
        mkdir = os.mkdir
        monkeypatch.setattr(os, "mkdir", lambda path, mode=0: (mkdir(path), Path(path).chmod(0o755)))
    else:
        monkeypatch.setattr(submission, place, Path.cwd())
    programs("fs", "exit 1")
    command = ["submit", "slurm", "--dry-run", "--", "train", "--config", config]
    status, text = cli(*command, "--set", f"data.files={secret_url}{'0' * 300}")
    assert status == 2 and "--job-folder" in text and "SECRET" not in text
    assert not list(Path("bdgcnn-jobs").iterdir())
    status, text = cli(*command)
    assert status == 0 and "Others may be able to read" in text


def test_unfinished_training_is_missing(config, run, new_file, cli, refusal):
    shutil.copytree(run.folder, "out")
    command = ["--list-missing", "--", "train", "--config", config, "--set", "training.epochs=6"]
    assert "0 of 1" in cli("submit", "slurm", *command)[1]
    checkpoint, stream = (
        Checkpoint(Path("out"), bdgcnn.load_config(config, ["training.epochs=6"]), overwrite=False),
        EventStream.of_config(run.config),
    )
    checkpoint.check_inputs(inputs_of(stream, None) | {"events": ""})
    checkpoint.save(1, {})
    assert "has been added" in refusal(
        "submit", "slurm", *command, "--set", f"data.files=[{stream.sources[0]}, {new_file}]"
    )
    assert "seed was 1 and is 5" in refusal("submit", "slurm", *command, "--set", "seed=5")
    assert "1 of 1" in cli("submit", "slurm", *command)[1]
    assert "without --members" in refusal("submit", "slurm", "--members", *command)


@pytest.mark.parametrize("content", ["[", '{"a": 1}'])
def test_a_badly_edited_argument_list_is_named(content, refusal):
    Path("arguments.json").write_text(content)
    assert "arguments.json" in refusal("task", "arguments.json", "--", "predict")


def test_the_scheduler_is_asked_first_and_its_refusal_is_told(config, programs, refusal, cli):
    command = ["submit", "slurm", "--members", "--", "train", "--config", config]
    assert "Cannot run squeue" in refusal(*command)
    assert "Cannot run condor_q" in refusal("submit", "condor", *command[2:])
    programs("squeue", "echo 41; echo 41; echo 42")
    assert refusal(*command).endswith("scancel 41 42")
    assert not Path("bdgcnn-jobs").exists()
    programs("squeue")
    assert "Cannot run sbatch" in refusal(*command)
    programs("sbatch", "echo 'sbatch: error: invalid partition' >&2; exit 1")
    assert "sbatch refused: sbatch: error: invalid partition." in refusal(*command)
    sbatch = programs("sbatch", "echo '43;cluster'")
    assert cli(*command)[0] == 0
    assert "--dependency=afterok:43" in sbatch() and sbatch()[-1].endswith("train-3/join.sh")


TRAIN, PREDICT = "-- train --config c.yaml", "-- predict RUN FILE --output out"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("slurm -- train --config nothing.yaml", "Cannot read the config"),
        (f"slurm {TRAIN} --set training.epoch=3", "'epochs'"),
        (f"slurm {TRAIN} --set data.cut=enrgy>3", "no branch 'enrgy'"),
        (f"slurm {TRAIN} --set data.files=none*.root", "There is no file"),
        (f"slurm {TRAIN} --set output=RUN", "training.epochs was 6 and is 1"),
        (f"slurm {TRAIN} --set output=RUN --set training.epochs=6 --set data.files=FILE", "other files"),
        (f"slurm {TRAIN} --set training.device=cuda", "--gpus 1"),
        (f"slurm --gpus 1 {TRAIN} --set training.device=cpu", "idle"),
        ("slurm -- error-bars --config c.yaml --output out --set training.device=cuda", "--gpus 1"),
        (f"slurm --gpus 2 {TRAIN} --set training.device=cuda:0", "Write cuda"),
        (f"slurm {TRAIN} --set model.priors.nope.scale=1", "no layer is called"),
        ("slurm -- export RUN --output m.txt", "ends in .onnx"),
        (f"slurm --members {TRAIN} --set posterior.member=1", "--members needs"),
        (f"slurm --shards 2 {TRAIN}", "--shards is for predict"),
        (f"slurm --gpus 2 --processes 3 {TRAIN}", "one process"),
        (f"slurm --time 5m --margin 5m {TRAIN}", "no time to work"),
        (f"slurm --setup 'open {TRAIN}", "not a whole bash command"),
        (f"slurm --directive array=1-4 {TRAIN}", "submit sets this"),
        (f"slurm --directive=-Atau {TRAIN}", "long option"),
        (f"slurm --partition a\nb {TRAIN}", "one line"),
        (f"slurm --job-folder a\\b {TRAIN}", "--job-folder"),
        (f"slurm --job-folder c.yaml/jobs {TRAIN}", "Cannot write"),
        (f"condor --job-folder a$(b) {TRAIN}", "--job-folder"),
        (f"condor --job-folder a\nb {TRAIN}", "--job-folder"),
        (f"condor --directive queue {TRAIN}", "one submit command"),
        (f"condor --requirements a\\ {TRAIN}", "backslash"),
        (f"condor --time 4h --directive +MaxRuntime=7200 {TRAIN}", "before --time"),
        (f"condor --time 4h --directive +JobFlavour=longlunch {TRAIN}", "before --time"),
        (f"condor --directive +JobFlavour=weekend {TRAIN}", "no +JobFlavour"),
        (f"condor --directive +MaxRuntime=2h {TRAIN}", "number of seconds"),
        (f"condor --directive +MaxRuntime=60 --margin 5m {TRAIN}", "no time to work"),
        (f"condor --gpus 2 {PREDICT}", "--shards"),
        (f"condor {PREDICT} --shard=1/2", "--shards"),
        (f"condor {PREDICT} --draws 0", "--draws"),
        (f"condor {PREDICT} --device gpu", "no device"),
        ("condor -- predict RUN c.yaml --output out --overwrite", "Cannot open"),
        ("condor -- predict nothing FILE --output out", "not a finished run"),
        ("condor -- evaluate RUN --output RUN", "exists"),
        ("condor -- compare RUN nothing --output out", "not a finished run"),
        ("condor -- evaluate RUN nothing.root --output out", "There is no file"),
        ("condor -- evaluate RUN --output out --priors nothing.yaml", "nothing.yaml"),
        ("condor -- fractions RUN FILE --output out --simulation nothing.root", "There is no file"),
        ("condor -- stress RUN --output out --config nothing.yaml", "Cannot read the config"),
        ("condor -- select RUN FILE --count 3 --output FILE", "would replace the input"),
        ("condor --list-missing -- evaluate RUN --output out", "--list-missing is for"),
        (f"condor -- submit slurm {TRAIN}", "cannot run submit"),
    ],
)
def test_faults_do_not_wait_in_the_queue(words, message, config, run, new_file, refusal):
    words = words.replace("RUN", str(run.folder)).replace("FILE", str(new_file)).split(" ")
    assert message in refusal("submit", words[0], "--dry-run", *words[1:])
    assert list(Path().iterdir()) == [config]


@pytest.mark.parametrize("words", ["--time 30 -- demo", "--memory 8 -- demo", "--cpus 0 -- demo", "-- trian"])
def test_bad_options(words, cli):
    with pytest.raises(SystemExit, match="2"):
        cli("submit", "slurm", *words.split())


def test_units():
    assert [resources.seconds(text) for text in ("90m", "01:30:00", "1-00:00:01", "1d1s")] == [
        5400,
        5400,
        86401,
        86401,
    ]
    assert [resources.megabytes(text) for text in ("500M", "8GB", "0.5g")] == [500, 8192, 512]


def test_the_options_need_no_slow_import():
    code = "import sys, bdgcnn.cli; sys.exit(bool({'torch', 'numpy', 'jinja2'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
