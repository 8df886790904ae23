"""Each measurement has a process of its own, so that threads and the allocator are set for it alone."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

# glibc then keeps freed memory, which makes the peers' large temporaries much cheaper.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_MMAP_THRESHOLD_": str(2**34)}


@contextmanager
def children_on(cores: int, **variables: str) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:cores])
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS=str(cores), **variables):
            yield
    finally:
        os.sched_setaffinity(0, allowed)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def command(*arguments: object) -> tuple[float, float]:
    """Run bdgcnn. Returns the seconds, and the peak of private memory in MB, sampled 20 times a second."""
    started, peak = time.perf_counter(), 0
    line = [sys.executable, "-m", "bdgcnn", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(row.split()[1]) for row in status if row.startswith("RssAnon"))])
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{' '.join(line)} failed")
    return time.perf_counter() - started, peak / 1024


def train_briefly(arguments: argparse.Namespace, run: Path, *settings: str) -> tuple[float, float]:
    """Speed does not depend on how well a network is trained, so one epoch serves."""
    own = [f"output={run}", "training.epochs=1", "posterior.draws=4", f"training.device={arguments.device}"]
    options = [f"--set={setting}" for setting in (*arguments.settings, *own, *settings)]
    return command("train", "--config", arguments.config, *options)
