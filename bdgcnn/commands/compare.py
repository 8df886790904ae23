"""`compare`: runs side by side on the same events."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from bdgcnn.analysis.entrants import CommonEvents, Entrant, common_events
from bdgcnn.config import with_settings
from bdgcnn.data.splits import TEST
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Files
from bdgcnn.model import GivenRun, Run, as_run
from bdgcnn.model.run import by_name
from bdgcnn.outputs import OutputFolder
from bdgcnn.reporting.comparison import FILES, Comparison, write_comparison
from bdgcnn.stats.paired import paired_differences
from bdgcnn.training.joining import Combination


@dataclass(frozen=True)
class ComparisonPlan:
    """The `entrants` on their `common` events.

    Attributes:
        average: if their best mixture is to be written and compared too.
        enter: makes an entrant of that mixture.
        folder: where the comparison goes.
    """

    entrants: dict[str, Entrant]
    common: CommonEvents
    average: Combination | None
    enter: Callable[[Run], Entrant]
    folder: OutputFolder

    def run(self) -> Comparison:
        """Score each run, and write the comparison."""
        standings = {name: entrant.standing(self.common) for name, entrant in self.entrants.items()}
        shares = None
        if self.average:
            mixture, fitted = self.average.average()
            shares = dict(zip(self.entrants, fitted, strict=True))
            standings["(average)"] = self.enter(mixture).standing(self.common)
        boards = [standing.board for standing in standings.values()]
        paired = paired_differences(boards, self.common.event_hashes)
        differences = dict(zip(standings, paired, strict=True))
        first = next(iter(self.entrants.values()))
        comparison = Comparison(first.scorer.config, first.stream.sources, standings, differences, shares)
        write_comparison(comparison, self.folder)
        return comparison


def prepare(
    runs: Sequence[GivenRun],
    files: Files | None = None,
    *,
    output: str | Path,
    average: bool = False,
    draws: int | None = None,
    alpha: float | None = None,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> ComparisonPlan:
    """Write the comparison, and return the content of compare.json. Differences are from the first run.

    Only events that all the runs score, and that none was fitted on, are used.

    Args:
        runs: two or more trained runs, or their folders.
        files: labelled files; by default the first run's.
        output: the folder to write to.
        average: also write the runs' best mixture to `output/average`, and compare it.
        draws: how many networks to draw from each posterior; by default each run's number.
        alpha: the share of each channel that the sets miss; by default the first run's, for all.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to every run's config, each "key=VALUE" as for `--set`.
        overwrite: replace a comparison in `output`.
    """
    loaded = [as_run(run, device) for run in runs]
    for run in loaded:
        run.config.check_classifies("compare")
    if len({run.folder.resolve() for run in loaded}) < 2:
        raise InputError("compare needs two or more runs, each given once.")
    first = loaded[0]
    for run in loaded:
        if run.channels != first.channels:
            raise InputError(
                f"{run.folder} and {first.folder} have different channels, or another order of them."
            )
    config = with_settings(first.config, settings)
    sources = first.labelled_sources(files, config)
    reads = [
        *(name for source in sources for name in source.locations),
        *(name for run in loaded for name in run.reads),
    ]
    folder = OutputFolder.checked(output, FILES, overwrite, reads)

    def enter(run: Run) -> Entrant:
        same_alpha = config.conformal.alpha if alpha is None else alpha
        scorer = run.scorer(with_settings(run.config, settings), draws, same_alpha)
        return Entrant(run, scorer, run.stream(sources, scorer.reading, labelled=True, first_split=TEST))

    entrants = {name: enter(run) for name, run in by_name(loaded).items()}
    combination = None
    if average and first.config.training.folds > 1:
        raise InputError(
            "--average is for runs without training.folds. `bdgcnn join` mixes others in equal shares."
        )
    if average:
        # The mixture is of the runs as they were trained, wherever their files now are.
        training = first.config.with_data(files=config.data.files, cache=config.data.cache)
        combination = Combination.checked(loaded, training, folder.path / "average", overwrite)
    return ComparisonPlan(entrants, common_events(list(entrants.values())), combination, enter, folder)
