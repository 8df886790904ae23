"""Everything that the report says about a labelled sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bdgcnn.data.repeats import merge_repeats, with_channel
from bdgcnn.data.splits import repeat_keys
from bdgcnn.stats.conformal import Conformal
from bdgcnn.stats.predictions import Predictions
from bdgcnn.stats.reliability import Reliability, negative_log, reliability
from bdgcnn.stats.resolution import RECORD, TargetPerformance, target_performance
from bdgcnn.stats.roc import DrawHistograms, Roc
from bdgcnn.stats.set_noise import SetNoise
from bdgcnn.stats.taggers import Tagger, discriminant
from bdgcnn.stats.weighted import UNKNOWN, Estimate, bin_starts, effective_count, efficiency, weighted_mean

#: Accuracy is also given on these shares of the events, the most certain first.
KEPT_SHARES = np.linspace(0.5, 1, 26)


@dataclass(frozen=True)
class ChannelPerformance:
    """The figures of one channel.

    Attributes:
        events: how many events truly are of it.
        tagger, reliability: of its probability, with all other channels as background.
        auc_spread: the standard deviation of the AUC over single draws.
        coverage, set_size, aleatoric, epistemic: as in `Performance`, over its own events.
        alpha: the share of its events whose set may miss it.
        alone_efficiency, alone_purity: of the selection of the sets that hold it alone.
        in_sets: [channels], the share of its events whose set holds each.
        calibration_events: the effective number that its p-values are ranked among.
        threshold: the probability from which it is in the set; NaN if no such cut gives the sets.
        always_in_set: whether there are too few calibration events ever to rule it out.
    """

    events: int
    tagger: Tagger
    auc_spread: float
    reliability: Reliability
    coverage: Estimate
    set_size: Estimate
    aleatoric: Estimate
    epistemic: Estimate
    alpha: float
    alone_efficiency: Estimate
    alone_purity: Estimate
    in_sets: np.ndarray
    calibration_events: float
    threshold: float
    always_in_set: bool

    @property
    def roc(self) -> Roc:
        """That of its `tagger`."""
        return self.tagger.roc


@dataclass(frozen=True)
class ObserverBin:
    """The figures in one range of an observer.

    Attributes:
        low, high: the least and the greatest value in it.
        events: how many events it has.
        accuracy, coverage, set_size: as in `Performance`, over those events.
        efficiencies: [channels], the share of each channel's events that are predicted to be of it.
    """

    low: float
    high: float
    events: int
    accuracy: Estimate
    coverage: Estimate
    set_size: Estimate
    efficiencies: list[Estimate]


@dataclass(frozen=True)
class Performance:
    """The figures of a labelled sample. Shares and means are weighted, and p is the mean over draws.

    Attributes:
        events, repeated: the number of distinct events, and of the further rows that repeat them.
        effective_events: (Σw)²/Σw².
        has_sets: whether the conformal sets hold for this sample. If not, every figure about them is NaN.
        alpha: the share of sets that may miss the true channel.
        accuracy: the share of events whose most probable channel is the true one.
        nll: the mean of −ln p of the true channel.
        brier: the mean of Σ_c (p_c − t_c)², where t is 1 for the true channel and 0 for the others.
        reliability: of the largest probability, as the chance that the prediction is right.
        coverage: the share of sets that hold the true channel.
        set_size: the mean number of channels in a set.
        set_sizes: [channels + 1], the share of sets with 0, 1, 2, ... channels.
        aleatoric, epistemic: in nats, the mean entropy of single draws, and the mean mutual information.
        confusion: [true channel, predicted channel], sums of weights.
        accuracy_by_entropy, accuracy_by_mutual_information: the accuracy on each of KEPT_SHARES of the
            events, keeping those that are lowest in that measure.
        channels: the figures of each channel.
        observers: [observers][bins], the figures in bins of each observer.
        discriminants, targets: the figures of each.
    """

    events: int
    repeated: int
    effective_events: float
    has_sets: bool
    alpha: float
    accuracy: Estimate
    nll: Estimate
    brier: Estimate
    reliability: Reliability
    coverage: Estimate
    set_size: Estimate
    set_sizes: np.ndarray
    aleatoric: Estimate
    epistemic: Estimate
    confusion: np.ndarray
    accuracy_by_entropy: np.ndarray
    accuracy_by_mutual_information: np.ndarray
    channels: list[ChannelPerformance]
    observers: list[list[ObserverBin]]
    discriminants: dict[str, Tagger]
    targets: list[TargetPerformance]

    @property
    def efficiency_matrix(self) -> np.ndarray:
        """[true, predicted]: where each true channel's events go. Rows add up to 1, or are NaN if empty."""
        return _shares(self.confusion, axis=1)

    @property
    def purity_matrix(self) -> np.ndarray:
        """[true, predicted]: what each predicted channel holds. Columns add up to 1, or are NaN if empty."""
        return _shares(self.confusion, axis=0)


def _shares(sums: np.ndarray, axis: int) -> np.ndarray:
    totals = sums.sum(axis=axis, keepdims=True)
    return sums / np.where(totals > 0, totals, math.nan)


class Scoreboard:
    """Takes predictions chunk by chunk. Of each event it keeps a few numbers, and none of its draws.

    Args:
        conformal: what gave the p-values. Its own noise enters the errors on coverage and set size.
        alpha: a channel is in the set if its p-value is above this.
        draws: how many the predictions have.
        observers: how many of the rows' observers to bin the results in.
        has_sets: False if `conformal` does not hold for these events. Figures about sets are then NaN.
        targets: how many are regressed.
    """

    def __init__(
        self,
        conformal: Conformal,
        alpha: float,
        draws: int,
        observers: int,
        has_sets: bool = True,
        targets: int = 0,
    ) -> None:
        self.conformal = conformal
        self.alpha = alpha
        self.has_sets = has_sets
        self.channel_count = len(conformal.counts)
        self._histograms = DrawHistograms(draws, self.channel_count)
        self._noise = SetNoise(conformal, alpha)
        self._type = np.dtype(
            [
                ("weight", np.float64),
                ("key", np.uint64),  # shared by an event's repeats
                ("mean", np.float32, (self.channel_count,)),
                ("observers", np.float32, (observers,)),
                ("entropy", np.float32),
                ("mutual_information", np.float32),
                ("true_probability", np.float32),
                ("brier", np.float32),
                ("channel", np.int16),
                ("predicted", np.int16),
                ("set_size", np.int16),
                ("covered", bool),
                ("in_set", bool, (self.channel_count,)),
                ("targets", RECORD, (targets,)),
                ("bin", np.uint8),  # this and the next are for SetNoise
                ("steps", np.uint8, (self.channel_count,)),
            ]
        )
        self._stored = bytearray()

    def add(
        self,
        predictions: Predictions,
        pvalues: np.ndarray,
        rows: np.ndarray,
        observer: np.ndarray | None,
        targets: np.ndarray | None = None,
    ) -> None:
        """Record a batch of labelled events.

        Args:
            predictions: [draws, events, channels].
            pvalues: [events, channels], from `Conformal.pvalues`.
            rows: [events], of a `Sample`.
            observer: [events], as given to `Conformal.pvalues`. None unless sets are calibrated in bins.
            targets: [events, targets], a `RECORD` for each, if there are any.
        """
        channels = rows["channel"]
        sets = self.conformal.sets(pvalues, self.alpha)
        events = np.zeros(len(channels), self._type)
        events["weight"] = rows["weight"]
        events["channel"] = channels
        events["observers"] = rows["observers"][:, : self._type["observers"].shape[0]]
        events["key"] = with_channel(repeat_keys(rows), channels)
        events["mean"] = predictions.mean
        events["predicted"] = predictions.mean.argmax(axis=1)
        events["entropy"] = predictions.entropy
        events["mutual_information"] = predictions.mutual_information
        events["true_probability"] = predictions.mean[np.arange(len(channels)), channels]
        events["brier"] = np.square(predictions.mean - np.eye(self.channel_count)[channels]).sum(axis=1)
        events["covered"] = sets[np.arange(len(channels)), channels]
        events["in_set"] = sets
        if targets is not None:
            events["targets"] = targets
        events["set_size"] = sets.sum(axis=1)
        events["bin"] = self.conformal.bins(observer, len(events))
        events["steps"] = self._noise.steps(pvalues, events["bin"])
        self._stored += events.tobytes()
        self._histograms.add(predictions.draws, channels, rows["weight"])

    @property
    def events(self) -> np.ndarray:
        """One record for each row that was added, repeats included."""
        return np.frombuffer(self._stored, self._type)

    def keep(self, chosen: np.ndarray) -> None:
        """Keep only the events that `chosen` selects. The spread of the AUC over draws still has them all."""
        self._stored = bytearray(self.events[chosen].tobytes())

    def replica_set_sizes(self) -> np.ndarray:
        """[replicas]: the mean set size under each bootstrap replica of the calibration sample."""
        return self._noise.set_sizes(self.events)

    def performance(
        self, efficiencies: Sequence[float], groups: Mapping[str, tuple[np.ndarray, np.ndarray]] | None = None
    ) -> Performance:
        """Work out the figures, with working points at the signal `efficiencies`.

        `groups` has masks of each discriminant's signal and background. The total weight must be positive. An
        event's repeats become one event with their summed weight, so that they do not shrink the errors.
        """
        events = merge_repeats(self.events)
        true, predicted = events["channel"], events["predicted"]
        weights = events["weight"]
        correct = predicted == true
        channels = range(self.channel_count)
        sizes = np.bincount(events["set_size"], weights, self.channel_count + 1) / weights.sum()
        return Performance(
            events=len(events),
            repeated=len(self.events) - len(events),
            effective_events=effective_count(weights),
            has_sets=self.has_sets,
            alpha=self.alpha,
            accuracy=efficiency(correct, weights),
            nll=weighted_mean(negative_log(events["true_probability"]), weights),
            brier=weighted_mean(events["brier"], weights),
            reliability=reliability(events["mean"].max(axis=1), correct, weights),
            coverage=self._coverage(events, whole_channels=True),
            set_size=self._set_size(events),
            set_sizes=sizes if self.has_sets else np.full(len(sizes), math.nan),
            aleatoric=weighted_mean(events["entropy"] - events["mutual_information"], weights),
            epistemic=weighted_mean(events["mutual_information"], weights),
            confusion=np.bincount(
                true * np.intp(len(channels)) + predicted, weights, len(channels) ** 2
            ).reshape(len(channels), -1),
            accuracy_by_entropy=_accuracy_of_most_certain(events, "entropy"),
            accuracy_by_mutual_information=_accuracy_of_most_certain(events, "mutual_information"),
            channels=[self._channel(events, channel, efficiencies) for channel in channels],
            observers=[self._binned(events, values) for values in events["observers"].T],
            discriminants={
                name: Tagger.of(discriminant(events["mean"], *masks), events, *masks, efficiencies)
                for name, masks in (groups or {}).items()
            },
            targets=[target_performance(own, events, self.channel_count) for own in events["targets"].T],
        )

    def _coverage(self, events: np.ndarray, whole_channels: bool) -> Estimate:
        """The coverage, with the calibration sample's noise in its error.

        That noise has a closed form for `whole_channels` that are calibrated apart.
        """
        weights = events["weight"]
        if not (self.has_sets and weights.sum() > 0):
            return UNKNOWN
        if whole_channels and not self.conformal.is_marginal:
            mix = np.bincount(events["channel"], weights, self.channel_count) / weights.sum()
            noise = self.conformal.coverage_error(self.alpha, mix)
        else:
            noise = self._noise.coverages(events).std(ddof=1)
        value, error = efficiency(events["covered"], weights)
        return Estimate(value, math.hypot(error, noise))

    def _set_size(self, events: np.ndarray) -> Estimate:
        """The mean set size, with the calibration sample's noise in its error."""
        if not (self.has_sets and events["weight"].sum() > 0):
            return UNKNOWN
        value, error = weighted_mean(events["set_size"], events["weight"])
        return Estimate(value, math.hypot(error, self._noise.set_sizes(events).std(ddof=1)))

    def _channel(self, events: np.ndarray, channel: int, efficiencies: Sequence[float]) -> ChannelPerformance:
        probability = events["mean"][:, channel]
        is_signal = events["channel"] == channel
        own = events[is_signal]
        threshold = self.conformal.probability_thresholds(self.alpha)[channel]
        always = bool(self.conformal.never_ruled_out(self.alpha)[:, channel].all())
        is_own = np.arange(self.channel_count) == channel
        is_alone = events["in_set"][:, channel] & (events["set_size"] == 1)
        # No weight gives NaN, which is all that can be said without sets.
        weights = events["weight"] * self.has_sets
        return ChannelPerformance(
            alpha=float(self.conformal.alphas(self.alpha)[channel]),
            alone_efficiency=efficiency(is_alone[is_signal], weights[is_signal]),
            alone_purity=efficiency(is_signal[is_alone], weights[is_alone]),
            in_sets=np.array([weighted_mean(column, weights[is_signal]).value for column in own["in_set"].T]),
            events=len(own),
            tagger=Tagger.of(probability, events, is_own, ~is_own, efficiencies),
            auc_spread=self._histograms.auc_spread(channel),
            reliability=reliability(probability, is_signal, events["weight"]),
            coverage=self._coverage(own, whole_channels=True),
            set_size=self._set_size(own),
            aleatoric=weighted_mean(own["entropy"] - own["mutual_information"], own["weight"]),
            epistemic=weighted_mean(own["mutual_information"], own["weight"]),
            calibration_events=self.conformal.counts[channel] if self.has_sets else math.nan,
            threshold=threshold if self.has_sets else math.nan,
            always_in_set=always and self.has_sets,
        )

    def _binned(self, events: np.ndarray, values: np.ndarray) -> list[ObserverBin]:
        bins = []
        for low, above in pairwise([*bin_starts(values), math.inf]):
            chosen = (values >= low) & (values < above)
            inside = events[chosen]
            weights = inside["weight"]
            correct = inside["predicted"] == inside["channel"]
            own = (inside["channel"] == channel for channel in range(self.channel_count))
            bins.append(
                ObserverBin(
                    low=float(low),
                    high=float(values[chosen].max()),
                    events=len(inside),
                    accuracy=efficiency(correct, weights),
                    coverage=self._coverage(inside, whole_channels=False),
                    set_size=self._set_size(inside),
                    efficiencies=[efficiency(correct[mask], weights[mask]) for mask in own],
                )
            )
        return bins


def _accuracy_of_most_certain(events: np.ndarray, uncertainty: str) -> np.ndarray:
    """The accuracy on each of KEPT_SHARES of the weight, keeping the events lowest in that field."""
    order = np.argsort(events[uncertainty], kind="stable")
    correct = events["predicted"] == events["channel"]
    kept = np.cumsum(events["weight"][order])
    right = np.cumsum((events["weight"] * correct)[order])
    at = np.searchsorted(np.maximum.accumulate(kept), KEPT_SHARES * kept[-1])
    return right[at] / kept[at]
