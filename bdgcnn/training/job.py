"""The whole of `train`: check, preprocess, fit, calibrate, save and report."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import Config, load_config
from bdgcnn.cores import granted_cores
from bdgcnn.data.sources import Source, find_sources
from bdgcnn.outputs import check_free, check_writable, local_path, staged_folder
from bdgcnn.posterior import make_posterior
from bdgcnn.progress import log
from bdgcnn.report import REPORT_FILES, Report
from bdgcnn.run.classifier import Classifier, batches
from bdgcnn.run.folder import RUN_FILES, save
from bdgcnn.run.network import build_network, pick_device
from bdgcnn.run.trained import Run, Scorer, probabilities
from bdgcnn.stats.calibration import fit_temperature
from bdgcnn.stats.conformal import Calibration
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.loop import Trainer, validation_logits


def train(config: Config | Mapping[str, Any] | str | Path, *, overwrite: bool = False) -> Run:
    """Train, calibrate and report into the config's `output`. `config` is a YAML file or a mapping."""
    config = load_config(config)
    folder, owned = local_path(config.output), (*RUN_FILES, *REPORT_FILES)
    check_writable(folder)
    check_free([folder / name for name in owned], overwrite)
    sources = find_sources(config.data.files)
    config = _with_sources(config, sources)
    network, device = build_network(config, config.seed), pick_device(config.training.device)
    posterior = make_posterior(network, config.posterior).to(device)
    dataset = Dataset.prepare(config, sources)

    classifier = Classifier(config, network, posterior, *dataset.scalings())
    log.info(
        "Training a %s posterior on %s with %d core(s), beta = %g",
        config.posterior.method, device, granted_cores(), config.posterior.beta,
    )  # fmt: skip
    run = calibrate(classifier, dataset, Trainer(classifier, dataset).fit())
    # The model is safe on disk before the report is begun.
    with staged_folder(folder, owned, overwrite) as stage:
        run = dataclasses.replace(run, model_hash=save(run, stage))

    report = Report(Scorer(run), run.config, sources, "The run's test split.")
    report.tally.add(dataset.tally)
    report.add(dataset.sample, dataset.test)
    report.write(folder, overwrite)
    return run


def _with_sources(config: Config, sources: Sequence[Source]) -> Config:
    """The config with the very files that were used, so that it means the same from any folder."""
    files = [{"files": str(source), "channel": source.channel} for source in sources]
    return config.replace(data=config.data.replace(files=files))


def calibrate(classifier: Classifier, dataset: Dataset, history: list[dict[str, Any]]) -> Run:
    """Fit the temperature on the validation split, then score the calibration split."""
    config = classifier.config
    draws = config.posterior.draws
    temperature = fit_temperature(*validation_logits(classifier, dataset, draws))
    log.info("Temperature %.3f", temperature)
    weights, true = classifier.posterior.draws(config.seed, draws), [np.zeros((draws, 0), np.float32)]
    for batch in batches(dataset.sample, dataset.calibration, draws):
        predictions = probabilities(classifier.logits(batch, weights), temperature)
        true.append(predictions.draws[:, np.arange(len(batch)), batch.rows["channel"]])
    rows = dataset.sample.rows[dataset.calibration]
    return Run(
        folder=local_path(config.output),
        classifier=classifier,
        temperature=temperature,
        calibration=Calibration(np.concatenate(true, axis=1), rows["channel"], rows["weight"]),
        fitted_events=dataset.fitted_events(),
        class_priors=dataset.class_priors(config),
        sample=dataset.summary(),
        history=history,
        model_hash="",
    )
