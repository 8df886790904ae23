"""What each channel's simulated events look like to the network, as histograms."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bdgcnn.stats.predictions import Predictions
from bdgcnn.stats.weighted import factors_for_mix

#: Within each predicted channel, cells begin at these values of the largest probability.
CONFIDENCES = (0.0, 0.6, 0.8, 0.9, 0.97, 0.99, 0.997, 0.999)
#: Events with an out-of-distribution p-value below this have a cell of their own, before the others.
UNUSUAL = 0.05
TIERS = 1 + len(CONFIDENCES)
FEWEST_SIMULATED_EVENTS_IN_A_BIN = 15
# A channel that was never seen to pass for another still might; this many events' worth of doubt says so.
UNSEEN_EVENTS = 0.25
EVENTS_TO_KNOW_WEIGHTS = 30


def cells(predictions: Predictions, ood_pvalues: np.ndarray | None) -> np.ndarray:
    """[1 + draws, events]: each event's cell under the mean of `predictions`, and then under each draw.

    A cell is the predicted channel times TIERS, plus a tier of confidence. Tier 0 is for the events whose
    `ood_pvalues[events]` are below UNUSUAL, if those are given.
    """
    table = np.concatenate([predictions.mean[None], predictions.draws])
    tiers = np.searchsorted(np.array(CONFIDENCES, np.float32), table.max(axis=2), side="right")
    if ood_pvalues is not None:
        tiers[:, ood_pvalues < UNUSUAL] = 0
    return (table.argmax(axis=2) * TIERS + tiers).astype(np.int16)


class Grid(NamedTuple):
    """The numbering of a fit's cells, as an array of this shape.

    Attributes:
        ranges: of the observer whose spectrum is fitted. Each has yields of its own.
        predicted: the channels that can be the most probable one.
        slices: of the observers that constrain the nuisances.
        tiers: of confidence.
    """

    ranges: int
    predicted: int
    slices: int
    tiers: int

    @property
    def size(self) -> int:
        """The number of cells."""
        return math.prod(self)

    def locate(self, cells: np.ndarray) -> tuple[np.ndarray, ...]:
        """The range, the predicted channel, the slice and the tier of each of `cells`."""
        return np.unravel_index(cells, self)


def first_cells(bin_of_cell: np.ndarray) -> np.ndarray:
    """[bins]: the cell at which each bin begins, from `bin_of_cell[cells]`."""
    return np.flatnonzero(np.diff(bin_of_cell, prepend=-1))


@dataclass(frozen=True)
class Counts:
    """A weighted histogram: Σw (`sums`) and Σw² (`squares`) in each bin, in arrays of one shape."""

    sums: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, bins: np.ndarray, weights: np.ndarray, count: int) -> "Counts":
        """Fill `count` bins with `weights[events]`: once for `bins[events]`, or n times for [n, events]."""
        rows = np.atleast_2d(bins)
        shape = (*bins.shape[:-1], count)
        squared = np.square(weights)
        sums = [np.bincount(row, weights, count) for row in rows]
        squares = [np.bincount(row, squared, count) for row in rows]
        return cls(np.reshape(sums, shape), np.reshape(squares, shape))

    @property
    def effective_counts(self) -> np.ndarray:
        """(Σw)²/Σw² in each bin; 0 where the sum is not positive."""
        return np.divide(self.sums**2, self.squares, out=np.zeros(self.sums.shape), where=self.sums > 0)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.sums + other.sums, self.squares + other.squares)

    def __getitem__(self, index: Any) -> "Counts":
        return Counts(self.sums[index], self.squares[index])

    def reshaped(self, *shape: int) -> "Counts":
        """The same counts in arrays of that `shape`."""
        return Counts(self.sums.reshape(shape), self.squares.reshape(shape))

    def merged(self, bin_of_cell: np.ndarray) -> "Counts":
        """Add up the cells on the last axis into the bins that `bin_of_cell[cells]` gives them."""
        starts = first_cells(bin_of_cell)
        return Counts(*(np.add.reduceat(table, starts, axis=-1) for table in (self.sums, self.squares)))


class Placed(NamedTuple):
    """Simulated events, be they scored or not: their `cells` (−1 if not), true `channels` and `weights`."""

    cells: np.ndarray
    channels: np.ndarray
    weights: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """[events]: each one's share of its channel's weight, however that sample was normalised."""
        return (
            self.weights
            * factors_for_mix(np.ones(self.channels.max() + 1), self.channels, self.weights)[self.channels]
        )


@dataclass(frozen=True)
class Simulation:
    """Labelled events, as the fit takes them.

    Attributes:
        cells: [1 + draws, events], for the scored events. They count on through the grid's ranges and slices.
        channels, weights: [events], their true channels and their weights.
        fates: [lost or scored, channels], for the efficiencies. It may count more events.
        has_unclaimed: whether the last channel is the events that no channel claims. It is never predicted.
        ranges, slices: as `Grid` has them.
    """

    cells: np.ndarray
    channels: np.ndarray
    weights: np.ndarray
    fates: Counts
    has_unclaimed: bool = False
    ranges: int = 1
    slices: int = 1

    @property
    def channel_count(self) -> int:
        """The number of true channels, with the unclaimed as one if there are any."""
        return self.fates.sums.shape[1]

    @property
    def grid(self) -> Grid:
        """How its cells are numbered."""
        return Grid(self.ranges, self.channel_count - self.has_unclaimed, self.slices, TIERS)

    @property
    def totals(self) -> np.ndarray:
        """[channels]: the summed weight of the scored events."""
        return np.bincount(self.channels, self.weights, self.channel_count)

    @property
    def effective_counts(self) -> np.ndarray:
        """[channels]: (Σw)²/Σw² of the scored events."""
        return Counts.of(self.channels, self.weights, self.channel_count).effective_counts

    @cached_property
    def by_range(self) -> Counts:
        """[channels, ranges]: the scored events."""
        ranges = self.grid.locate(self.cells[0])[0]
        counts = Counts.of(
            self.channels * self.ranges + ranges, self.weights, self.channel_count * self.ranges
        )
        return counts.reshaped(self.channel_count, self.ranges)

    def shares_in(self, bins: np.ndarray, count: int) -> Counts:
        """[channels, count]: each channel's histogram of `bins[events]`, in `count` bins that add up to 1."""
        shares = Placed(bins, self.channels, self.weights).shares
        return Counts.of(self.channels * count + bins, shares, self.channel_count * count).reshaped(-1, count)

    def efficiencies(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's chance ε of being scored, and its variance: [channels], and NaN without events.

        The variance is ((1 − ε)² Σw² of the scored + ε² Σw² of the lost) / (Σw)².
        """
        totals = self.fates.sums.sum(axis=0)
        totals = np.where(totals > 0, totals, np.nan)
        shares = self.fates.sums / totals
        return shares[1], (self.fates.squares * np.square(shares[::-1])).sum(axis=0) / np.square(totals)

    def binning(self, fitted: np.ndarray, shifted: Sequence["Placed"] = ()) -> "Binning":
        """The bins and the components of a fit of the channels at the positions `fitted`.

        Tiers merge until these events fill them, and so does each of the `shifted` samples.
        """
        samples = [Placed(self.cells[0], self.channels, self.weights), *shifted]
        by_sample = [
            Counts.of(own.cells[own.cells >= 0], own.shares[own.cells >= 0], self.grid.size)
            for own in samples
        ]
        counts = Counts(*(np.stack(part, axis=1) for part in zip(*map(astuple, by_sample), strict=True)))
        counts = counts.reshaped(self.ranges, -1, TIERS, len(samples))
        starts = np.zeros(counts.sums.shape[:3], bool)
        for block in np.ndindex(starts.shape[:2]):
            # Where the simulation has nothing at all, the bin before goes on.
            if self.ranges == 1 or block[1] == 0 or counts[block].squares.any():
                starts[block] = _filled_stretches(counts[block])
        begins = np.array([_filled_stretches(self.by_range[channel]) for channel in fitted])
        components = (np.cumsum(begins) - 1).reshape(begins.shape)
        return Binning(self.grid, np.cumsum(starts) - 1, fitted, components)

    def templates(self, binning: "Binning", row: int = 0) -> "Templates":
        """Histogram each component of the `binning` in its bins, from that `row` of `cells`."""
        places, used = binning.places(self.cells[row], self.channels)
        counts = Counts.of(places, self.weights[used], math.prod(binning.shape)).reshaped(*binning.shape)
        totals = counts.sums.sum(axis=0)
        variances = counts.squares / np.square(totals)
        block = first_cells(binning.bin_of_cell) // (self.slices * TIERS)
        spread = UNSEEN_EVENTS / np.bincount(block)[block]
        unseen_variances = np.outer(spread, np.square(variances.sum(axis=0))) * binning.reaches
        return Templates(counts.sums / totals, variances, unseen_variances)


def _filled_stretches(counts: Counts) -> np.ndarray:
    """Flags for where to begin each stretch of `counts[places, ...]`, so that each has enough events.

    Places left over join the last stretch. If none is filled, all are one.
    """
    starts = np.arange(len(counts.sums)) == 0
    begun = 0
    for stop in range(1, len(starts) + 1):
        total, squares = counts.sums[begun:stop].sum(axis=0), counts.squares[begun:stop].sum(axis=0)
        if np.all((total > 0) & (total**2 >= FEWEST_SIMULATED_EVENTS_IN_A_BIN * squares)):
            starts[begun] = True
            begun = stop
    return starts


@dataclass(frozen=True)
class Binning:
    """A fit's bins, and its *components*: the parts of the simulation that each have a free yield.

    A component is one channel in one range of the `grid`, or in several where its events are too few.

    Attributes:
        bin_of_cell: [cells], the bin that each is merged into.
        fitted: the positions of the channels that are not held at zero.
        components: [fitted channels, ranges], the component that each belongs to.
    """

    grid: Grid
    bin_of_cell: np.ndarray
    fitted: np.ndarray
    components: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of bins and of components."""
        return int(self.bin_of_cell[-1]) + 1, int(self.components[-1, -1]) + 1

    @cached_property
    def range_of_bin(self) -> np.ndarray:
        """[bins]"""
        return self.grid.locate(first_cells(self.bin_of_cell))[0]

    @cached_property
    def channel_of_component(self) -> np.ndarray:
        """[components]: its channel's position in `fitted`."""
        return np.unique(self.components, return_index=True)[1] // self.grid.ranges

    @cached_property
    def in_bins(self) -> np.ndarray:
        """[bins, fitted channels]: the component that each channel's events in each bin belong to."""
        return self.components.T[self.range_of_bin]

    @cached_property
    def reaches(self) -> np.ndarray:
        """[bins, components]: whether the bin is in one of the component's ranges."""
        return self.in_bins[:, self.channel_of_component] == np.arange(self.shape[1])

    def places(self, cells: np.ndarray, channels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where events with these `cells` and `channels` lie in a flat table of `shape`, and which events do.

        One that is not scored, with the cell −1, or is of a channel that is not fitted, has no place.
        """
        used = np.flatnonzero((cells >= 0) & np.isin(channels, self.fitted))
        bins = self.bin_of_cell[cells[used]]
        return bins * self.shape[1] + self.in_bins[bins, np.searchsorted(self.fitted, channels[used])], used


@dataclass(frozen=True)
class Templates:
    """The shape of each component in the bins of the fit. All three arrays are [bins, components].

    Attributes:
        shares: of a component's scored events. They add up to 1 over the bins.
        seen_variances: Σw² in the bin over the component's (Σw)², from the events that were simulated.
        unseen_variances: an allowance for migrations too rare to have been simulated.
    """

    shares: np.ndarray
    seen_variances: np.ndarray
    unseen_variances: np.ndarray

    @property
    def one_event(self) -> np.ndarray:
        """[components]: one effective event's share of each template."""
        return self.seen_variances.sum(axis=0)

    @cached_property
    def variances(self) -> np.ndarray:
        """[bins, components]: the variance of each share.

        A few events say little about their bin's weights, so theirs are mixed with the whole component's.
        """
        usual = np.abs(self.shares) * self.one_event
        own = np.abs(self.shares) / (np.abs(self.shares) + EVENTS_TO_KNOW_WEIGHTS * self.one_event + 1e-300)
        return own * self.seen_variances + (1 - own) * usual + self.unseen_variances
