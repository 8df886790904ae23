"""`explain`: how much each input matters for each channel, and each point for some events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bdgcnn.analysis.importance import MOST_POINTS_OF_A_DISPLAY, Importance, importances, pulls, some_events
from bdgcnn.config import with_settings
from bdgcnn.data.sample import Sample
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Files
from bdgcnn.model import GivenRun, as_run
from bdgcnn.model.scoring import Scorer
from bdgcnn.outputs import OutputFolder, plain_json
from bdgcnn.progress import log
from bdgcnn.reporting.evaluation import display_of
from bdgcnn.reporting.page import figure_files, publish
from bdgcnn.reporting.plots.events import display_columns
from bdgcnn.reporting.plots.importance import importance_by_channel, point_pulls
from bdgcnn.reporting.plots.style import with_error
from bdgcnn.stats.weighted import Estimate

FILES = ("explain.json", *figure_files("importance", "pulls"))
USUAL_EVENTS, MOST_EVENTS = 4000, 100_000
MOST_DISPLAYS = 12


@dataclass(frozen=True)
class Explanation:
    """The `features`, most important first, for that many `events` under a `scorer`; and any `warnings`."""

    features: dict[str, Importance]
    events: int
    scorer: Scorer
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        """The content of explain.json."""

        def named(estimate: Estimate) -> dict[str, Any]:
            return {"importance": estimate.value, "error": estimate.error}

        features = {
            text: named(own.overall)
            | {"channels": dict(zip(self.scorer.config.channels, map(named, own.channels), strict=True))}
            for text, own in self.features.items()
        }
        return plain_json(
            {"features": features, "events": self.events, "warnings": self.warnings, **self.scorer.facts}
        )


@dataclass(frozen=True)
class ExplanationPlan:
    """What `scorer` makes of at most that many `events` of `stream`, for `folder`."""

    scorer: Scorer
    stream: EventStream
    events: int
    folder: OutputFolder

    def run(self) -> Explanation:
        """Score the events without each input, and write the results."""
        findings = self.stream.new_findings()
        sample = some_events(self.stream, self.events, findings)
        findings.log("Events")
        result = Explanation(
            importances(self.scorer, sample),
            len(sample),
            self.scorer,
            self.scorer.warnings + findings.warnings,
        )
        publish(
            self.folder, result.as_json(), self._figures(result, sample), self.scorer.config.report.heading
        )
        log.info("The rise in NLL without each input, on %s events:", f"{len(sample):,}")
        for text, own in result.features.items():
            log.info("  %18s  %s", with_error(*own.overall), text)
        log.info("Results: %s", self.folder.path / FILES[0])
        return result

    def _figures(self, result: Explanation, sample: Sample) -> dict[str, Callable[[], Figure]]:
        scorer, config = self.scorer, self.scorer.config
        table = np.array([[own.overall, *own.channels] for own in result.features.values()])
        figures: dict[str, Callable[[], Figure]] = {
            "importance": partial(
                importance_by_channel, list(result.features), table[..., 0], table[..., 1], config.titles
            )
        }
        sizes = sample.rows["size"]
        shown = np.flatnonzero(sizes <= MOST_POINTS_OF_A_DISPLAY)
        shown = shown[np.argsort(sizes[shown] == 1, kind="stable")]
        firsts = shown[np.unique(sample.rows["channel"][shown], return_index=True)[1]][:MOST_DISPLAYS]
        events = [sample.take(np.array([at])) for at in firsts]
        displays = [
            display_of(next(scorer.score(own, np.arange(1))), 0, self.stream.sources) for own in events
        ]
        labels = [config.points.columns[column] for column in display_columns(config)]
        if events:
            figures["pulls"] = partial(
                point_pulls, displays, [pulls(scorer, own) for own in events], config.titles, labels
            )
        return figures


def prepare(
    run: GivenRun,
    files: Files | None = None,
    *,
    output: str | Path,
    events: int = USUAL_EVENTS,
    draws: int | None = None,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> ExplanationPlan:
    """Measure how much each input matters, and return the content of explain.json.

    Events that the run was fitted on are left out.

    Args:
        run: a trained run, or its folder.
        files: labelled files; by default the run's test split.
        output: the folder to write to.
        events: at most this many are used. Each is scored once for each input.
        draws: how many networks to draw from the posterior; by default the run's number.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to the run's config, each "key=VALUE" as for `--set`.
        overwrite: replace the results in `output`.
    """
    if events not in range(2, MOST_EVENTS + 1):
        raise InputError(f"--events must be from 2 to {MOST_EVENTS:,}, not {events!r}.")
    run = as_run(run, device)
    run.config.check_classifies("explain")
    scorer = run.scorer(with_settings(run.config, settings), draws, sets=False)
    stream = run.held_out(files, scorer.reading)
    folder = OutputFolder.checked(output, FILES, overwrite, [*run.reads, *stream.locations])
    stream.check_has_events("to explain")
    return ExplanationPlan(scorer, stream, int(events), folder)
