"""One run's results on the same events, as stored and under each shift."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdgcnn.analysis.samples import check_other_weights, fates_of, with_unclaimed
from bdgcnn.config.channels import UNCLAIMED_NAME
from bdgcnn.data.repeats import first_copies, with_channel
from bdgcnn.data.sample import Sample
from bdgcnn.data.shifts import Shifted
from bdgcnn.data.splits import repeat_keys
from bdgcnn.data.streams import EventStream, Findings
from bdgcnn.errors import InputError
from bdgcnn.model.scoring import Scorer
from bdgcnn.reporting.metrics import estimates
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.performance import Scoreboard
from bdgcnn.stats.templates import FEWEST_SIMULATED_EVENTS_IN_A_BIN, Counts, Simulation
from bdgcnn.stats.weighted import factors_for_mix


@dataclass(frozen=True)
class StudyEvents:
    """The held-out rows of a `stream`, be they scored or not, since a shift can move one across the cut.

    Attributes:
        findings: what became of the stream's rows, as they are stored.
        names: the channels and, if there are enough of them for a template, the unclaimed.
        wanted: [all the stream's rows], true for those of the study. The other arrays have only those.
        channels, is_scored: each row's position in `names`, and whether it can be scored as it is stored.
        stored_weights: the event weights, with that of each repeat moved to its first copy.
        factors: [names], what scales those to the mix of `--priors`.
    """

    stream: EventStream
    findings: Findings
    names: tuple[str, ...]
    wanted: np.ndarray
    channels: np.ndarray
    is_scored: np.ndarray
    stored_weights: np.ndarray
    factors: np.ndarray

    @classmethod
    def of(cls, scorer: Scorer, stream: EventStream) -> "StudyEvents":
        """Read `stream` once, for a study of `scorer`. Raises InputError if its events cannot be studied."""
        names = scorer.model.channels.names
        findings = stream.new_findings()
        masks = []
        parts = []
        for events in stream.read("reading", findings):
            rows = events.sample.rows
            masks.append(events.held_out & np.isfinite(rows["weight"]))
            columns = (rows["channel"], rows["weight"], events.sample.is_scored, repeat_keys(rows))
            parts.append([column[masks[-1]] for column in columns])
        if not sum(stored[scored & (channels >= 0)].sum() for channels, stored, scored, _ in parts) > 0:
            raise InputError(f"No event that {scorer.name} was not fitted on is left. Name other files.")
        findings.refuse_heavy_events()
        wanted = np.concatenate(masks)
        channels, stored, scored, keys = (np.concatenate(column) for column in zip(*parts, strict=True))
        channels = with_unclaimed(channels, len(names))
        # Each repeat's event weight goes to its first copy.
        first = first_copies(with_channel(keys[scored], channels[scored]))
        stored[scored] = np.bincount(first, stored[scored], len(first))

        unclaimed = Counts.of(channels[scored], stored[scored], len(names) + 1).effective_counts[-1]
        if unclaimed >= FEWEST_SIMULATED_EVENTS_IN_A_BIN and UNCLAIMED_NAME not in names:
            names = (*names, UNCLAIMED_NAME)
        kept = channels < len(names)
        wanted[wanted] = kept
        channels, stored, scored = (column[kept] for column in (channels, stored, scored))
        factors = _factors_to_mix(scorer, stream, len(names), channels[scored], stored[scored])
        return cls(stream, findings, names, wanted, channels, scored, stored, factors)

    def samples(self, shift: Shifted | None) -> Iterator[Sample]:
        """The study's rows under `shift`. Only a shift of the weights changes their event weights."""
        read = taken = 0
        for events in self.stream.read(f"{shift.name} {shift.strength:g}" if shift else "as stored"):
            wanted = np.flatnonzero(self.wanted[read : read + len(events.sample)])
            sample = events.under([shift] if shift else []).take(wanted)
            own = slice(taken, taken + len(sample))
            sample.rows["channel"] = self.channels[own]
            if shift and shift.shift.weight:
                sample.rows["weight"] *= self.factors[self.channels[own]]
            else:
                sample.rows["weight"] = self.event_weights[own]
            read += len(events.sample)
            taken += len(sample)
            yield sample

    @property
    def event_weights(self) -> np.ndarray:
        """The `stored_weights`, scaled to the mix of `--priors`."""
        return self.stored_weights * self.factors[self.channels]


def _factors_to_mix(
    scorer: Scorer, stream: EventStream, count: int, channels: np.ndarray, event_weights: np.ndarray
) -> np.ndarray:
    """[count]: what gives the scored events the mix of `--priors`, as it is after the stream's cut."""
    if scorer.mix is None:
        return np.ones(count)
    kept = np.nan_to_num(stream.shares_kept_by_cut(scorer.model.config.data.cut), nan=1.0)
    mix = scorer.mix * kept[:-1]
    if count > len(mix):
        sums = np.bincount(channels, event_weights, count)
        as_stored = mix.sum() * sums[-1] / sums[:-1].sum()
        unclaimed = as_stored if scorer.assumed.unclaimed is None else scorer.assumed.unclaimed * kept[-1]
        mix = np.append(mix, unclaimed)
    factors = factors_for_mix(mix, channels, event_weights)
    absent = np.flatnonzero((mix > 0) & (factors == 0))
    if len(absent):
        name = scorer.model.channels.names[absent[0]]
        raise InputError(f"--priors gives {name} a share, but these files have none of it.")
    return factors


@dataclass(frozen=True)
class _Outcome:
    """`cells` has a column for each event that is `scored`. The other arrays have all the events."""

    board: Scoreboard
    cells: np.ndarray
    scored: np.ndarray
    channels: np.ndarray
    weights: np.ndarray


class ShiftStudy:
    """Scores the `events` with `scorer` under shifts, and fits the channels' fractions to them.

    The stored events make the templates, and the same events, shifted, stand for the data. So any change from
    the fit to the stored events is the shift's doing. With `--priors`, the events are weighted to that mix,
    except in the templates. `free` are the positions of the channels that may be fitted.
    """

    def __init__(self, scorer: Scorer, events: StudyEvents, free: np.ndarray) -> None:
        self._scorer = scorer
        self._events = events
        self._nominal = self._score(events.samples(None))
        count = len(events.names)
        self._templates = Simulation(
            self._nominal.cells,
            events.channels[events.is_scored],
            events.stored_weights[events.is_scored],
            fates_of(events.channels, events.stored_weights, events.is_scored, count),
            has_unclaimed=count > len(scorer.model.channels),
        )
        free = free[free < count]
        self._fitted = free[self._templates.totals[free] > 0]
        self._why_no_fit = self._fit_obstacle()

    def _fit_obstacle(self) -> str:
        counts = self._templates.effective_counts
        for channel in self._fitted:
            if counts[channel] < FEWEST_SIMULATED_EVENTS_IN_A_BIN:
                return f"{self._events.names[channel]} has only {counts[channel]:.0f} effective events"
        if len(self._fitted) < 2 or not self._fit_to(self._nominal).can_tell_channels_apart:
            return "these events do not tell two or more channels apart"
        return ""

    @property
    def warnings(self) -> list[str]:
        """Why no fractions are fitted, or which channels the fits leave out."""
        if self._why_no_fit:
            return [f"No fractions are fitted, since {self._why_no_fit}. Give more files, or use --without."]
        totals = zip(self._events.names, self._templates.totals, strict=True)
        if absent := [name for name, total in totals if not total > 0]:
            return [f"The fits leave out {', '.join(absent)}, of which these files have no events."]
        return []

    def _score(self, samples: Iterable[Sample]) -> _Outcome:
        board = self._scorer.scoreboard()
        parts = []
        cells = [np.zeros((1, 0), np.int16)]
        for sample in samples:
            parts.append((sample.is_scored, sample.rows["channel"].copy(), sample.rows["weight"].copy()))
            for scored in self._scorer.score(sample, np.flatnonzero(sample.is_scored)):
                scored.add_to(board, scored.batch.rows["channel"] < len(self._scorer.model.channels))
                cells.append(scored.cells[:1])
        return _Outcome(board, np.concatenate(cells, axis=1), *map(np.concatenate, zip(*parts, strict=True)))

    def results(self, shift: Shifted | None, other: StudyEvents | None = None) -> dict[str, Any]:
        """The figures for stress.json under that `shift` or, without one, of the events as stored.

        If the shift names other files, `other` has their events.
        """
        outcome = self._nominal
        if shift:
            outcome = self._score(other.samples(None) if other else self._events.samples(shift))
            if shift.shift.weight:
                check_other_weights(shift.name, outcome.weights, self._nominal.weights)
        if not outcome.board.events["weight"].sum() > 0:
            return {"events": 0}
        result = outcome.board.performance(())
        channels = {
            name: {"coverage": own.coverage.value, "coverage_error": own.coverage.error}
            for name, own in zip(self._scorer.model.channels.names, result.channels, strict=True)
        }
        if not self._why_no_fit:
            for name, fitted in self._fractions(outcome, is_paired=other is None):
                channels[name] = channels.get(name, {}) | fitted
        return {
            "events": result.events,
            "repeated_events": result.repeated,
            **estimates(result),
            "ece": result.reliability.ece,
            "channels": channels,
        }

    def _as_data(self, outcome: _Outcome) -> np.ndarray:
        """[events]: its weights, scaled so that each channel has the unshifted total before the cut."""
        count = len(self._scorer.model.channels) + 1
        wanted = np.bincount(self._nominal.channels, self._nominal.weights, count)
        return outcome.weights * factors_for_mix(wanted, outcome.channels, outcome.weights)[outcome.channels]

    def _fit_to(self, outcome: _Outcome) -> FractionFit:
        data = Counts.of(outcome.cells, self._as_data(outcome)[outcome.scored], self._templates.grid.size)
        return FractionFit(self._templates, data, self._fitted)

    def _fractions(self, outcome: _Outcome, is_paired: bool) -> Iterator[tuple[str, dict[str, float]]]:
        if not np.isin(self._fitted, outcome.channels).all():
            return  # another simulation that lacks a channel has other fractions to begin with
        nominal, shifted = self._fit_to(self._nominal), self._fit_to(outcome)

        def moves(own: _Outcome) -> np.ndarray:
            """[events, channels]: how far each event moves the fractions, beyond its channel's average."""
            by_event = np.zeros((len(own.scored), len(self._fitted)))
            by_event[own.scored] = nominal.response.T[nominal.binning.bin_of_cell[own.cells[0]]]
            weights = self._as_data(own)
            for channel in np.unique(own.channels[weights != 0]):
                inside = own.channels == channel
                by_event[inside] -= np.average(by_event[inside], axis=0, weights=weights[inside])
            return by_event * weights[:, None]

        # Of the same events, only those that change bins, or are lost or gained, make the change uncertain.
        after, before = moves(outcome), moves(self._nominal)
        errors = np.linalg.norm(after - before if is_paired else np.concatenate([after, before]), axis=0)
        for at, channel in enumerate(self._fitted):
            figures = {
                "fraction": shifted.fractions.values[at],
                "fraction_shift": shifted.fractions.values[at] - nominal.fractions.values[at],
                "fraction_shift_error": errors[at],
            }
            yield self._events.names[channel], figures
