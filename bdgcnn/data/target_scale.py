"""How a target's values become numbers of about 1 for the network, and back."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bdgcnn.config.extras import TargetSection
from bdgcnn.data.scaling import centre_and_spread
from bdgcnn.errors import InputError
from bdgcnn.progress import log

# Sizes span decades if their 95% quantile is this many times the 5% one, or the 99% one the median.
WIDE_RANGE, LONG_TAIL = 100, 10
# Beyond this many spreads from zero, float32 would round a target by more than 1/10,000 of its spread.
FARTHEST_CENTRE_OF_A_FLOAT = 1000
# sinh of this is still a float32.
LARGEST_LOGARITHM = 80.0
NINES = (-99.0, -999.0, -9999.0, -99999.0, -999999.0, -99.9, -999.9, 999.0, 9999.0, 99999.0, 999999.0)
USUAL_STAND_INS = (-1.0, -9.0, -10.0, -100.0, -1000.0, -10000.0, *NINES)
# A stand-in among the true values occurs more than this many times as often as those beside it.
SPIKE = 10


def wrapped(angles: np.ndarray, period: np.ndarray | float = 2 * np.pi) -> np.ndarray:
    """The same `angles`, within half a `period` of zero. A period of 0 leaves them as they are."""
    return angles - period * np.floor(angles / np.where(period, period, np.inf) + 0.5)


def stand_ins(values: np.ndarray) -> tuple[float, ...]:
    """Those of a target's finite `values` that stand for "not known", such as −999, or −1 among energies."""
    distinct, counts = np.unique(values, return_counts=True)
    # With fewer others, the value may be one of a few true ones, as a charge of −1 is.
    if len(distinct) <= 3:
        return ()
    found = []
    for end, others in ((0, slice(1, None)), (-1, slice(-1))):
        value, rest = distinct[end], distinct[others]
        gap, extent = np.abs(rest - value).min(), np.ptp(rest)
        is_conventional = re.fullmatch(r"-?9+(\.9+)?|-10*", f"{value:.7g}") is not None or gap > 1e4 * extent
        is_the_only_negative = value < 0 <= rest[0] and (counts[0] > 1 or is_conventional)
        if is_the_only_negative or (is_conventional and gap > extent / 2):
            found.append(value)
    # Among the true values, one shows by being far commoner than those beside it.
    beside = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    found += list(distinct[_is_among(distinct, NINES) & (counts > SPIKE * beside)])
    return (float(found[0]), *stand_ins(values[values != found[0]])) if found else ()


def _with_later_ones(missing: tuple[float, ...], values: np.ndarray) -> tuple[float, ...]:
    """The stand-ins `missing`, and the usual ones that are far from the other `values`.

    A file that is scored later may have one that the training's had not.
    """
    known = values[np.isfinite(values) & ~_is_among(values, missing)]
    if not len(known):
        return missing
    margin = np.ptp(known) / 2
    low = known.min() - margin if known.min() < 0 else 0
    far = [value for value in USUAL_STAND_INS if value < low or value > known.max() + margin]
    return tuple(dict.fromkeys([*missing, *far]))


def _knee(ratios: np.ndarray, is_logarithmic: bool | None) -> float | None:
    sizes = np.abs(ratios[ratios != 0])
    if is_logarithmic is False or not len(sizes):
        return None
    least, low, quartile, median, high, most = np.quantile(sizes, [0.01, 0.05, 0.25, 0.5, 0.95, 0.99])
    if not (is_logarithmic or high > WIDE_RANGE * low or most > LONG_TAIL * median):
        return None
    if (ratios > 0).all() or (ratios < 0).all():
        return float(least / 10)
    # Where a value can be 0 or of either sign, the smallest sizes are noise, which a logarithm would magnify.
    return float(quartile)


@dataclass(frozen=True)
class TargetScale:
    """The network regresses (y − `centre`) / `spread`, where y follows from x, the target over `ratio_to`.

    Attributes:
        knee: if it is given, y is asinh(x / knee), a logarithm well above the knee. Otherwise y is x.
        period: of an angle, for which the network's number is in radians; 0 for any other target.
        missing, missing_references: what stands for "not known" in the target, and in its `ratio_to`.
        is_never_negative: whether x never was in the training. A prediction then is not either.
        needs_doubles: whether float32 is too coarse for the results.
    """

    centre: float
    spread: float
    knee: float | None = None
    period: float = 0.0
    missing: tuple[float, ...] = ()
    is_never_negative: bool = False
    needs_doubles: bool = False
    missing_references: tuple[float, ...] = ()

    @classmethod
    def fit(cls, name: str, spec: TargetSection, truths: np.ndarray, references: np.ndarray) -> "TargetScale":
        """The scale of the target `name` with that `spec`, from the training's `truths` and `references`."""
        missing = stand_ins(truths[np.isfinite(truths)]) if spec.missing is None else spec.missing
        is_missing = _is_among(truths, missing)
        if is_missing.any():
            shown = " and ".join(f"{value:g}" for value in missing)
            log.info(
                "targets.%s: %s stands for 'not known', in %.1f%% of the events.",
                name,
                shown,
                100 * is_missing.mean(),
            )
        if spec.missing is None:
            missing = _with_later_ones(missing, truths)
        missing_references = stand_ins(references[np.isfinite(references)])
        if spec.ratio_to:
            missing_references = _with_later_ones(missing_references, references)
        ratios = (truths / references)[~is_missing & ~_is_among(references, missing_references)]
        ratios = ratios[np.isfinite(ratios)]
        if not len(ratios):
            raise InputError(f"targets.{name} is missing in every training event.")
        if spec.period:
            if np.ptp(ratios) > 2 * spec.period:
                raise InputError(
                    f"targets.{name} runs from {ratios.min():.4g} to {ratios.max():.4g}, and its period is "
                    f"{spec.period:.4g}. Give the period as a number, such as periodic: 360."
                )
            centre = spec.period / 2 if ratios.min() >= 0 else 0.0
            return cls(centre, spec.period / (2 * math.pi), period=spec.period, missing=missing)
        if any(
            np.allclose([ratios.min(), ratios.max()], [low, low + 2 * np.pi], atol=0.03)
            for low in (-np.pi, 0)
        ):
            log.warning(
                "targets.%s runs once round the circle. If it is an angle, give it periodic: true.", name
            )
        knee = _knee(ratios, spec.logarithmic)
        centre, spread = map(float, centre_and_spread(np.arcsinh(ratios / knee) if knee else ratios))
        needs_doubles = abs(centre) > FARTHEST_CENTRE_OF_A_FLOAT * spread
        return cls(
            centre, spread, knee, 0.0, missing, bool((ratios >= 0).all()), needs_doubles, missing_references
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TargetScale":
        """Rebuild it from its fields as run.json has `stored` them."""
        scale = cls(**stored)
        return replace(
            scale, missing=tuple(scale.missing), missing_references=tuple(scale.missing_references)
        )

    @property
    def dtype(self) -> type[np.floating]:
        """The type of the results."""
        return np.float64 if self.needs_doubles else np.float32

    def transformed(self, truths: np.ndarray, references: np.ndarray) -> np.ndarray:
        """The `truths` where their errors are Gaussian: as they are or, with a knee, as y.

        One becomes NaN if it or its one of the `references` is not known.
        """
        known = np.where(_is_among(truths, self.missing) | np.isnan(self.factors(references)), np.nan, truths)
        return np.arcsinh(known / references / self.knee) if self.knee else known

    def factors(self, references: np.ndarray) -> np.ndarray:
        """What multiplies y to give a `transformed` value, in rows with those `references`."""
        is_missing = np.isnan(references) | _is_among(references, self.missing_references)
        return np.where(is_missing, np.nan, 1.0 if self.knee else references)

    def untransformed(self, values: np.ndarray, references: np.ndarray) -> np.ndarray:
        """The `transformed` `values` in the target's own units, in rows with those `references`."""
        if self.knee:
            values = self.knee * np.sinh(values.clip(-LARGEST_LOGARITHM, LARGEST_LOGARITHM)) * references
        return np.where(values * references < 0, 0, values) if self.is_never_negative else values

    def slopes(self, values: np.ndarray, references: np.ndarray) -> np.ndarray:
        """The size of the derivative of `untransformed`, at those `values` and `references`."""
        if not self.knee:
            return np.ones_like(values)
        return self.knee * np.cosh(values.clip(-LARGEST_LOGARITHM, LARGEST_LOGARITHM)) * np.abs(references)


def _is_among(truths: np.ndarray, missing: tuple[float, ...]) -> np.ndarray:
    """In float32, since a stand-in such as −99.9 may be stored in either precision."""
    return np.isin(truths.astype(np.float32), np.array(missing, np.float32))
