"""`stress`: a run's quality under shifted inputs and changed assumptions."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bdgcnn.comparison.job import run_names
from bdgcnn.config import Config, with_settings, with_stress_of
from bdgcnn.config.priors import GivenPriors
from bdgcnn.data.shifts import Shifted
from bdgcnn.data.sources import Files
from bdgcnn.data.streams import check_files
from bdgcnn.errors import InputError
from bdgcnn.evaluation import HeldOut
from bdgcnn.measurement.job import fitted_channels
from bdgcnn.outputs import check_free, check_writable, local_path, staged_folder, to_json
from bdgcnn.plots import stress as plots
from bdgcnn.progress import log
from bdgcnn.report.page import figure_files, save_figures, write_page
from bdgcnn.robustness.refits import refit_study
from bdgcnn.robustness.shifts import ShiftStudy
from bdgcnn.run import Run, load
from bdgcnn.run.scoring import Scorer
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.joining import own_dataset
from bdgcnn.version import __version__

FILES = ("stress.json", "stress.html", *figure_files("shifts", "fraction_shifts", "refits"))


def stress(
    run: Run | str | Path,
    files: Files | None = None,
    *,
    output: str | Path,
    also: Sequence[Run | str | Path] = (),
    config: str | Path | None = None,
    only: str | None = None,
    without: Sequence[str] = (),
    draws: int | None = None,
    alpha: float | None = None,
    priors: GivenPriors | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the study into `output`, and return stress.json. Without files, it is of the run's test split.

    Args:
        also: further runs, put through the same.
        config: a config whose `stress` section replaces the run's.
        only: "shifts" or "refits".
        without: channels that the fits hold at zero.
    """
    runs, folder = [one if isinstance(one, Run) else load(one) for one in (run, *also)], local_path(output)
    named = dict(zip(run_names(runs), runs, strict=True))
    check_writable(folder)
    check_free([folder / name for name in FILES], overwrite)
    spec = with_settings(with_stress_of(runs[0].config, config), settings).stress
    if only not in (None, "shifts", "refits"):
        raise InputError(f"--only is shifts or refits, not {only!r}.")
    if not spec.shifts and only == "shifts":
        raise InputError("No shift is declared. Add stress.shifts to a config, and name it with --config.")
    shifts = {
        name: [Shifted(name, shift, strength) for strength in sorted(set(shift.strengths))]
        for name, shift in (spec.shifts if only != "refits" else {}).items()
    }
    plans = {}
    for name, one in named.items():
        own = with_settings(one.config.replace(stress=spec), settings)
        held_out = HeldOut(one, files, own, counts_lost_rows=True)
        for shifted, *_ in shifts.values():
            list(check_files(held_out.sources, own, labelled=True, shift=shifted))
        dataset = None if only == "shifts" else _training_events(one, own, folder)
        plans[name] = (
            Scorer(one, draws, alpha, own, priors),
            held_out,
            dataset,
            fitted_channels(one.channels.names, without),
        )
    results = {name: _study(*plan, shifts) for name, plan in plans.items()}
    text = to_json({"stress": spec.model_dump(), "runs": results, "package_version": __version__})
    _write(text, runs[0].config, folder, overwrite)
    return json.loads(text)


def _training_events(run: Run, config: Config, folder: Path) -> Dataset:
    """Of the settings only the cache's place counts: the others are for the files under study."""
    training = run.config.replace(output=folder, data=run.config.data.replace(cache=config.data.cache))
    try:
        return own_dataset([run], training, "stress")
    except InputError as error:
        raise InputError(
            f"The refits need the training events; --only shifts does without. {error}"
        ) from None


def _study(
    scorer: Scorer,
    held_out: HeldOut,
    dataset: Dataset | None,
    free: np.ndarray,
    shifts: dict[str, list[Shifted]],
) -> dict[str, Any]:
    study, results = ShiftStudy(scorer, held_out, free), {}
    notes = study.warnings if shifts else []
    for note in notes:
        log.warning("%s: %s", scorer.run.folder, note)
    for name, steps in shifts.items():
        log.info("%s: shifting %s", scorer.run.folder, name)
        results[name] = study.results(steps)
    return {
        "nominal": study.nominal(),
        "shifts": results,
        "refits": refit_study(scorer, dataset, study.samples(None)) if dataset else None,
        "titles": dict(zip(scorer.run.channels.names, scorer.config.titles, strict=True)),
        "alpha": scorer.alpha,
        "draws": scorer.draws,
        "class_priors": scorer.priors.shares,
        "files": [*map(str, held_out.sources)],
        "left_out_as_fitted": held_out.left_out,
        "warnings": scorer.warnings + notes,
        "model_hash": scorer.run.model_hash,
    }


def _write(text: str, config: Config, folder: Path, overwrite: bool) -> None:
    content = json.loads(text)
    runs, makers = content["runs"], dict[str, Callable[[], Figure]]()
    first = next(iter(runs.values()))
    if first["shifts"]:
        makers["shifts"] = partial(plots.quality_under_shifts, runs)
        makers["fraction_shifts"] = partial(plots.fractions_under_shifts, runs)
    if first["refits"]:
        makers["refits"] = partial(plots.refit_shifts, runs)
    with staged_folder(folder, FILES, overwrite) as stage:
        (stage / FILES[0]).write_text(text)
        write_page(stage / FILES[1], **content, figures=save_figures(stage, makers, config.report.heading))
    log.info("Report: %s", folder / FILES[1])
