"""`recalibrate`: a finished run's networks, calibrated anew."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bdgcnn.config import Config, with_settings
from bdgcnn.config.schema import Split
from bdgcnn.data.sources import Files, Source
from bdgcnn.data.streams import check_files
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
    sources, earlier = labelled_sources(files, run, config), None
    if _is_own_sample(run, sources, config):
        dataset = own_dataset([run], config, "recalibrate", sources)
    else:
        config, earlier = config.replace(data=config.data.replace(split=SPLIT)), run
        dataset = Dataset.for_recalibration(config, sources, run)
    inputs = dataclasses.replace(run.inputs, config=dataset.recorded_in(config))
    return finish_run(run.members, inputs, dataset, overwrite, earlier)


def _is_own_sample(run: Run, sources: Sequence[Source], config: Config) -> bool:
    """The run's own files, wherever they now are, read as they were."""
    ours, theirs = (
        one.data.model_dump(exclude={"files", "observers", "cache"}) for one in (run.config, config)
    )
    uuids = [reader.tree.uuid for reader in check_files(sources, config, labelled=True)]
    return ours == theirs and uuids == [file["uuid"] for file in run.sample["files"]]
