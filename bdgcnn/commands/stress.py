"""`stress`: a run's quality under shifted inputs and changed assumptions."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdgcnn.analysis.refits import refit_study
from bdgcnn.analysis.samples import free_channels
from bdgcnn.analysis.shifts import ShiftStudy, StudyEvents
from bdgcnn.config.loading import files_named, with_settings, with_stress_of
from bdgcnn.config.mix import GivenMix
from bdgcnn.config.schema import Config, StressSection
from bdgcnn.data.shifts import Shifted, Shifts
from bdgcnn.data.splits import TEST
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.finding import find_sources
from bdgcnn.io.sources import Files
from bdgcnn.model import GivenRun, Run, as_run
from bdgcnn.model.run import by_name
from bdgcnn.model.scoring import Scorer
from bdgcnn.outputs import OutputFolder, output_path
from bdgcnn.progress import log
from bdgcnn.reporting.stress import FILES, StressedRun, StressReport, write_stress
from bdgcnn.training.joining import own_dataset, own_events


@dataclass(frozen=True)
class _Subject:
    """One run under study. `training` has its training events, if it is to be refitted.

    `others` has the events of the shifts that name other files, by name and strength.
    """

    run: Run
    scorer: Scorer
    events: StudyEvents
    others: dict[tuple[str, float], StudyEvents]
    free: np.ndarray
    training: EventStream | None

    def study(self, spec: StressSection, only: str | None) -> StressedRun:
        scorer = self.scorer
        shifts = {} if only == "refits" else spec.shifts
        findings = self.events.findings
        findings.log(scorer.name)
        study = ShiftStudy(scorer, self.events, self.free)
        warnings = study.warnings if shifts else []
        for warning in warnings:
            log.warning("%s: %s", scorer.name, warning)
        results = {}
        for name, shift in shifts.items():
            log.info("%s: shifting %s", scorer.name, name)
            results[name] = [
                {
                    "strength": strength,
                    **study.results(Shifted(name, shift, strength), self.others.get((name, strength))),
                }
                for strength in shift.scanned
            ]
        refits = None
        if self.training:
            dataset = own_dataset(self.run, self.training, "stress")
            refits = refit_study(scorer, dataset, self.events.samples(None))
        facts = {
            "titles": {name: scorer.config.report.titles.get(name, name) for name in self.events.names},
            "alpha": scorer.alpha,
            "class_priors": scorer.assumed.shares,
            "files": [*map(str, self.events.stream.sources)],
            "left_out_as_fitted": findings.left_out,
            "counts": findings.tally.as_dict(),
            "warnings": scorer.warnings + findings.warnings + warnings,
            **scorer.facts,
        }
        return StressedRun(study.results(None), results, refits, facts)


@dataclass(frozen=True)
class StressPlan:
    """The shifts and refits that `spec` declares, or `only` one kind, for the `subjects`, in `folder`."""

    spec: StressSection
    only: str | None
    subjects: dict[str, _Subject]
    folder: OutputFolder

    def run(self) -> StressReport:
        """Put each run through the study, and write the report."""
        results = {name: subject.study(self.spec, self.only) for name, subject in self.subjects.items()}
        report = StressReport(self.spec, results)
        first = next(iter(self.subjects.values()))
        write_stress(report, self.folder, first.scorer.config.report.heading)
        return report


def prepare(
    run: GivenRun,
    files: Files | None = None,
    *,
    output: str | Path,
    also: Sequence[GivenRun] = (),
    config: str | Path | None = None,
    only: str | None = None,
    without: Sequence[str] = (),
    draws: int | None = None,
    alpha: float | None = None,
    priors: GivenMix | None = None,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> StressPlan:
    """Write the study of shifts and refits, and return the content of stress.json.

    Args:
        run: a trained run, or its folder.
        files: labelled files; by default the run's test split.
        output: the folder to write to.
        also: further runs, put through the same.
        config: a config file whose sections `stress` and `systematics` replace the run's.
        only: "shifts" or "refits".
        without: channels that the fits hold at zero.
        draws: how many networks to draw from the posterior; by default the run's number.
        alpha: the share of each channel that the sets miss; by default the run's.
        priors: the mix of channels to assume: "pdg", a mapping, or a file.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to every run's config, each "key=VALUE" as for `--set`.
        overwrite: replace a study in `output`.
    """
    runs = [as_run(one, device) for one in (run, *also)]
    for one in runs:
        one.config.check_classifies("stress")
    declared = with_settings(with_stress_of(runs[0].config, config), settings)
    spec = declared.stress.replace(shifts=declared.systematics | declared.stress.shifts)
    if only not in (None, "shifts", "refits"):
        raise InputError(f"--only is shifts or refits, not {only!r}.")
    if only == "shifts" and not spec.shifts:
        raise InputError("No shift is declared. Add systematics to a config, and name it with --config.")
    shifts = {} if only == "refits" else spec.shifts
    subjects = {}
    reads = files_named(config, priors)
    for name, one in by_name(runs).items():
        free = free_channels(one.channels.names, without)
        scorer = one.scorer(with_settings(one.config.replace(stress=spec), settings), draws, alpha, priors)
        events = StudyEvents.of(
            scorer, one.held_out(files, scorer.reading, needs_dropped_rows=True, shifts=shifts)
        )
        others = _other_simulations(one, scorer, shifts)
        training = None if only == "shifts" else _training_events(one, scorer.config, output_path(output))
        subjects[name] = _Subject(one, scorer, events, others, free, training)
        reads += [*one.reads, *(name for own in (events, *others.values()) for name in own.stream.locations)]
    return StressPlan(spec, only, subjects, OutputFolder.checked(output, FILES, overwrite, reads))


def _other_simulations(run: Run, scorer: Scorer, shifts: Shifts) -> dict[tuple[str, float], StudyEvents]:
    others = {}
    for name, shift in shifts.items():
        for strength in shift.scanned if shift.files else ():
            sources = find_sources(shift.files_at(strength), scorer.config.data)
            stream = run.stream(
                sources, scorer.reading, labelled=True, first_split=TEST, needs_dropped_rows=True
            )
            others[name, strength] = StudyEvents.of(scorer, stream)
    return others


def _training_events(run: Run, config: Config, folder: Path) -> EventStream:
    """Of the settings only the cache's place counts: the others are for the files under study."""
    for member in run.model.members:
        member.posterior.check_can_train()
    try:
        as_trained = run.config.replace(output=folder).with_data(cache=config.data.cache)
        return own_events([run], as_trained, "stress")
    except InputError as error:
        raise InputError(
            f"The refits need the training events; --only shifts does without. {error}"
        ) from None
