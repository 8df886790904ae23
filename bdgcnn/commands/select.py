"""`select`: rank unlabelled events by the information that their labels would give."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bdgcnn.analysis.pool import Pool, Selection, check_same_copies
from bdgcnn.config import with_settings
from bdgcnn.data.splits import TEST
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.finding import given_sources
from bdgcnn.io.ntuple import NtupleWriter
from bdgcnn.io.sources import Files
from bdgcnn.model import GivenRun, as_run
from bdgcnn.model.scoring import Scorer
from bdgcnn.outputs import atomic_file, check_outputs, output_path
from bdgcnn.progress import log
from bdgcnn.reporting.page import save_png
from bdgcnn.reporting.plots.selection import information_by_region
from bdgcnn.stats.acquisition import Region

TREE = "selected"
MAX_COUNT = 20_000
# Near-duplicates are passed over for others, so more candidates are kept than will be chosen.
CANDIDATES_PER_CHOICE = 10
FEWEST_CANDIDATES = 20_000


@dataclass(frozen=True)
class SelectionPlan:
    """The `count` events of `stream` that `scorer` finds most informative, for the ROOT file `target`.

    Only with `overwrite` may that file, or the figure beside it, exist.
    """

    scorer: Scorer
    stream: EventStream
    count: int
    target: Path
    overwrite: bool

    def run(self) -> Path:
        """Score the events, and write the chosen ones and a figure. Returns `target`."""
        pool = Pool(self.scorer, self.stream, max(FEWEST_CANDIDATES, CANDIDATES_PER_CHOICE * self.count))
        selection = pool.choose(self.count)
        warnings = pool.findings.warnings
        if len(selection) < self.count:
            warnings.append(f"Only {len(selection):,} distinct events could be chosen.")
        self._write(selection, warnings)

        pool.findings.log_tally("Events")
        for name, regions in selection.by_observer.items():
            best = max(regions, key=lambda region: region.information.value)
            log.info(
                "In %s, an event teaches most from %.4g to %.4g: %.3g nats, against %.3g overall.",
                *(name, best.low, best.high, best.information.value, selection.mean_information),
            )
        for warning in warnings:
            log.warning("%s", warning)
        counts = f"{len(selection):,} of {selection.events:,}"
        log.info("%s events: %s, %s", counts, self.target, self.target.with_suffix(".png"))
        return self.target

    def _write(self, selection: Selection, warnings: list[str]) -> None:
        config = self.scorer.config
        names = self.scorer.model.channels.names
        metadata = {
            "files": [*map(str, self.stream.sources)],
            "channels": names,
            "events": selection.events,
            "predicted": {names[int(region.low)]: _as_json(region) for region in selection.by_channel},
            "observers": {name: [*map(_as_json, regions)] for name, regions in selection.by_observer.items()},
            "warnings": self.scorer.warnings + warnings,
            **self.scorer.facts,
        }
        figure = partial(information_by_region, selection.by_channel, selection.by_observer, config.titles)
        with (
            atomic_file(self.target, self.overwrite) as file,
            atomic_file(self.target.with_suffix(".png"), self.overwrite) as picture,
        ):
            writer = NtupleWriter(file, {TREE: selection.columns})
            writer.add({TREE: selection.columns})
            writer.finish(metadata, {"events": selection.events})
            save_png(picture, figure, config.report.heading)


def _as_json(region: Region) -> dict[str, Any]:
    value, error = region.information
    return vars(region) | {"information": value, "information_error": error}


def prepare(
    run: GivenRun,
    files: Files,
    *,
    count: int,
    output: str | Path,
    draws: int | None = None,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> SelectionPlan:
    """Write the events whose labels would teach the model most, and return the file's path.

    Args:
        run: a trained run, or its folder.
        files: the events to choose from. They need no labels.
        count: how many to choose.
        output: the ROOT file to write. A figure goes beside it.
        draws: how many networks to draw from the posterior; by default the run's number.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to the run's config, each "key=VALUE" as for `--set`.
        overwrite: replace the file and the figure if they exist.
    """
    run = as_run(run, device)
    run.config.check_classifies("select")
    if count not in range(1, MAX_COUNT + 1):
        raise InputError(f"--count must be a whole number from 1 to {MAX_COUNT:,}, not {count!r}.")
    target = output_path(output, ".root")
    sources = given_sources(files, with_settings(run.config, settings).data)
    reads = [*run.reads, *(name for source in sources for name in source.locations)]
    check_outputs([target, target.with_suffix(".png")], overwrite, reads)
    if not run.model.reference:
        raise InputError(f"select needs more than this run stored. {run.upgrade_step}")
    scorer = run.scorer(with_settings(run.config, settings), draws, sets=False)
    if scorer.networks.distinct == 1:
        raise InputError(
            "select ranks by the disagreement of posterior draws, and here all are one network. Use a run "
            "with several members or another method than point, and two or more --draws."
        )
    stream = run.stream(
        sources, scorer.config, labelled=False, first_split=TEST, needs_dropped_rows=False, out_of_fold=False
    )
    check_same_copies(stream)
    stream.check_has_events("to choose from")
    return SelectionPlan(scorer, stream, int(count), target, overwrite)
