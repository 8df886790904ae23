"""How many cores this job may use, and threads to use them."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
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

# More would only wait for the GIL.
MOST_WORKERS = 4

# In a thread of `in_lanes`, `_lane.cores` is that thread's share of the cores.
_lane = threading.local()


@functools.cache
def job_cores() -> int:
    """How many cores this job has: the least of its CPU affinity, cgroup quota and scheduler's grant."""
    stated = [os.environ.get(name, "") for name in GRANT_VARIABLES]
    grants = [int(text) for text in stated if text.isdecimal()]
    return max(1, min([joblib.cpu_count(), *grants]))


def granted_cores() -> int:
    """How many cores the calling thread may use: the job's or, inside `in_lanes`, its share of them."""
    return getattr(_lane, "cores", None) or job_cores()


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="bdgcnn", max_workers=job_cores())


# A forked child, such as a DataLoader worker, inherits the pool but not its threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def run_on_all_cores(work: Callable[[Task], None], tasks: Sequence[Task]) -> None:
    """Call `work` on each of the `tasks`, in threads on the granted cores. The calling thread helps."""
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
    """Do a few long tasks side by side, each on its share of the cores, and return their results in order.

    Args:
        work: does one task. It must return soon after the event that it is given is set, which happens when
            another task fails or the job is stopped.
        tasks: they are started in this order.
        lanes: how many tasks run at a time.
    """
    abandoned = threading.Event()
    share = max(1, granted_cores() // lanes)
    if lanes == 1:
        return [work(task, abandoned) for task in tasks]
    with ThreadPoolExecutor(lanes, initializer=setattr, initargs=(_lane, "cores", share)) as threads:
        try:
            futures = [threads.submit(work, task, abandoned) for task in tasks]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()  # raises a failure now, without waiting for the other tasks
            return [future.result() for future in futures]
        finally:
            abandoned.set()
            threads.shutdown(cancel_futures=True)


def one_ahead(items: Iterator[Task]) -> Iterator[Task]:
    """The same `items`, with the next one made in another thread while the caller works on this one.

    No item may be None, which marks the end.
    """
    if granted_cores() == 1:
        yield from items
        return
    with ThreadPoolExecutor(max_workers=1) as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


def in_order(work: Callable[[Task], Result], tasks: Iterator[Task]) -> Generator[Result]:
    """The result of `work` for each of the `tasks`. A few are made ahead, in up to half of the cores."""
    workers = min(granted_cores() // 2, MOST_WORKERS)
    if workers < 2:
        yield from one_ahead(map(work, tasks))
        return
    with ThreadPoolExecutor(workers) as threads:
        coming: deque[Future[Result]] = deque()
        for task in one_ahead(tasks):
            coming.append(threads.submit(work, task))
            if len(coming) > workers:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
