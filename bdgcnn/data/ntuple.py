"""Writing the probability ntuple: a TTree with one entry for each input entry."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import awkward as ak
import numpy as np
import uproot

from bdgcnn.outputs import to_json

TREE, METADATA, COUNTER = "bdgcnn", "bdgcnn_metadata", "bdgcnn_n"
NTUPLE_FORMAT = 2
# Each write makes a basket in every branch, and small baskets are slow and large.
BYTES_PER_WRITE = 2**21

Columns = Mapping[str, np.ndarray | ak.Array]


class NtupleWriter:
    """`example` gives the branches' names and types; it may be empty."""

    def __init__(self, file: BinaryIO, example: Columns, name: str = TREE) -> None:
        self._file = uproot.recreate(file)
        types = {
            key: column.type.content if isinstance(column, ak.Array) else (column.dtype, column.shape[1:])
            for key, column in example.items()
        }
        # mktree, since assigning to a key would make an RNTuple, which AddFriend rejects.
        self._tree = self._file.mktree(
            name, types, title="bdgcnn probabilities", counter_name=lambda _: COUNTER
        )
        self._waiting: list[Columns] = []
        self._bytes = 0

    def add(self, columns: Columns) -> None:
        self._waiting.append(columns)
        self._bytes += sum(column.nbytes for column in columns.values())
        if self._bytes >= BYTES_PER_WRITE:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            names = self._waiting[0]
            self._tree.extend(
                {name: np.concatenate([part[name] for part in self._waiting]) for name in names}
            )
        self._waiting, self._bytes = [], 0

    def finish(self, metadata: Mapping[str, Any]) -> int:
        """Returns the number of entries written."""
        self._flush()
        entries = self._tree.num_entries
        self._file[METADATA] = to_json(dict(metadata))
        self._file.close()
        return entries


def read_metadata(path: Path) -> dict[str, Any]:
    """The metadata of a finished ntuple; empty if the file is anything else."""
    try:
        with path.open("rb") as handle, uproot.open(handle) as file:
            return json.loads(str(file[METADATA]))
    except Exception:  # whatever is wrong with it, it is not a finished output
        return {}
