"""`evaluate`: the report for labelled files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import Config, with_data_settings
from bdgcnn.cores import one_ahead
from bdgcnn.data.reader import Chunk, Reader
from bdgcnn.data.sources import Files, Source, find_sources, given_sources
from bdgcnn.data.splits import DIGEST_RANGE, SPLITS, assign_splits, digest
from bdgcnn.data.trees import open_tree
from bdgcnn.errors import InputError
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.progress import progress_bar
from bdgcnn.report import REPORT_FILES, Report
from bdgcnn.run import Run, load
from bdgcnn.run.trained import Scorer


def evaluate(
    run: Run | str | Path,
    files: Files = (),
    *,
    output: str | Path,
    draws: int | None = None,
    alpha: float | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the report into `output` and return its metrics. Without files, for the run's test split.

    Events that the run was fitted on are left out.
    """
    run = run if isinstance(run, Run) else load(run)
    config, folder = with_data_settings(run.config, settings), local_path(output)
    check_writable(folder)
    check_free([folder / name for name in REPORT_FILES], overwrite)
    sources = labelled_sources(files, config)
    own_test_split, seen = not files and config == run.config, 0
    report = Report(Scorer(run, draws, alpha), config, sources, "The run's test split." * own_test_split)
    for chunk in labelled_chunks(sources, config):
        rows, usable = chunk.sample.rows, chunk.sample.is_usable
        if own_test_split:
            wanted = assign_splits(rows["event_hash"], config.data.split) == SPLITS.index("test")
            seen += digest(rows[usable & wanted])
        else:
            wanted = ~run.was_fitted_on(rows, config)
            report.left_out += int((usable & ~wanted).sum())
        report.tally.add(chunk.tally)
        report.add(chunk.sample, np.flatnonzero(usable & wanted))
    if own_test_split and seen % DIGEST_RANGE != run.sample["digests"]["test"]:
        raise InputError(
            f"The files that {run.folder} was trained on have changed, and no longer hold its test split. "
            "Name the files to evaluate."
        )
    return report.write(folder, overwrite)


def labelled_chunks(sources: Sequence[Source], config: Config) -> Iterator[Chunk]:
    """Every file is checked before the first is read."""
    entries = 0
    for source in sources:
        with open_tree(source, config.data.tree) as tree:
            Reader(tree, config, labelled=True)
            entries += tree.entries
    with progress_bar(entries, "evaluating", "entry") as bar:
        for index, source in enumerate(sources):
            with open_tree(source, config.data.tree) as tree:
                for chunk in one_ahead(iter(Reader(tree, config, labelled=True))):
                    chunk.sample.rows["source"] = index
                    yield chunk
                    bar.update(len(chunk.rows_per_entry))


def labelled_sources(files: Files, config: Config) -> list[Source]:
    """The files, or else the config's. One that `data.files` lists as one class keeps that class."""
    if not files:
        return find_sources(config.data.files)
    sources = given_sources(files)
    channels: dict[str, str | None] = {}
    for group in (group for group in config.data.files if group.channel):
        for pattern in group.files:
            try:
                matches = given_sources(pattern)
            except InputError:  # the training files need not be around any more
                matches = []
            channels |= {os.path.realpath(str(match)): group.channel for match in matches}
    return [Source(source.location, channels.get(os.path.realpath(str(source)))) for source in sources]
