"""`compare`: runs side by side on the same events."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bdgcnn.comparison.entrants import Entrant, keep_common_events
from bdgcnn.comparison.page import FILES, write_comparison
from bdgcnn.config import with_settings
from bdgcnn.data.sources import Files
from bdgcnn.errors import InputError
from bdgcnn.evaluation import labelled_sources
from bdgcnn.outputs import check_free, check_writable, local_path
from bdgcnn.run import Run, load
from bdgcnn.training import joining


def compare(
    runs: Sequence[Run | str | Path],
    files: Files | None = None,
    *,
    output: str | Path,
    draws: int | None = None,
    alpha: float | None = None,
    settings: Sequence[str] = (),
    average: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the comparison into `output`, and return compare.json. Differences are from the first run.

    The events are those of `files`, or else of the first run's files, that all runs score and none was
    fitted on. With `average`, the runs' best mixture is written to `output/average` and compared too.
    """
    loaded, folder = [run if isinstance(run, Run) else load(run) for run in runs], local_path(output)
    if len({run.folder.resolve() for run in loaded}) < 2:
        raise InputError("compare needs two or more runs, each given once.")
    first, named = loaded[0], dict(zip(run_names(loaded), loaded, strict=True))
    check_writable(folder)
    check_free([folder / name for name in FILES], overwrite)
    for run in (run for run in loaded if run.channels != first.channels):
        raise InputError(
            f"{run.folder} and {first.folder} have different channels, or another order of them."
        )
    sources = labelled_sources(files, first, with_settings(first.config, settings))
    alpha = with_settings(first.config, settings).conformal.alpha if alpha is None else alpha
    shares = None
    if average:
        moved = [setting for setting in settings if setting.startswith("data.files")]
        mixed, fitted = joining.average(loaded, folder / "average", settings=moved, overwrite=overwrite)
        shares, named = dict(zip(named, fitted, strict=True)), named | {"(average)": mixed}
    entrants = {name: Entrant(run, sources, settings, draws, alpha) for name, run in named.items()}
    event_hashes = keep_common_events(list(entrants.values()))
    return write_comparison(entrants, event_hashes, sources, shares, folder, overwrite)


def run_names(runs: Sequence[Run]) -> list[str]:
    paths = [run.folder.resolve() for run in runs]
    if len(set(paths)) < len(paths):
        raise InputError("Each run must be given once.")
    return [os.path.relpath(path, os.path.commonpath([path.parent for path in paths])) for path in paths]
