"""The ids, label and observers that are copied from an input to its ntuple."""

import re
from collections.abc import Mapping, Sequence

import awkward as ak
import numpy as np

from bdgcnn.config import Config
from bdgcnn.data.layout import Table
from bdgcnn.errors import InputError
from bdgcnn.expressions import RootScope, Scope, parse
from bdgcnn.io.trees import Tree


def is_plain_branch(text: str, definitions: Mapping[str, str]) -> bool:
    """Whether the expression `text` is just a branch, and none of the `definitions`."""
    name = parse(text).bare_name
    return name is not None and name not in definitions


class Copier:
    """Copies the branches `ids` of a `tree`, and the expressions `texts`, as a `config` reads them."""

    def __init__(self, tree: Tree, ids: Sequence[str], texts: Sequence[str], config: Config) -> None:
        self._tree, self._ids, self._texts = tree, ids, texts
        self._definitions = definitions = config.points.define
        self._as_root = config.data.arithmetic == "root"
        self._names = {name: _identifier(name) for name in ids}
        for text in texts:
            key = parse(text).bare_name or text
            self._names[key] = _identifier(key)
            # In a friend, the main tree's branch of that name would win without a word.
            if not is_plain_branch(text, definitions) and self._names[key] in tree:
                raise InputError(
                    f"{tree.source}: {text!r} would be written under the name of the branch "
                    f"{self._names[key]!r}. Give it a name of its own under points.define."
                )
        for key, name in self._names.items():
            if name.startswith("bdgcnn_") or list(self._names.values()).count(name) > 1:
                raise InputError(
                    f"data.observers: {key!r} cannot be written as {name!r}, which is taken. Give it a name "
                    "of its own under points.define."
                )

    def per_row(self, text: str, key: str, table: Table, scope: Scope) -> np.ndarray:
        """[rows]: the expression `text` of the config's `key`, in a `table` and its `scope`.

        A plain branch keeps its type and its bits.
        """
        if is_plain_branch(text, self._definitions):
            value = table.branch(parse(text).names[0])
            if not value.per_point:
                return value.array
        if self._as_root and parse(text).root_steps:
            scope = RootScope(scope)
        return scope.per_row(text, key)

    def columns(self, table: Table, scope: Scope) -> dict[str, np.ndarray | ak.Array]:
        """The output branches for a `table` and its `scope`, with one value or one list for each entry."""
        columns: dict[str, np.ndarray | ak.Array] = {name: table.per_entry(name) for name in self._ids}
        for text in self._texts:
            name = parse(text).bare_name or text
            is_plain = is_plain_branch(text, self._definitions)
            if is_plain and table.arrays[name].ndim == 1:
                columns[name] = self._with_nulls(name, table.per_entry(name))
            elif name not in columns:
                values = np.array(self.per_row(text, "data.label or data.observers", table, scope))
                if table.layout.objects and values.dtype.kind == "U":
                    continue  # uproot cannot write lists of text
                copy = self._with_nulls(name, values) if is_plain else values
                columns[name] = ak.unflatten(copy, table.rows_per_entry) if table.layout.objects else copy
        return {self._names[name]: column for name, column in columns.items()}

    def _with_nulls(self, name: str, values: np.ndarray) -> np.ndarray | ak.Array:
        """Whole numbers with nulls among them are read as floats, and get their type and nulls back here."""
        stored = self._tree.type_of(name).dtype
        # The parts of a Parquet file must all have one type, be there a null in them or not.
        if stored.kind in "iub" and (values.dtype.kind == "f" or self._tree.may_have_nulls(name)):
            return ak.mask(np.nan_to_num(values).astype(stored), ~np.isnan(values))
        return values


def _identifier(name: str) -> str:
    """The name as a C identifier, since ROOT's `Draw` can read no other branch."""
    if name.isascii() and name.isidentifier():
        return name
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:100]
    return plain if plain.isidentifier() else f"_{plain}"
