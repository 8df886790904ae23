"""Opening and checking what the fit of fractions is given."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bdgcnn.analysis.samples import Surveyed
from bdgcnn.analysis.stored import StoredStream
from bdgcnn.config import Config, validate
from bdgcnn.config.channels import UNCLAIMED_NAME
from bdgcnn.data.shifts import Shifts
from bdgcnn.data.splits import CALIBRATION, VALIDATION
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.finding import find_sources, given_sources
from bdgcnn.io.fit_tree import Knot
from bdgcnn.io.ntuple import PARQUET_SUFFIX, SUFFIX
from bdgcnn.io.sources import Files, Source
from bdgcnn.model import Run
from bdgcnn.model.scoring import Scorer
from bdgcnn.progress import log
from bdgcnn.stats.templates import FEWEST_SIMULATED_EVENTS_IN_A_BIN

MOST_RANGES = 30
MOST_CONSTRAINING_OBSERVERS = 3


def fit_config(config: Config, by: str | None, edges: Sequence[float], constrain: Sequence[str]) -> Config:
    """`config` with the fit's observers alone: that of `--by` with its `edges`, then those to `constrain`."""
    constrain = [constrain] if isinstance(constrain, str) else list(constrain)
    if (by is None) != (not edges):
        raise InputError("--by and --edges go together, as in --by mass --edges 0 0.5 1 2.")
    rises = (np.diff(np.array(edges, np.float64).clip(-3e38, 3e38).astype(np.float32)) > 0).all()
    if edges and not (2 <= len(edges) <= MOST_RANGES + 1 and rises and np.abs(edges).max() < 3e38):
        raise InputError(f"--edges must be 2 to {MOST_RANGES + 1} finite numbers that rise.")
    if len(constrain) > MOST_CONSTRAINING_OBSERVERS:
        raise InputError(
            f"--constrain takes up to {MOST_CONSTRAINING_OBSERVERS} observers: each doubles the bins."
        )
    observers = [*([] if by is None else [by]), *constrain]
    if len(set(observers)) < len(observers):
        raise InputError("--by and --constrain must name each observer once. A spectrum's yields are free.")
    raw = config.without_sets.model_dump(mode="json")
    return validate(raw | {"data": raw["data"] | {"observers": observers}}, "--by or --constrain")


@dataclass(frozen=True)
class FitInputs:
    """Makes the checked streams for a fit with a `run` and its `scorer`."""

    run: Run
    scorer: Scorer

    def _sources(self, files: Files) -> list[Source]:
        plain = given_sources(files)
        if any(source.location.endswith(PARQUET_SUFFIX) for source in plain):
            raise InputError(
                f"A {PARQUET_SUFFIX} file holds too little for a fit. Give the file that it was made of."
            )
        return (
            plain
            if any(own.location.endswith(SUFFIX) for own in plain)
            else given_sources(files, self.scorer.config.data)
        )

    def _stream(
        self, sources: Sequence[Source], labelled: bool, shifts: Shifts
    ) -> EventStream | StoredStream:
        run, config = self.run, self.scorer.config
        # With folds, no event is scored by networks that it trained or stopped.
        first_split = VALIDATION if config.training.folds > 1 else CALIBRATION
        # If the run's files are the data, its unclaimed rows must be thinned like the others.
        thins_unclaimed = not labelled and bool(run.provenance.tally.unclaimed)
        needs_dropped_rows = thins_unclaimed or bool(shifts) or not config.data.has_cut(run.config.data.cut)
        are_ntuples = {source.location.endswith(SUFFIX) for source in sources}
        if len(are_ntuples) > 1:
            raise InputError(
                f"Some of these files end in {SUFFIX}, and some do not. Give ntuples, or their inputs."
            )
        if are_ntuples == {False}:
            options = {"labelled": labelled, "weighted": True, "keeps_unclaimed": labelled, "shifts": shifts}
            return run.stream(
                sources, config, first_split=first_split, needs_dropped_rows=needs_dropped_rows, **options
            )
        if needs_dropped_rows and not all(sample.has_dropped_rows for sample in run.provenance.seen):
            raise InputError(
                f"{run.folder} did not record the events that it dropped. Give the ntuples' inputs."
            )
        return StoredStream(sources, run, self.scorer, labelled, first_split, shifts)

    def data(self, files: Files) -> EventStream | StoredStream:
        """The stream of the data's `files`. Recorded data lack a generator's weight, and count once each."""
        spec = self.scorer.config.data
        stream = self._stream(self._sources(files), labelled=False, shifts={})
        for file in stream.files:
            if lacking := [text for text in spec.observers if text in file.lacking]:
                raise InputError(
                    f"{file.source} lacks a branch of {lacking[0]!r}. The fit's observers must be measured "
                    "ones."
                )
        by_weight = {file.weight: file.source for file in stream.files}
        if len(by_weight) > 1:
            raise InputError(
                f"{by_weight[spec.weight]} has the branches of data.weight, but {by_weight[None]} does "
                "not. Fit them apart, or add --set data.weight=null."
            )
        if spec.weight and None in by_weight:
            log.info("The data lack data.weight and count once each.")
        elif spec.weight:
            log.info("The data are weighted by %s.", spec.weight)
        return stream

    def simulation(self, files: Files | None) -> EventStream | StoredStream:
        """The stream of the labelled `files` or, with None, of the run's own."""
        config = self.scorer.config
        try:
            sources = [] if files is None else self._sources(files)
            if not any(source.location.endswith(SUFFIX) for source in sources):
                sources = self.run.labelled_sources(files, config)
        except InputError as error:
            raise InputError(
                f"The fit needs labelled files for its templates; --simulation names them. {error}"
            ) from None
        return self._stream(sources, labelled=True, shifts=config.systematics)

    def other_simulations(self) -> dict[Knot, EventStream | StoredStream]:
        """The streams of the files that systematics name."""
        streams = {}
        for name, shift in self.scorer.config.systematics.items():
            for knot in shift.knots if shift.files else ():
                streams[name, knot] = self._stream(
                    find_sources(shift.files_at(knot), self.scorer.config.data), labelled=True, shifts={}
                )
        return streams


def fitted_channels(simulated: Surveyed, free: np.ndarray) -> np.ndarray:
    """The `free` channels, less the unclaimed if `simulated` has none. Each must fill a template."""
    names = [*simulated.stream.config.channels]
    tally = simulated.findings.tally
    if tally.unclaimed:
        if UNCLAIMED_NAME in names:
            raise InputError(
                f"A channel is called {UNCLAIMED_NAME}, which is the fit's name for the labels that no "
                f"channel claims: {tally.unclaimed_labels}. Drop those with data.cut, or rename the channel."
            )
        names.append(UNCLAIMED_NAME)
    fitted = free[free < len(names)]
    for channel in fitted:
        count = simulated.chosen.effective_counts[channel]
        if count < FEWEST_SIMULATED_EVENTS_IN_A_BIN:
            raise InputError(
                f"The simulation has {count:.0f} effective events of {names[channel]} that the network has "
                f"not learned, and a template needs {FEWEST_SIMULATED_EVENTS_IN_A_BIN}. Give more with "
                f"--simulation or, if the data have none, add --without {names[channel]}."
            )
    if len(names) - 1 in fitted and tally.unclaimed:
        log.info("The template %s is of the labels %s.", UNCLAIMED_NAME, tally.unclaimed_labels)
    return fitted
