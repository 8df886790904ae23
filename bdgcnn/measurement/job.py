"""`fractions`: fit the channels' fractions to unlabelled files."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import Config, with_settings
from bdgcnn.data.sources import Files, Source, given_sources
from bdgcnn.data.streams import check_files
from bdgcnn.errors import InputError, suggestion
from bdgcnn.evaluation import labelled_sources
from bdgcnn.measurement.results import bin_labels, numbers, write_histograms
from bdgcnn.measurement.samples import read_data, read_simulation
from bdgcnn.outputs import check_free, check_writable, local_path, staged_folder, to_json
from bdgcnn.plots.fractions import fitted_fractions
from bdgcnn.plots.style import with_error
from bdgcnn.progress import log
from bdgcnn.report.page import figure_files, save_figures
from bdgcnn.run import Run, load
from bdgcnn.run.scoring import Scorer
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.templates import FEWEST_SIMULATED_EVENTS_IN_A_BIN, Simulation
from bdgcnn.version import __version__

FILES = ("fractions.json", "templates.root", *figure_files("fractions"))


def fractions(
    run: Run | str | Path,
    files: Files,
    *,
    output: str | Path,
    simulation: Files | None = None,
    without: Sequence[str] = (),
    draws: int | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the fit into `output`, and return fractions.json.

    The templates come from the labelled files `simulation`, by default the run's own. `settings` apply to
    both kinds of file. The channels `without` are held at zero.
    """
    run, folder = run if isinstance(run, Run) else load(run), local_path(output)
    # Sets play no part, so the data need not have the observer that they are binned in.
    config, names = with_settings(run.config, settings).replace(conformal={}), run.channels.names
    check_writable(folder)
    check_free([folder / name for name in FILES], overwrite)
    fitted, sources = fitted_channels(names, without), given_sources(files)
    weight = _data_weight(sources, config)
    simulated_sources = _simulation_sources(simulation, run, config)
    scorer = Scorer(run, draws, config=config, sets=False)
    simulated = read_simulation(scorer, simulated_sources)
    simulated.tally.log("Simulation")
    _check_simulation(simulated.simulation, fitted, names)
    data = read_data(scorer, sources, simulated)
    data.tally.log("Data")
    if not data.counts.sums[0].sum() > 0:
        raise InputError(
            f"No event with a positive total weight is left to fit: {data.tally}. " + " ".join(data.warnings)
        )
    fit = FractionFit(simulated.simulation, data.counts, fitted)
    if not fit.can_tell_channels_apart:
        raise InputError(
            f"{run.folder} cannot tell all the channels apart in this simulation, so their fractions are not "
            "determined. Train longer, merge channels, or leave some out with --without."
        )
    goodness, notes = fit.likelihood.goodness_of_fit(), simulated.warnings + data.warnings
    if not goodness.passed:
        notes.append(
            f"The fit fails ({goodness}). The files hold decays that are in no channel, or differ from the "
            "simulation, so the fractions are biased and their errors do not cover that."
        )
    text = to_json(
        numbers(fit, names)
        | {
            "goodness_of_fit": asdict(goodness) | {"passed": goodness.passed},
            "bins": bin_labels(fit, names),
            "without": [name for at, name in enumerate(names) if at not in fitted],
            "events": data.events,
            "data_weight": weight,
            "cut": config.data.cut,
            "counts": data.tally.as_dict(),
            "simulation_counts": simulated.tally.as_dict(),
            "warnings": scorer.warnings + notes,
            "files": [*map(str, sources)],
            "simulation_files": [*map(str, simulated_sources)],
            "draws": scorer.draws,
            "model_hash": run.model_hash,
            "package_version": __version__,
        }
    )
    with staged_folder(folder, FILES, overwrite) as stage:
        (stage / FILES[0]).write_text(text)
        write_histograms(stage / FILES[1], fit, names)
        figure = partial(fitted_fractions, fit, goodness, config.titles)
        save_figures(stage, {"fractions": figure}, config.report.heading)
    for channel, fraction, error, limit in zip(
        fitted, fit.fractions, fit.errors, fit.upper_limits, strict=True
    ):
        shown = with_error(fraction, error) if fraction else f"0, below {limit:.2g} at 95% confidence"
        log.info("%-*s  %s", max(map(len, names)), names[channel], shown)
    log.info("Goodness of fit: %s. Results: %s", goodness, folder / FILES[0])
    for note in notes:
        log.warning("%s", note)
    return json.loads(text)


def fitted_channels(names: Sequence[str], without: Sequence[str]) -> np.ndarray:
    without = [without] if isinstance(without, str) else without
    for name in (name for name in without if name not in names):
        hint = suggestion(name, names) or f" They are {', '.join(names)}."
        raise InputError(f"--without: {name!r} is not one of the run's channels.{hint}")
    fitted = np.flatnonzero([name not in without for name in names])
    if len(fitted) < 2:
        raise InputError("--without must leave two or more channels to fit.")
    return fitted


def _data_weight(sources: Sequence[Source], config: Config) -> str | None:
    """Recorded data lack a generator's weight and count once each; a mock sample has it."""
    weights = {
        reader.weight: reader.tree.source
        for reader in check_files(sources, config, labelled=False, weighted=True)
    }
    if len(weights) > 1:
        raise InputError(
            f"{weights[config.data.weight]} has the branches of data.weight, but {weights[None]} does not. "
            "Fit them apart, or add --set data.weight=null."
        )
    (weight,) = weights
    if config.data.weight:
        log.info(
            "The data %s.", f"are weighted by {weight}" if weight else "lack data.weight and count once each"
        )
    return weight


def _simulation_sources(files: Files | None, run: Run, config: Config) -> list[Source]:
    try:
        return labelled_sources(files, run, config)
    except InputError as error:
        raise InputError(
            f"The fit needs labelled files for its templates; --simulation names them. {error}"
        ) from None


def _check_simulation(simulation: Simulation, fitted: np.ndarray, names: Sequence[str]) -> None:
    efficiencies, _ = simulation.efficiencies()
    for channel in fitted:
        count = simulation.effective_counts[channel]
        if count < FEWEST_SIMULATED_EVENTS_IN_A_BIN or not efficiencies[channel] > 0:
            raise InputError(
                f"The simulation has {count:.0f} effective events of {names[channel]} that the network has "
                f"not learned, and a template needs {FEWEST_SIMULATED_EVENTS_IN_A_BIN}. Give more with "
                f"--simulation or, if the data have none, add --without {names[channel]}."
            )
