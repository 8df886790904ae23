"""Field types that take values as people type them."""

import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StrictStr, model_validator

from bdgcnn.errors import suggestion
from bdgcnn.expressions import parse

Item = TypeVar("Item")


class Section(BaseModel):
    """The base of every part of a config. It cannot be changed, and it refuses a key that it lacks."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, given: Any) -> Any:
        if given is None:
            return {}
        if isinstance(given, cls):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"expected keys and values, such as {next(iter(cls.model_fields))}: ...")
        known = cls.model_fields
        for key in given:
            if key not in known:
                hint = suggestion(str(key), known) or f" The keys are {', '.join(known)}."
                raise ValueError(f"unknown key {key!r}.{hint}")
        return given

    def replace(self, **changes: Any) -> Self:
        """A validated copy with the keys in `changes` set. Defaults that depend on them follow."""
        given = {key: getattr(self, key) for key in self.model_fields_set}
        return self.model_validate(given | changes)


class Sized(Section):
    """A section whose `AUTO` keys are chosen from the sample, if they are left out or are "auto".

    Until then they have the values for a sample of the usual size.
    """

    AUTO: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _auto_is_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not (key in cls.AUTO and value == "auto")}

    @property
    def undecided(self) -> list[str]:
        """The keys that are still to be chosen."""
        return [key for key in self.AUTO if key not in self.model_fields_set]


def _as_list(given: Any) -> Any:
    if given is None:
        return ()
    return given if isinstance(given, list | tuple) else (given,)


def _not_boolean(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError(f"expected a number, not {str(given).lower()}.")
    return given


def _expression_text(given: Any) -> Any:
    if isinstance(given, dict | list):
        raise ValueError("YAML read this as a list or mapping. Put quotes around the whole expression.")
    return str(given).lower() if isinstance(given, bool) else given


def _channel_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_]{1,64}", name):
        raise ValueError(
            f"the name {name!r} becomes part of branch names, so it may hold only letters, digits and _ "
            "(64 at most). report.titles gives a channel any title in the report."
        )
    return name


def _path_text(given: Any) -> Any:
    if isinstance(given, int | float):
        raise ValueError("YAML read this path as a number, which can change it. Put quotes around it.")
    return os.fspath(given) if isinstance(given, Path) else given


def _with_categories(given: Any) -> Any:
    """An item {x: [1, 2]} becomes the two inputs x == 1 and x == 2."""
    inputs = []
    for item in _as_list(given):
        values = next(iter(item.values())) if isinstance(item, dict) and len(item) == 1 else None
        if not (isinstance(values, list) and values):
            inputs.append(item)
            continue
        text = str(*item)
        text = text if parse(text).bare_name else f"({text})"
        inputs += [f"{text} == {json.dumps(value, ensure_ascii=False)}" for value in values]
    return inputs


# Lists, for which a single value can stand.
Several = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]
OneOrMore = Annotated[tuple[Item, ...], Field(min_length=1), BeforeValidator(_as_list)]
# A mapping, which is empty if its key has no value.
Table = Annotated[Item, BeforeValidator(lambda given: {} if given is None else given)]
# Numbers. Pydantic alone would take true for 1.
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Count = Annotated[Integer, Field(ge=1)]
Seed = Annotated[Integer, Field(ge=0, lt=2**32)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(gt=0, lt=1)]
# Texts: an expression that parses, a branch with or without backticks, a channel, and a path or URL.
Formula = Annotated[str, BeforeValidator(_expression_text), AfterValidator(lambda text: parse(text).text)]
Features = Annotated[tuple[Formula, ...], BeforeValidator(_with_categories)]
LabelValue = Annotated[Integer | StrictStr, Field(union_mode="left_to_right")]
BranchName = Annotated[str, AfterValidator(lambda name: name.strip("`"))]
ChannelName = Annotated[str, AfterValidator(_channel_name)]
Location = Annotated[str, Field(pattern=r"^[^\x00]+$"), BeforeValidator(_path_text)]


class FriendSection(Section):
    """An item of `friends`: a tree that adds branches to an input's."""

    files: Location | None = None
    tree: str | None = None
    by_position: bool = False

    @model_validator(mode="after")
    def _is_another_tree(self) -> Self:
        if not (self.files or self.tree):
            raise ValueError("a friend needs files, or a tree in the input's own file.")
        return self

    @property
    def suits_any_input(self) -> bool:
        """Whether each input has its own, so that the friend can be looked for beside a new one."""
        return not self.files or "{stem}" in self.files or "{folder}" in self.files


def _as_friend(given: Any) -> Any:
    return given if isinstance(given, dict | FriendSection) else {"files": given}


Friends = Several[Annotated[FriendSection, BeforeValidator(_as_friend)]]


class FileGroup(Section):
    """One item of `data.files`: paths, globs or URLs, and what is peculiar to those files."""

    files: OneOrMore[Location]
    channel: ChannelName | None = None
    tree: str | None = None
    friends: Friends = ()
    cross_section: Positive | None = None
    sum_of_weights: Annotated[Positive | StrictStr | None, Field(union_mode="left_to_right")] = None

    @model_validator(mode="after")
    def _has_a_whole_normalisation(self) -> Self:
        if (self.cross_section is None) != (self.sum_of_weights is None):
            raise ValueError(
                "cross_section and sum_of_weights go together. The second is the sum of the generator's "
                "weights before any skim: a number, or a tree and its branch, such as Runs/genEventSumw."
            )
        if isinstance(self.sum_of_weights, str) and not all(self.sum_of_weights.rpartition("/")):
            raise ValueError(
                "sum_of_weights must be a number above 0, or a tree and its branch: Runs/genEventSumw."
            )
        return self


def _as_group(given: Any) -> Any:
    return given if isinstance(given, dict | FileGroup) else {"files": given}


def _all_or_none_are_normalised(groups: tuple[FileGroup, ...]) -> tuple[FileGroup, ...]:
    lacking = [group.files[0] for group in groups if group.cross_section is None]
    if 0 < len(lacking) < len(groups):
        raise ValueError(f"some files have a cross_section, and {lacking[0]} has none. Give every group one.")
    return groups


FileGroups = Annotated[
    OneOrMore[Annotated[FileGroup, BeforeValidator(_as_group)]], AfterValidator(_all_or_none_are_normalised)
]
