"""Preprocessing: the one path from a tree to clouds, for training, prediction and evaluation alike."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import awkward as ak
import numpy as np

from bdgcnn.config import Config
from bdgcnn.config.channels import UNCLAIMED
from bdgcnn.config.schema import MAX_CLOUD_POINTS
from bdgcnn.cores import in_order
from bdgcnn.data.layout import Layout, Table
from bdgcnn.data.ordering import leading_points
from bdgcnn.data.sample import CAPPED, FAILED_CUT, NO_POINTS, NON_FINITE, Sample, Tally, row_type
from bdgcnn.data.shifts import Shifted, Shifts, branches_of, check_reaches, check_reaches_derived, weights_of
from bdgcnn.data.splits import assign_folds, hash_groups
from bdgcnn.errors import InputError
from bdgcnn.expressions import Name, Scope, Value, needs, parse, truth
from bdgcnn.expressions.functions import Groups
from bdgcnn.hashing import hash_columns, hash_ids, text_codes
from bdgcnn.io.derived import merged_recipes
from bdgcnn.io.jagged import ranges, starts_of
from bdgcnn.io.trees import MAX_VALUES_PER_ENTRY, Tree

POINTS_PER_CHUNK = 131_072
ENTRIES_PER_CHUNK = 4096
# A point counts once for each tau that starts with it.
MAX_POINTS_PER_ENTRY = 10 * MAX_VALUES_PER_ENTRY


@dataclass(frozen=True)
class Chunk:
    """Consecutive entries of one file.

    Attributes:
        first_entry, rows_per_entry: which entries these are, and how many rows each has.
        sample: every row, scored or not.
        tally: what became of those rows.
        copies: the ids, label and observers, as branches for an output ntuple.
        scope: evaluates the config's expressions on these rows, before any rounding, ordering or cap.
        under: gives the same rows under some shifts. Each keeps its channel, its hashes and its fold.
    """

    first_entry: int
    rows_per_entry: np.ndarray
    sample: Sample
    tally: Tally
    copies: dict[str, np.ndarray | ak.Array]
    scope: Scope
    under: Callable[[Sequence[Shifted]], Sample]

    @classmethod
    def blank(cls, config: Config) -> "Chunk":
        """That of a tree with no branches and no entries, under a `config`."""
        none = np.zeros(0, np.int64)
        sample = Sample(np.zeros(0, row_type(config)), np.zeros((0, len(config.points.columns)), np.float32))
        return cls(0, none, sample, Tally(), {}, Scope(none, lambda _: Value(none, False)), lambda _: sample)


class Reader:
    """Checks a tree against a config at once, and then yields its chunks.

    Args:
        tree: an open tree, or events in memory.
        config: says how its branches become clouds.
        labelled: whether rows must get their channel and weight. If not, the tree need not have those
            branches, nor ids and observers, and the label, ids and observers that it has are read and copied.
        weighted: without `labelled`, read the weights too if the tree has them.
        shifts: those that a chunk may be put `under`. The weights of one are read where `weight` is.
    """

    def __init__(
        self, tree: Tree, config: Config, labelled: bool, weighted: bool = False, shifts: Shifts | None = None
    ) -> None:
        self.tree = tree
        self.config = config
        self.labelled = labelled
        data, points = config.data, config.points
        tree.merged = merged_recipes(points.collections)
        label = None if labelled and tree.source.channel else data.label
        if labelled and config.classifies and not label and not tree.source.channel:
            raise InputError(
                f"{tree.source} has no label. Set data.label, or list the file in data.files as "
                "{files: [...], channel: NAME}."
            )
        of_points = [*points.columns, points.sort_by, points.cut]
        inputs = config.all_inputs
        self._input_names = sorted(self._names(inputs), key=str)
        self._extras = [text for text in (label, *data.observers) if text and self._wanted(text)]
        self._ids = [name for name in data.event_id if labelled or name in tree]
        self.has_ids = len(self._ids) == len(data.event_id)
        #: The expression for the weights, if they are read.
        self.weight = data.weight if labelled or (weighted and self._wanted(data.weight or "1")) else None
        other_weights = [text for shift in (shifts or {}).values() for text in weights_of(shift)]
        #: Those of the label, the observers and the shifts' weights that the tree cannot give.
        self.lacking = [
            text for text in (label, *data.observers, *other_weights) if text and not self._wanted(text)
        ]
        # Even a labelled file can lack a target, as one of backgrounds does.
        targets = [target.value for target in config.targets.values()]
        self._targets = [text for text in targets if labelled and self._has_branches_of(text)]
        self.lacking += [text for text in targets if labelled and text not in self._targets]
        other_weights = [text for text in other_weights if text not in self.lacking]
        self._texts = [
            text
            for text in (*inputs, data.cut, self.weight, *other_weights, *self._extras, *self._targets)
            if text
        ]
        binned = config.conformal.observer
        if binned and binned not in self._extras:
            raise InputError(
                f"{tree.source} lacks a branch of {binned!r}, in whose bins the sets are calibrated. For "
                "sets without bins, add --set conformal.observer=null --set conformal.edges=null."
            )
        names = self._names(self._texts)
        for name, shift in (shifts or {}).items():
            check_reaches(name, shift, self._names([*inputs, data.cut, binned]))
            names = list(dict.fromkeys(names + branches_of(shift)))
        self._check_branches(names)
        self.layout = Layout.of(tree, names, data.objects, points.index)
        for name, shift in (shifts or {}).items():
            check_reaches_derived(
                name, shift, self._names([*inputs, data.cut, *data.observers]), tree, self.layout.points
            )
        depends_on_tau = any(name in self.layout.objects for name, _ in self._names(of_points))
        if self.layout.shares_points and not depends_on_tau:
            raise InputError(
                f"{tree.source}: every tau of an entry would get the same cloud. Set points.index, or a "
                "points.cut that picks each tau's own points."
            )
        self._copy_names = self._name_copies()
        used = [*self.layout.points, *self.layout.objects, *(name for name, _ in names), *self._ids]
        self._branches = list(dict.fromkeys(used))
        #: No entries, but every column: making it finds the faults that do not depend on values.
        self.empty_chunk = self._chunk({name: tree.read(name, 0, 0) for name in self._branches}, 0)
        self.empty_chunk.under(
            [Shifted(name, shift, 1.0) for name, shift in (shifts or {}).items() if not shift.weight]
        )

    def _names(self, texts: list) -> list[Name]:
        """The branches that these expressions read, directly or through `points.define`."""
        return needs(filter(None, texts), self.config.points.define)[1]

    def _wanted(self, text: str) -> bool:
        """Whether to read an expression that an unlabelled tree may lack."""
        return self.labelled or self._has_branches_of(text)

    def _has_branches_of(self, text: str) -> bool:
        return all(name in self.tree for name, _ in self._names([text]))

    def _check_branches(self, names: list[Name]) -> None:
        for text in (*self._texts, *self.config.points.define.values()):
            for constant in parse(text).constants:
                if constant in self.tree:
                    raise InputError(
                        f"{self.tree.source}: in {text!r}, {constant} is a constant but also a branch. Write "
                        f"`{constant}` for the branch, or the constant as a number."
                    )
        list_depths = (1, 2) if self.config.data.objects else (1,)
        for name, position in [*names, *map(Name, self._ids)]:
            if name in self.config.points.define and name not in self.tree:
                raise InputError(f"points.define: {name!r} is used above the line that defines it.")
            depth = self.tree.type_of(name).depth
            if position is not None and depth not in list_depths:
                raise InputError(
                    f"{self.tree.source}: {name}[{position}] needs a branch with a list of numbers for each "
                    "entry or each tau."
                )

    def __iter__(self) -> Iterator[Chunk]:
        return in_order(lambda part: self._chunk(*part), self._parts())

    def _parts(self) -> Iterator[tuple[dict[str, ak.Array], int]]:
        """Each chunk's branches, and its first entry."""
        for start, stop in self.tree.blocks(self._branches):
            block = {name: self.tree.read(name, start, stop) for name in self._branches}
            load = self.layout.load(block)
            if (load > MAX_POINTS_PER_ENTRY).any():
                entry = np.argmax(load > MAX_POINTS_PER_ENTRY)
                raise InputError(
                    f"{self.tree.source}: entry {start + entry} pairs its taus with {load[entry]:,} points; "
                    f"the limit is {MAX_POINTS_PER_ENTRY:,}. Check data.objects, or set points.index."
                )
            running = np.cumsum(load)
            at = 0
            while at < stop - start:
                full = int(np.searchsorted(running, running[at] + POINTS_PER_CHUNK, side="right"))
                end = min(full, at + ENTRIES_PER_CHUNK)
                yield {name: array[at:end] for name, array in block.items()}, start + at
                at = end

    def _chunk(self, arrays: dict[str, ak.Array], first_entry: int) -> Chunk:
        with self._naming_the_file():
            table = Table(self.layout, arrays, first_entry)
            sample, scope = self._preprocess(table)
            unclaimed = self._add_channels(sample, table, scope)
            self._add_targets(sample.rows, scope)
            self._add_hashes(sample.rows, table)
            copies = {} if self.labelled else self._copies(table, scope)
        tally = Tally.of(sample.rows["status"], unclaimed if self.labelled else np.zeros(0))
        under = partial(self._under, arrays, first_entry, sample, scope)
        return Chunk(first_entry, table.rows_per_entry, sample, tally, copies, scope, under)

    def _under(
        self,
        arrays: dict[str, ak.Array],
        first_entry: int,
        stored: Sample,
        scope: Scope,
        shifts: Sequence[Shifted],
    ) -> Sample:
        """The rows of `stored`, which `arrays` and `scope` gave, made again under `shifts`."""
        with self._naming_the_file():
            sample = Sample(stored.rows.copy(), stored.points)
            if of_inputs := [shifted for shifted in shifts if shifted.shift.kind == "inputs"]:
                table = Table(self.layout, arrays, first_entry)
                for shifted in of_inputs:
                    shifted.apply(table)
                sample, _ = self._preprocess(table)
                for field in ("source", "channel", "targets", "weight", "content_hash", "event_hash", "fold"):
                    sample.rows[field] = stored.rows[field]
            for shifted in shifts:
                if shifted.shift.weight:
                    is_lacking = any(text in self.lacking for text in weights_of(shifted.shift))
                    sample.rows["weight"] = np.nan if is_lacking else shifted.event_weights(scope)
        return sample

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            # Values too large for float32 become infinite, and are flagged as such.
            with np.errstate(over="ignore"):
                yield
        except InputError as error:
            raise InputError(f"{self.tree.source}: {error}") from None

    def _preprocess(self, table: Table) -> tuple[Sample, Scope]:
        """The rows of `table` with their clouds, weights and observers. It drops the points that are cut."""
        undecided = np.zeros(len(table.sizes), bool)
        if cut := self.config.points.cut:
            passes = self._scope(table, [cut]).per_point(cut)
            undecided = Groups(table.sizes).sum(np.isnan(passes)) > 0
            table.keep_points(truth(passes))
        scope = self._scope(table, [text for text in self._texts if not self._is_copied(text)])
        sample = self._clouds(table, scope, undecided)
        self._add_weights_and_observers(sample.rows, table, scope)
        return sample, scope

    def _is_copied(self, text: str) -> bool:
        """Whether an expression is just a branch, which can be copied without any arithmetic."""
        name = parse(text).bare_name
        return name is not None and name not in self.config.points.define

    def _scope(self, table: Table, texts: list[str]) -> Scope:
        scope = Scope(table.sizes, table.branch)
        scope.define(self.config.points.define, texts)
        return scope

    def _clouds(self, table: Table, scope: Scope, undecided: np.ndarray) -> Sample:
        """The rows with their status, and their sorted and capped points.

        `undecided[rows]` marks those in which points.cut met a NaN.
        """
        spec = self.config.points
        sizes = table.sizes
        rows = np.zeros(len(sizes), row_type(self.config))
        rows["entry"] = table.to_rows(table.first_entry + np.arange(len(table.rows_per_entry)))
        rows["slot"] = ranges(np.zeros_like(table.rows_per_entry), table.rows_per_entry)
        for column, text in enumerate(self.config.event_features):
            rows["event_features"][:, column] = scope.per_row(text, "event_features")
        for column, text in enumerate(self.config.references):
            rows["references"][:, column] = scope.per_row(text, "a target's ratio_to")
        columns = np.empty((sizes.sum(), len(spec.columns)), np.float32)
        for column, text in enumerate(spec.columns):
            columns[:, column] = scope.per_point(text)
        priority = np.array(scope.per_point(spec.sort_by or "0"), np.float64)

        passes = scope.per_row(self.config.data.cut or "1", "data.cut")
        status = np.where(passes == 0, FAILED_CUT, 0) | np.where((sizes == 0) & ~undecided, NO_POINTS, 0)
        # Finite float32 values cannot overflow a float64 sum, so the sum is finite only if all are.
        with np.errstate(invalid="ignore"):
            total = Groups(sizes).sum(columns.sum(axis=1, dtype=np.float64) + 0 * priority)
        finite = np.isfinite(total) & np.isfinite(rows["event_features"]).all(axis=1)
        finite &= (np.isfinite(rows["references"]) & (rows["references"] != 0)).all(axis=1)
        status[(status == 0) & (~finite | undecided | np.isnan(passes))] = NON_FINITE
        kept = np.where(status == 0, np.minimum(sizes, spec.max or sizes), 0)
        status[(status == 0) & (kept < sizes)] = CAPPED
        if (kept > MAX_CLOUD_POINTS).any():
            row = np.argmax(kept > MAX_CLOUD_POINTS)
            raise InputError(
                f"entry {rows['entry'][row]} has a cloud of {kept[row]:,} points; the limit is "
                f"{MAX_CLOUD_POINTS:,}. Train with points.sort_by and points.max, or with points.cut."
            )
        order = np.empty(kept.sum(), np.int64)
        leading_points(priority, columns, np.array(sizes, np.int64), kept, order)
        rows["status"] = status
        rows["size"] = kept
        rows["start"] = starts_of(kept)
        return Sample(rows, columns.take(order, axis=0))

    def _extra(self, text: str, key: str, table: Table, scope: Scope) -> np.ndarray:
        """A label or an observer for each row. A plain branch keeps its type and its bits."""
        if self._is_copied(text):
            value = table.branch(parse(text).names[0])
            if not value.per_point:
                return value.array
        return scope.per_row(text, key)

    def _add_channels(self, sample: Sample, table: Table, scope: Scope) -> np.ndarray:
        """Set each row's channel, and return the labels of the scored rows that no channel claims."""
        channels = self.config.channel_order
        label = self.config.data.label
        labels = np.zeros(len(sample))
        if self.labelled and self.tree.source.channel:
            sample.rows["channel"] = channels.names.index(self.tree.source.channel)
        elif label in self._extras:
            labels = self._extra(str(label), "data.label", table, scope)
            sample.rows["channel"] = channels.positions(labels)
        return labels[sample.is_scored & (sample.rows["channel"] == UNCLAIMED)]

    def _add_targets(self, rows: np.ndarray, scope: Scope) -> None:
        names = list(self.config.channels)
        for column, (name, target) in enumerate(self.config.targets.items()):
            values = np.float32(
                scope.per_row(target.value, f"targets.{name}") if target.value in self._targets else np.nan
            )
            is_wanted = np.isin(rows["channel"], [names.index(own) for own in target.channels or names])
            rows["targets"][:, column] = np.where(is_wanted & np.isfinite(values), values, np.nan)

    def _add_weights_and_observers(self, rows: np.ndarray, table: Table, scope: Scope) -> None:
        rows["weight"] = scope.per_row(self.weight or "1", "data.weight")
        for column, text in enumerate(self.config.data.observers):
            values = self._extra(text, "data.observers", table, scope) if text in self._extras else np.nan
            if np.asarray(values).dtype.kind == "U":
                raise InputError(f"data.observers: {text!r} is text. Compare it, as in {text} == 'rho'.")
            rows["observers"][:, column] = values

    def _add_hashes(self, rows: np.ndarray, table: Table) -> None:
        # Hashed before any arithmetic, whose last bits could differ between machines.
        values = [table.branch(name) for name in self._input_names]
        values = [
            own._replace(array=text_codes(own.array)) if own.array.dtype.kind == "U" else own
            for own in values
        ]
        of_points = hash_columns((v.array.astype(float) for v in values if v.per_point), table.sizes.sum())
        of_rows = [value.array.astype(float) for value in values if not value.per_point]
        rows["content_hash"] = hash_columns([hash_groups(of_points, table.sizes), *of_rows], len(rows))
        if self._ids and self.has_ids:
            event_hashes = hash_ids([table.per_entry(name) for name in self._ids])
        else:
            event_hashes = hash_groups(rows["content_hash"], table.rows_per_entry)
        rows["event_hash"] = table.to_rows(event_hashes)
        rows["fold"] = assign_folds(rows["event_hash"], self.config.training.folds)

    def _name_copies(self) -> dict[str, str]:
        """The output branch for each event id and each label or observer."""
        names = {name: _identifier(name) for name in self._ids}
        for text in self._extras:
            key = parse(text).bare_name or text
            names[key] = _identifier(key)
            # In a friend, the main tree's branch of that name would win without a word.
            if not self._is_copied(text) and names[key] in self.tree:
                raise InputError(
                    f"{self.tree.source}: {text!r} would be written under the name of the branch "
                    f"{names[key]!r}. Give it a name of its own under points.define."
                )
        for key, name in names.items():
            if name.startswith("bdgcnn_") or list(names.values()).count(name) > 1:
                raise InputError(
                    f"data.observers: {key!r} cannot be written as {name!r}, which is taken. Give it a name "
                    "of its own under points.define."
                )
        return names

    def _copies(self, table: Table, scope: Scope) -> dict[str, np.ndarray | ak.Array]:
        columns: dict[str, np.ndarray | ak.Array] = {name: table.per_entry(name) for name in self._ids}
        for text in self._extras:
            name = parse(text).bare_name or text
            if self._is_copied(text) and table.arrays[name].ndim == 1:
                columns[name] = table.per_entry(name)
            elif name not in columns:
                values = np.array(self._extra(text, "data.label or data.observers", table, scope))
                if self.layout.objects and values.dtype.kind == "U":
                    continue  # uproot cannot write lists of text
                columns[name] = ak.unflatten(values, table.rows_per_entry) if self.layout.objects else values
        return {self._copy_names[name]: column for name, column in columns.items()}


def _identifier(name: str) -> str:
    """The name as a C identifier, since ROOT's `Draw` can read no other branch."""
    if name.isascii() and name.isidentifier():
        return name
    plain = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")[:100]
    return plain if plain.isidentifier() else f"_{plain}"
