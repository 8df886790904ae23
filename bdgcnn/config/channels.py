"""The decay channels and their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from bdgcnn.errors import InputError

# The position and the name of the labels that no channel claims.
UNCLAIMED = -1
UNCLAIMED_NAME = "unclaimed"


@dataclass(frozen=True)
class Channels:
    """The channels, in the order that every array of the package has them.

    Attributes:
        names: position i along an axis of channels is `names[i]`.
        label_values: for each channel, the values of `data.label` that it claims.
    """

    names: tuple[str, ...]
    label_values: tuple[tuple[int | str, ...], ...]

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, Sequence[int | str]]) -> "Channels":
        """From a config's `channels`: a `mapping` of each name to its label values."""
        return cls(tuple(mapping), tuple(tuple(values) for values in mapping.values()))

    def __len__(self) -> int:
        return len(self.names)

    def positions(self, labels: np.ndarray) -> np.ndarray:
        """The position of the channel that claims each of the `labels[events]`, or UNCLAIMED."""
        positions = np.full(len(labels), UNCLAIMED, np.int32)
        if labels.dtype.kind == "f" and np.isnan(labels).all():
            return positions  # a column of nulls has no type that could be wrong
        for position, values in enumerate(self.label_values):
            if labels.dtype.kind == "U":
                values = tuple(map(str, values))
            elif texts := [value for value in values if isinstance(value, str)]:
                raise InputError(
                    f"channels.{self.names[position]} is the text {texts[0]!r}, but data.label holds numbers."
                )
            positions[np.isin(labels, values)] = position
        return positions
