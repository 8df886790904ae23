"""One run's results on the same events, as stored and under each shift."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdgcnn.data.sample import Sample
from bdgcnn.data.shifts import Shifted
from bdgcnn.data.streams import read_chunks
from bdgcnn.errors import InputError
from bdgcnn.evaluation import HeldOut
from bdgcnn.measurement.samples import SimulationBuilder
from bdgcnn.report.metrics import estimates
from bdgcnn.run.scoring import Scorer
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.performance import Scoreboard
from bdgcnn.stats.templates import FEWEST_SIMULATED_EVENTS_IN_A_BIN, TIERS, Counts, Simulation


@dataclass(frozen=True)
class _Outcome:
    """`scored` has one flag for each of the study's events."""

    board: Scoreboard
    simulation: Simulation
    scored: np.ndarray


class ShiftStudy:
    """The stored events make the templates, and the same events, shifted, stand for the data.

    So a fit without a shift returns the truth exactly, and any change is the shift's doing.
    With priors, the events are weighted to that mix.
    """

    def __init__(self, scorer: Scorer, held_out: HeldOut) -> None:
        self.scorer, self.sources, self.names = scorer, held_out.sources, scorer.run.channels.names
        masks, rows = [np.zeros(0, bool)], []
        for chunk, wanted in held_out.chunks("reading"):
            own = chunk.sample.rows
            masks.append(wanted & (own["channel"] >= 0) & np.isfinite(own["weight"]))
            rows.append(
                (own["channel"][masks[-1]], own["weight"][masks[-1]], chunk.sample.is_scored[masks[-1]])
            )
        self._wanted = np.concatenate(masks)
        if not sum(weights[scored].sum() for _, weights, scored in rows) > 0:
            raise InputError(
                f"No event that {scorer.run.folder} was not fitted on is left. Name other files."
            )
        self._channels, self._weights, scored = (np.concatenate(part) for part in zip(*rows, strict=True))
        if scorer.mix is not None:
            self._weights = self._weights * self._factors(scored)[self._channels]
        self._nominal = self._score(None)

    def _factors(self, scored: np.ndarray) -> np.ndarray:
        assert self.scorer.mix is not None
        sums = np.bincount(self._channels[scored], self._weights[scored], len(self.names))
        for channel in np.flatnonzero((self.scorer.mix > 0) & ~(sums > 0)):
            raise InputError(
                f"--priors gives {self.names[channel]} a share, but these files have none of it."
            )
        return np.divide(self.scorer.mix, sums, out=np.zeros(len(sums)), where=sums > 0)

    def samples(self, shift: Shifted | None) -> Iterator[Sample]:
        """The study's events, with its channels and weights whatever the shift does to those."""
        at = taken = 0
        description = f"{shift.name} {shift.strength:g}" if shift else "as stored"
        for chunk in read_chunks(self.sources, self.scorer.config, description, labelled=True, shift=shift):
            sample = chunk.sample.take(np.flatnonzero(self._wanted[at : (at := at + len(chunk.sample))]))
            part = slice(taken, taken := taken + len(sample))
            sample.rows["channel"], sample.rows["weight"] = self._channels[part], self._weights[part]
            yield sample

    def _score(self, shift: Shifted | None) -> _Outcome:
        scorer, flags = self.scorer, []
        board, builder = (
            Scoreboard(scorer.conformal, scorer.alpha, scorer.draws, 0),
            SimulationBuilder(scorer),
        )
        for sample in self.samples(shift):
            builder.count_fates(sample)
            flags.append(sample.is_scored)
            for scored in scorer.score(sample, np.flatnonzero(sample.is_scored)):
                board.add(scored.predictions, scored.pvalues, scored.batch.rows)
                builder.add(scored)
        return _Outcome(board, builder.simulation(), np.concatenate(flags))

    def results(self, shifts: Iterable[Shifted]) -> list[dict[str, Any]]:
        return [{"strength": shift.strength, **self._describe(self._score(shift))} for shift in shifts]

    def nominal(self) -> dict[str, Any]:
        return self._describe(self._nominal)

    def _describe(self, outcome: _Outcome) -> dict[str, Any]:
        if not outcome.board.events["weight"].sum() > 0:
            return {"events": 0}
        result = outcome.board.performance(())
        channels = {
            name: {"coverage": own.coverage.value, "coverage_error": own.coverage.error}
            for name, own in zip(self.names, result.channels, strict=True)
        }
        for name, fitted in self._fractions(outcome):
            channels[name] |= fitted
        return {
            "events": result.events,
            **estimates(result),
            "ece": result.reliability.ece,
            "channels": channels,
        }

    def _fractions(self, outcome: _Outcome) -> Iterator[tuple[str, dict[str, float]]]:
        """Nothing, if the events are too few for a fit."""
        stored = self._nominal.simulation
        fitted = np.flatnonzero(stored.totals > 0)

        def fit_to(events: Simulation) -> FractionFit:
            return FractionFit(
                stored, Counts.of(events.cells, events.weights, len(self.names) * TIERS), fitted
            )

        nominal, shifted = fit_to(stored), fit_to(outcome.simulation)
        too_few = stored.effective_counts[fitted].min() < FEWEST_SIMULATED_EVENTS_IN_A_BIN
        if too_few or not nominal.can_tell_channels_apart:
            return
        # Only the events that change bins, or are lost or gained, make the shift uncertain.
        moves = np.zeros((len(self._weights), len(fitted)))
        for sign, own in ((1, outcome), (-1, self._nominal)):
            moves[own.scored] += sign * nominal.response.T[nominal.bin_of_cell[own.simulation.cells[0]]]
        errors = np.linalg.norm(moves * self._weights[:, None], axis=0)
        for channel, fraction, true, error in zip(
            fitted, shifted.fractions, nominal.fractions, errors, strict=True
        ):
            yield (
                self.names[channel],
                {"fraction": fraction, "fraction_shift": fraction - true, "fraction_shift_error": error},
            )
