"""`evaluate`: the report for labelled files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import Config, with_settings
from bdgcnn.config.priors import GivenPriors
from bdgcnn.data.reader import Chunk
from bdgcnn.data.sources import Files, Source, find_sources, given_sources
from bdgcnn.data.splits import DIGEST_RANGE, SPLITS, assign_splits, digest
from bdgcnn.data.streams import read_chunks
from bdgcnn.data.trees import RootFile
from bdgcnn.errors import InputError
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.report import REPORT_FILES, Report
from bdgcnn.run import Run, load
from bdgcnn.run.copies import knowing_copies
from bdgcnn.run.scoring import Scorer


def evaluate(
    run: Run | str | Path,
    files: Files | None = None,
    *,
    output: str | Path,
    draws: int | None = None,
    alpha: float | None = None,
    priors: GivenPriors | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the report into `output` and return its metrics. Without files, for the run's test split.

    Events that the run was fitted on are left out.
    """
    run = run if isinstance(run, Run) else load(run)
    config, folder = with_settings(run.config, settings), local_path(output)
    check_writable(folder)
    check_free([folder / name for name in REPORT_FILES], overwrite)
    held_out = HeldOut(run, files, config)
    scorer = Scorer(run, draws, alpha, config, priors)
    report = Report(scorer, held_out.sources, "The run's test split." * held_out.is_test_split)
    for chunk, wanted in held_out.chunks("evaluating"):
        report.tally.add(chunk.tally)
        report.add(chunk.sample, np.flatnonzero(chunk.sample.is_usable & wanted))
    report.left_out = held_out.left_out
    return report.write(folder, overwrite)


class HeldOut:
    """The events of labelled files that a run was not fitted on; without files, its test split."""

    def __init__(self, run: Run, files: Files | None, config: Config, counts_lost_rows: bool = False) -> None:
        self.run, self.config, self.sources = run, config, labelled_sources(files, run, config)
        self.is_test_split, self.left_out = files is None and config.data == run.config.data, 0
        self._counts_lost_rows = counts_lost_rows

    def chunks(self, description: str) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Each chunk, and which of its rows are held out, whether or not they can be scored."""
        run, seen = self.run, 0
        if not self.is_test_split:
            run = knowing_copies(run, self.sources, self.config, self._counts_lost_rows)
        for chunk in read_chunks(self.sources, self.config, description, labelled=True):
            rows, usable = chunk.sample.rows, chunk.sample.is_usable
            if self.is_test_split:
                wanted = assign_splits(rows["event_hash"], run.config.data.split) == SPLITS.index("test")
                wanted &= ~run.fitted_events.inherits(rows)
                seen += digest(rows[usable & wanted])
            else:
                wanted = ~run.was_fitted_on(chunk, self.config)
                self.left_out += int((usable & ~wanted).sum())
            yield chunk, wanted
        if self.is_test_split and seen % DIGEST_RANGE != run.sample["digests"]["test"]:
            raise InputError(
                f"The files that {run.folder} was trained on have changed, and no longer hold its test "
                "split. Name the files to evaluate."
            )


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
