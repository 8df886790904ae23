"""How many cores this job may use, and threads to use them."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

import joblib

Task = TypeVar("Task")
Result = TypeVar("Result")

# HTCondor sets the first. The others are from Slurm, Grid Engine, PBS and LSF.
GRANT_VARIABLES = (
    "OMP_NUM_THREADS",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)


@functools.cache
def job_cores() -> int:
    """The least of the CPU affinity, the cgroup's quota and what a batch system says it granted."""
    stated = [os.environ.get(name, "") for name in GRANT_VARIABLES]
    return max(1, min([joblib.cpu_count(), *(int(text) for text in stated if text.isdecimal())]))


_lane = threading.local()


def granted_cores() -> int:
    """The job's cores or, inside `in_lanes`, this lane's share of them."""
    return getattr(_lane, "cores", None) or job_cores()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="bdgcnn", max_workers=job_cores())


# A forked child, such as a DataLoader worker, inherits the pool but not its threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def run_on_all_cores(work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
    """Do every task, on the granted cores. The calling thread takes its share."""
    queue = iter(tasks)

    def drain() -> None:
        for task in queue:
            work(task)

    helpers = [_pool().submit(drain) for _ in range(min(granted_cores(), len(tasks)) - 1)]
    try:
        drain()
    finally:
        wait(helpers)
    for helper in helpers:
        helper.result()


def in_lanes(
    work: Callable[[Task, threading.Event], Result], tasks: Sequence[Task], lanes: int
) -> list[Result]:
    """Do `lanes` long tasks at a time, each on its share of the cores.

    `work` must return soon after its event is set, which happens when a task fails or the job is stopped.
    """
    abandoned, share = threading.Event(), max(1, granted_cores() // lanes)
    if lanes == 1:
        return [work(task, abandoned) for task in tasks]
    with ThreadPoolExecutor(lanes, initializer=setattr, initargs=(_lane, "cores", share)) as threads:
        try:
            futures = [threads.submit(work, task, abandoned) for task in tasks]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            abandoned.set()
            threads.shutdown(cancel_futures=True)


def one_ahead(items: Iterator[Task]) -> Iterator[Task]:
    """The same items, with the next one made in another thread while the caller works on this one."""
    if granted_cores() == 1:
        yield from items
        return
    with ThreadPoolExecutor(max_workers=1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item
