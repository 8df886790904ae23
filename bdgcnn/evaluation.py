"""`evaluate`: the report for labelled files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import Config, with_data_settings
from bdgcnn.cores import one_ahead
from bdgcnn.data.reader import Chunk, Reader
from bdgcnn.data.sources import Files, Source, find_sources, given_sources
from bdgcnn.data.splits import DIGEST_RANGE, SPLITS, assign_splits, digest
from bdgcnn.data.trees import RootFile, open_tree
from bdgcnn.errors import InputError
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.progress import progress_bar
from bdgcnn.report import REPORT_FILES, Report
from bdgcnn.run import Run, load
from bdgcnn.run.trained import Scorer


def evaluate(
    run: Run | str | Path,
    files: Files | None = None,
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
    sources = labelled_sources(files, run, config)
    own_test_split, seen = files is None and config == run.config, 0
    report = Report(Scorer(run, draws, alpha), config, sources, "The run's test split." * own_test_split)
    for chunk in labelled_chunks(sources, config):
        rows, usable = chunk.sample.rows, chunk.sample.is_usable
        if own_test_split:
            wanted = assign_splits(rows["event_hash"], config.data.split) == SPLITS.index("test")
            seen += digest(rows[usable & wanted])
        else:
            wanted = ~run.was_fitted_on(chunk, config)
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


def labelled_sources(files: Files | None, run: Run, config: Config) -> list[Source]:
    """The files, or else the config's. A file that the run knew as one class keeps it, wherever it now is."""
    if files is None:
        return find_sources(config.data.files)
    if config.data.files != run.config.data.files:
        raise InputError("Name the files either as arguments or with --set data.files, not both.")
    sources, known = given_sources(files), run.sample["files"]
    if not any(file["channel"] for file in known):
        return sources
    for index, source in enumerate(sources):
        with RootFile(source) as root:
            channels = {file["channel"] for file in known if file["uuid"] == root.uuid}
        if len(channels) != 1:
            raise InputError(
                f"{run.folder} was trained on files of one class each, and does not know {source}. In place "
                "of FILE, give --set 'data.files=[{files: FILE, channel: NAME}]', or --set data.files=FILE "
                "if data.label holds its labels."
            )
        sources[index] = Source(source.location, channels.pop())
    return sources
