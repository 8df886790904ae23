"""Scoring the simulation and the data into what the fit takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bdgcnn.data.sample import Tally
from bdgcnn.data.sources import Source
from bdgcnn.data.splits import CHANCE_OVERLAP, among
from bdgcnn.data.streams import read_chunks
from bdgcnn.run.copies import knowing_copies
from bdgcnn.run.scoring import Scored, Scorer
from bdgcnn.stats.templates import TIERS, Counts, Simulation, cells


def cells_of(scored: Scored) -> np.ndarray:
    """Without priors: a bin need only mean the same in the data and in the simulation."""
    return cells(scored.at_training_mix, scored.ood_pvalues if scored.scorer.run.reference else None)


def fates_of(channels: np.ndarray, weights: np.ndarray, is_scored: np.ndarray, channel_count: int) -> Counts:
    """[lost or scored, channels]. A row that the cut drops may have no channel, or no finite weight."""
    known = (channels >= 0) & np.isfinite(weights)
    counts = Counts.of((is_scored * channel_count + channels)[known], weights[known], 2 * channel_count)
    return Counts(counts.sums.reshape(2, -1), counts.squares.reshape(2, -1))


@dataclass(frozen=True)
class Simulated:
    """`identities` are the sorted content hashes of the events in the templates."""

    simulation: Simulation
    identities: np.ndarray
    tally: Tally
    warnings: list[str]


def read_simulation(scorer: Scorer, sources: Sequence[Source]) -> Simulated:
    """Templates come from events that the network has not learned. Efficiencies do not depend on it."""
    ranges, run = scorer.run.inputs.range_check(sources), knowing_copies(scorer.run, sources, scorer.config)
    tally, fates = Tally(), Counts(*np.zeros((2, 2, len(run.channels))))
    parts = [
        (
            np.zeros((1 + scorer.draws, 0), np.int16),
            np.zeros(0, np.int32),
            np.zeros(0),
            np.zeros(0, np.uint64),
        )
    ]
    for chunk in read_chunks(sources, scorer.config, "simulation", labelled=True):
        sample = chunk.sample
        tally.add(chunk.tally)
        ranges.add(sample)
        fates += fates_of(sample.rows["channel"], sample.rows["weight"], sample.is_scored, len(run.channels))
        for scored in scorer.score(
            sample, np.flatnonzero(sample.is_usable & ~run.has_learned_from(chunk, scorer.config))
        ):
            channels, weights, hashes = (
                scored.batch.rows[key].copy() for key in ("channel", "weight", "content_hash")
            )
            parts.append((cells_of(scored), channels, weights, hashes))
    found, channels, weights, hashes = (np.concatenate(part, axis=-1) for part in zip(*parts, strict=True))
    warnings = ranges.warnings()
    if tally.unclaimed:
        warnings.append(
            f"The simulation has {tally.unclaimed.total():,} events that no channel claims. If the data have "
            "such events too, they are counted as the channels that they resemble."
        )
    return Simulated(Simulation(found, channels, weights, fates), np.unique(hashes), tally, warnings)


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
        shared += int(among(simulated.identities, sample.rows["content_hash"][chosen]).sum())
        for scored in scorer.score(sample, chosen):
            counts += Counts.of(cells_of(scored), scored.batch.rows["weight"], cell_count)
    warnings = ranges.warnings()
    if learned:
        warnings.append(f"{learned:,} events of the data are left out, since the run was fitted on them.")
    if shared > CHANCE_OVERLAP * events:
        warnings.append(
            f"{shared:,} events are both in the data and in the templates. The errors and the goodness of "
            "fit take the two for independent, so this fit is no test of anything."
        )
    return Observed(counts, events, tally, warnings)
