"""Expressions over whole entries, before their lists are sorted into taus and points."""

from collections.abc import Iterable, Mapping

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions import Name, Scope, Value
from bdgcnn.io.jagged import element, flat, have_equal_lengths, values_per_entry, with_values


class EntryScope(Scope):
    """A scope whose rows are entries, and whose points are the values of one collection's lists.

    Args:
        arrays: the branches. There must be at least one.
        names: those that the expressions read.
        known: values that are no branch, such as a shift's strength.

    Attributes:
        lists: the branches among `names` that are read as whole lists.
    """

    def __init__(
        self, arrays: Mapping[str, ak.Array], names: Iterable[Name], known: Mapping[Name, Value] | None = None
    ) -> None:
        self._arrays = arrays
        self.lists = [name for name, position in names if position is None and arrays[name].ndim > 1]
        self._like = arrays[self.lists[0]] if self.lists else next(iter(arrays.values()))
        for name in self.lists[1:]:
            if not have_equal_lengths(self._like, arrays[name]):
                raise InputError(
                    f"{self.lists[0]!r} and {name!r} must be lists of one collection, with equal lengths. "
                    "Take each collection apart, or go from one to the other with x[index]."
                )
        super().__init__(values_per_entry(self._like), self._value_of)
        self._known.update(known or {})

    def _value_of(self, name: Name) -> Value:
        array = self._arrays[name.name]
        if name.position is None:
            return Value(flat(array), array.ndim > 1)
        if array.ndim != 2:
            raise InputError(f"{name.name}[{name.position}] needs one list for each entry.")
        return Value(element(array, name.position), False)

    def as_branch(self, text: str) -> ak.Array:
        """The expression `text` as a branch: lists like those that it reads, or one value for each entry."""
        value = self.evaluate(text)
        if value.per_point:
            return with_values(self._like, value.array)
        return ak.Array(np.array(np.broadcast_to(value.array, self.sizes.shape)))
