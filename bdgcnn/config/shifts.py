"""A declared way in which the data may differ from the simulation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bdgcnn.config.fields import (
    BranchName,
    FileGroup,
    FileGroups,
    Formula,
    Number,
    Positive,
    Section,
    Several,
    Table,
)
from bdgcnn.expressions import Name, needs
from bdgcnn.expressions.parity import ignores_sign

STRENGTH = Name("strength")


class OtherWeights(Section):
    """A shift's `weight`: what stands in for `data.weight` at +1σ and, if it is known, at −1σ."""

    up: Formula
    down: Formula | None = None


class OtherFiles(Section):
    """A shift's `files`: another simulation, which stands for +1σ, and perhaps one for −1σ."""

    up: FileGroups
    down: FileGroups | None = None


def _up_alone(given: Any) -> Any:
    has_sides = isinstance(given, OtherWeights | OtherFiles) or (
        isinstance(given, dict) and "files" not in given
    )
    return given if has_sides or given is None else {"up": given}


class ShiftSection(Section):
    """An item of `systematics` or of `stress.shifts`. It changes the inputs, the weights or the files."""

    sigma: Positive | None = None
    one_sided: bool = False
    strengths: Annotated[Several[Number], Field(max_length=100)] = ()
    keep: Formula | None = None
    set: Table[dict[BranchName, Formula]] = {}
    weight: Annotated[OtherWeights | None, BeforeValidator(_up_alone)] = None
    files: Annotated[OtherFiles | None, BeforeValidator(_up_alone)] = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        other = self.weight or self.files
        if sum(map(bool, (self.expressions, self.weight, self.files))) > 1:
            raise ValueError("give only one of: set and keep; weight; files.")
        if other and (self.sigma or self.strengths):
            raise ValueError("up and down are the values at ±1σ, so leave out sigma and strengths.")
        if other and other.down and self.one_sided:
            raise ValueError("one_sided cannot go with down.")
        if not other and STRENGTH not in needs(self.expressions, {})[1]:
            raise ValueError("set or keep must use strength, as in set: {energy: energy * (1 + strength)}.")
        if not (other or self.sigma or self.strengths):
            raise ValueError("give sigma, the strength at one standard deviation, or strengths to scan.")
        return self

    @property
    def expressions(self) -> list[str]:
        """Those of `set` and `keep`."""
        return [text for text in (*self.set.values(), self.keep) if text]

    @property
    def kind(self) -> Literal["inputs", "weight", "files"]:
        """What it changes."""
        return "weight" if self.weight else "files" if self.files else "inputs"

    @property
    def is_one_sided(self) -> bool:
        """Whether only the size of its strength counts: it is declared so, or is written like a smearing."""
        texts = self.expressions
        return self.one_sided or (bool(texts) and all(ignores_sign(text, STRENGTH.name) for text in texts))

    @property
    def knots(self) -> tuple[int, ...]:
        """The values of its nuisance, other than 0, at which the fit has templates."""
        if other := self.weight or self.files:
            return (-1, 1) if other.down else (1,)
        return (1, 2) if self.is_one_sided else (-2, -1, 1, 2)

    def strength(self, nuisance: float) -> float:
        """The strength at that value of the `nuisance`. Below 0, a `one_sided` shift does nothing."""
        return (self.sigma or 1.0) * (max(nuisance, 0) if self.one_sided else nuisance)

    def files_at(self, nuisance: float) -> tuple[FileGroup, ...]:
        """The other simulation that stands for a `nuisance` of +1 or −1."""
        assert self.files
        return self.files.up if nuisance > 0 else self.files.down or ()

    @property
    def scanned(self) -> list[float]:
        """The strengths that `stress` tries, in rising order."""
        return sorted({*self.strengths} or map(self.strength, self.knots))
