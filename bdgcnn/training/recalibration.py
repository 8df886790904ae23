"""`recalibrate`: a finished run's networks, calibrated anew."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bdgcnn.config import Config, with_settings
from bdgcnn.config.schema import Split
from bdgcnn.data.sources import Files
from bdgcnn.errors import InputError
from bdgcnn.evaluation import labelled_sources
from bdgcnn.outputs import local_path
from bdgcnn.run import Run, load
from bdgcnn.training.calibration import claim_run_folder, finish_run
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.joining import own_dataset

SPLIT = Split(validation=0.2, calibration=0.6, test=0.2)


def recalibrate(
    run: Run | str | Path,
    files: Files | None = None,
    *,
    output: str | Path,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> Run:
    """Write a new run whose temperature, sets and out-of-distribution p-values come from labelled `files`.

    Events that the run was fitted on are left out. Without files, its own splits are used again.
    """
    run = run if isinstance(run, Run) else load(run)
    if run.folder.resolve() == local_path(output).resolve():
        raise InputError(f"Recalibration makes a new run. Give an output other than {output}.")
    config = with_settings(run.config, settings).replace(output=output)
    with claim_run_folder(output, overwrite):
        return _recalibrate(run, files, config, overwrite)


def _recalibrate(run: Run, files: Files | None, config: Config, overwrite: bool) -> Run:
    earlier = None
    if files is None and config.data.replace(observers=(), cache=None) == run.config.data.replace(
        observers=(), cache=None
    ):
        dataset = own_dataset([run], config, "recalibrate")
    else:
        sources, earlier = labelled_sources(files, run, config), run
        config = config.replace(data=config.data.replace(split=SPLIT))
        dataset = Dataset.for_recalibration(config, sources, run)
    inputs = dataclasses.replace(run.inputs, config=dataset.recorded_in(config))
    return finish_run(run.members, inputs, dataset, overwrite, earlier)
