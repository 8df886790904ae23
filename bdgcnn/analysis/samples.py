"""From the simulation and the data to what the fit of fractions takes.

Here a channel's position can be one past the run's last: that is the labels which no channel claims.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bdgcnn.analysis.stored import StoredEvents, StoredStream
from bdgcnn.config.channels import UNCLAIMED, UNCLAIMED_NAME
from bdgcnn.config.shifts import ShiftSection
from bdgcnn.data.repeats import Repeats
from bdgcnn.data.shifts import Shifts
from bdgcnn.data.splits import FEWEST_POINTS_OF_A_UNIQUE_CLOUD, among
from bdgcnn.data.streams import Events, EventStream, Findings
from bdgcnn.errors import InputError, suggestion
from bdgcnn.io.fit_tree import FitRows, Knot, Seen, knots_of
from bdgcnn.model.chunks import ScoredChunk
from bdgcnn.model.scoring import Scorer
from bdgcnn.stats.morphing import Variation
from bdgcnn.stats.regions import Regions
from bdgcnn.stats.templates import Counts, Placed, Simulation

# A shift's weights that add up to more than this times the nominal ones are probably bare factors.
LARGEST_WEIGHT_RATIO = 3
# A smaller share of the data in the templates hardly changes the errors.
LARGEST_QUIET_OVERLAP = 0.01


def with_unclaimed(channels: np.ndarray, channel_count: int) -> np.ndarray:
    """The positions `channels`, [rows], with `channel_count` for the rows that no channel claims."""
    return np.where(channels == UNCLAIMED, channel_count, channels)


def fates_of(channels: np.ndarray, event_weights: np.ndarray, is_scored: np.ndarray, count: int) -> Counts:
    """How much of each channel is lost and how much is scored: [2, channels], which gives efficiencies.

    Args:
        channels, event_weights, is_scored: [rows]. Rows with no finite event weight do not count.
        count: of the channels. Rows of this position or a later one do not count either.
    """
    known = (channels < count) & np.isfinite(event_weights)
    bins = np.where(is_scored, count + channels, channels)
    counts = Counts.of(bins[known], event_weights[known], 2 * count)
    return Counts(counts.sums.reshape(2, -1), counts.squares.reshape(2, -1))


def free_channels(names: Sequence[str], without: Sequence[str]) -> np.ndarray:
    """The positions of those `names`, and then the unclaimed, that `--without` does not hold at zero."""
    without = [without] if isinstance(without, str) else without
    known = [*names, UNCLAIMED_NAME]
    for name in without:
        if name not in known:
            hint = suggestion(name, known) or f" They are {', '.join(names)}."
            raise InputError(f"--without: {name!r} is not one of the run's channels.{hint}")
    if sum(name not in without for name in names) < 2:
        raise InputError("--without must leave two or more channels to fit.")
    return np.flatnonzero([name not in without for name in known])


@dataclass(frozen=True)
class Surveyed:
    """A `stream` that was read once without scoring, and found good enough for a fit.

    Attributes:
        findings: what became of its rows.
        chosen: the event weights of its chosen rows, [channels and then the unclaimed]. Data that have a
            label are counted by it too.
        repeats: its events that are stored again under another id.
        dropped_unclaimed: how many rows that no channel claims are not scored.
    """

    stream: EventStream | StoredStream
    findings: Findings
    chosen: Counts
    repeats: Repeats
    dropped_unclaimed: int

    @classmethod
    def of(cls, stream: EventStream | StoredStream, subject: str) -> "Surveyed":
        """Read `stream`, which messages call the `subject`: "data" or "simulation".

        Raises InputError for copies of events, and for a few events that outweigh the rest.
        """
        findings = stream.new_findings()
        repeats = Repeats(stream.sources)
        count = len(stream.config.channels)
        chosen = Counts(*np.zeros((2, count + 1)))
        dropped = 0
        for events in stream.read("checking", findings):
            rows = events.sample.rows
            is_scored = events.sample.is_scored
            repeats.add(rows[is_scored])
            channels = with_unclaimed(rows["channel"][events.chosen], count)
            chosen += Counts.of(channels, rows["weight"][events.chosen], count + 1)
            dropped += int((rows["channel"][~is_scored] == UNCLAIMED).sum())
        findings.log_tally(subject.capitalize())
        repeats.find()
        if complaint := repeats.complaint():
            raise InputError(
                f"In the {subject}, {complaint} They would shrink the errors. Give each event once; a job "
                "that was sent twice often leaves a second copy of its file."
            )
        findings.refuse_heavy_events()
        return cls(stream, findings, chosen, repeats, dropped)

    @property
    def warnings(self) -> list[str]:
        """What the user should know of odd inputs and of repeated events."""
        found = self.findings.input_warnings
        if isinstance(self.stream, StoredStream):
            found = [warning for file in self.stream.files for warning in file.metadata["input_warnings"]]
        if self.repeats.count:
            found.append(
                f"{self.repeats.count:,} events repeat another under a different id, as when two jobs had "
                "one random seed. The errors count each once."
            )
        return found

    def scored(
        self, scorer: Scorer, knots: Sequence[Knot], description: str
    ) -> Iterator[tuple[Events | StoredEvents, FitRows]]:
        """The stream's events, each repeat's event weight moved to its first copy, and their scores.

        Those are by `scorer`, as stored and at the `knots`. The progress bar shows `description`.
        """
        for events in self.stream.read(description):
            self.repeats.merge(events.sample.rows, np.flatnonzero(events.sample.is_scored))
            yield (
                events,
                events.fit
                if isinstance(events, StoredEvents)
                else ScoredChunk(scorer, events).fit_rows(knots),
            )


@dataclass(frozen=True)
class ScoredSimulation:
    """The simulated rows that the network has not learned, be they scored or not.

    Attributes:
        channels, content_hashes: [rows].
        fit: their scores. With systematics, those of single draws are not kept.
        fates: [lost or scored, channels], of all the rows, learned or not.
        has_unclaimed: whether some scored rows are in no channel.
    """

    channels: np.ndarray
    content_hashes: np.ndarray
    fit: FitRows
    fates: Counts
    has_unclaimed: bool

    @classmethod
    def of(cls, scorer: Scorer, simulated: Surveyed, systematics: Shifts) -> "ScoredSimulation":
        """Score the `simulated` events with `scorer`, as they are and under those `systematics`."""
        claimed = len(scorer.model.channels)
        has_unclaimed = bool(simulated.findings.tally.unclaimed)
        fates = Counts(*np.zeros((2, 2, claimed + has_unclaimed)))
        height = 1 if scorer.config.systematics else 1 + scorer.draws
        rows_of_chunks = []
        parts: dict[Knot | None, list[Seen]] = defaultdict(list)
        for events, fit in simulated.scored(scorer, knots_of(systematics), "simulation"):
            rows = events.sample.rows
            own = with_unclaimed(rows["channel"], claimed)
            # Efficiencies are from all the rows, so the held-out ones must not stand for the others here.
            weights = rows["weight"] / (events.restoring if simulated.stream.restores_weights else 1)
            fates += fates_of(own, weights, events.sample.is_scored, claimed + has_unclaimed)
            kept = events.held_out & np.isfinite(rows["weight"])
            rows_of_chunks.append((own[kept], rows["content_hash"][kept]))
            for knot, seen in fit.everything:
                weights = seen.weights if knot and systematics[knot[0]].weight else rows["weight"]
                parts[knot].append(Seen(seen.cells[:height], weights, seen.observers).take(kept))
        joined = {knot: Seen.joined(own) for knot, own in parts.items()}
        fit = FitRows(joined[None], {knot: seen for knot, seen in joined.items() if knot})
        channels, hashes = (np.concatenate(column) for column in zip(*rows_of_chunks, strict=True))
        return cls(channels, hashes, fit, fates, has_unclaimed)

    def regions(self, edges: Sequence[float]) -> Regions:
        """The fit's regions, for the `edges` of the first observer if there are any."""
        cells, weights, observers = self.fit.nominal
        shares = Placed(cells[0], self.channels, weights).shares
        predicted = self.fates.sums.shape[1] - self.has_unclaimed
        return Regions.fit(np.array(edges), cells[0], observers, shares, predicted)

    def simulation(self, regions: Regions) -> Simulation:
        """The scored rows, in the cells of those `regions`."""
        cells, weights, observers = self.fit.nominal
        kept = cells[0] >= 0
        columns = regions.refine(cells[:, kept], observers[kept]), self.channels[kept], weights[kept]
        return Simulation(*columns, self.fates, self.has_unclaimed, regions.grid.ranges, regions.grid.slices)

    def placed(self, regions: Regions, knot: Knot | None = None) -> Placed:
        """All the rows in the cells of those `regions`, at that `knot` or else as they are stored."""
        cells, weights, observers = self.fit.varied[knot] if knot else self.fit.nominal
        return Placed(regions.refine(cells[0], observers), self.channels, weights)


def variation_of(
    name: str,
    shift: ShiftSection,
    simulated: ScoredSimulation,
    others: Mapping[Knot, ScoredSimulation],
    regions: Regions,
) -> Variation:
    """The `simulated` events under the systematic `shift` of that `name`, in the cells of `regions`.

    `others` has the events of the systematics that are other files.
    """
    nominal = simulated.placed(regions)
    knots = {0: nominal}
    for knot in shift.knots:
        if shift.files:
            other = others[name, knot].placed(regions)
            # A channel that the other simulation lacks is as it was.
            lacking = ~np.isin(nominal.channels, other.channels)
            knots[knot] = Placed(
                *(np.append(theirs, own[lacking]) for theirs, own in zip(other, nominal, strict=True))
            )
        else:
            knots[knot] = simulated.placed(regions, (name, knot))
        if shift.weight:
            check_other_weights(name, knots[knot].weights, nominal.weights)
    return Variation(knots, is_paired=not shift.files, is_one_sided=shift.is_one_sided)


def check_other_weights(name: str, weights: np.ndarray, nominal: np.ndarray) -> None:
    """Raise InputError unless the `weights` of the shift `name` can stand in for the `nominal` ones."""
    if not np.isfinite(weights).all():
        raise InputError(f"{name}.weight is not finite for some events. Mend it, or drop them with data.cut.")
    ratio = weights.sum() / nominal.sum()
    if not 1 / LARGEST_WEIGHT_RATIO < ratio < LARGEST_WEIGHT_RATIO:
        raise InputError(
            f"{name}.weight adds up to {ratio:.3g} times data.weight, whose place it takes. If it is a "
            "factor, multiply it by data.weight. If it is meant so, scale it: its overall size does not "
            "matter."
        )


def score_data(
    scorer: Scorer, data: Surveyed, simulated: ScoredSimulation, regions: Regions
) -> tuple[Counts, list[str]]:
    """Score the `data` with `scorer`. Returns their counts, [1 + draws, cells of `regions`], and warnings.

    Events that the network has learned are left out: it is surer of them than the templates say. A warning
    tells if the data share events with those `simulated`.
    """
    height = len(simulated.fit.nominal.cells)
    counts = Counts(*np.zeros((2, height, regions.grid.size)))
    hashes = np.unique(simulated.content_hashes[simulated.fit.nominal.cells[0] >= 0])
    shared = surely_shared = 0
    for events, fit in data.scored(scorer, (), "data"):
        rows = events.sample.rows[events.chosen]
        is_shared = among(hashes, rows["content_hash"])
        shared += int(is_shared.sum())
        # A tiny cloud is in any two samples.
        surely_shared += int((is_shared & (rows["size"] >= FEWEST_POINTS_OF_A_UNIQUE_CLOUD)).sum())
        cells = regions.refine(
            fit.nominal.cells[:height, events.chosen], fit.nominal.observers[events.chosen]
        )
        counts += Counts.of(cells, rows["weight"], regions.grid.size)
    warnings = data.warnings
    if learned := data.findings.left_out:
        warnings.append(
            f"{learned:,} events of the data are left out, since the run was fitted on them. A run with "
            "training.folds would leave out none."
        )
    if surely_shared > LARGEST_QUIET_OVERLAP * data.findings.chosen:
        warnings.append(
            f"{shared:,} events are both in the data and in the templates. The errors and the goodness of "
            "fit take the two for independent, so this fit is no test of anything."
        )
    return counts, warnings
