"""How the templates change with a nuisance, without the changes that are only noise.

A shift moves some simulated events into other bins by chance. Taken at face value, that pattern would be
something for the data to disagree with, and so would seem to measure the nuisance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.interpolate import CubicSpline

from bdgcnn.stats.templates import Binning, Placed

# The mean and the standard deviation of |x|, for a standard normal x.
HALF_NORMAL = math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi)
# A change of shape is believed if its χ² is this many standard deviations above that of noise.
SIGNIFICANCE = 3.0


@dataclass(frozen=True)
class Variation:
    """The simulation under one systematic.

    Attributes:
        knots: the events at some values of the nuisance, of which 0 is one.
        is_paired: whether those are the same events in the same order, and not other samples.
        is_one_sided: whether the nuisance is the size of a standard normal number.
    """

    knots: dict[int, Placed]
    is_paired: bool
    is_one_sided: bool


class Curve:
    """The change of the templates with one nuisance: a cubic spline through the knots of a `variation`.

    It is a sum of *terms*, the orthogonal polynomials over the knots: linear, quadratic and so on.

    Args:
        binning: the fit's bins and components.

    Attributes:
        centre, width: the mean and the standard deviation of the nuisance's prior.
    """

    def __init__(self, variation: Variation, binning: Binning) -> None:
        self._binning = binning
        self.centre, self.width = HALF_NORMAL if variation.is_one_sided else (0.0, 1.0)
        self.is_one_sided = variation.is_one_sided
        self._knots = sorted(variation.knots)
        self._spline = CubicSpline(self._knots, np.eye(len(self._knots)))
        self._basis = np.linalg.qr(np.vander(self._knots, increasing=True)).Q[:, 1:]
        by_knot, self._channels = _contributions(variation, self._knots, binning)
        self._nominal_events = len(variation.knots[0].cells)
        self._nominal = by_knot[self._knots.index(0)]
        # For each term, what each event adds to it: [events, bins × components].
        self._events = [
            sum(own * factor for own, factor in zip(by_knot, term, strict=True)) for term in self._basis.T
        ]
        self._raw = self._terms = np.array([self._table(own) for own in self._events])
        self._kept = np.ones((len(self._events), binning.shape[1]))
        self._noise = np.array([self._table(own * own) for own in self._events])

    def _table(self, contributions: sparse.csr_array) -> np.ndarray:
        return contributions.sum(axis=0).reshape(self._binning.shape)

    def _amounts(self, nuisance: float) -> np.ndarray:
        """[terms]: how much of each the change at that `nuisance` has. Beyond the knots it is a line."""
        inside = np.clip(nuisance, self._knots[0], self._knots[-1])
        of_knots = self._spline(inside) + (nuisance - inside) * self._spline(inside, 1) - self._spline(0)
        return of_knots @ self._basis

    def change(self, nuisance: float) -> np.ndarray:
        """[bins, components]: what that value of the `nuisance` adds to the templates' shares."""
        return np.tensordot(self._amounts(nuisance), self._terms, 1)

    def shrink(self, shares: np.ndarray, variances: np.ndarray) -> None:
        """Shrink each component's part of each term by the share of its χ² that noise explains.

        A component's sum, which is its efficiency, stays whole.

        Args:
            shares, variances: [bins, components] and [bins], of a fit without nuisances.
        """
        noise = self._noise / variances[:, None]
        # [terms, components]. An event leaves one bin and enters another, so bins move in pairs: hence 3, not
        # 2.
        signal, by_chance = (np.square(self._raw) / variances[:, None]).sum(axis=1), noise.sum(axis=1)
        spread = np.sqrt(3 * np.square(noise).sum(axis=1))
        excess = np.divide(signal - by_chance, spread, out=np.zeros(spread.shape), where=spread > 0)
        together = excess.sum(axis=1, keepdims=True) / np.sqrt(excess.shape[1])
        is_real = (np.maximum(excess, together) > SIGNIFICANCE) & (excess > 0)
        self._kept = np.where(is_real, 1 - by_chance / np.where(is_real, signal, 1), 0)
        self._terms = self._with_raw_sums(self._raw * self._kept[:, None], shares)

    def restore(self, shares: np.ndarray, by_others: np.ndarray, by_all: np.ndarray) -> None:
        """Put back what was shrunk, as far as the fit's parameters can imitate it.

        That part is the systematic error, and cannot constrain the nuisance.

        Args:
            shares: as for `shrink`.
            by_others, by_all: [bins, bins], which take a change of the counts to the nearest one that the
                parameters give, without this nuisance and with it. The first is for the linear term.
        """
        imitations = np.array([by_others, *[by_all] * (len(self._raw) - 1)])
        restored = self._terms + imitations @ (self._raw - self._terms) * self._binning.reaches
        self._terms = self._with_raw_sums(restored, shares)

    def bend(self, nuisance: float, reach: float) -> np.ndarray:
        """[bins, components]: the mean change within ±`reach` of that `nuisance`, without its noise."""
        amounts = (self._amounts(nuisance + reach) + self._amounts(nuisance - reach)) / 2 - self._amounts(
            nuisance
        )
        return np.tensordot(amounts, self._raw * self._kept[:, None], 1)

    def _with_raw_sums(self, terms: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return terms + shares * (self._raw - terms).sum(axis=1, keepdims=True)

    @property
    def slope(self) -> np.ndarray:
        """[bins, components]: half the change from one width below the prior's centre to one above."""
        return (self.change(self.centre + self.width) - self.change(self.centre - self.width)) / 2

    def noise(self, nuisance: float) -> np.ndarray:
        """[bins, components]: the variance of the `change` at that `nuisance`, from the finite simulation."""
        return np.tensordot(np.square(self._amounts(nuisance)), self._noise, 1)

    def sides(self, reach: float) -> np.ndarray:
        """[up or down, bins, components]: HistFactory's changes at ±1, for it to meet the curve at ±`reach`.

        Both are counted from the prior's centre, in its widths.
        """
        centre = self.change(self.centre)
        above, below = (self.change(self.centre + step * self.width) - centre for step in (reach, -reach))
        # What its interpolation makes of a change that is 1 on both sides.
        of_even = reach if reach >= 1 else reach**2 * (15 - 10 * reach**2 + 3 * reach**4) / 8
        odd, even = (above - below) / (2 * reach), (above + below) / (2 * of_even)
        return np.array([even + odd, even - odd])

    def influences(self, nuisance: float | None, moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How each event moves some results, through the `change` at a `nuisance` or else its template.

        `moves[bins × components, results]` is how they move with each share of the templates. Returns
        [events, results] for the nominal events, and for those of other files.
        """
        through = self._nominal
        if nuisance is not None:
            through = sum(
                own * amount for own, amount in zip(self._events, self._amounts(nuisance), strict=True)
            )
        found = self._centred(through @ moves)
        return found[: self._nominal_events], found[self._nominal_events :]

    def _centred(self, influences: np.ndarray) -> np.ndarray:
        """Each sample is normalised, so only the differences between its events count."""
        groups, event_shares = self._channels
        sums = sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups))))) @ influences
        return influences - event_shares[:, None] * sums[groups]


def _contributions(
    variation: Variation, knots: list[int], binning: Binning
) -> tuple[list[sparse.csr_array], tuple[np.ndarray, np.ndarray]]:
    """By knot, what each event adds to the templates: [events, bins × components], the nominal first.

    A channel keeps its number of events before the cut, so a change of efficiency changes its templates' sum.
    Also returns each event's sample, which is its channel and its file list, and its share of that.
    """
    nominal = variation.knots[0]
    count = binning.grid.predicted + 1
    places, used = binning.places(nominal.cells, nominal.channels)
    in_turn = [0] if variation.is_paired else sorted(knots, key=abs)
    samples = [variation.knots[knot] for knot in in_turn]
    shares = [sample.shares for sample in samples]
    of_component = np.bincount(places % binning.shape[1], nominal.shares[used], binning.shape[1])
    starts = np.cumsum([0, *map(len, shares)])
    matrices = []
    for knot in knots:
        sample = variation.knots[knot]
        places, used = binning.places(sample.cells, sample.channels)
        values = sample.shares[used] / of_component[places % binning.shape[1]]
        rows = used + (0 if variation.is_paired else starts[in_turn.index(knot)])
        matrices.append(sparse.csr_array((values, (rows, places)), (starts[-1], math.prod(binning.shape))))
    groups = [sample.channels + count * at for at, sample in enumerate(samples)]
    return matrices, (np.concatenate(groups), np.concatenate(shares))


def added_covariance(curves: Sequence[Curve], nuisances: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """[results, results]: what the `curves` at those `nuisances` add to the simulation's covariance.

    `moves` is as for `Curve.influences`. All the curves share the nominal events, so those count together.
    """
    before, _ = curves[0].influences(None, moves)
    after, of_others = before.copy(), 0
    for curve, nuisance in zip(curves, nuisances, strict=True):
        shared, own = curve.influences(nuisance, moves)
        after += shared
        of_others += own.T @ own
    return after.T @ after - before.T @ before + of_others


def denoise(curves: Sequence[Curve], shares: np.ndarray, yields: np.ndarray, variances: np.ndarray) -> None:
    """Take the noise out of the `curves`. `shares`, `yields` and `variances` are of a fit without them."""
    for curve in curves:
        curve.shrink(shares, variances)
    slopes = [curve.slope @ yields for curve in curves]
    errors = np.sqrt(variances)

    def imitation(slopes: list[np.ndarray]) -> np.ndarray:
        columns = np.column_stack([shares, *slopes])
        # The nuisances' constraints keep a faint slope from imitating much.
        design = np.vstack([columns / errors[:, None], np.eye(columns.shape[1])[len(yields) :]])
        sizes = np.linalg.norm(design, axis=0)
        return columns / sizes @ np.linalg.pinv(design / sizes)[:, : len(errors)] / errors

    by_all = imitation(slopes)
    for at, curve in enumerate(curves):
        curve.restore(shares, imitation([*slopes[:at], *slopes[at + 1 :]]), by_all)
