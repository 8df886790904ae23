"""From trained members to a finished run: temperature, conformal scores, folder and report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bdgcnn.outputs import check_free, check_writable, local_path, staged_folder
from bdgcnn.progress import log
from bdgcnn.report import REPORT_FILES, Report
from bdgcnn.run.folder import RUN_FILES, save
from bdgcnn.run.inputs import Inputs, batches
from bdgcnn.run.members import Draws, Member
from bdgcnn.run.trained import Run, Scorer, probabilities
from bdgcnn.stats.calibration import fit_temperature
from bdgcnn.stats.conformal import Calibration
from bdgcnn.training.dataset import Dataset

OWNED = (*RUN_FILES, *REPORT_FILES)


def check_run_folder(output: str | Path, overwrite: bool) -> None:
    check_writable(local_path(output))
    check_free([local_path(output) / name for name in OWNED], overwrite)


def validation_logits(draws: Draws, inputs: Inputs, dataset: Dataset) -> tuple[np.ndarray, ...]:
    """Logits, channels and weights, as `fit_temperature` takes them."""
    parts = [
        draws.logits(inputs.clouds(batch)).astype(np.float32)
        for batch in batches(dataset.sample, dataset.validation, draws.count)
    ]
    rows = dataset.sample.rows[dataset.validation]
    return np.concatenate(parts, axis=1), rows["channel"], rows["weight"]


def finish_run(members: Sequence[Member], inputs: Inputs, dataset: Dataset, overwrite: bool) -> Run:
    """Calibrate, save and report into the `output` of `inputs.config`."""
    config = inputs.config
    draws = Draws(members, config.posterior.draws)
    temperature = fit_temperature(*validation_logits(draws, inputs, dataset))
    log.info("Temperature %.3f", temperature)
    true = [np.zeros((draws.count, 0), np.float32)]
    for batch in batches(dataset.sample, dataset.calibration, draws.count):
        predictions = probabilities(draws.logits(inputs.clouds(batch)), temperature)
        true.append(predictions.draws[:, np.arange(len(batch)), batch.rows["channel"]])
    rows = dataset.sample.rows[dataset.calibration]
    run = Run(
        folder=local_path(config.output),
        inputs=inputs,
        members=tuple(members),
        temperature=temperature,
        calibration=Calibration(np.concatenate(true, axis=1), rows["channel"], rows["weight"]),
        fitted_events=dataset.fitted_events(),
        class_priors=dataset.class_priors(config),
        sample=dataset.summary(),
        model_hash="",
    )
    # The model is safe on disk before the report is begun.
    with staged_folder(run.folder, OWNED, overwrite) as stage:
        run = dataclasses.replace(run, model_hash=save(run, stage))
    report = Report(Scorer(run), config, dataset.sources, "The run's test split.")
    report.tally.add(dataset.tally)
    report.add(dataset.sample, dataset.test)
    report.write(run.folder, overwrite)
    return run
