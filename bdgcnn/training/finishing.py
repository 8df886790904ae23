"""From trained members to a finished run: temperature, calibration events, folder and report."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from bdgcnn.locking import locked_folder
from bdgcnn.model.folder import CHECKPOINT, save
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member, by_fold, draw_places
from bdgcnn.model.model import Draws, Model, Outputs
from bdgcnn.model.reference import EVENTS_PER_CHANNEL, Reference
from bdgcnn.model.run import RUN_FILES, Run
from bdgcnn.outputs import OutputFolder, check_free, local_path, staged_folder
from bdgcnn.progress import log
from bdgcnn.reporting.evaluation import REPORT_FILES, make_report, write_report
from bdgcnn.stats.conformal import CalibrationEvents
from bdgcnn.stats.predictions import probabilities
from bdgcnn.stats.regression import Regressed, fit_width_factors
from bdgcnn.stats.reliability import fit_temperature
from bdgcnn.stats.unusual import Usual
from bdgcnn.training.dataset import Dataset

OWNED = (*RUN_FILES, *REPORT_FILES)
# This many pin a channel's coverage to 0.0014, and each is stored with all its draws.
MOST_CALIBRATION_EVENTS_PER_CHANNEL = 25_000


def checked_run_folder(
    output: str | Path, overwrite: bool, reads: Iterable[str | Path], resumes: bool = False
) -> OutputFolder:
    """The folder `output`, once it is known that a run can be written there.

    Args:
        overwrite: whether a finished run in it may be replaced.
        reads: the command's inputs, none of which may be written over.
        resumes: whether the command goes on with an unfinished run there, and so may replace its files.
    """
    may_replace = overwrite or (resumes and (local_path(output) / CHECKPOINT).is_file())
    return OutputFolder.checked(output, (*OWNED, CHECKPOINT), may_replace, reads)


@contextmanager
def holding(folder: OutputFolder) -> Iterator[None]:
    """Keep other jobs out of a run's `folder`. Its checkpoint goes when the block ends without an error."""
    with locked_folder(folder.path):
        # Another job may have finished there since the folder was checked.
        check_free([folder.path / name for name in folder.names], folder.overwrite)
        yield
        (folder.path / CHECKPOINT).unlink(missing_ok=True)


def on_validation(draws: Draws, inputs: Inputs, dataset: Dataset) -> tuple[np.ndarray, Regressed]:
    """The logits and targets that the networks `draws` give the validation split of `dataset`.

    The logits are [draws, events, channels]. `inputs` scales the events.
    """
    batches = draws.over(inputs, dataset.across_systematics(), dataset.validation)
    logits, regressed = zip(*((own.logits.astype(np.float32), own.regressed) for own in batches), strict=True)
    return np.concatenate(logits, axis=1), Regressed.joined(regressed)


def validation_logits(draws: Draws, inputs: Inputs, dataset: Dataset) -> tuple[np.ndarray, ...]:
    """What `fit_temperature` takes: the logits of `on_validation`, the true channels and the event weights.

    `draws`, `inputs` and `dataset` are as there.
    """
    rows = dataset.validation_rows
    return on_validation(draws, inputs, dataset)[0], rows["channel"], rows["weight"]


class _Calibrator:
    """What is measured of the trained members on the validation and calibration splits.

    Each event is taken at one random value of the systematics, so the results hold on average over those.
    """

    def __init__(self, members: Sequence[Member], inputs: Inputs, dataset: Dataset) -> None:
        self.members = members
        self.inputs = inputs
        self.dataset = dataset
        self.draws = Draws(members, inputs.config.posterior.draws)
        self.sample = dataset.across_systematics()
        embeddings: dict[int, np.ndarray] = {}
        for positions in by_fold(members).values():
            embeddings |= self._reference_of(positions)
        self.reference = Reference(embeddings, members)

    def _reference_of(self, positions: list[int]) -> dict[int, np.ndarray]:
        """The reference events' embeddings under the members at those `positions`, which are one fold's."""
        members = [self.members[at] for at in positions]
        known = self.dataset.without_fold(members[0].fold).reference_events(EVENTS_PER_CHANNEL)
        # An embedding is from a member's first draw alone, so later draws are not computed here.
        firsts = [int(places[0]) for places in draw_places(members, self.draws.count).values()]
        batches = Draws(members, max(firsts) + 1).over(self.inputs, self.sample, known)
        parts = [outputs.embeddings for outputs in batches]
        return {
            positions[at]: torch.cat([part[at] for part in parts]).float().cpu().numpy() for at in parts[0]
        }

    def _distances(self, outputs: Outputs) -> np.ndarray:
        return self.reference.distances(outputs.embeddings, outputs.batch.rows["fold"])

    def from_validation(self, log_factors: np.ndarray | None) -> tuple[float, np.ndarray, Usual]:
        """The temperature, the factors on the targets' widths, and what is usual."""
        rows = self.dataset.validation_rows
        batches = self.draws.over(self.inputs, self.sample, self.dataset.validation)
        parts = [(own.logits.astype(np.float32), self._distances(own), own.regressed) for own in batches]
        logits, distances = (np.concatenate([part[at] for part in parts], axis=1) for at in (0, 1))
        temperature = fit_temperature(logits, rows["channel"], rows["weight"], log_factors)
        regressed = Regressed.joined([part[2] for part in parts])
        usual = Usual.fit(probabilities(logits, temperature), distances, rows["weight"])
        return (
            temperature,
            fit_width_factors(regressed, self.inputs.true_targets(rows), rows["weight"]),
            usual,
        )

    def calibration(self, temperature: float, width_factors: np.ndarray) -> CalibrationEvents:
        chosen, event_weights = self.dataset.calibration_events(MOST_CALIBRATION_EVENTS_PER_CHANNEL)
        rows = self.sample.rows[chosen]
        draws = np.empty((self.draws.count, len(rows), len(self.inputs.config.channels)), np.float32)
        of_targets = []
        distances = np.full((len(self.members) // len(by_fold(self.members)), len(rows)), np.nan, np.float32)
        start = 0
        for outputs in self.draws.over(self.inputs, self.sample, chosen):
            part = slice(start, start + len(outputs.batch))
            draws[:, part] = probabilities(outputs.logits, temperature).draws
            of_targets.append(outputs.regressed.scaled(width_factors))
            distances[list(outputs.embeddings), part] = self._distances(outputs)
            start = part.stop
        targets: tuple[np.ndarray, ...] = ()
        if self.inputs.config.targets:
            nothing = self.inputs.regressed(
                np.zeros((self.draws.count, 0, self.inputs.config.target_outputs)), rows[:0]
            )
            regressed = Regressed.joined([nothing, *of_targets])
            targets = self.inputs.true_targets(rows), regressed.means, regressed.widths
        return CalibrationEvents(
            draws,
            rows["channel"],
            event_weights,
            rows["observers"],
            rows["content_hash"],
            distances,
            *targets,
        )


def finish_run(
    members: Sequence[Member],
    inputs: Inputs,
    dataset: Dataset,
    overwrite: bool,
    earlier: Run | None = None,
    started_from: str | None = None,
) -> Run:
    """Fit the temperature, score the calibration events, and write the run and its report.

    Args:
        members: the trained networks with their posteriors.
        inputs: how events become the networks' inputs. Its config names the output folder.
        dataset: its validation split gives the temperature, and its test split the report.
        overwrite: whether a run in that folder may be replaced.
        earlier: the run that the members come from, if they were trained on another dataset than this.
        started_from: the model hash of their warm start.
    """
    config = inputs.config
    log_factors = None
    provenance = dataclasses.replace(dataset.provenance(config), warm_start=started_from)
    class_priors = earlier.class_priors if earlier else dataset.class_priors(config)
    if earlier:
        provenance = dataclasses.replace(
            provenance,
            effective_training_events=earlier.provenance.effective_training_events,
            recalibrated_from=earlier.model_hash,
            spectra=earlier.provenance.spectra,
        )
        mix = dataset.mix(dataset.validation, len(class_priors))
        log_factors = np.log(np.maximum(mix / [*class_priors.values()], 1e-9))
    if config.training.fold is not None:
        dataset = dataset.of_fold(config.training.fold)
    calibrator = _Calibrator(members, inputs, dataset)
    temperature, width_factors, usual = calibrator.from_validation(log_factors)
    if config.classifies:
        log.info("Temperature %.3f", temperature)
    model = Model(
        inputs=inputs,
        members=tuple(members),
        temperature=temperature,
        class_priors=class_priors,
        calibration=calibrator.calibration(temperature, width_factors),
        reference=calibrator.reference,
        usual=usual,
        distributions=earlier.model.distributions if earlier else dataset.distributions(),
        hash="",
        width_factors=tuple(width_factors.tolist()),
    )
    folder = local_path(config.output)
    # The model is safe on disk before the report is begun.
    with staged_folder(folder, OWNED, overwrite) as stage:
        model = dataclasses.replace(model, hash=save(Run(folder, model, provenance), stage))
    run = Run(folder, model, provenance)
    _report_on_test_split(run, dataset, overwrite)
    return run


def _report_on_test_split(run: Run, dataset: Dataset, overwrite: bool) -> None:
    scorer = run.scorer(of_one_fold=True)
    findings = dataclasses.replace(dataset.stream, input_check=run.input_check).new_findings()
    findings.tally.add(dataset.tally)
    findings.add(dataset.sample, dataset.test)
    scored = scorer.score(dataset.sample, dataset.test)
    report = make_report(run, scorer, scored, findings, dataset.stream.sources, is_test_split=True)
    write_report(report, OutputFolder(run.folder, REPORT_FILES, overwrite))
