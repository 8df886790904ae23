"""Preprocessing: the one path from a tree to clouds, for training, prediction and evaluation alike."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import awkward as ak
import numpy as np

from bdgcnn.config import Config
from bdgcnn.config.channels import UNCLAIMED
from bdgcnn.config.schema import MAX_CLOUD_POINTS
from bdgcnn.cores import in_order
from bdgcnn.data.collections import check_line_up
from bdgcnn.data.copies import Copier, is_plain_branch
from bdgcnn.data.fingerprints import add_fingerprints
from bdgcnn.data.layout import Layout, Table
from bdgcnn.data.ordering import leading_points
from bdgcnn.data.pasted import Pasted
from bdgcnn.data.sample import CAPPED, FAILED_CUT, NO_POINTS, NON_FINITE, Sample, Tally, row_type
from bdgcnn.data.shifted_entries import BranchGraph
from bdgcnn.data.shifts import Shifted, Shifter, Shifts, branches_of, needs_taus, weights_of
from bdgcnn.data.splits import assign_folds
from bdgcnn.errors import InputError
from bdgcnn.expressions import Name, Scope, Value, needs, parse, truth
from bdgcnn.expressions.functions import Groups
from bdgcnn.io.derived import merged_recipes
from bdgcnn.io.jagged import ranges, starts_of
from bdgcnn.io.trees import MAX_VALUES_PER_ENTRY, Tree

POINTS_PER_CHUNK = 131_072
ENTRIES_PER_CHUNK = 4096
# A point counts once for each tau that starts with it.
MAX_POINTS_PER_ENTRY = 10 * MAX_VALUES_PER_ENTRY
#: The fields of a row that a shift of the inputs can change. The others are its truth and its identity.
MEASURED = ("start", "size", "status", "observers", "references", "event_features")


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
        tree.as_in_format_3 = data.as_in_format_3
        label = None if labelled and tree.source.channel else data.label
        if labelled and config.classifies and not label and not tree.source.channel:
            raise InputError(
                f"{tree.source} has no label. Set data.label, or list the file in data.files as "
                "{files: [...], channel: NAME}."
            )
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
        self._lay_out(shifts or {})
        self._copier = Copier(tree, self._ids, self._extras, config)
        #: No entries, but every column: making it finds the faults that do not depend on values.
        self.empty_chunk = self._chunk({name: self._graph.read(name, 0, 0) for name in self.branches}, 0)
        self.empty_chunk.under(
            [Shifted(name, shift, 1.0) for name, shift in (shifts or {}).items() if not shift.weight]
        )

    def _lay_out(self, shifts: Shifts) -> None:
        """Decide which branches to read, and which of them belong to taus and which to points."""
        tree, config = self.tree, self.config
        data, points = config.data, config.points
        names = self._names(self._texts)
        of_shifts = [name for shift in shifts.values() for name in branches_of(shift)]
        self._check_branches(names + of_shifts)
        by_tau = {name: shift for name, shift in shifts.items() if needs_taus(shift, tree, data.objects)}
        names += [name for shift in by_tau.values() for name in branches_of(shift)]
        self.layout = Layout.of(tree, dict.fromkeys(names), data.objects, points.index)
        of_points = self._names([*points.columns, points.sort_by, points.cut])
        if self.layout.shares_points and not any(name in self.layout.objects for name, _ in of_points):
            raise InputError(
                f"{tree.source}: every tau of an entry would get the same cloud. Set points.index, or a "
                "points.cut that picks each tau's own points."
            )
        used = [
            *self.layout.points,
            *self.layout.objects,
            *(name for name, _ in names + of_shifts),
            *self._ids,
        ]
        set_by_shifts = [name for shift in shifts.values() for name in shift.set if name in tree]
        self._graph = BranchGraph(tree, [*used, *set_by_shifts], self.layout, points.collections)
        #: All that is read. A shift needs what the derived branches are made of, too.
        self.branches = self._graph.names if shifts else list(dict.fromkeys(used))
        self._shifter = Shifter(self._graph, self.layout, by_tau)
        deciding = self._names([*config.all_inputs, data.cut, config.conformal.observer])
        self._shifter.check(
            shifts, deciding, self._names([text for text in data.observers if text in self._extras])
        )

    def check_lists_line_up(self) -> None:
        """Raise InputError if lists that are taken side by side are linked by an index."""
        check_line_up(self.tree, self.layout.points, self.layout.index)
        check_line_up(self.tree, self.layout.objects, None)
        for columns in self._graph.columns.values():
            check_line_up(self.tree, [name for name in columns.values() if name in self.tree], None)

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
        return self.starting_at(0)

    def starting_at(self, entry: int) -> Generator[Chunk]:
        """The chunks from that `entry` on."""
        return in_order(lambda part: self._chunk(*part), self._parts(entry))

    def _parts(self, first_entry: int) -> Iterator[tuple[dict[str, ak.Array], int]]:
        """Each chunk's branches, and its first entry."""
        for start, stop in self.tree.blocks([name for name in self.branches if name in self.tree]):
            start = max(start, first_entry)
            if start >= stop:
                continue
            block = {name: self._graph.read(name, start, stop) for name in self.branches}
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
            rows = sample.rows
            unclaimed = self._add_channels(sample, table, scope)
            self._add_targets(rows, scope)
            rows["weight_factor"] = self.tree.source.norm if self.labelled else 1
            self._add_weights(sample, table, scope, self.weight or "1", "data.weight")
            ids = self._ids if self.has_ids else []
            add_fingerprints(rows, table, self._input_names, ids, not self.config.data.as_in_format_3)
            rows["fold"] = assign_folds(rows["split_hash"], self.config.training.folds)
            copies = {} if self.labelled else self._copier.columns(table, scope)
        tally = Tally.of(rows, list(self.config.channels), unclaimed) if self.labelled else Tally.of(rows)
        under = partial(self._under, table, sample, scope)
        return Chunk(first_entry, table.rows_per_entry, sample, tally, copies, scope, under)

    def _under(self, table: Table, stored: Sample, scope: Scope, shifts: Sequence[Shifted]) -> Sample:
        """The rows of `stored`, which `table` and `scope` gave, made again under `shifts`."""
        with self._naming_the_file():
            sample = Sample(stored.rows.copy(), stored.points)
            if of_inputs := [shifted for shifted in shifts if shifted.shift.kind == "inputs"]:
                measured, _ = self._preprocess(self._shifter.table_under(of_inputs, table))
                sample = Sample(sample.rows, measured.points)
                for field in MEASURED:
                    sample.rows[field] = measured.rows[field]
            for shifted in shifts:
                if any(text in self.lacking for text in weights_of(shifted.shift)):
                    sample.rows["weight"] = np.nan
                elif shifted.shift.weight:
                    self._add_weights(sample, table, scope, shifted.weight, f"{shifted.name}.weight")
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
        """The rows of `table` with their clouds and observers. It drops the points that are cut."""
        undecided = np.zeros(len(table.sizes), bool)
        if cut := self.config.points.cut:
            passes = self._pasted(table, self._scope(table, [cut])).point_cut(cut)
            undecided = Groups(table.sizes).sum(np.isnan(passes)) > 0
            table.keep_points(truth(passes))
        definitions = self.config.points.define
        scope = self._scope(table, [text for text in self._texts if not is_plain_branch(text, definitions)])
        sample = self._clouds(table, scope, undecided)
        self._add_observers(sample.rows, table, scope)
        return sample, scope

    def _scope(self, table: Table, texts: list[str]) -> Scope:
        scope = Scope(table.sizes, table.branch)
        scope.define(self.config.points.define, texts)
        return scope

    def _pasted(self, table: Table, scope: Scope) -> Pasted:
        return Pasted(scope, self.config.data.arithmetic, table.entries)

    def _clouds(self, table: Table, scope: Scope, undecided: np.ndarray) -> Sample:
        """The rows with their status, and their sorted and capped points.

        `undecided[rows]` marks those in which points.cut met a NaN.
        """
        spec = self.config.points
        sizes = table.sizes
        rows = np.zeros(len(sizes), row_type(self.config))
        rows["entry"] = table.entries
        rows["slot"] = ranges(np.zeros_like(table.rows_per_entry), table.rows_per_entry)
        for column, text in enumerate(self.config.event_features):
            rows["event_features"][:, column] = scope.per_row(text, "event_features")
        for column, text in enumerate(self.config.references):
            values = scope.per_row(text, "a target's ratio_to")
            rounded = values.astype(np.float32)
            rows["references"][:, column] = np.where(np.isfinite(rounded) & (rounded != 0), values, np.nan)
        columns = np.empty((sizes.sum(), len(spec.columns)), np.float32)
        for column, text in enumerate(spec.columns):
            columns[:, column] = scope.per_point(text)
        priority = np.array(scope.per_point(spec.sort_by or "0"), np.float64)

        passes = self._pasted(table, scope).cut(self.config.data.cut or "1")
        status = np.where(passes == 0, FAILED_CUT, 0) | np.where((sizes == 0) & ~undecided, NO_POINTS, 0)
        # Finite float32 values cannot overflow a float64 sum, so the sum is finite only if all are.
        with np.errstate(invalid="ignore"):
            total = Groups(sizes).sum(columns.sum(axis=1, dtype=np.float64) + 0 * priority)
        finite = np.isfinite(total) & np.isfinite(rows["event_features"]).all(axis=1)
        if self.config.needs_references:
            finite &= np.isfinite(rows["references"]).all(axis=1)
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

    def _add_channels(self, sample: Sample, table: Table, scope: Scope) -> np.ndarray:
        """Set each row's channel, and return the labels of the scored rows that no channel claims."""
        channels = self.config.channel_order
        label = self.config.data.label
        labels = np.zeros(len(sample))
        if self.labelled and self.tree.source.channel:
            sample.rows["channel"] = channels.names.index(self.tree.source.channel)
        elif label and label in self._extras:
            if is_plain_branch(label, self.config.points.define):
                labels = self._copier.per_row(label, "data.label", table, scope)
            else:
                labels = self._pasted(table, scope).number(
                    label, "data.label", sample.is_scored & self.labelled
                )
            sample.rows["channel"] = channels.positions(labels)
        return labels[sample.is_scored & (sample.rows["channel"] == UNCLAIMED)]

    @property
    def has_labels(self) -> bool:
        """Whether the rows' channels are true ones."""
        return bool(self.labelled and self.tree.source.channel) or self.config.data.label in self._extras

    def _add_targets(self, rows: np.ndarray, scope: Scope) -> None:
        names = list(self.config.channels)
        for column, (name, target) in enumerate(self.config.targets.items()):
            is_stored = target.value in self._targets
            values = scope.per_row(target.value, f"targets.{name}") if is_stored else np.nan
            is_wanted = np.isin(rows["channel"], [names.index(own) for own in target.channels or names])
            rows["targets"][:, column] = np.where(is_wanted & np.isfinite(np.float32(values)), values, np.nan)

    def _add_weights(self, sample: Sample, table: Table, scope: Scope, text: str, key: str) -> None:
        weights = self._pasted(table, scope).number(text, key, sample.is_scored & self.labelled)
        sample.rows["weight"] = weights * sample.rows["weight_factor"]

    def _add_observers(self, rows: np.ndarray, table: Table, scope: Scope) -> None:
        for column, text in enumerate(self.config.data.observers):
            is_stored = text in self._extras
            values = self._copier.per_row(text, "data.observers", table, scope) if is_stored else np.nan
            if np.asarray(values).dtype.kind == "U":
                raise InputError(f"data.observers: {text!r} is text. Compare it, as in {text} == 'rho'.")
            rows["observers"][:, column] = values
