"""`compare`: runs side by side on the same events."""

import json
import os
import time
from collections.abc import Callable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bdgcnn.config import with_data_settings
from bdgcnn.data.sources import Files, Source
from bdgcnn.errors import InputError
from bdgcnn.evaluation import labelled_chunks, labelled_sources
from bdgcnn.nn import kl_divergence, mean_weights
from bdgcnn.outputs import check_free, check_writable, local_path, staged_folder, to_json
from bdgcnn.plots import comparison as plots
from bdgcnn.progress import log
from bdgcnn.report.metrics import metrics
from bdgcnn.report.page import figure_files, save_figures, write_page
from bdgcnn.run import Run, load
from bdgcnn.run.network import named_layers
from bdgcnn.run.trained import Scorer
from bdgcnn.stats.paired import OVERALL, paired_differences
from bdgcnn.stats.performance import Scoreboard
from bdgcnn.training import joining

FILES = ("compare.json", "compare.html", *figure_files("roc_overlays", "differences", "information"))
# The first panel, where a run has it: the channel that tau identification is usually judged by.
LEADING_CHANNEL = "three_pi"
_ROW = np.dtype([("source", np.int32), ("entry", np.int64), ("slot", np.int32)])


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
    first, named = loaded[0], dict(zip(_names(loaded), loaded, strict=True))
    check_writable(folder)
    check_free([folder / name for name in FILES], overwrite)
    for run in (run for run in loaded if run.channels != first.channels):
        raise InputError(
            f"{run.folder} and {first.folder} have different channels, or another order of them."
        )
    sources = labelled_sources(files, first, with_data_settings(first.config, settings))
    alpha = first.config.conformal.alpha if alpha is None else alpha
    entrants = {name: _Entrant(run, sources, settings, draws, alpha) for name, run in named.items()}
    event_hashes = _keep_common_events(list(entrants.values()))
    shares = None
    if average:
        mixed, fitted = joining.average(loaded, folder / "average", overwrite=overwrite)
        shares = dict(zip(named, fitted, strict=True))
        entrants["(average)"] = _Entrant(mixed, sources, settings, draws, alpha)
        _keep_common_events(list(entrants.values()))
    return _write(entrants, event_hashes, sources, shares, folder, overwrite)


def _names(runs: Sequence[Run]) -> list[str]:
    paths = [run.folder.resolve() for run in runs]
    if len(set(paths)) < max(2, len(paths)):
        raise InputError("compare needs two or more runs, each given once.")
    return [os.path.relpath(path, os.path.commonpath([path.parent for path in paths])) for path in paths]


class _Entrant:
    """One run's results on the events that it was not fitted on."""

    def __init__(
        self, run: Run, sources: Sequence[Source], settings: Sequence[str], draws: int | None, alpha: float
    ) -> None:
        self.run, self.scorer, config = (
            run,
            Scorer(run, draws, alpha),
            with_data_settings(run.config, settings),
        )
        self.board = Scoreboard(self.scorer.conformal, alpha, self.scorer.draws, observers=0)
        rows, hashes, seconds = [np.zeros(0, _ROW)], [np.zeros(0, np.uint64)], 0.0
        ranges = run.inputs.range_check(sources)
        for chunk in labelled_chunks(sources, config):
            chosen = np.flatnonzero(chunk.sample.is_usable & ~run.was_fitted_on(chunk, config))
            started = time.perf_counter()
            scored = list(self.scorer.score(chunk.sample, chosen))
            seconds += time.perf_counter() - started
            for batch, predictions in scored:
                self.board.add(predictions, batch.rows["channel"], batch.rows["weight"], np.zeros(0))
                rows.append(batch.rows[["source", "entry", "slot"]].astype(_ROW))
                hashes.append(batch.rows["event_hash"].copy())
                ranges.add(batch)
        self.rows, self.event_hashes = np.concatenate(rows), np.concatenate(hashes)
        self.seconds_per_event = seconds / max(1, len(self.rows))
        self.warnings = ranges.warnings()
        for warning in self.warnings:
            log.warning("%s: %s", run.folder, warning)

    def keep(self, rows: np.ndarray) -> None:
        kept = np.isin(self.rows, rows)
        self.rows, self.event_hashes = self.rows[kept], self.event_hashes[kept]
        self.board.keep(kept)

    def cost(self) -> dict[str, Any]:
        members = self.run.members
        epochs = [record for member in members for record in member.history]
        return {
            "posterior": self.run.description,
            "weights": sum(len(mean_weights(member.network)) for member in members),
            "training_seconds": sum(
                record["seconds"] + record.get("finishing_seconds", 0) for record in epochs
            ),
            "draws": self.scorer.draws,
            "milliseconds_per_event": 1000 * self.seconds_per_event,
            "warnings": self.scorer.warnings + self.warnings,
        }

    def information(self) -> dict[str, Any]:
        """For a variational run, as means over its members. The NLL is summed over the training events."""
        members = self.run.members
        if any(
            m.config.posterior.method != "variational" or m.config.model != members[0].config.model
            for m in members
        ):
            return {}
        layers = [named_layers(member.network, member.config) for member in members]
        gained = {
            name: float(np.mean([kl_divergence(own[name]).item() for own in layers])) for name in layers[0]
        }
        nll = np.mean([record["nll"] for member in members for record in member.history if record["kept"]])
        nll, kl = float(nll * self.run.sample["splits"]["train"]), sum(gained.values())
        return {"information_gained": gained, "training_nll": nll, "kl": kl, "description_length": nll + kl}


def _keep_common_events(entrants: list[_Entrant]) -> np.ndarray:
    common, first = reduce(np.intersect1d, [entrant.rows for entrant in entrants]), entrants[0]
    for entrant in entrants:
        entrant.keep(common)
        if not all(
            np.array_equal(entrant.board.events[key], first.board.events[key])
            for key in ("channel", "weight")
        ):
            raise InputError(
                f"{entrant.run.folder} and {first.run.folder} give these events different labels or weights. "
                "Choose for all with --set data.label=... or --set data.weight=..."
            )
    if not first.board.events["weight"].sum() > 0:
        raise InputError("No event is left that all the runs score and none was fitted on. Give --files.")
    return first.event_hashes


def _write(
    entrants: dict[str, _Entrant],
    event_hashes: np.ndarray,
    sources: Sequence[Source],
    shares: dict[str, float] | None,
    folder: Path,
    overwrite: bool,
) -> dict[str, Any]:
    reference, *others = entrants
    config, names = entrants[reference].run.config, entrants[reference].run.channels.names
    results = {
        name: entrant.board.performance(config.report.efficiencies) for name, entrant in entrants.items()
    }
    paired = paired_differences([entrant.board.events for entrant in entrants.values()], event_hashes)
    differences, keys = (
        dict(zip(entrants, paired, strict=True)),
        [*OVERALL, *(f"auc_{name}" for name in names)],
    )
    summaries = {
        name: metrics(results[name], names, ())
        | entrant.cost()
        | entrant.information()
        | {
            "difference": {
                key: estimate._asdict() for key, estimate in zip(keys, differences[name], strict=True)
            }
        }
        for name, entrant in entrants.items()
    }
    for summary in summaries.values():
        for channel in summary["channels"].values():
            del channel["auc_posterior_spread"]  # it is from the events before they were matched
    order = sorted(range(len(names)), key=lambda channel: names[channel] != LEADING_CHANNEL)
    makers: dict[str, Callable[[], Figure]] = {
        "roc_overlays": partial(plots.roc_overlays, results, config.titles, order),
        "differences": partial(plots.differences, {name: differences[name] for name in others}, reference),
    }
    if gained := {name: run["information_gained"] for name, run in summaries.items() if "kl" in run}:
        makers["information"] = partial(plots.information_gained, gained)
    content = {"events": len(event_hashes), "files": [*map(str, sources)], "reference": reference}
    text = to_json(content | {"average_shares": shares, "runs": summaries})
    with staged_folder(folder, FILES, overwrite) as stage:
        (stage / "compare.json").write_text(text)
        write_page(
            stage / "compare.html",
            **content,
            shares=shares,
            results=results,
            differences=differences,
            summaries=summaries,
            channels=[(channel, config.titles[channel]) for channel in order],
            figures=save_figures(stage, makers, config.report.heading),
        )
    for name, result in results.items():
        log.info("%s: accuracy %.4f, NLL %.4f", name, result.accuracy.value, result.nll.value)
    log.info("%s events in common. Report: %s", f"{len(event_hashes):,}", folder / "compare.html")
    return json.loads(text)
