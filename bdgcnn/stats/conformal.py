"""Conformal p-values: for each channel apart or for all together, and in bins of an observer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bdgcnn.config.schema import ConformalSection
from bdgcnn.data.repeats import with_channel
from bdgcnn.hashing import uniform
from bdgcnn.stats.predictions import Predictions
from bdgcnn.stats.ranks import Ranks, in_set, typical_weight
from bdgcnn.stats.weighted import effective_count, factors_for_mix

TIE_BREAK_SEED = 0xA95
#: Bootstrap replicas of the calibration sample. `SetNoise` counts them in one byte.
REPLICAS = 200


@dataclass(frozen=True)
class CalibrationEvents:
    """The calibration events, kept whole so that any score, bins and mix can be calibrated on them.

    Attributes:
        probabilities: [draws, events, channels]. Format 1 kept the true channel's alone; the rest are NaN.
        channels, weights, content_hashes: [events], the true channel, weight and content hash of each.
        observers: [events, observers], the values of `data.observers`.
        distances: [members, events], to the reference events in each member's embedding.
        targets, target_means, target_widths: the true [events, targets], and as `Regressed` has them. They
            are None in a run with no target.
    """

    probabilities: np.ndarray
    channels: np.ndarray
    weights: np.ndarray
    observers: np.ndarray
    content_hashes: np.ndarray
    distances: np.ndarray
    targets: np.ndarray | None = None
    target_means: np.ndarray | None = None
    target_widths: np.ndarray | None = None

    def weights_for(self, priors: np.ndarray | None) -> np.ndarray:
        """[events]: the weights that give these events the mix `priors[channels]`; their own, for None."""
        if priors is None:
            return self.weights
        return self.weights * factors_for_mix(priors, self.channels, self.weights)[self.channels]

    def keys(self) -> np.ndarray:
        """A hash for each event, which its repeats share, and the same event in another run."""
        # Format 1 kept no hashes, so there each position is an event.
        if not self.content_hashes.any():
            return np.arange(len(self.channels), dtype=np.uint64)
        return with_channel(self.content_hashes, self.channels)


def conformity(mean: np.ndarray, luck: np.ndarray, spec: ConformalSection) -> np.ndarray:
    """[events, channels]: how well each channel fits each event. Higher is better.

    - "probability": the channel's probability p (Sadinle, Lei and Wasserman 2019, arXiv:1609.00451).
    - "aps": −(the sum of the probabilities ranked above it + (1 − luck) · p) (Romano, Sesia and Candès 2020,
    arXiv:2006.02544).
    - "raps": that, less penalty · max(rank − free, 0), where the likeliest channel has rank 1 (Angelopoulos
    et al. 2021, arXiv:2009.14193).

    Args:
        mean: [events, channels], the probabilities averaged over draws.
        luck: [events], uniform in 0 to 1.
        spec: names the score, and has the penalty of "raps".
    """
    if spec.score == "probability":
        return mean
    order = np.argsort(-mean, axis=1, kind="stable")
    falling = np.take_along_axis(mean, order, axis=1).astype(np.float64)
    mass = np.cumsum(falling, axis=1) - luck[:, None] * falling
    if spec.score == "raps":
        mass += spec.raps.penalty * np.maximum(np.arange(mean.shape[1]) + 1 - spec.raps.free, 0)
    return -np.take_along_axis(mass, np.argsort(order, axis=1), axis=1)


class Conformal:
    """Turns predictions into p-values, by ranking their scores among those of the calibration events.

    The set of the channels with a p-value above α holds the true one with probability at least 1 − α. Ranking
    within each channel or bin makes that so in each (Vovk 2012, arXiv:1209.2673). Event weights enter as in
    Tibshirani et al. 2019, arXiv:1904.06019.

    Coverage needs calibration and new events to be scored alike, so both use the draws that both have.
    p-values by channel hold for any mix, so only marginal ones take notice of `priors`.

    Args:
        calibration: labelled events that the network has not learned from.
        spec: the score, the kind of coverage and the bins.
        draws: how many the predictions will have. They must assume the training mix.
        observer: [calibration events], each one's value of `spec.observer`.
        priors, factors: [channels], the mix of the new events, and its ratio to the training mix.
        passing: a mask of the calibration events to use, if not all. `priors` is the mix before that choice.
        names: the channels', for `spec.channel_alpha`. That takes the place of any `alpha` below.
    """

    def __init__(
        self,
        calibration: CalibrationEvents,
        spec: ConformalSection,
        draws: int,
        observer: np.ndarray | None = None,
        priors: np.ndarray | None = None,
        factors: np.ndarray | None = None,
        passing: np.ndarray | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self.spec = spec
        self._own_alphas = {
            at: spec.channel_alpha[name] for at, name in enumerate(names) if name in spec.channel_alpha
        }
        self.draws = min(draws, len(calibration.probabilities))
        self.is_marginal = spec.coverage == "marginal"
        self._factors = factors if self.is_marginal else None
        weights = calibration.weights_for(priors if self.is_marginal else None)
        channels = calibration.channels
        bins = self.bins(observer, len(weights))
        scores = self._scores(Predictions(calibration.probabilities), calibration.content_hashes)
        true = scores[np.arange(len(channels)), channels]
        if passing is None:
            passing = np.ones(len(channels), bool)
        true, channels, bins, weights = (part[passing] for part in (true, channels, bins, weights))
        self._keys = calibration.keys()[passing]
        self._weights = weights
        self._replica_cuts: dict[float, np.ndarray] = {}

        #: [bin][channel]. With an observer, the last bin is for NaN.
        self.groups: list[list[Ranks]] = []
        # [bin][channel]: which calibration events are ranked there, in the order of their scores.
        self._ranked: list[list[np.ndarray]] = []
        for index in range(len(spec.edges) + 2 if spec.observer else 1):
            self.groups.append([])
            self._ranked.append([])
            for channel in range(scores.shape[1]):
                own = channels == channel
                ruled_out = priors is not None and priors[channel] == 0
                # Marginal ranks say nothing of a channel with no calibration event, unless it is ruled out.
                if self.is_marginal and (own.any() or ruled_out):
                    ranked = np.flatnonzero(bins == index)
                    # Weighted conformal prediction: the new event weighs what one of this channel would.
                    ranks = Ranks(true[ranked], weights[ranked], typical_weight(weights[own]))
                else:
                    ranked = np.flatnonzero((bins == index) & own)
                    ranks = Ranks(true[ranked], weights[ranked])
                self.groups[index].append(ranks)
                self._ranked[index].append(ranked[ranks.order])
        #: [channels]: the effective number of calibration events that each is ranked among.
        self.counts: list[float] = np.sum([[own.count for own in row] for row in self.groups], 0).tolist()

    def bins(self, observer: np.ndarray | None, events: int) -> np.ndarray:
        """[events]: the position in `groups` of each of that many `events`, from its value in `observer`."""
        if not self.spec.observer:
            return np.zeros(events, int)
        assert observer is not None
        # The edges are rounded as the observer was, so that a value on an edge is in the bin above it.
        edges = np.array(self.spec.edges, np.float32)
        return np.where(np.isnan(observer), len(edges) + 1, np.searchsorted(edges, observer, side="right"))

    def _scores(self, predictions: Predictions, content_hashes: np.ndarray) -> np.ndarray:
        mean = predictions.first(self.draws).reweighted(self._factors).mean
        return conformity(mean, uniform(content_hashes, TIE_BREAK_SEED), self.spec)

    def pvalues(
        self, predictions: Predictions, content_hashes: np.ndarray, observer: np.ndarray | None = None
    ) -> np.ndarray:
        """[events, channels]: the share of the calibration events that fitted their channel no better.

        Args:
            predictions: at the training mix.
            content_hashes: [events]. They fix the random part of a score, so an event always gets the same.
            observer: [events], the values of `spec.observer`, if there is one.
        """
        scores = self._scores(predictions, content_hashes)
        bins = self.bins(observer, len(scores))
        pvalues = np.empty(scores.shape, np.float32)
        for index in np.unique(bins):
            inside = bins == index
            for channel, ranks in enumerate(self.groups[index]):
                pvalues[inside, channel] = ranks.pvalues(scores[inside, channel])
        return pvalues

    def alphas(self, alpha: float) -> np.ndarray:
        """[channels]: each one's error rate, which is `alpha` unless it has its own."""
        return np.array([self._own_alphas.get(channel, alpha) for channel in range(len(self.counts))])

    def sets(self, pvalues: np.ndarray, alpha: float) -> np.ndarray:
        """[events, channels]: whether each of `pvalues` puts its channel in the set, at that `alpha`."""
        return in_set(pvalues, self.alphas(alpha))

    def thresholds(self, alpha: float) -> np.ndarray:
        """[bins, channels]: the score from which a channel is in the set, at the error rate `alpha`."""
        return np.array([list(map(Ranks.threshold, row, self.alphas(alpha))) for row in self.groups])

    def probability_thresholds(self, alpha: float) -> list[float]:
        """[channels]: the probability from which each is in the set at `alpha`; NaN if no such cut exists."""
        if not self.spec.cuts_on_probability:
            return [math.nan] * len(self.counts)
        return self.thresholds(alpha)[0].clip(min=0).tolist()

    def never_ruled_out(self, alpha: float) -> np.ndarray:
        """[bins, channels]: whether too few calibration events keep a channel in every set at `alpha`.

        The bin for NaN is left out.
        """
        return np.isneginf(self.thresholds(alpha)[: len(self.spec.edges) + 1])

    def coverage_error(self, alpha: float, mix: np.ndarray) -> float:
        """How much the coverage of sets by channel varies from one calibration sample to another.

        A channel's is √(α(1 − α)/(n + 2)), for n effective calibration events with repeats counted once.

        Args:
            alpha: the sets' error rate, α.
            mix: [channels], the shares in which their coverages are averaged.
        """
        errors = np.sqrt(self.alphas(alpha) * (1 - self.alphas(alpha)) / (self._distinct_counts + 2))
        errors = np.where(self.never_ruled_out(alpha).all(axis=0), 0, errors)
        return float(np.linalg.norm(mix * errors))

    @cached_property
    def _distinct_counts(self) -> np.ndarray:
        """[channels]: as `counts`, once each event's repeats have been merged."""
        _, event = np.unique(self._keys, return_inverse=True)
        counts = [
            [effective_count(np.bincount(event[ranked], self._weights[ranked])) for ranked in row]
            for row in self._ranked
        ]
        return np.sum(counts, axis=0)

    def replica_cuts(self, alpha: float) -> np.ndarray:
        """[bins, channels, REPLICAS]: the cuts for which `pvalue >= cut` gives a replica's sets at `alpha`.

        A bootstrap replica multiplies each calibration event's weight by an exponential random number. That
        number follows from the event's content, so repeats move together, and so do runs that share the
        event.
        """
        if alpha not in self._replica_cuts:
            cuts = np.empty((len(self.groups), len(self.counts), REPLICAS), np.float32)
            alphas = self.alphas(alpha)
            for replica in range(REPLICAS):
                weights = -np.log(uniform(self._keys, replica)) * self._weights
                for index, channel in np.ndindex(cuts.shape[:2]):
                    own = weights[self._ranked[index][channel]]
                    cuts[index, channel, replica] = self.groups[index][channel].cut_if_weighted(
                        own, alphas[channel]
                    )
            self._replica_cuts[alpha] = cuts
        return self._replica_cuts[alpha]
