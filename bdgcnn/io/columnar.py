"""Trees that are not ROOT's: an awkward array in memory, and a Parquet file."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import awkward as ak
import fsspec
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.io.sources import Source
from bdgcnn.io.trees import Tree

ENTRIES_PER_BLOCK = 65_536
# The end of a Parquet file describes all of it.
FOOTER_BYTES = 2**16


def _paths(array: ak.Array, above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The field `pt` of a record `Tau` is the branch `Tau.pt`."""
    for name in array.fields:
        yield ".".join((*above, name)), (*above, name)
        yield from _paths(array[name], (*above, name))


def _without_nulls(array: ak.Array, name: str) -> ak.Array:
    """A list that is null is empty, and a float NaN."""
    if not re.search(r"\?|option", str(array.type)):
        return array
    for axis in range(array.ndim - 1):
        array = ak.fill_none(array, [], axis=axis)
    kind = array.type.content
    while hasattr(kind, "content") and not kind.parameter("__array__"):
        kind = kind.content
    if not (isinstance(kind, ak.types.NumpyType) or kind.parameter("__array__")):
        return array
    filler = np.zeros((), getattr(kind, "primitive", str))[()]
    if filler.dtype.kind == "f":
        filler += np.nan
    elif ak.any(ak.is_none(array, axis=-1), axis=None):
        raise InputError(f"{name!r} has nulls among whole numbers or text. Fill them, as ak.fill_none does.")
    return ak.fill_none(array, filler if filler.dtype.kind != "U" else "", axis=-1)


class ArrayTree(Tree):
    """The awkward array `events` of a `source` in memory."""

    kind = "array"

    def __init__(self, source: Source, events: ak.Array) -> None:
        self._events = events
        super().__init__(source, "events", len(events), list(_paths(events[:0])), source.content_id, None)

    def _array(self, branch: Any, start: int, stop: int) -> ak.Array:
        return _without_nulls(self._events[branch][start:stop], ".".join(branch))

    def _block_ends(self, branches: Sequence[Any]) -> Iterable[int]:
        return range(0, self.entries, ENTRIES_PER_BLOCK)


def _from_arrow(table: Any) -> ak.Array:
    return ak.from_arrow(table.replace_schema_metadata())


def parquet_module() -> Any:
    """pyarrow's, which is an extra."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            "Parquet needs bdgcnn's extra 'parquet'. In its folder: pip install '.[parquet]'."
        ) from None
    return pyarrow.parquet


class ParquetTree(Tree):
    """The Parquet file of a `source`, open as `file`."""

    kind = "Parquet"

    def __init__(self, source: Source, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - FOOTER_BYTES))
        uuid = hashlib.sha256(file.read()).hexdigest()[:32]
        self._file = parquet_module().ParquetFile(file)
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._ends = np.cumsum([0, *(group.num_rows for group in groups)])
        self._empty = _from_arrow(self._file.schema_arrow.empty_table())
        self._latest_columns: dict[str, tuple[range, ak.Array]] = {}
        super().__init__(source, "events", int(self._ends[-1]), list(_paths(self._empty)), uuid, size)

    def _array(self, branch: Any, start: int, stop: int) -> ak.Array:
        if start == stop:
            return _without_nulls(self._empty[branch], "")
        groups = range(np.searchsorted(self._ends, start, "right") - 1, np.searchsorted(self._ends, stop))
        if self._latest_columns.get(branch[0], (None,))[0] != groups:
            table = self._file.read_row_groups(groups, [branch[0]], use_threads=False)
            self._latest_columns[branch[0]] = groups, _from_arrow(table)
        first = self._ends[groups[0]]
        return _without_nulls(
            self._latest_columns[branch[0]][1][branch][start - first : stop - first], ".".join(branch)
        )

    def _block_ends(self, branches: Sequence[Any]) -> Iterable[int]:
        return self._ends


@contextmanager
def open_parquet(source: Source) -> Iterator[ParquetTree]:
    """The tree of a `source` that is a Parquet file."""
    parquet_module()
    with ExitStack() as stack:
        try:
            opener = partial(fsspec.open, source.location) if source.is_remote else Path(source.location).open
            file = stack.enter_context(opener("rb"))
            tree = ParquetTree(source, file)
        except Exception as error:
            raise InputError(
                f"Cannot open {source}: {source.describe(error)}. Is it a whole Parquet file?"
            ) from None
        if not source.is_remote:
            status = Path(source.location).stat()
            tree.identity, tree.last_touched = f"{tree.version} {status.st_mtime_ns}", status.st_ctime_ns
        yield tree
