"""The report on labelled events: its numbers, its page and its figures."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bdgcnn.config import Config
from bdgcnn.data.event_weights import is_normalised
from bdgcnn.data.sample import Tally
from bdgcnn.data.streams import Findings
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Source
from bdgcnn.model import Run
from bdgcnn.model.scoring import Scored, Scorer
from bdgcnn.outputs import OutputFolder, plain_json
from bdgcnn.progress import log
from bdgcnn.reporting.metrics import metrics, target_metrics
from bdgcnn.reporting.page import figure_files, publish
from bdgcnn.reporting.plots import channels
from bdgcnn.reporting.plots.events import Display, binned_results, display_columns, event_displays
from bdgcnn.reporting.plots.style import with_error
from bdgcnn.reporting.plots.taggers import flattened_spectra, sculpting
from bdgcnn.reporting.plots.targets import target_results
from bdgcnn.reporting.plots.training import training_curves
from bdgcnn.stats.performance import Performance
from bdgcnn.stats.predictions import Predictions
from bdgcnn.stats.taggers import Tagger
from bdgcnn.version import __version__

FIGURES = (
    "roc",
    "reliability",
    "confusion",
    "conformal",
    "uncertainty",
    "observers",
    "sculpting",
    "targets",
    "spectra",
    "events",
    "training",
)
REPORT_FILES = ("metrics.json", "report.html", *figure_files(*FIGURES))
DISPLAYS = 8


@dataclass(frozen=True)
class Report:
    """How a `run`, through its `scorer`, does on labelled events.

    Attributes:
        is_test_split: whether those are the run's own test split.
        findings: what became of the events of the files `sources`.
        performance: all the figures.
        displays: the most uncertain events.
    """

    run: Run
    scorer: Scorer
    sources: Sequence[Source]
    is_test_split: bool
    findings: Findings
    performance: Performance
    displays: list[Display]

    @property
    def config(self) -> Config:
        """The run's config, after `--set`."""
        return self.scorer.config

    @property
    def tally(self) -> Tally:
        """How many rows were read, and why some were not scored."""
        return self.findings.tally

    @property
    def subject(self) -> str:
        """The sentence that opens the page, if these events are the test split."""
        return "The run's test split." if self.is_test_split else ""

    @property
    def warnings(self) -> list[str]:
        """What the user should know of the scorer and of the events."""
        return [*self.scorer.warnings, *self.findings.warnings, *self.worse_than_baseline()]

    def worse_than_baseline(self) -> Iterator[str]:
        """A warning for each target that its `ratio_to` alone gives more precisely."""
        for (name, spec), target in zip(self.config.targets.items(), self.performance.targets, strict=True):
            resolution, baseline = target.overall.resolution, target.overall.baseline_resolution
            if spec.ratio_to and resolution.value > baseline.value:
                yield (
                    f"The resolution of {name}, {with_error(*resolution)}, is no better than that of "
                    f"{spec.ratio_to} alone, {with_error(*baseline)}. Train longer, or raise its weight."
                )

    @property
    def is_weighted(self) -> bool:
        """Whether the events have weights."""
        return is_normalised(self.config, self.sources)

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json."""
        scorer = self.scorer
        facts = {
            "left_out_as_fitted": self.findings.left_out,
            "counts": self.tally.as_dict(),
            "warnings": self.warnings,
            "files": [str(source) for source in self.sources],
            "class_priors": scorer.assumed.shares,
            "priors_source": scorer.assumed.source,
            "conformal": self.config.conformal.model_dump(exclude={"alpha"}),
            "temperature": scorer.model.temperature,
        }
        names = scorer.model.channels.names, self.config.data.observers
        figures = metrics(self.performance, *names)
        if not self.config.classifies:
            figures = {
                key: figures[key] for key in ("events", "repeated_events", "effective_events", "alpha")
            }
        for name, channel in figures.get("channels", {}).items():
            channel["not_scored"] = self.tally.share_not_scored(name)
        targets = zip(self.config.targets.items(), self.performance.targets, strict=True)
        figures["targets"] = {
            name: target_metrics(target, *names, has_baseline=bool(spec.ratio_to))
            for (name, spec), target in targets
        }
        return plain_json(figures | facts | scorer.facts)


def make_report(
    run: Run,
    scorer: Scorer,
    batches: Iterable[Scored],
    findings: Findings,
    sources: Sequence[Source],
    is_test_split: bool,
) -> Report:
    """Work out the report from the scored `batches`, by the end of which `findings` must be complete.

    `run`, `scorer`, `sources` and `is_test_split` are as `Report` has them.
    """
    board = scorer.scoreboard(len(scorer.config.data.observers))
    displays = list[Display]()
    for scored in batches:
        scored.add_to(board)
        most_uncertain = np.argsort(-scored.predictions.entropy, kind="stable")[:DISPLAYS]
        displays += [display_of(scored, at, sources) for at in most_uncertain if scorer.config.classifies]
        displays = sorted(displays, key=lambda display: -display.entropy)[:DISPLAYS]
    if not board.events["weight"].sum() > 0:
        raise InputError(f"No event with a positive total weight is left to evaluate: {findings}.")
    performance = board.performance(scorer.config.report.efficiencies, scorer.config.groups)
    return Report(run, scorer, sources, is_test_split, findings, performance, displays)


def display_of(scored: Scored, at: int, sources: Sequence[Source]) -> Display:
    """The display of the row `at` of the `scored` ones, which come from the files `sources`."""
    row, config = scored.batch.rows[at], scored.scorer.config
    event = Predictions(scored.predictions.draws[:, at].copy())
    points = scored.batch.points[row["start"] : row["start"] + row["size"], display_columns(config)]
    where = f"{sources[row['source']].path.name[-20:]}, entry {row['entry']}"
    if config.data.objects:
        where += f" [{row['slot']}]"
    energy, entropy = points[:, 2] if points.shape[1] > 2 else None, float(scored.predictions.entropy[at])
    return Display(where, int(row["channel"]), points[:, :2], energy, event.mean, event.std, entropy)


def write_report(report: Report, folder: OutputFolder) -> None:
    """Write the metrics.json, page and figures of `report` into `folder`, and log the main numbers."""
    result = report.performance
    report.findings.log("Events")
    page = {
        "report": report,
        "run": report.run,
        "result": result,
        "channels": list(zip(report.config.titles, result.channels, strict=True)),
        "taggers": _taggers(report),
        "targets": dict(zip(report.config.targets, result.targets, strict=True)),
        "notes": report.warnings,
        "version": __version__,
    }
    publish(folder, report.as_json(), _figures(report), report.config.report.heading, page)
    if report.config.classifies:
        log.info(
            "%s events: accuracy %s, NLL %s, ECE %.4f, mean set size %s",
            f"{result.events:,}",
            with_error(*result.accuracy),
            with_error(*result.nll),
            result.reliability.ece,
            with_error(*result.set_size),
        )
    for (name, spec), target in zip(report.config.targets.items(), result.targets, strict=True):
        own = target.overall
        shown = (with_error(*part) for part in (own.response, own.resolution, own.pull_width, own.coverage))
        log.info("%s: response %s, resolution %s, pull width %s, coverage %s", name, *shown)
        if spec.ratio_to:
            log.info(
                "%s: %s alone has the resolution %s",
                name,
                spec.ratio_to,
                with_error(*own.baseline_resolution),
            )
    for warning in report.worse_than_baseline():
        log.warning("%s", warning)
    log.info("Report: %s", folder.path / "report.html")


def _taggers(report: Report) -> list[tuple[str, Tagger]]:
    """Each channel's probability and each discriminant, under its title."""
    result = report.performance
    of_channels = zip(report.config.titles, (channel.tagger for channel in result.channels), strict=True)
    return [*of_channels, *result.discriminants.items()]


def _figures(report: Report) -> dict[str, Callable[[], Figure]]:
    result, config = report.performance, report.config
    titles, observers = config.titles, config.data.observers
    makers: dict[str, Callable[[], Figure]] = {
        "training": partial(
            training_curves, [member.history for member in report.scorer.model.members], config.classifies
        ),
    }
    if config.targets:
        makers["targets"] = partial(target_results, result, config.targets, observers)
    if spectra := report.run.provenance.spectra:
        makers["spectra"] = partial(flattened_spectra, spectra, titles)
    if not config.classifies:
        return makers
    labels = [config.points.columns[column] for column in display_columns(config)]
    makers |= {
        "roc": partial(channels.roc_curves, result, titles),
        "reliability": partial(channels.reliability_diagrams, result, titles),
        "confusion": partial(channels.confusion_matrices, result, titles),
        "uncertainty": partial(channels.uncertainty_parts, result, titles),
        "events": partial(event_displays, report.displays, titles, labels),
    }
    if report.scorer.has_sets:
        makers["conformal"] = partial(channels.conformal_sets, result, titles)
    if observers:
        makers["observers"] = partial(binned_results, result, titles, observers)
    if observers and config.report.efficiencies:
        makers["sculpting"] = partial(sculpting, _taggers(report), observers)
    return makers
