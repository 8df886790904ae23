"""Scoring events with a model: probabilities, conformal p-values, and how unusual each event is."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.config.mix import ChannelMix
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.cores import granted_cores
from bdgcnn.data.sample import Sample
from bdgcnn.data.streams import EventStream, Findings
from bdgcnn.errors import InputError
from bdgcnn.model.devices import SCORING_PRECISION, describe_device
from bdgcnn.model.members import draw_places
from bdgcnn.model.model import Draws, Model
from bdgcnn.model.targets import TargetValues, target_values
from bdgcnn.progress import log
from bdgcnn.stats.conformal import Conformal
from bdgcnn.stats.performance import Scoreboard
from bdgcnn.stats.predictions import Predictions
from bdgcnn.stats.ranks import Ranks
from bdgcnn.stats.regression import Intervals, Regressed
from bdgcnn.stats.resolution import RECORD
from bdgcnn.stats.templates import cells
from bdgcnn.version import __version__

EVERY_ROW = slice(None)


def checked_draws(model: Model, draws: int | None) -> int:
    """The number of `draws` that `--draws` gives, once it is in range; by default that of `model`."""
    if draws is None:
        return model.config.posterior.draws
    if draws not in range(1, MAX_DRAWS + 1):
        raise InputError(f"--draws must be a whole number from 1 to {MAX_DRAWS}, not {draws!r}.")
    return int(draws)


class Scorer:
    """A model with a command's options. `Run.scorer` makes one.

    Args:
        model: gives the networks and the calibration events.
        name: what messages call the model.
        config: the model's after `--set`. It says how the rows are read, and how to calibrate.
        draws: how many networks to draw; None means the config's number.
        alpha: the share of events whose set may miss the true channel; None means the config's.
        assumed: the mix of channels that `--priors` gives; None means the training's.
        passing: a flag for each calibration event that passes the config's cut. With None there are no sets.
        warnings: any that the caller has already.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        config: Config,
        draws: int | None,
        alpha: float | None,
        assumed: ChannelMix | None,
        passing: np.ndarray | None,
        warnings: Sequence[str],
    ) -> None:
        self.model = model
        self.name = name
        self.config = config
        self.draws = checked_draws(model, draws)
        self.alpha = config.conformal.alpha if alpha is None else alpha
        if not 0 < self.alpha < 1:
            raise InputError(f"--alpha must lie between 0 and 1, not {alpha}. For 95% sets it is 0.05.")
        self.assumed = assumed or ChannelMix(model.class_priors, "training")
        #: The assumed mix as an array, and its ratio to the training's. Without `--priors`, both are None.
        self.mix = np.array([*assumed.shares.values()]) if assumed else None
        self.factors = None if self.mix is None else self.mix / [*model.class_priors.values()]
        self.networks = Draws(model.members, self.draws)
        config.ood.check_can_vary(self.networks.distinct)
        self.has_sets = passing is not None
        self._passing = np.ones(len(model.calibration.channels), bool) if passing is None else passing
        self._has_scored = False
        observer = model.config.binning_observer(model.calibration.observers, config.conformal)
        self.conformal = Conformal(
            model.calibration,
            config.conformal,
            self.draws,
            observer,
            self.mix,
            self.factors,
            self._passing,
            model.channels.names,
        )
        known, kept = model.calibration, self._passing
        self.intervals = None
        if known.targets is not None and known.target_means is not None and known.target_widths is not None:
            regressed = Regressed(
                known.target_means[:, kept], known.target_widths[:, kept], model.inputs.periods
            )
            self.intervals = Intervals(
                regressed, known.targets[kept], known.weights_for(self.mix)[kept], self.draws
            )
        self.warnings = list(warnings)
        if self.has_sets:
            self.warnings += self._warnings_about_sets()
        self.warnings += self._warnings()
        for warning in self.warnings:
            log.warning("%s", warning)

    def _warnings_about_sets(self) -> Iterator[str]:
        names = self.model.channels.names
        spec = self.config.conformal
        edges = [-math.inf, *spec.edges, math.inf]
        for name, reach in zip(
            self.config.targets, self.intervals.reaches(self.alpha) if self.intervals else (), strict=True
        ):
            if np.isinf(reach):
                yield f"The intervals of {name} are infinite: too few calibration events have it."
        for index, channel in np.argwhere(self.conformal.never_ruled_out(self.alpha)):
            alpha = self.conformal.alphas(self.alpha)[channel]
            in_bin = f" for {edges[index]:g} <= {spec.observer} < {edges[index + 1]:g}"
            yield (
                f"The channel {names[channel]} is in every set{in_bin if spec.observer else ''}: it has "
                f"{self.conformal.groups[index][channel].count:.3g} effective calibration events, and "
                f"alpha = {alpha:g} needs {math.ceil(1 / alpha - 1)}."
            )
        unseen = ~np.isin(np.arange(len(names)), self.model.calibration.channels[self._passing])
        for channel in np.flatnonzero(unseen & (self.mix is None or self.mix > 0)):
            yield f"With no calibration events, {names[channel]} counts as unknown in bdgcnn_ood_pvalue."

    def _warnings(self) -> Iterator[str]:
        if unused := len(self.model.members) - len(self.networks.parts):
            yield (
                f"With {self.draws} draw(s), {unused} of the run's {len(self.model.members)} members go "
                "unused, so the spread over draws is too small. Raise --draws."
            )
        if absent := [name for name, share in self.assumed.shares.items() if not share]:
            yield f"The priors rule out {', '.join(absent)}: every event gets probability 0 for that."

    @property
    def reading(self) -> Config:
        """How to read the files. Without sets, they need not have the observer that sets are binned in."""
        return self.config if self.has_sets else self.config.without_sets

    @property
    def facts(self) -> dict[str, Any]:
        """What every output records of how its events were scored."""
        return {
            "draws": self.draws,
            "device": describe_device(self.model.device),
            "precision": SCORING_PRECISION,
            "model_hash": self.model.hash,
            "package_version": __version__,
        }

    def scoreboard(self, observers: int = 0) -> Scoreboard:
        """An empty scoreboard for these predictions, binned in the first `observers` observers."""
        return Scoreboard(
            self.conformal, self.alpha, self.draws, observers, self.has_sets, len(self.config.targets)
        )

    def score_all(self, stream: EventStream, description: str, findings: Findings) -> Iterator["Scored"]:
        """Score the chosen rows of `stream` in order, batch by batch.

        `description` labels the progress bar, and `findings` collects what the reading notices.
        """
        for events in stream.read(description, findings):
            yield from self.score(events.sample, events.chosen)

    def score(self, sample: Sample, chosen: np.ndarray) -> Iterator["Scored"]:
        """Score the rows of `sample` at the positions `chosen` in order, batch by batch."""
        if not self._has_scored:
            device = describe_device(self.model.device)
            log.info("Scoring on %s with %d core(s), in %s", device, granted_cores(), SCORING_PRECISION)
            self._has_scored = True
        for outputs, predictions in self.model.predict(sample, chosen, self.networks):
            yield Scored(
                self,
                outputs.batch,
                outputs.positions,
                predictions,
                outputs.regressed.scaled(np.array(self.model.width_factors)),
                outputs.embeddings,
            )

    def nothing(self, sample: Sample) -> "Scored":
        """A batch with none of the rows of `sample`, from which each result's type and shape can be read."""
        known = self.model.reference.embeddings if self.model.reference else {}
        embeddings = {
            index: torch.zeros(0, own.shape[1], dtype=torch.float64, device=self.model.members[index].device)
            for index, own in known.items()
        }
        draws = np.zeros((self.draws, 0, len(self.model.channels)), np.float32)
        none = np.zeros(0, int)
        return Scored(
            self,
            sample.take(none),
            none,
            Predictions(draws),
            Regressed(*np.zeros((2, self.draws, 0, len(self.config.targets)), np.float32)),
            embeddings,
        )

    @cached_property
    def calibrated_members(self) -> list[int]:
        """The positions of the members that have a draw both here and in the calibration."""
        return list(draw_places(self.model.of_one_fold, self.conformal.draws))

    def ood_scores(self, predictions: Predictions, distances: np.ndarray) -> np.ndarray:
        """How unusual ("out of distribution") each event is, [events], by the measure `ood.score`.

        Args:
            predictions: at the training's mix. Only the draws that the calibration has too are used.
            distances: [calibrated members, events], from the reference events.
        """
        assert self.model.usual
        as_calibrated = predictions.first(self.conformal.draws)
        return self.model.usual.scores(self.config.ood.score, as_calibrated, distances)

    def _ood_ranks(self, passing: np.ndarray | slice, mix: np.ndarray | None) -> Ranks:
        """Of minus the score, among the calibration events `passing`, weighted to that mix."""
        known = self.model.calibration
        scores = self.ood_scores(Predictions(known.probabilities), known.distances[self.calibrated_members])
        return Ranks(-scores[passing], known.weights_for(mix)[passing])

    @cached_property
    def ood_ranks(self) -> Ranks:
        """What turns minus an `ood_scores` value into a p-value, under this cut and the assumed mix."""
        return self._ood_ranks(self._passing, self.mix)

    @cached_property
    def ood_ranks_as_trained(self) -> Ranks:
        """The same as `ood_ranks`, under the run's own cut and mix."""
        return self._ood_ranks(EVERY_ROW, None)


@dataclass(frozen=True)
class Scored:
    """One scored batch. Each result is worked out when it is first asked for.

    Attributes:
        scorer: what scored it.
        batch, positions: its rows, and where they are in the sample that it was taken from.
        at_training_mix: the probabilities [draws, rows, channels], before `--priors` reweights them.
        regressed: the targets, with calibrated widths.
        embeddings: as `Outputs` has them.
    """

    scorer: Scorer
    batch: Sample
    positions: np.ndarray
    at_training_mix: Predictions
    regressed: Regressed
    embeddings: dict[int, Tensor]

    @cached_property
    def predictions(self) -> Predictions:
        """The probabilities under the assumed mix: p(c) × assumed(c) / training(c), normalised."""
        return self.at_training_mix.reweighted(self.scorer.factors)

    @property
    def _observer(self) -> np.ndarray | None:
        config = self.scorer.config
        return config.binning_observer(self.batch.rows["observers"], config.conformal)

    @cached_property
    def pvalues(self) -> np.ndarray:
        """The conformal p-value of each channel, [rows, channels]."""
        hashes = self.batch.rows["content_hash"]
        return self.scorer.conformal.pvalues(self.at_training_mix, hashes, self._observer)

    def add_to(self, board: Scoreboard, chosen: np.ndarray | slice = EVERY_ROW) -> None:
        """Record the `chosen` events on `board`. Each must be in a channel."""
        observer = None if self._observer is None else self._observer[chosen]
        predictions = Predictions(self.predictions.draws[:, chosen])
        records = np.zeros(self.regressed.mean.shape, RECORD)
        for at, target in enumerate(self.targets):
            records[:, at] = target.records
        board.add(predictions, self.pvalues[chosen], self.batch.rows[chosen], observer, records[chosen])

    @cached_property
    def targets(self) -> list[TargetValues]:
        """Each target, in its own units. It has an interval only if there are conformal sets."""
        scorer = self.scorer
        ends = (
            scorer.intervals.ends(self.regressed, scorer.alpha)
            if scorer.intervals and scorer.has_sets
            else ()
        )
        return target_values(scorer.model.inputs.target_scales, self.regressed, ends, self.batch.rows)

    @cached_property
    def ood_scores(self) -> np.ndarray:
        """How unusual each event is, [rows], in standard deviations above its predicted channel's mean."""
        reference = self.scorer.model.reference
        assert reference
        embeddings = {at: self.embeddings[at] for at in self.scorer.calibrated_members}
        distances = reference.distances(embeddings, self.batch.rows["fold"])
        return self.scorer.ood_scores(self.at_training_mix, distances)

    @property
    def ood_pvalues(self) -> np.ndarray:
        """The chance that an event of a known channel is at least as unusual, [rows]."""
        return self.scorer.ood_ranks.pvalues(-self.ood_scores)

    @property
    def cells(self) -> np.ndarray:
        """The cell of the fit of fractions that each event falls in: [1 + draws, rows], the mean's first.

        It ignores `--priors` and the cut: a bin need only mean the same in the data and in the simulation.
        """
        scorer = self.scorer
        pvalues = scorer.ood_ranks_as_trained.pvalues(-self.ood_scores) if scorer.model.reference else None
        return cells(self.at_training_mix, pvalues)
