"""The cache of machine code, after an upgrade and when jobs share it."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np

import bdgcnn
from bdgcnn.jit import compiled

KERNEL = """
from bdgcnn.jit import compiled
from package.nn.kernels.helper import times_factor

@compiled
def kernel(x):
    return times_factor(x)
"""
HELPER = """
from bdgcnn.jit import compiled
from package.nn.constants import FACTOR

@compiled
def times_factor(x):
    return {sign}FACTOR * x
"""


def test_a_change_in_another_file_makes_new_code(tmp_path):
    folder = tmp_path / "package" / "nn" / "kernels"
    folder.mkdir(parents=True)
    (folder / "outer.py").write_text(KERNEL)

    def job(factor, sign):
        """The result, and whether the code came from the cache."""
        (folder.parent / "constants.py").write_text(f"FACTOR = {factor}")
        (folder / "helper.py").write_text(HELPER.format(sign=sign))
        code = "from package.nn.kernels.outer import kernel; print(kernel(21))"
        environment = os.environ | {"NUMBA_DEBUG_CACHE": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return int(done.stdout.splitlines()[-1]), "data loaded" in done.stdout

    assert job(2, "") == (42, False)
    assert job(2, "") == (42, True)
    assert job(3, "") == (63, False)
    assert job(3, "-") == (-63, False)


def double(x):
    return 2 * x


def test_jobs_with_other_processors_or_types_share_no_file(tmp_path, monkeypatch):
    """Numba numbers the files of one index, and two jobs that compile at once could pick the same number."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    kernel = compiled(double)
    assert (kernel(21), kernel(0.25), kernel(np.ones(1, np.float32))) == (42, 0.5, 2)
    monkeypatch.setattr("bdgcnn.jit._processor", lambda: "another")
    assert compiled(double)(21) == 42
    assert len(list(tmp_path.rglob("*.nbi"))) == len(list(tmp_path.rglob("*.nbc"))) == 4


def test_the_network_kernels_import_nothing_that_their_hash_leaves_out():
    imported = {
        node.module
        for path in (Path(bdgcnn.__file__).parent / "nn" / "kernels").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bdgcnn")
    }
    assert {name for name in imported if not name.startswith("bdgcnn.nn.")} == {"bdgcnn.jit"}
