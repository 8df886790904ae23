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

    The files must be new to the run. Without any, its own splits are used again.
    """
    run = run if isinstance(run, Run) else load(run)
    if run.folder.resolve() == local_path(output).resolve():
        raise InputError(f"Recalibration makes a new run. Give an output other than {output}.")
    config = with_settings(run.config, settings).replace(output=output)
    with claim_run_folder(output, overwrite):
        return _recalibrate(run, files, config, overwrite)


def _recalibrate(run: Run, files: Files | None, config: Config, overwrite: bool) -> Run:
    sources = labelled_sources(files, run, config)
    own = _as_own_files(run, sources, config)
    if own and run.sample["splits"]["train"]:
        dataset, earlier = own_dataset([run], config, "recalibrate", own), None
    else:
        config = config.replace(data=config.data.replace(split=SPLIT))
        dataset, earlier = Dataset.for_recalibration(config, own or sources, run), run
    inputs = dataclasses.replace(run.inputs, config=dataset.recorded_in(config))
    return finish_run(run.members, inputs, dataset, overwrite, earlier, run.sample.get("warm_start"))


def _as_own_files(run: Run, sources: Sequence[Source], config: Config) -> list[Source]:
    """The sources in the run's order if they are its own files, wherever those now are; otherwise none."""
    ours = [file["uuid"] for file in run.sample["files"]]
    given = [reader.tree.uuid for reader in check_files(sources, config, labelled=True)]
    if sorted(given) != sorted(ours):
        return []
    for key in ("tree", "event_id", "objects", "label", "cut", "weight"):
        if getattr(config.data, key) != getattr(run.config.data, key):
            raise InputError(
                f"A run's own files can be calibrated on only as they were read, and data.{key} has changed. "
                "Give new labelled files."
            )
    return list(sources) if given == ours else [sources[given.index(uuid)] for uuid in ours]
