"""The one way in which commands read events: checked, cut, shifted, tallied, and chunk by chunk."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bdgcnn.config import Config
from bdgcnn.config.channels import UNCLAIMED
from bdgcnn.config.fields import FriendSection
from bdgcnn.data.event_weights import WeightCheck, is_normalised
from bdgcnn.data.provenance import KnownFile, Provenance
from bdgcnn.data.ranges import InputCheck
from bdgcnn.data.reader import Chunk, Reader
from bdgcnn.data.recogniser import Reading, Recognised, Recogniser
from bdgcnn.data.sample import Sample, Tally
from bdgcnn.data.seen import LEFT_OUT
from bdgcnn.data.shifts import Shifts
from bdgcnn.data.splits import DIGEST_RANGE, TEST, TRAIN, VALIDATION, digest
from bdgcnn.errors import InputError, JobError
from bdgcnn.io.finding import anchored, find_sources
from bdgcnn.io.friends import Claims
from bdgcnn.io.opening import open_tree
from bdgcnn.io.sources import Source
from bdgcnn.io.trees import Tree
from bdgcnn.progress import log, progress_bar


@dataclass(frozen=True)
class Events(Chunk):
    """A chunk, with what its stream makes of the rows.

    Attributes:
        splits: [rows], the split in which the run saw each; TEST for one that is new to it.
        recognised: how the run knows each row.
        restoring: [rows], what makes the held-out rows of a sample that the run has seen stand for all of it.
            A stream that `restores_weights` has multiplied their weights by it.
        held_out: [rows], whether each is in a split that the stream keeps, be it scored or not.
        chosen: the positions of the rows to score.
    """

    splits: np.ndarray
    recognised: Recognised
    restoring: np.ndarray
    held_out: np.ndarray
    chosen: np.ndarray


@dataclass(frozen=True)
class CheckedFile:
    """A file that has all that a config needs.

    Attributes:
        source: where it is, and its channel if it is listed as being of one.
        tree, entries: the name and the length of the tree that is read.
        identity, last_touched: as `Tree` has them. They change when the file does.
        known_as: what a run records of it.
        weight: the expression for its weights, if they are read.
        lacking: the label, observers and other weights that it cannot give.
        example: no entries, but every column.
        is_blank: whether its tree has neither entries nor branches.
    """

    source: Source
    tree: str
    entries: int
    identity: str
    last_touched: int
    known_as: KnownFile
    weight: str | None
    lacking: Sequence[str]
    example: Events
    is_blank: bool


class Findings:
    """What one pass over some events has noticed: the rows that it lost or left out, and odd inputs.

    Args:
        inputs, weights: the checks to make of the chosen rows, or None to make none.
        keeps_unclaimed: whether rows in no channel are used, and so need no warning.
    """

    def __init__(
        self, inputs: InputCheck | None, weights: WeightCheck | None, keeps_unclaimed: bool = False
    ) -> None:
        self.inputs = inputs
        self.weights = weights
        self._keeps_unclaimed = keeps_unclaimed
        self.tally = Tally()
        #: How many rows were chosen, and how many more would have been had the run not been fitted on them.
        self.chosen = self.left_out = 0

    def add(self, sample: Sample, chosen: np.ndarray) -> None:
        """Count and check the rows of `sample` at the positions `chosen`."""
        self.chosen += len(chosen)
        if self.weights:
            self.weights.add(sample.rows[chosen])
        if self.inputs:
            self.inputs.add(sample, chosen)

    @property
    def input_warnings(self) -> list[str]:
        """A message for each file and input that is unlike the training's."""
        return self.inputs.warnings() if self.inputs else []

    @property
    def warnings(self) -> list[str]:
        """All that a reader of the results should know, in whole sentences."""
        found = self.input_warnings
        if self.weights and (heavy := self.weights.complaint()):
            found.append(heavy)
        found += self.tally.hidden_channels
        if self.left_out:
            found.append(f"{self.left_out:,} events that the run was fitted on are left out.")
        if self.tally.unclaimed and not self._keeps_unclaimed:
            found.append(f"Of the events, {self.tally.left_out_as_unclaimed}.")
        return found

    def refuse_heavy_events(self) -> None:
        """Raise InputError if a few events hold most of the weight."""
        if self.weights:
            self.weights.refuse_heavy_events()

    def log_tally(self, subject: object) -> None:
        """Log what became of the rows of `subject`. It is a warning only if some had a non-finite input."""
        say = log.warning if self.tally.counts["non_finite"] else log.info
        say("%s: %s", subject, self.tally.describe(with_labels=False))
        if shares := self.tally.not_scored_by_channel:
            log.info("Not scored, by channel: %s", shares)

    def log(self, subject: object) -> None:
        """Log the tally under the name `subject`, and then the warnings."""
        self.log_tally(subject)
        for warning in self.warnings:
            log.warning("%s", warning)

    def __str__(self) -> str:
        fitted = f"; {self.left_out:,} that the run was fitted on are left out" if self.left_out else ""
        return f"{self.tally}{fitted}"


@dataclass(frozen=True)
class EventStream:
    """The events of some files, as a config reads them. It can be gone through any number of times.

    Attributes:
        sources: the files, in the order in which they are read.
        config: says how their branches become clouds.
        labelled: whether the files must have labels and weights. Rows in no channel are then left out.
        weighted: without `labelled`, read the weights of the files that have them.
        shifts: those that its chunks may be put `under`.
        provenance: of the run whose events are to be recognised.
        first_split: rows that the run saw in an earlier split than this are left out.
        only_test_split: the files are the run's own, and exactly its test split is wanted.
        keeps_unclaimed: choose the rows that are in no channel too. No network has learned from those.
        needs_dropped_rows: recognise the rows that the run had dropped too, as efficiencies need.
        out_of_fold: with folds, count training events as new, since their fold's networks have not seen them.
        input_check: makes, for some files, the check of their inputs against the training's.
    """

    sources: Sequence[Source]
    config: Config
    labelled: bool
    weighted: bool = False
    shifts: Shifts | None = None
    provenance: Provenance | None = None
    first_split: int = TRAIN
    only_test_split: bool = False
    keeps_unclaimed: bool = False
    needs_dropped_rows: bool = False
    out_of_fold: bool = True
    input_check: Callable[[Sequence[Source]], InputCheck] | None = None

    @classmethod
    def of_config(cls, config: Config, sources: Sequence[Source] = ()) -> "EventStream":
        """The checked, labelled stream of the files that `config` names, or else of `sources`.

        It has the shifts that training goes across.
        """
        sources = sources or find_sources(config.data.files, config.data)
        stream = cls(sources, config, labelled=True, shifts=config.trained_across).check()
        if not (events := sources[0].events):
            return stream
        # The check has shown which of an array's columns are read, and those identify it.
        return replace(stream, sources=[replace(sources[0], content_id=events.digest())]).check()

    @cached_property
    def files(self) -> list[CheckedFile]:
        """What is known of each file. The first use opens and checks them all, and reads few events."""
        files, claims = [], Claims()
        with progress_bar(len(self.sources), "checking", "file") as bar:
            for source in self.sources:
                with open_tree(source, self.config.data.tree) as tree:
                    files.append(self._checked(tree))
                    claims.add(tree)
                bar.update()
        # A tree with no branches gets the columns of the others, so that the ntuples can be merged.
        like = next((file for file in files if not file.is_blank), files[0])
        return [
            replace(file, weight=like.weight, lacking=like.lacking, example=like.example)
            if file.is_blank
            else file
            for file in files
        ]

    def _checked(self, tree: Tree) -> CheckedFile:
        reader = (
            None if tree.is_blank else Reader(tree, self.config, self.labelled, self.weighted, self.shifts)
        )
        if reader and self.labelled and reader.lacking and tree.absent_friends:
            log.warning("%s lacks %s. %s", tree.source, reader.lacking[0], tree.absent_friends[0])
        if reader:
            reader.check_lists_line_up()
        chunk = reader.empty_chunk if reader else Chunk.blank(self.config)
        empty = self._events(chunk, Recognised.nothing(chunk.sample.rows, folds=1))
        known_as = KnownFile(tree.uuid, tree.source.channel, tree.version)
        facts = (tree.source, tree.name, tree.entries, tree.identity, tree.last_touched, known_as)
        return CheckedFile(
            *facts, reader.weight if reader else None, reader.lacking if reader else [], empty, tree.is_blank
        )

    def new_findings(self, uses_weights: bool = True) -> Findings:
        """Empty findings for one pass, to hand to `read`. Weights are checked only with `uses_weights`."""
        inputs = self.input_check(self.sources) if self.input_check else None
        weights = WeightCheck(self.config, self.sources, self.labelled) if uses_weights else None
        return Findings(inputs, weights, self.keeps_unclaimed)

    def check(self) -> "EventStream":
        """Raise InputError unless every file opens and has all that the config needs. Returns the stream."""
        _ = self.files
        return self

    def is_of(self, provenance: Provenance) -> bool:
        """Whether these are the very files that `provenance` records, unchanged and in order."""
        return tuple(file.known_as for file in self.files) == provenance.files

    @property
    def locations(self) -> list[str]:
        """The files' paths and URLs."""
        return [name for source in self.sources for name in source.locations]

    @property
    def shared_friends(self) -> list[FriendSection]:
        """Those of `data.friends` that can be looked for beside any input."""
        return [anchored(friend) for friend in self.config.data.friends if friend.suits_any_input]

    def read(self, description: str, findings: Findings | None = None) -> Iterator[Events]:
        """Go through the events once. Every file is checked before the first is read.

        Args:
            description: for the progress bar.
            findings: kept up to date on the way.
        """
        seen = 0
        with progress_bar(sum(file.entries for file in self.files), description, "entry") as bar:
            for index in range(len(self.sources)):
                for events in self.read_file(index):
                    if findings:
                        self._note(events, findings)
                    if self.only_test_split:
                        seen += digest(events.sample.rows[events.held_out & events.sample.is_usable])
                    yield events
                    bar.update(len(events.rows_per_entry))
        if findings and findings.weights:
            findings.weights.check_scale()
        provenance = self.provenance
        if self.only_test_split and provenance and seen % DIGEST_RANGE != provenance.digests["test"]:
            raise InputError(
                "The files that the run was trained on have changed, and no longer hold its test split. "
                "Name the files to use."
            )

    def read_file(self, index: int) -> Iterator[Events]:
        """The events of the file at position `index`. Several threads can each read one file."""
        file = self.files[index]
        if file.is_blank:
            return
        with open_tree(file.source, self.config.data.tree) as tree:
            if (tree.identity, tree.last_touched) != (file.identity, file.last_touched):
                raise JobError(
                    f"{file.source} changed while it was being read. Start again when it is final."
                )
            reader = Reader(tree, self.config, self.labelled, self.weighted, self.shifts)
            recognise = self._recogniser(reader)
            for chunk in reader:
                chunk.sample.rows["source"] = index
                yield self._events(chunk, recognise(chunk.sample.rows))

    def _events(self, chunk: Chunk, recognised: Recognised) -> Events:
        rows, splits = chunk.sample.rows, recognised.splits
        has_folds = self.out_of_fold and self.config.training.folds > 1
        if has_folds:
            splits = np.where(splits == TRAIN, TEST, splits)
        held_out = splits >= self.first_split
        restoring = np.ones(len(rows))
        if self.provenance:
            rows["fold"] = recognised.folds
            factors = self.provenance.weight_factors(recognised.samples, self.first_split, has_folds)
            restoring[held_out] = factors[held_out]
        if self.keeps_unclaimed:
            is_unclaimed = rows["channel"] == UNCLAIMED
            held_out[is_unclaimed], restoring[is_unclaimed] = True, 1
        if self.restores_weights:
            rows["weight"] *= restoring
            rows["weight_factor"] *= restoring
        chosen = np.flatnonzero(self._can_be_chosen(chunk.sample) & held_out)
        return Events(
            **vars(chunk),
            splits=splits,
            recognised=recognised,
            restoring=restoring,
            held_out=held_out,
            chosen=chosen,
        )

    @cached_property
    def restores_weights(self) -> bool:
        """Whether its files have a normalisation, which leaving out the run's own events would spoil."""
        return self.labelled and not self.only_test_split and is_normalised(self.config, self.sources)

    def _recogniser(self, reader: Reader) -> Callable[[np.ndarray], Recognised]:
        """A function that says, for some rows of the reader's file, what the run has seen of them."""
        provenance, folds, tree = self.provenance, self.config.training.folds, reader.tree
        if not provenance:
            return partial(Recognised.nothing, folds=folds)
        if self.only_test_split:

            def as_recorded(rows: np.ndarray) -> Recognised:
                splits = provenance.own_splits(rows)
                # Not TRAIN, which folds would make held out again.
                splits[splits == LEFT_OUT] = VALIDATION
                return Recognised.nothing(rows, folds)._replace(splits=splits, folds=rows["fold"].copy())

            return as_recorded
        reading = Reading(
            name=str(tree.source),
            event_id=self.config.data.event_id if reader.has_ids else (),
            has_labels=reader.has_labels,
            folds=folds,
            may_thin=self.labelled,
            needs_dropped_rows=self.needs_dropped_rows,
            is_own=any(file.is_same_tree(tree.uuid, tree.version) for file in provenance.files),
            rows_from=partial(self._rows_from, tree.source, tree.entries),
        )
        return Recogniser(provenance.seen, reading)

    def _rows_from(self, source: Source, entries: int, entry: int) -> Generator[np.ndarray]:
        """The rows of a file from an entry on. It is opened again, since other threads may be reading it."""
        if entry < entries:
            with (
                open_tree(source, self.config.data.tree) as tree,
                closing(Reader(tree, self.config, self.labelled).starting_at(entry)) as chunks,
            ):
                yield from (chunk.sample.rows for chunk in chunks)

    def _can_be_chosen(self, sample: Sample) -> np.ndarray:
        return sample.is_usable if self.labelled and not self.keeps_unclaimed else sample.is_scored

    def _note(self, events: Events, findings: Findings) -> None:
        findings.tally.add(events.tally)
        findings.add(events.sample, events.chosen)
        if not self.only_test_split:
            findings.left_out += int(self._can_be_chosen(events.sample).sum()) - len(events.chosen)

    def check_has_events(self, purpose: str) -> None:
        """Raise InputError unless some rows with a positive total weight are left `purpose`, as in "to fit".

        It reads no further than it must.
        """
        findings = self.new_findings()
        total = 0.0
        # Only a whole pass tells whether changed files still hold the test split.
        must_read_all = self.only_test_split and self.provenance and not self.is_of(self.provenance)
        for events in self.read("checking", findings):
            total += events.sample.rows["weight"][events.chosen].sum()
            if total > 0 and not must_read_all:
                return
        if not total > 0:
            raise InputError(f"No event with a positive total weight is left {purpose}: {findings}.")

    def shares_kept_by_cut(self, other_cut: str | None) -> np.ndarray:
        """[channels + 1]: each channel's scored weight over that under `other_cut`; last, the unclaimed's.

        It is NaN where `other_cut` leaves no positive weight. The files must be labelled.
        """
        if self.config.data.has_cut(other_cut):
            return np.ones(len(self.config.channels) + 1)
        own, other = (self._scored_weights(cut) for cut in (self.config.data.cut, other_cut))
        return own / np.where(other > 0, other, np.nan)

    def _scored_weights(self, cut: str | None) -> np.ndarray:
        count = len(self.config.channels) + 1
        sums = np.zeros(count)
        # The stream's own reading has asked which arithmetic is meant, wherever that matters for its cut.
        config = self.config.with_data(cut=cut, arithmetic=self.config.data.arithmetic or "numpy")
        stream = EventStream(self.sources, config, labelled=True)
        for events in stream.read("cutting"):
            rows = events.sample.rows[events.sample.is_scored & np.isfinite(events.sample.rows["weight"])]
            # UNCLAIMED is −1, which the remainder puts last.
            sums += np.bincount(rows["channel"] % count, rows["weight"], count)
        return sums
