import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from toy import toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

REPOSITORY = Path(__file__).parents[1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _hear_ctrl_c():
    """A shell starts a background job deaf to it, and some tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def public_files():
    folder = REPOSITORY.parent / "shared" / "root-files"
    if not folder.is_dir():
        pytest.skip("the experiments' public files are not in ../shared/root-files")
    return folder


@pytest.fixture(scope="session")
def training_file(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("toy") / "train.root", toy_events(1500, seed=1))


@pytest.fixture(scope="session")
def new_file(tmp_path_factory):
    return write_tree(tmp_path_factory.mktemp("toy") / "new.root", toy_events(900, seed=2))


@pytest.fixture(scope="session")
def run(tmp_path_factory, training_file):
    """One trained run that tests share. None may change it."""
    return bdgcnn.train(toy_config(training_file, tmp_path_factory.mktemp("runs") / "toy"))


@pytest.fixture(scope="session")
def variational_run(tmp_path_factory, training_file):
    """Like `run`, with a variational posterior."""
    folder = tmp_path_factory.mktemp("runs") / "toy"
    return bdgcnn.train(toy_config(training_file, folder, posterior__method="variational"))


@pytest.fixture(scope="session")
def cut_run(tmp_path_factory, training_file):
    """Like `run`, with a cut that removes more of some channels than of others."""
    config = toy_config(training_file, tmp_path_factory.mktemp("runs") / "toy", data__cut="sum(hit_e) > 150")
    return bdgcnn.train(config)


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes seconds, and most tests do not look."""
    monkeypatch.setattr(
        "bdgcnn.reporting.page.save_figures", lambda folder, makers, _: dict.fromkeys(makers, "")
    )


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its status and all that it printed."""

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def refusal(cli):
    """Runs a command that must exit with 2 before any training. Returns its one message."""

    def call(*arguments):
        status, text = cli(*arguments)
        assert status == 2, text
        assert "epoch " not in text
        (message,) = [line for line in text.splitlines() if line.startswith("error: ")]
        return message

    return call


@pytest.fixture
def in_root(tmp_path):
    """Runs Python code that has ROOT, in the test's folder. Returns the JSON on its last line."""
    if not (python := os.environ.get("ROOT_PYTHON")):
        pytest.skip("set ROOT_PYTHON to a Python that can import ROOT")

    def run(code, *arguments):
        command = [python, "-c", f"import json, sys, ROOT\n{code}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run
