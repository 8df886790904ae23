"""Events that are given as an array: a plain awkward one, coffea's NanoEvents, or one of dask-awkward."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import awkward as ak
import numpy as np

from bdgcnn.errors import InputError

#: The fields that lead to a column, such as ("Tau", "pt").
FieldPath = tuple[str, ...]
AROUND_ONE_TYPE = (ak.types.ArrayType, ak.types.ListType, ak.types.RegularType, ak.types.OptionType)


def is_lazy(events: object) -> bool:
    """Whether `events` is an array of dask-awkward, which need not be installed."""
    return any(kind.__module__.startswith("dask_awkward.") for kind in type(events).__mro__)


def is_array(events: object) -> bool:
    """Whether `events` is an array, and not the name of a file."""
    return isinstance(events, ak.Array) or is_lazy(events)


def paths_in(kind: ak.types.Type, above: FieldPath = ()) -> Iterator[FieldPath]:
    """All the fields of the type `kind`, and their fields in turn, each after the path `above`."""
    while isinstance(kind, AROUND_ONE_TYPE):
        kind = kind.content
    if not (isinstance(kind, ak.types.RecordType) and kind.fields):
        return
    for name, content in zip(kind.fields, kind.contents, strict=True):
        yield (*above, name)
        yield from paths_in(content, (*above, name))


class EventArray:
    """The columns of an array of `events`. Of a lazy array, only those that are asked for are computed.

    Attributes:
        asked_for: the paths of the columns that were asked for so far.
    """

    def __init__(self, events: Any) -> None:
        if not (is_array(events) and events.ndim == 1 and events.fields):
            raise InputError(
                "The events must be an awkward array with one record of branches for each entry."
            )
        self.events = events
        self.asked_for: set[FieldPath] = set()
        self._columns: dict[FieldPath, ak.Array] = {}

    @cached_property
    def empty(self) -> ak.Array:
        """No entries, but every column."""
        form = self.events.form if is_lazy(self.events) else self.events.layout.form
        return ak.Array(form.length_zero_array())

    @cached_property
    def paths(self) -> list[FieldPath]:
        """Those of all its columns."""
        return list(paths_in(self.empty.type))

    @cached_property
    def entries(self) -> int:
        """Its length."""
        return int(ak.num(self.events, axis=0).compute() if is_lazy(self.events) else len(self.events))

    def column(self, path: FieldPath, start: int, stop: int) -> ak.Array:
        """The column at that `path`, from entry `start` up to `stop`."""
        self.asked_for.add(path)
        if start == stop:
            return self.empty[path]
        if path not in self._columns:
            self._columns[path] = self.events[path].compute() if is_lazy(self.events) else self.events[path]
        return self._columns[path][start:stop]

    def digest(self) -> str:
        """A hash of the columns that were `asked_for`."""
        digest = hashlib.sha256()
        for path in sorted(self.asked_for):
            form, _, buffers = ak.to_buffers(ak.to_packed(self.column(path, 0, self.entries)))
            digest.update(f"{path} {form.to_json()}".encode())
            for buffer in buffers.values():
                digest.update(np.ascontiguousarray(buffer).data)
        return digest.hexdigest()[:32]
