"""Writing ROOT files: the probability ntuple, the list of friends, and histograms with labelled bins."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import uproot
from uproot.writing import identify

from bdgcnn.errors import InputError
from bdgcnn.io.columnar import parquet_module
from bdgcnn.io.sources import Source
from bdgcnn.locking import taking_turns
from bdgcnn.outputs import atomic_file, local_path, to_json, writing

TREE = "bdgcnn"
SUFFIX = ".bdgcnn.root"
PARQUET_SUFFIX = ".bdgcnn.parquet"
METADATA = "bdgcnn_metadata"
TOTALS = "bdgcnn_totals"
FRIENDS = "friends.tsv"
FRIENDS_HEADER = ["input", "ntuple"]
NTUPLE_FORMAT = 4
# Each write makes a basket in every branch, and small baskets are slow and large.
BYTES_PER_WRITE = 2**21

Columns = Mapping[str, np.ndarray | ak.Array]


def _counter_of(branch: str) -> str:
    """The branch that holds the length of a list `branch` in each entry."""
    return "bdgcnn_n_draws" if branch.startswith("bdgcnn_draws_") else "bdgcnn_n"


def _type_of(column: np.ndarray | ak.Array) -> Any:
    if isinstance(column, ak.Array):
        return column.type.content
    return "string" if column.dtype.kind == "U" else (column.dtype, column.shape[1:])


def _joined(parts: Sequence[Columns]) -> Columns:
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {name: ak.Array(own) if _type_of(own) == "string" else own for name, own in columns.items()}


class _TreeWriter:
    """Appends to a new TTree `name` in `directory`, with the branches of the columns `example`."""

    def __init__(self, directory: Any, name: str, example: Columns) -> None:
        types = {key: _type_of(column) for key, column in example.items()}
        # mktree, since assigning to a key would make an RNTuple, which AddFriend rejects.
        self.tree = directory.mktree(name, types, title=name, counter_name=_counter_of)
        self._waiting: list[Columns] = []
        self._bytes = 0

    def add(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._bytes += sum(column.nbytes for column in columns.values())
        if self._bytes >= BYTES_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        if self._bytes:
            self.tree.extend(_joined(self._waiting))
        self._waiting = []
        self._bytes = 0


class NtupleWriter:
    """Writes TTrees, a few entries at a time, and then their metadata.

    Args:
        file: open for writing, and empty.
        examples: by tree, the main one first: columns that give the branches' names and types. They may have
            no entries.
    """

    def __init__(self, file: BinaryIO, examples: Mapping[str, Columns]) -> None:
        self._file = uproot.recreate(file)
        self._trees = {name: _TreeWriter(self._file, name, example) for name, example in examples.items()}

    def add(self, trees: Mapping[str, Columns]) -> None:
        """Append entries. Each of `trees` has an array `[entries, ...]` for each branch of its example."""
        for name, columns in trees.items():
            self._trees[name].add(columns)

    def _flush(self) -> None:
        for writer in self._trees.values():
            writer.flush()

    def finish(self, metadata: Mapping[str, Any], totals: Mapping[str, float]) -> int:
        """Close the file, and return the number of entries in the main tree.

        Args:
            metadata: of this file alone.
            totals: numbers that `hadd` is to add up. They are stored as a histogram with labelled bins.
        """
        self._flush()
        entries = next(iter(self._trees.values())).tree.num_entries
        self._file[METADATA] = to_json({**metadata, "entries": entries})
        values = np.array([1, entries, *totals.values()], float)
        axes = {"": ["files", "entries", *totals]}
        self._file[TOTALS] = histogram("totals", values, np.zeros_like(values), axes)
        self.close()
        return entries

    def close(self) -> None:
        """Let go of the file, finished or not."""
        self._file.close()


class ParquetWriter:
    """Writes the main tree's columns as Parquet. `file` and `examples` are as for `NtupleWriter`."""

    def __init__(self, file: BinaryIO, examples: Mapping[str, Columns]) -> None:
        self._writer = parquet_module().ParquetWriter(file, self._table(examples).schema, compression="zstd")
        self._entries = 0

    @staticmethod
    def _table(trees: Mapping[str, Columns]) -> Any:
        return ak.to_arrow_table(ak.to_packed(ak.Array(dict(trees[TREE]))), extensionarray=False)

    def add(self, trees: Mapping[str, Columns]) -> None:
        """Append the entries of the main one of the `trees`."""
        table = self._table(trees)
        self._writer.write_table(table)
        self._entries += len(table)

    def finish(self, metadata: Mapping[str, Any], totals: Mapping[str, float]) -> int:
        """Store the `metadata`, which has the `totals` too, and return the number of entries."""
        if not self._entries:
            # awkward cannot read a file that has no row group.
            self._writer.write_table(self._writer.schema.empty_table())
        self._writer.add_key_value_metadata({METADATA: to_json({**metadata, "entries": self._entries})})
        self.close()
        return self._entries

    def close(self) -> None:
        """Let go of the file, finished or not. pyarrow would otherwise write to it after it is closed."""
        self._writer.close()


def _metadata_parts_and_entries(handle: BinaryIO, is_parquet: bool) -> tuple[dict[str, Any], int, int]:
    if is_parquet:
        footer = parquet_module().read_metadata(handle)
        return json.loads(footer.metadata[METADATA.encode()]), 1, footer.num_rows
    with uproot.open(handle) as file:
        metadata = json.loads(str(file[METADATA]))
        entries = file[TREE].num_entries if TREE in file else metadata.get("entries")
        return metadata, len(file.keys(filter_name=METADATA)), entries


def read_metadata(path: str | Path) -> dict[str, Any]:
    """The metadata of a file that `predict` or `select` wrote.

    Args:
        path: a local ROOT or Parquet file.

    Raises:
        InputError: for any other file, and for one that was merged: its metadata is of one part alone.
    """
    try:
        with local_path(path).open("rb") as handle:
            metadata, parts, entries = _metadata_parts_and_entries(handle, Source(str(path)).is_parquet)
    except Exception as error:  # each kind of damage has its own error
        raise InputError(f"{path} is not a finished ntuple of bdgcnn: {error}") from None
    if parts > 1 or entries != metadata.get("entries"):
        raise InputError(
            f"{path} was merged or skimmed, so its metadata is not that of its {entries:,} entries. After "
            f"hadd, the histogram {TOTALS} has the sums, and each part's metadata is one cycle of {METADATA}."
        )
    return metadata


def read_friends(folder: Path) -> dict[str, str]:
    """Which input each ntuple in `folder` belongs to, from its friends.tsv. Empty if it has none.

    The keys are the ntuples' paths below the folder.
    """
    path = folder / FRIENDS
    if not path.is_file():
        return {}
    with writing(path), path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        lines = [line for line in csv.reader(file, delimiter="\t") if line]
    if lines[:1] != [FRIENDS_HEADER] or any(len(line) != 2 for line in lines):
        raise InputError(f"{path} is not a list that predict wrote. Move it, or choose another output.")
    return {ntuple: source for source, ntuple in lines[1:]}


def add_friends(folder: Path, pairs: Sequence[tuple[Source, Path]]) -> None:
    """Add `pairs` of an input and its ntuple to the friends.tsv in `folder`.

    The pairs of earlier jobs stay, if their ntuples still exist.
    """
    own = {str(target.relative_to(folder)): str(source) for source, target in pairs}
    with writing(folder / FRIENDS):
        folder.mkdir(parents=True, exist_ok=True)
    with taking_turns(folder / FRIENDS):
        listed = read_friends(folder)
        kept = {name: source for name, source in listed.items() if name in own or (folder / name).exists()}
        if kept | own == listed:
            return
        text = io.StringIO()
        lines = [(source, ntuple) for ntuple, source in (kept | own).items()]
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows([FRIENDS_HEADER, *lines])
        with atomic_file(folder / FRIENDS, overwrite=True) as file:
            file.write(text.getvalue().encode(errors="surrogateescape"))


def _axis(name: str, title: str, labels: Sequence[str]) -> Any:
    texts = [identify.to_TObjString(label) for label in labels]
    # ROOT finds a label's bin in its unique id.
    for number, text in enumerate(texts, 1):
        text.bases[0]._members["@fUniqueID"] = number
    return identify.to_TAxis(
        name, title, len(labels), 0.0, float(len(labels)), fLabels=identify.to_THashList(texts)
    )


def histogram(
    title: str, values: np.ndarray, variances: np.ndarray, axes: Mapping[str, Sequence[str]]
) -> Any:
    """A TH1D or a TH2D with labelled bins, ready to be stored in a file by uproot.

    Its number of entries is the effective one, (Σ values)² / Σ variances.

    Args:
        title: what ROOT draws above it.
        values: the bins' contents, `[x bins]` or `[x bins, y bins]`.
        variances: their squared errors, in the same shape.
        axes: each axis's title, with the labels of its bins; x first.
    """
    # ROOT stores an underflow and an overflow bin on each axis, and x varies fastest.
    stored, squares = (np.pad(table, 1).T.astype(">f8").ravel() for table in (values, variances))
    named = [_axis(name, *axis) for name, axis in zip(("xaxis", "yaxis"), axes.items(), strict=False)]
    entries = values.sum() ** 2 / variances.sum() if variances.sum() else 0.0
    # The zeros are the statistics. With a total weight of zero there, ROOT works them out from the bins.
    if values.ndim == 1:
        return identify.to_TH1x(None, title, stored, entries, *[0.0] * 4, squares, *named)
    return identify.to_TH2x(None, title, stored, entries, *[0.0] * 7, squares, *named)
