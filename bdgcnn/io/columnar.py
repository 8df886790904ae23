"""Trees that are not ROOT's: an awkward array in memory, and a Parquet file."""

import hashlib
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import awkward as ak
import fsspec
import numpy as np

from bdgcnn.errors import InputError
from bdgcnn.expressions.parse import LARGEST_EXACT_INTEGER
from bdgcnn.io.arrays import AROUND_ONE_TYPE, EventArray, FieldPath, paths_in
from bdgcnn.io.sources import Source
from bdgcnn.io.trees import Tree

ENTRIES_PER_BLOCK = 65_536
# The end of a Parquet file describes all of it.
FOOTER_BYTES = 2**16


#: Ends the path of a branch that counts a collection.
COUNTER = "(count)"


def _plain(array: ak.Array, name: str) -> ak.Array:
    """A column as ROOT would store it. A null list is empty, a null number NaN, and a category its value."""
    kind = array.type.content
    has_options = False
    while isinstance(kind, AROUND_ONE_TYPE) and kind.parameter("__array__") not in ("string", "bytestring"):
        has_options |= isinstance(kind, ak.types.OptionType)
        kind = kind.content
    if isinstance(kind, ak.types.RecordType):
        return array
    if ak.is_categorical(array):
        return _plain(ak.from_categorical(array), name)
    if isinstance(kind, ak.types.UnknownType):  # all its lists are empty, or all its values null
        return _plain(ak.values_astype(array, np.float64, including_unknown=True), name)
    if not has_options:
        return array
    if isinstance(kind, ak.types.NumpyType):
        array = _numbers_without_nulls(array, np.dtype(kind.primitive), name)
    elif kind.parameter("__array__") == "string":
        array = ak.fill_none(array, "", axis=-1)
    # From the inside out, since filling a level that has no null can reach into the next.
    for axis in reversed(range(array.ndim - 1)):
        array = ak.fill_none(array, [], axis=axis)
    return array


def _numbers_without_nulls(array: ak.Array, dtype: np.dtype, name: str) -> ak.Array:
    """Whole numbers become floats if there is a null among them, and otherwise keep their type."""
    if dtype.kind in "iub" and ak.any(ak.is_none(array, axis=-1), axis=None):
        array, dtype = ak.values_astype(array, np.float64), np.dtype(np.float64)
        if ak.any(abs(array) >= LARGEST_EXACT_INTEGER, axis=None):
            raise InputError(
                f"{name!r} has nulls among integers of 2**53 or more. Fill them, as ak.fill_none does."
            )
    return ak.fill_none(array, np.array(np.nan if dtype.kind == "f" else 0, dtype)[()], axis=-1)


class _RecordTree(Tree):
    """A tree of records, in which the field `pt` of `Tau` is the branch `Tau.pt`.

    NanoAOD's names for a collection's branches, Tau_pt and nTau, work too, so that one config reads both.
    """

    @abstractmethod
    def _column(self, path: FieldPath, start: int, stop: int) -> ak.Array: ...

    def __init__(
        self, source: Source, entries: int, paths: list[FieldPath], uuid: str, size: int | None
    ) -> None:
        super().__init__(source, "events", entries, [(".".join(path), path) for path in paths], uuid, size)

    @cached_property
    def _as_in_nanoaod(self) -> dict[str, FieldPath]:
        names = {name.replace(".", "_"): path for name, path in self._by_path.items()}
        for name in self.leaves:
            names.setdefault(f"n{name.partition('.')[0]}", (*self._by_path.get(name, ()), COUNTER))
        return names

    def _paths(self, name: str) -> list[str]:
        return super()._paths(name) or [name] * (name in self._as_in_nanoaod)

    def _branch(self, name: str) -> Any:
        return super()._branch(name) if super()._paths(name) else self._as_in_nanoaod[name]

    def _array(self, branch: Any, start: int, stop: int) -> ak.Array:
        path = branch[:-1] if branch[-1] == COUNTER else branch
        array = _plain(self._column(path, start, stop), ".".join(path))
        return ak.values_astype(ak.num(array, axis=1), np.int32) if branch[-1] == COUNTER else array


class ArrayTree(_RecordTree):
    """The array `events` of a `source` in memory."""

    kind = "array"

    def __init__(self, source: Source, events: EventArray) -> None:
        self._events = events
        super().__init__(source, events.entries, events.paths, source.content_id, None)

    def _column(self, path: FieldPath, start: int, stop: int) -> ak.Array:
        return self._events.column(path, start, stop)

    def _block_ends(self, branches: Sequence[Any]) -> Iterable[int]:
        return range(0, self.entries, ENTRIES_PER_BLOCK)


def _without_categories(kind: Any) -> Any:
    """The Arrow type `kind` with each dictionary replaced by the type of its values."""
    import pyarrow

    kind = getattr(kind, "storage_type", kind)
    if pyarrow.types.is_dictionary(kind):
        return kind.value_type
    if pyarrow.types.is_struct(kind):
        return pyarrow.struct([field.with_type(_without_categories(field.type)) for field in kind])
    if pyarrow.types.is_list(kind) or pyarrow.types.is_large_list(kind):
        field = kind.value_field.with_type(_without_categories(kind.value_type))
        return pyarrow.list_(field) if pyarrow.types.is_list(kind) else pyarrow.large_list(field)
    return kind


def _from_arrow(table: Any) -> ak.Array:
    """A table of one column as an array with one field."""
    field = table.schema.field(0)
    plain = table.schema.set(0, field.with_type(_without_categories(field.type)))
    return ak.from_arrow(table.cast(plain).replace_schema_metadata())


def parquet_module() -> Any:
    """pyarrow's, which is an extra."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            "Parquet needs bdgcnn's extra 'parquet'. In its folder: pip install '.[parquet]'."
        ) from None
    return pyarrow.parquet


class ParquetTree(_RecordTree):
    """The Parquet file of a `source`, open as `file`."""

    kind = "Parquet"

    def __init__(self, source: Source, file: BinaryIO) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - FOOTER_BYTES))
        uuid = hashlib.sha256(file.read()).hexdigest()[:32]
        self._file = parquet_module().ParquetFile(file)
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._ends = np.cumsum([0, *(group.num_rows for group in groups)])
        empty = self._file.schema_arrow.empty_table()
        self._empty: dict[str, ak.Array] = {}
        paths: list[FieldPath] = []
        for at, name in enumerate(empty.column_names):
            try:
                self._empty[name] = _from_arrow(empty.select([at]))
            except Exception:  # a type that awkward lacks matters only if the config reads that column
                paths.append((name,))
            else:
                paths += paths_in(self._empty[name].type)
        self._latest_columns: dict[str, tuple[range, ak.Array]] = {}
        super().__init__(source, int(self._ends[-1]), paths, uuid, size)

    @cached_property
    def _columns_without_nulls(self) -> set[str]:
        """Those for which every row group's statistics count none. An empty list counts as one there."""
        metadata, clean = self._file.metadata, set(self._empty)
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for column in map(group.column, range(group.num_columns)):
                statistics = column.statistics
                if not (statistics and statistics.has_null_count and statistics.null_count == 0):
                    clean -= {name for name in clean if f"{column.path_in_schema}.".startswith(f"{name}.")}
        return clean

    def may_have_nulls(self, name: str) -> bool:
        """Whether the type of the branch `name` allows a null, and its statistics do not rule one out."""
        if not self._paths(name) or (path := self._branch(name))[-1] == COUNTER:
            return False
        allows_nulls = re.search(r"\?|option", str(self._empty[path[0]][path].type))
        return bool(allows_nulls) and path[0] not in self._columns_without_nulls

    def _column(self, path: FieldPath, start: int, stop: int) -> ak.Array:
        if start == stop:
            return self._empty[path[0]][path]
        groups = range(np.searchsorted(self._ends, start, "right") - 1, np.searchsorted(self._ends, stop))
        if self._latest_columns.get(path[0], (None,))[0] != groups:
            table = self._file.read_row_groups(groups, [path[0]], use_threads=False)
            self._latest_columns[path[0]] = groups, _from_arrow(table.select([path[0]]))
        first = self._ends[groups[0]]
        return self._latest_columns[path[0]][1][path][start - first : stop - first]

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
