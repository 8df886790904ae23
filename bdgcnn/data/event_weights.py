"""Event weights that would spoil a result: not finite, beyond arithmetic, or a few that outweigh the rest."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bdgcnn.config import Config
from bdgcnn.data.sample import place_of
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Source

# Errors need the fourth power of a weight, which must be a double too.
SMALLEST_WEIGHT, LARGEST_WEIGHT = 1e-60, 1e60
# At most this many events, each this many times the typical weight, are "a few that outweigh the rest".
FEW_EVENTS, HEAVY_FACTOR = 30, 100
_HEAVY = np.dtype([("weight", np.float64), ("source", np.int32), ("entry", np.int64)])


def is_normalised(config: Config, sources: Sequence[Source]) -> bool:
    """Whether the events of `sources` have weights, by the `config` or by their cross-sections."""
    return bool(config.data.weight) or any(source.cross_section for source in sources)


class _Group:
    """The weights of some events, by size: their sum, their geometric mean, and the heaviest."""

    def __init__(self) -> None:
        self.count = 0
        self.total = self.log_total = 0.0
        self.heaviest = np.zeros(0, _HEAVY)

    def add(self, events: np.ndarray) -> None:
        sizes = np.abs(events["weight"])
        self.count += len(sizes)
        self.total += sizes.sum()
        self.log_total += np.log(sizes).sum()
        candidates = np.concatenate([self.heaviest, events])
        self.heaviest = candidates[np.argsort(-np.abs(candidates["weight"]), kind="stable")[:FEW_EVENTS]]

    @property
    def typical(self) -> float:
        """The geometric mean, which a few heavy events hardly move; 1 without events."""
        return math.exp(self.log_total / max(self.count, 1))

    def outweighing(self) -> np.ndarray:
        """The few heavy events, if together they hold most of the weight; otherwise none."""
        sizes = np.abs(self.heaviest["weight"])
        is_heavy = sizes > HEAVY_FACTOR * self.typical
        return self.heaviest[is_heavy & (sizes[is_heavy].sum() > self.total / 2)]


class WeightCheck:
    """Watches the weights of a sample as it is read.

    Args:
        config: gives `data.weight` and the channels.
        sources: the files that the rows' `source` counts.
        labelled: whether to watch each channel too, besides all events together.
    """

    def __init__(self, config: Config, sources: Sequence[Source], labelled: bool) -> None:
        self._expression = config.data.weight
        self._sources = sources
        self._channels = list(config.channels) if labelled else []
        self._groups: dict[str, _Group] = defaultdict(_Group)

    def add(self, rows: np.ndarray) -> None:
        """Take in the `rows` that will be used. A weight that cannot be used at all raises InputError."""
        if not self._expression:
            return
        unusable = ~(np.abs(rows["weight"]) <= LARGEST_WEIGHT)
        if unusable.any():
            row = rows[unusable.argmax()]
            raise InputError(
                f"data.weight is {row['weight']:g} in {place_of(row, self._sources)}, but must be a number "
                f"of at most {LARGEST_WEIGHT:g}. Mend or rescale it, or drop such events with data.cut, as "
                f"in isfinite({self._expression})."
            )
        rows = rows[rows["weight"] != 0]
        events = rows[list(_HEAVY.names or ())].astype(_HEAVY)
        self._groups["all the weight"].add(events)
        for position, name in enumerate(self._channels):
            self._groups[f"the weight of {name}"].add(events[rows["channel"] == position])

    def check_scale(self) -> None:
        """Raise InputError if the weights of the sample, or of a channel, are too small to compute with."""
        for name, group in self._groups.items():
            if 0 < group.total < SMALLEST_WEIGHT:
                raise InputError(
                    f"data.weight: {name} adds up to {group.total:g}, and the least that can be used is "
                    f"{SMALLEST_WEIGHT:g}. Multiply it by a constant; its overall scale does not matter."
                )

    def complaint(self) -> str | None:
        """A message that names the few events that hold most of the weight, or None if there are none."""
        for name, group in self._groups.items():
            heavy = group.outweighing()
            if len(heavy):
                named = [f"{event['weight']:.3g} in {place_of(event, self._sources)}" for event in heavy[:5]]
                share = np.abs(heavy["weight"]).sum() / group.total
                limit = HEAVY_FACTOR * group.typical
                return (
                    f"data.weight: {len(heavy)} of {group.count:,} events hold {share:.1%} of {name}, where "
                    f"a typical weight is {group.typical:.3g}: {'; '.join(named)}. Mend their weights, drop "
                    f"them with abs({self._expression}) < {limit:.2g} in data.cut, or use "
                    f"clip({self._expression}, {-limit:.2g}, {limit:.2g}) as data.weight."
                )
        return None

    def refuse_heavy_events(self) -> None:
        """Raise the `complaint`, if there is one, as InputError."""
        if complaint := self.complaint():
            raise InputError(complaint)
