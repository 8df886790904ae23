"""The config's sections for pair features, regression targets and discriminants."""

import math
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from bdgcnn.config.fields import ChannelName, Formula, Number, OneOrMore, Positive, Section, Several
from bdgcnn.expressions import quote
from bdgcnn.expressions.pairs import ends_of

# The names in brackets, which no branch has, are the energy and the two angles.
_DELTA = "hypot(`(polar).i` - `(polar).j`, delta_phi(`(azimuth).i`, `(azimuth).j`))"
_SOFTER = "min(`(energy).i`, `(energy).j`)"
#: ln ΔR, ln kT, ln z and ln m², for massless particles at small angles (Qu, Li and Qian, arXiv:2202.03772).
KINEMATIC_PAIRS = (
    f"log({_DELTA})",
    f"log({_SOFTER} * {_DELTA})",
    f"log({_SOFTER} / (`(energy).i` + `(energy).j`))",
    f"log(`(energy).i` * `(energy).j` * {_DELTA} * {_DELTA})",
)


class PairsSection(Section):
    """`points.pairs`: what the first block sees of each edge, beside the features of its two points."""

    energy: Formula | None = None
    direction: Several[Formula] = ()
    features: Annotated[Several[Formula], Field(max_length=32)] = ()

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.direction) != (2 if self.energy else 0):
            raise ValueError("energy goes with two angles in radians, as in direction: [eta, phi].")
        for text in self.features:
            ends_of(text)
        return self

    @property
    def ends(self) -> dict[str, str]:
        """For each name that `expressions` read at an edge's ends, what gives it for a point."""
        kinematic = zip(("(energy)", "(polar)", "(azimuth)"), (self.energy, *self.direction), strict=False)
        named = {name: quote(name) for text in self.features for name in ends_of(text)}
        return {name: text for name, text in kinematic if text} | named

    @property
    def expressions(self) -> tuple[str, ...]:
        """One for each feature of an edge."""
        return (*(KINEMATIC_PAIRS if self.energy else ()), *self.features)


def _listed_unless_none(given: Any) -> Any:
    return given if given is None or isinstance(given, list | tuple) else (given,)


class TargetSection(Section):
    """An item of `targets`: a number that is regressed for each event."""

    value: Formula
    ratio_to: Formula | None = None
    channels: Several[ChannelName] = ()
    weight: Positive = 0.3
    periodic: Annotated[StrictBool | Positive, Field(union_mode="left_to_right")] = False
    logarithmic: bool | None = None
    missing: Annotated[tuple[Number, ...] | None, BeforeValidator(_listed_unless_none)] = None

    @model_validator(mode="after")
    def _angles_are_plain(self) -> Self:
        if self.periodic and (self.ratio_to or self.logarithmic):
            raise ValueError("periodic goes with neither ratio_to nor logarithmic.")
        return self

    @property
    def period(self) -> float | None:
        """After how much a periodic target repeats: `periodic`, or 2π if that is just true."""
        return 2 * math.pi if self.periodic is True else float(self.periodic) or None


def _value_alone(given: Any) -> Any:
    return given if isinstance(given, dict | TargetSection) else {"value": given}


Target = Annotated[TargetSection, BeforeValidator(_value_alone)]


class DiscriminantSection(Section):
    """An item of `discriminants`: P(signal) / (P(signal) + P(background)), for two groups of channels."""

    signal: OneOrMore[ChannelName]
    background: Several[ChannelName] = ()

    @model_validator(mode="after")
    def _groups_are_apart(self) -> Self:
        if both := set(self.signal) & set(self.background):
            raise ValueError(f"{min(both)} is both signal and background.")
        return self
