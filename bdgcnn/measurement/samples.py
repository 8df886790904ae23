"""Scoring the simulation and the data into what the fit takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bdgcnn.data.sample import Sample, Tally
from bdgcnn.data.sources import Source
from bdgcnn.data.splits import among
from bdgcnn.data.streams import read_chunks
from bdgcnn.run.scoring import Scored, Scorer
from bdgcnn.stats.templates import TIERS, Counts, Simulation, cells


def cells_of(scored: Scored) -> np.ndarray:
    """The priors are left out of it: a bin need only mean the same in the data and in the simulation."""
    return cells(scored.at_training_mix, scored.ood_pvalues if scored.scorer.run.reference else None)


class SimulationBuilder:
    def __init__(self, scorer: Scorer) -> None:
        self._count = len(scorer.run.channels)
        self._parts = [(np.zeros((1 + scorer.draws, 0), np.int16), np.zeros(0, np.int32), np.zeros(0))]
        self._fates = Counts(*np.zeros((2, 2 * self._count)))

    def count_fates(self, sample: Sample) -> None:
        """An event that the cut drops may have a weight that is not finite, and then does not count."""
        rows = sample.rows
        chosen = (rows["channel"] >= 0) & np.isfinite(rows["weight"])
        bins = (sample.is_scored * self._count + rows["channel"])[chosen]
        self._fates += Counts.of(bins, rows["weight"][chosen], 2 * self._count)

    def add(self, scored: Scored) -> None:
        rows = scored.batch.rows
        self._parts.append((cells_of(scored), rows["channel"].copy(), rows["weight"].copy()))

    def simulation(self) -> Simulation:
        cells, channels, weights = (np.concatenate(part, axis=-1) for part in zip(*self._parts, strict=True))
        fates = Counts(self._fates.sums.reshape(2, -1), self._fates.squares.reshape(2, -1))
        return Simulation(cells, channels, weights, fates)


@dataclass(frozen=True)
class Simulated:
    """`identities` are sorted, and stand for the events in the templates."""

    simulation: Simulation
    identities: np.ndarray
    tally: Tally
    warnings: list[str]


def read_simulation(scorer: Scorer, sources: Sequence[Source]) -> Simulated:
    """Templates come from events that the network has not learned. Efficiencies do not depend on it."""
    builder, tally, identities = SimulationBuilder(scorer), Tally(), [np.zeros(0, np.uint64)]
    ranges = scorer.run.inputs.range_check(sources)
    for chunk in read_chunks(sources, scorer.config, "simulation", labelled=True):
        sample = chunk.sample
        tally.add(chunk.tally)
        ranges.add(sample)
        builder.count_fates(sample)
        chosen = np.flatnonzero(sample.is_usable & ~scorer.run.has_learned_from(chunk, scorer.config))
        identities.append(_identities(sample.rows[chosen]))
        for scored in scorer.score(sample, chosen):
            builder.add(scored)
    return Simulated(builder.simulation(), np.unique(np.concatenate(identities)), tally, ranges.warnings())


def _identities(rows: np.ndarray) -> np.ndarray:
    return rows["content_hash"] + rows["event_hash"]


@dataclass(frozen=True)
class Observed:
    """`counts` is [1 + draws, cells]."""

    counts: Counts
    events: int
    tally: Tally
    warnings: list[str]


def read_data(scorer: Scorer, sources: Sequence[Source], simulated: Simulated) -> Observed:
    """Events that the network has learned are left out: it is surer of them than the templates say."""
    run, cell_count = scorer.run, len(scorer.run.channels) * TIERS
    counts, tally = Counts(*np.zeros((2, 1 + scorer.draws, cell_count))), Tally()
    ranges, events, learned, shared = run.inputs.range_check(sources), 0, 0, 0
    for chunk in read_chunks(sources, scorer.config, "data", labelled=False, weighted=True):
        sample = chunk.sample
        tally.add(chunk.tally)
        ranges.add(sample)
        chosen = np.flatnonzero(sample.is_scored & ~run.has_learned_from(chunk, scorer.config))
        events, learned = events + len(chosen), learned + int(sample.is_scored.sum()) - len(chosen)
        shared += int(among(simulated.identities, _identities(sample.rows[chosen])).sum())
        for scored in scorer.score(sample, chosen):
            counts += Counts.of(cells_of(scored), scored.batch.rows["weight"], cell_count)
    warnings = ranges.warnings()
    if learned:
        warnings.append(f"{learned:,} events of the data are left out, since the run was fitted on them.")
    if shared:
        warnings.append(
            f"{shared:,} events are both in the data and in the templates. The errors and the goodness of "
            "fit take the two for independent, so this fit is no test of anything."
        )
    return Observed(counts, events, tally, warnings)
