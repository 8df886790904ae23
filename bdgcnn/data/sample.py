"""Preprocessed rows and their points, in memory or mapped from the cache."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bdgcnn.config import Config
from bdgcnn.io.jagged import ranges, starts_of
from bdgcnn.io.sources import Source

# The bits of bdgcnn_status. A row with any of the first three is not scored.
FAILED_CUT = 1
NO_POINTS = 2
NON_FINITE = 4
CAPPED = 8
NOT_SCORED = FAILED_CUT | NO_POINTS | NON_FINITE
# Set by `predict` alone, on rows that could be scored.
FITTED = 16
NOT_SCORED_FOR = ("failed_cut", "no_points", "non_finite")
# A channel that loses a larger share to empty clouds and non-finite inputs gets a warning.
LARGEST_QUIET_LOSS = 0.05


def row_type(config: Config) -> np.dtype:
    """The record that describes one row, with room for the observers and event features of `config`."""
    return np.dtype(
        [
            ("start", np.int64),  # of the row's points
            ("entry", np.int64),
            ("event_hash", np.uint64),  # of its id or, without one, of its entry's inputs
            ("split_hash", np.uint64),  # decides the split, and the event's random numbers in a training
            ("content_hash", np.uint64),  # recognises the row in a copied or merged file
            ("weight", np.float64),
            ("weight_factor", np.float64),  # the weight is `data.weight` times this
            ("targets", np.float64, (len(config.targets),)),  # NaN where one is not known
            ("references", np.float64, (len(config.targets),)),  # what each is a ratio to; NaN for 0
            ("id_number", np.uint32),  # counts up with the last branch of its event id
            ("outline", np.float32),  # a sum of its inputs, which digitising it again hardly changes
            ("size", np.int32),
            ("source", np.int32),
            ("slot", np.int32),  # which tau of the entry
            ("status", np.uint32),
            ("channel", np.int32),
            ("fold", np.int32),  # whose networks score the row
            ("observers", np.float32, (len(config.data.observers),)),
            ("event_features", np.float32, (len(config.event_features),)),
            ("is_tiny", np.bool_),  # whether chance could give another event the same cloud
        ]
    )


@dataclass(frozen=True)
class Sample:
    """Some rows and their clouds, before any scaling.

    Attributes:
        rows: [rows], records of `row_type`. Each one's `start` and `size` locate its points.
        points: [points, coordinates + features], as the expressions gave them.
    """

    rows: np.ndarray
    points: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, chosen: np.ndarray) -> "Sample":
        """A copy of the rows at the positions `chosen`, with their points packed in that order."""
        rows = self.rows[chosen]
        points = self.points.take(ranges(rows["start"], rows["size"]), axis=0)
        rows["start"] = starts_of(rows["size"])
        return Sample(rows, points)

    def otherwise(self, other: "Sample") -> "Sample":
        """These rows, but for those that cannot be scored, which come from the same places in `other`."""
        rows = self.rows.copy()
        failed = np.flatnonzero(~self.is_scored)
        stand_ins = other.take(failed)
        stand_ins.rows["start"] += len(self.points)
        rows[failed] = stand_ins.rows
        return Sample(rows, np.concatenate([self.points, stand_ins.points]))

    @property
    def is_scored(self) -> np.ndarray:
        """[rows]: whether each passes the cut, has points and has only finite inputs."""
        return self.rows["status"] & NOT_SCORED == 0

    @property
    def is_usable(self) -> np.ndarray:
        """[rows]: whether each is scored and of a known channel."""
        return self.is_scored & (self.rows["channel"] >= 0)


@dataclass
class Tally:
    """What became of the rows that were read. A row that is left out counts under its first reason.

    Attributes:
        counts: the number of rows under "read", and under each key of `REASONS`.
        unclaimed: the number of scored rows with each label that no channel claims.
        by_channel: the same `counts` for each channel, if the rows' labels are known.
        weights: by channel, the sums of those rows' weights.
    """

    counts: Counter[str] = field(default_factory=Counter)
    unclaimed: Counter[str] = field(default_factory=Counter)
    by_channel: dict[str, Counter[str]] = field(default_factory=dict)
    weights: dict[str, dict[str, float]] = field(default_factory=dict)

    REASONS = (
        ("failed_cut", FAILED_CUT, "failed the cut"),
        ("no_points", NO_POINTS, "had no points"),
        ("non_finite", NON_FINITE, "had a non-finite input"),
        ("capped", CAPPED, "were capped and kept"),
    )
    KEYS = ("read", *(key for key, _, _ in REASONS))

    @classmethod
    def of(
        cls, rows: np.ndarray, channels: Sequence[str] = (), unclaimed_labels: np.ndarray | None = None
    ) -> "Tally":
        """Count `rows` by their status: all together and, if their labels are known, by `channels`.

        Each value among the `unclaimed_labels` is counted too.
        """
        lowest_bit = rows["status"] & (~rows["status"] + 1)

        def counted(bits: np.ndarray) -> Counter[str]:
            return Counter(read=len(bits), **{key: int((bits == bit).sum()) for key, bit, _ in cls.REASONS})

        values, times = np.unique([] if unclaimed_labels is None else unclaimed_labels, return_counts=True)
        shown = "s" if values.dtype.kind == "U" else ".15g"
        unclaimed = {format(value, shown): int(count) for value, count in zip(values, times, strict=True)}
        by_channel = {name: counted(lowest_bit[rows["channel"] == at]) for at, name in enumerate(channels)}
        # The weight of a row that is not scored need not be finite.
        finite = np.nan_to_num(rows["weight"], posinf=0, neginf=0)

        def summed(chosen: np.ndarray) -> dict[str, float]:
            own, bits = finite[chosen], lowest_bit[chosen]
            return {"read": float(own.sum())} | {
                key: float(own[bits == bit].sum()) for key, bit, _ in cls.REASONS
            }

        weights = {name: summed(rows["channel"] == at) for at, name in enumerate(channels)}
        return cls(counted(lowest_bit), Counter(unclaimed), by_channel, weights)

    def add(self, other: "Tally") -> None:
        """Add the counts of `other` to these, in place."""
        self.counts.update(other.counts)
        self.unclaimed.update(other.unclaimed)
        for name, counts in other.by_channel.items():
            self.by_channel.setdefault(name, Counter()).update(counts)
        for name, sums in other.weights.items():
            own = self.weights.get(name, {})
            self.weights[name] = {key: own.get(key, 0.0) + value for key, value in sums.items()}

    def as_dict(self) -> dict[str, Any]:
        """The counts as they are stored in JSON, zeros included."""
        stored: dict[str, Any] = {key: self.counts[key] for key in self.KEYS}
        if self.by_channel:
            stored["by_channel"] = {
                name: {key: counts[key] for key in self.KEYS} for name, counts in self.by_channel.items()
            }
            stored["weights_by_channel"] = self.weights
        return stored | {"unclaimed_labels": dict(self.unclaimed)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Tally":
        """Rebuild a tally from what `as_dict` gave. Other keys of `stored` are ignored."""
        by_channel = {name: Counter(counts) for name, counts in stored.get("by_channel", {}).items()}
        counts = Counter({key: stored[key] for key in cls.KEYS})
        return cls(
            counts, Counter(stored["unclaimed_labels"]), by_channel, stored.get("weights_by_channel", {})
        )

    def share_not_scored(self, channel: str) -> float:
        """The share of the weight of a `channel` that is not scored; NaN if it has none."""
        sums = self.weights.get(channel)
        if not sums or not sums["read"]:
            return math.nan
        return sum(sums[reason] for reason in NOT_SCORED_FOR) / sums["read"]

    @property
    def not_scored_by_channel(self) -> str:
        """Each channel's share that is not scored, in words. Empty if there is none."""
        shares = {name: self.share_not_scored(name) for name, sums in self.weights.items() if sums["read"]}
        return (
            ", ".join(f"{name} {share:.1%}" for name, share in shares.items()) if any(shares.values()) else ""
        )

    @property
    def hidden_channels(self) -> list[str]:
        """A warning for each channel that loses much of the weight that passes the cut."""
        warnings = []
        for name, sums in self.weights.items():
            counts = self.by_channel[name]
            lost, passing = sums["no_points"] + sums["non_finite"], sums["read"] - sums["failed_cut"]
            if lost > LARGEST_QUIET_LOSS * passing > 0:
                warnings.append(
                    f"{lost / passing:.1%} of {name}, after the cut and by weight, is not scored: "
                    f"{counts['no_points']:,} events have no points and {counts['non_finite']:,} a "
                    "non-finite input. Its efficiency and coverage are among the others alone."
                )
        return warnings

    def describe(self, with_labels: bool = True) -> str:
        """The counts in words; `with_labels`, those of the labels that no channel claims too."""
        parts = [f"{self.counts['read']:,} read"]
        parts += [f"{self.counts[key]:,} {words}" for key, _, words in self.REASONS if self.counts[key]]
        if self.unclaimed and with_labels:
            parts.append(self.left_out_as_unclaimed)
        return "; ".join(parts)

    def __str__(self) -> str:
        return self.describe()

    @property
    def unclaimed_labels(self) -> str:
        """The commonest labels that no channel claims, each with its count."""
        named = [f"{value or 'none'} ({count:,} times)" for value, count in self.unclaimed.most_common(20)]
        return ", ".join(named) + (", ..." if len(self.unclaimed) > len(named) else "")

    @property
    def left_out_as_unclaimed(self) -> str:
        """What every command says of the rows that it drops for their label."""
        total = self.unclaimed.total()
        return f"{total:,} were left out for a label that no channel claims: {self.unclaimed_labels}"


def place_of(row: np.void, sources: Sequence[Source]) -> str:
    """Where a `row` is stored, in words. `sources` are the files that its `source` counts."""
    return f"entry {row['entry']} of {sources[row['source']]}"
