"""The CUDA tests and the speed benchmark on this machine's card, with the results in one JSON file."""

import argparse
import json
import subprocess
import sys
import time
from importlib.metadata import version

from benchmarks import speed
from benchmarks.samples import REPOSITORY


def main(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    if subprocess.run(
        [sys.executable, "-c", "import torch; torch.zeros(1).cuda()"], capture_output=True
    ).returncode:
        raise SystemExit("torch finds no GPU that it can use.")
    files = [
        path for path in sorted(REPOSITORY.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()
    ]
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", *files],
        capture_output=True,
        text=True,
    )
    print(tests.stdout, flush=True)
    found = {name: version(name) for name in ("torch", "triton")}
    results = {
        "versions": found,
        "tests_passed": not tests.returncode,
        "tests": tests.stdout.splitlines()[-100:],
    }
    arguments.device = "cuda"
    arguments.settings = ["systematics=null", *arguments.settings]  # they would only add preprocessing
    try:
        results["speed"] = speed.main(arguments)
    finally:
        results["seconds"] = time.perf_counter() - started
        arguments.output.mkdir(parents=True, exist_ok=True)
        (arguments.output / "gpu_check.json").write_text(json.dumps(results, indent=1))
        print(f"Wrote {arguments.output / 'gpu_check.json'}")
    sys.exit(tests.returncode)
