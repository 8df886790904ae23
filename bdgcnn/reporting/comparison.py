"""What `compare` finds and writes: compare.json, its page and its figures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from bdgcnn.config import Config
from bdgcnn.io.sources import Source
from bdgcnn.outputs import OutputFolder, plain_json
from bdgcnn.progress import log
from bdgcnn.reporting.metrics import metrics
from bdgcnn.reporting.page import figure_files, publish
from bdgcnn.reporting.plots import comparison as plots
from bdgcnn.stats.paired import OVERALL
from bdgcnn.stats.performance import Performance, Scoreboard
from bdgcnn.stats.weighted import Estimate

FILES = ("compare.json", "compare.html", *figure_files("roc_overlays", "differences", "information"))


@dataclass(frozen=True)
class Standing:
    """One run's results on the common events.

    Attributes:
        board, performance: its record of each event, and the figures that come of those.
        facts: its cost, and what its weights have learned.
    """

    board: Scoreboard
    performance: Performance
    facts: dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    """Runs side by side, by their names. The first is the reference, and `config` is its.

    Attributes:
        differences: from the reference, as `paired_differences` gives them.
        shares: of each run in their best mixture, if that was made.
        sources: the files that the common events are from.
        standings: the results of each run.
    """

    config: Config
    sources: Sequence[Source]
    standings: dict[str, Standing]
    differences: dict[str, list[Estimate]]
    shares: dict[str, float] | None

    def summaries(self) -> dict[str, dict[str, Any]]:
        """All the figures of each run."""
        channels = list(self.config.channels)
        keys = [*OVERALL, *(f"auc_{name}" for name in channels)]
        summaries = {}
        for name, standing in self.standings.items():
            difference = {key: own._asdict() for key, own in zip(keys, self.differences[name], strict=True)}
            figures = metrics(standing.performance, channels, observers=())
            summaries[name] = figures | standing.facts | {"difference": difference}
        return summaries

    def as_json(self) -> dict[str, Any]:
        """The content of compare.json."""
        reference, standing = next(iter(self.standings.items()))
        content = {
            "events": standing.performance.events,
            "repeated_events": standing.performance.repeated,
            "files": [*map(str, self.sources)],
            "reference": reference,
            "average_shares": self.shares,
            "runs": self.summaries(),
        }
        return plain_json(content)


def write_comparison(comparison: Comparison, folder: OutputFolder) -> None:
    """Write the `FILES` of `comparison` into `folder`, and log the main numbers."""
    content = comparison.as_json()
    summaries = comparison.summaries()
    results = {name: standing.performance for name, standing in comparison.standings.items()}
    reference, *others = results
    differences = {name: comparison.differences[name] for name in others}
    figures: dict[str, Callable[[], Figure]] = {
        "roc_overlays": partial(plots.roc_overlays, results, comparison.config.titles),
        "differences": partial(plots.differences, differences, reference),
    }
    if gained := {name: run["information_gained"] for name, run in summaries.items() if "kl" in run}:
        figures["information"] = partial(plots.information_gained, gained)
    page = content | {
        "shares": comparison.shares,
        "results": results,
        "differences": comparison.differences,
        "summaries": summaries,
        "channels": list(enumerate(comparison.config.titles)),
    }
    publish(folder, content, figures, comparison.config.report.heading, page)
    for name, result in results.items():
        log.info("%s: accuracy %.4f, NLL %.4f", name, result.accuracy.value, result.nll.value)
    log.info("%s events in common. Report: %s", f"{content['events']:,}", folder.path / FILES[1])
