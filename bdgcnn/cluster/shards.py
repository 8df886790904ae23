"""`predict` as an array of jobs, each with a share of the files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bdgcnn.cluster.work import TASK, WORDS, Step, Work, frozen_words, shell_lines
from bdgcnn.data.sources import Source
from bdgcnn.errors import InputError
from bdgcnn.prediction import Prediction
from bdgcnn.progress import log, progress_bar

Pairs = Sequence[tuple[Source, Path]]


def prediction_work(
    job: Prediction, pairs: Pairs, words: Sequence[str], shards: int, overwrite: bool
) -> Work:
    """`words` are the command without its files."""
    shards, missing = min(shards, len(pairs)), _missing(job, pairs, overwrite)
    command = [
        f"task {WORDS} --",
        f"predict --shard {TASK}/{shards}",
        *shell_lines(words[1:]),
    ]
    step = Step("predict", command, sorted({index % shards + 1 for index in missing}), resumes=True)
    return Work(
        steps=[step] if missing else [],
        outputs=len(pairs),
        missing=[str(pairs[index][1]) for index in missing],
        frozen=frozen_words([source.location for source, _ in pairs]),
    )


def remove_outdated(job: Prediction, pairs: Pairs) -> None:
    """A job's --overwrite. The plain one would begin at the first file again after each requeue."""
    for index in _missing(job, pairs, overwrite=True):
        pairs[index][1].unlink(missing_ok=True)


def _missing(job: Prediction, pairs: Pairs, overwrite: bool) -> list[int]:
    """Positions of the inputs that lack an ntuple from this very file, model and settings."""
    missing = []
    with _errors_only(), progress_bar(len(pairs), "checking", "file") as bar:
        for index, (source, target) in enumerate(pairs):
            try:
                is_needed = job.is_needed(source, target, overwrite=False)
            except InputError:
                if not overwrite:
                    raise
                is_needed = job.is_needed(source, target, overwrite=True)
            missing += [index] * is_needed
            bar.update()
    return missing


@contextmanager
def _errors_only() -> Iterator[None]:
    # Otherwise each of thousands of finished files gets a line.
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
