"""Which events a run has seen, and in which split."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bdgcnn.config.schema import DataSection
from bdgcnn.data.reader import Chunk, Reader
from bdgcnn.data.sample import Sample, Tally
from bdgcnn.data.splits import (
    CHANCE_OVERLAP,
    FEWEST_POINTS_OF_A_UNIQUE_CLOUD,
    TEST,
    among,
    assign_folds,
    assign_splits,
    identities,
)
from bdgcnn.errors import InputError


@dataclass(frozen=True)
class SeenEvents:
    """Hashes of the rows in a run's train, validation and calibration splits. The hashes are sorted.

    Attributes:
        identities: of content and event id together.
        contents, splits, folds: of content alone, for files without those ids; and the split and fold of
            each.
        inherited: those contents that are from before the run was recalibrated or fine-tuned on other files.
    """

    identities: np.ndarray
    contents: np.ndarray
    splits: np.ndarray
    folds: np.ndarray
    inherited: np.ndarray

    @classmethod
    def of(
        cls, rows: np.ndarray, splits: np.ndarray, folds: int, earlier: "SeenEvents | None"
    ) -> "SeenEvents":
        """Record the `rows` whose `splits` come before the test split, and all that an `earlier` run saw.

        The rows need only the fields `content_hash` and `event_hash`. The run has that many `folds`.
        """
        is_kept = splits < TEST
        if earlier:
            # Those stay in the splits that they had then, whatever their ids would give now.
            is_kept &= ~among(earlier.contents, rows["content_hash"])
        rows = rows[is_kept]
        columns = [
            rows["content_hash"],
            splits[is_kept],
            assign_folds(rows["event_hash"], folds).astype(np.int8),
        ]
        inherited = earlier.contents if earlier else np.zeros(0, np.uint64)
        if earlier:
            theirs = (earlier.contents, earlier.splits, earlier.folds)
            columns = [np.append(*pair) for pair in zip(columns, theirs, strict=True)]
        # Of equal contents, the one in the earliest split counts.
        order = np.argsort(columns[1], kind="stable")
        first = order[np.unique(columns[0][order], return_index=True)[1]]
        contents, splits, own_folds = (column[first] for column in columns)
        return cls(np.unique(identities(rows)), contents, splits, own_folds, inherited)

    @property
    def only_inherited(self) -> "SeenEvents":
        """The inherited events alone."""
        nothing = np.zeros(0, np.uint64)
        return SeenEvents(nothing, self.inherited, *self.by_content(self.inherited), nothing)

    def by_content(self, content_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The split and the fold, both [rows], of each of `content_hashes`. All must be among `contents`."""
        places = np.searchsorted(self.contents, content_hashes)
        return self.splits[places], self.folds[places]


@dataclass(frozen=True)
class KnownFile:
    """What a run records of one of its files, to know it again.

    Attributes:
        uuid: the one that ROOT gave the file.
        channel: that of all its events, if it is listed as being of one.
        version: its `Tree.version`, which format 1 lacks.
    """

    uuid: str
    channel: str | None
    version: str | None = None


@dataclass(frozen=True)
class Provenance:
    """What a run was made from.

    Attributes:
        data: how its files were read and split.
        files: those files, in order.
        splits: the number of usable rows in each split, by the split's name.
        digests: a hash of the usable rows in each split, to tell whether files still hold them.
        effective_training_events: (Σw)²/Σw² of the training split.
        tally: what became of all the rows of its files.
        seen: hashes that find its events again in a renamed, merged or skimmed file.
        knows_dropped_rows: whether `seen` also has the rows that it cut, or that no channel claimed.
        trains_on_test: whether its test split is trained on too, as it is with folds.
        warm_start: the model hash of the run that its training started from, if any.
        recalibrated_from: the model hash of the run that it is a recalibration of, if any.
        spectra: of the observers that its training flattened, as `Reweighting.spectra` gives them.
    """

    data: DataSection
    files: tuple[KnownFile, ...]
    splits: dict[str, int]
    digests: dict[str, int]
    effective_training_events: float
    tally: Tally
    seen: SeenEvents
    knows_dropped_rows: bool
    trains_on_test: bool = False
    warm_start: str | None = None
    recalibrated_from: str | None = None
    spectra: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The section `sample` of run.json. `data` and `seen` are stored apart."""
        return {
            "splits": self.splits,
            "effective_training_events": self.effective_training_events,
            "digests": self.digests,
            **self.tally.as_dict(),
            "files": [asdict(file) for file in self.files],
            "knows_dropped_rows": self.knows_dropped_rows,
            "trains_on_test": self.trains_on_test,
            "warm_start": self.warm_start,
            "recalibrated_from": self.recalibrated_from,
            "spectra": self.spectra,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], data: DataSection, seen: SeenEvents) -> "Provenance":
        """Rebuild it from what `as_json` gave (`stored`), and the `data` and `seen` that are kept apart."""
        return cls(
            data=data,
            files=tuple(KnownFile(**file) for file in stored["files"]),
            splits=stored["splits"],
            digests=stored["digests"],
            effective_training_events=stored["effective_training_events"],
            tally=Tally.from_dict(stored),
            seen=seen,
            knows_dropped_rows=stored.get("knows_dropped_rows", False),
            trains_on_test=stored.get("trains_on_test", False),
            warm_start=stored.get("warm_start"),
            recalibrated_from=stored.get("recalibrated_from"),
            spectra=stored.get("spectra", {}),
        )

    def splits_by_id(self, event_hashes: np.ndarray) -> np.ndarray:
        """[rows]: the split that each of `event_hashes` would have had in the run."""
        return assign_splits(event_hashes, self.data.split, self.trains_on_test)

    @property
    def uuids(self) -> list[str]:
        """The UUIDs of the run's files, in order."""
        return [file.uuid for file in self.files]

    @property
    def has_training_events(self) -> bool:
        """Whether its files hold a training split. They do not once it is recalibrated on other files."""
        return self.splits["train"] > 0


@dataclass(frozen=True)
class Recogniser:
    """Finds a run's events in one file.

    A row is known by its content and its id together, so another sample that reuses the ids is never taken
    for the run's. Content alone counts where chance cannot explain the file's matches.

    Attributes:
        provenance: what the run was made from.
        reader: reads the file to search.
        needs_dropped_rows: whether rows count that the run had dropped. If it did not record those, they are
            placed by their id in any file that holds its events: what is left must be a fair sample.
        read_again: goes through the whole file, for when a match of content alone must be judged.
    """

    provenance: Provenance
    reader: Reader
    needs_dropped_rows: bool
    read_again: Callable[[], Iterable[Chunk]]

    def splits(self, sample: Sample) -> np.ndarray:
        """[rows]: the split in which the run saw each row of `sample`. Rows that are new to it are TEST.

        A row that is known only by its content is put back into the fold that it had then.
        """
        provenance = self.provenance
        rows = sample.rows
        by_id = provenance.splits_by_id(rows["event_hash"])
        same, alike = self._matches(rows)
        # Where ids start anew in each sample, a tiny cloud that recurs can meet its twin's id.
        is_doubtful = same & sample.is_scored
        if is_doubtful.any() and not _any_large(rows[same]) and not self._survey.shares_events:
            same &= ~is_doubtful
        splits = np.where(same, by_id, TEST)
        # Every empty cloud is like every other, which is no reason to search a file.
        if (alike & (sample.is_scored | self.needs_dropped_rows)).any() and self._survey.is_copy:
            if self._ids_compare:
                # A run without ids split its events by their content.
                known = among(provenance.seen.identities, identities(rows))
                splits[known] = by_id[known]
                alike &= ~known
            splits[alike], rows["fold"][alike] = provenance.seen.by_content(rows["content_hash"][alike])
        if not provenance.knows_dropped_rows and self._is_placed_by_id:
            splits = np.minimum(splits, by_id)
        return splits

    @property
    def _ids_compare(self) -> bool:
        """Whether the file's event ids are made of the same branches as the run's."""
        return self.reader.has_ids and self.reader.config.data.event_id == self.provenance.data.event_id

    def _matches(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rows match in content and event id, and which in content alone."""
        seen = self.provenance.seen
        same = np.zeros(len(rows), bool)
        if self._ids_compare and self.provenance.data.event_id:
            same = among(seen.identities, identities(rows))
        return same, among(seen.contents, rows["content_hash"]) & ~same

    @cached_property
    def _is_placed_by_id(self) -> bool:
        """Whether a row's id alone decides its split, for a run that did not record its dropped rows."""
        tree = self.reader.tree
        is_own = tree.uuid in self.provenance.uuids and (
            bool(tree.source.tree) or self.provenance.data.tree in (None, tree.name)
        )
        if is_own and self._ids_compare:
            return True
        if not self.needs_dropped_rows or not self._survey.holds_seen_events:
            return False
        if self._survey.holds_inherited_events or not self._ids_compare:
            raise InputError(
                f"{tree.source} holds events that the run was fitted on, before a recalibration or a "
                "fine-tuning, or under another data.event_id, and the rest would be no fair sample. Give "
                "other files."
            )
        return True

    @cached_property
    def _survey(self) -> "_Survey":
        survey = _Survey()
        for chunk in self.read_again():
            rows = chunk.sample.rows[chunk.sample.is_scored]
            same, alike = self._matches(rows)
            contents = rows["content_hash"]
            survey.scored += len(rows)
            survey.same.update(contents[same].tolist())
            survey.alike.update(contents[alike].tolist())
            survey.inherited.update(contents[among(self.provenance.seen.inherited, contents)].tolist())
            survey.has_large_match |= _any_large(rows[alike])
            survey.has_large_same |= _any_large(rows[same])
            if survey.has_large_match and self.provenance.knows_dropped_rows:
                break
        return survey


def _any_large(rows: np.ndarray) -> bool:
    return bool((rows["size"] >= FEWEST_POINTS_OF_A_UNIQUE_CLOUD).any())


@dataclass
class _Survey:
    """How many of a file's scored rows a run knows, and how.

    Matches count once for each distinct cloud: a tiny one can recur in any independent sample.
    """

    scored: int = 0
    same: set[int] = field(default_factory=set)
    alike: set[int] = field(default_factory=set)
    inherited: set[int] = field(default_factory=set)
    has_large_match: bool = False
    has_large_same: bool = False

    @property
    def is_copy(self) -> bool:
        return self.has_large_match or len(self.alike) > CHANCE_OVERLAP * self.scored

    @property
    def holds_seen_events(self) -> bool:
        return len(self.same | self.alike) > CHANCE_OVERLAP * self.scored

    @property
    def shares_events(self) -> bool:
        return self.has_large_same or self.has_large_match or self.holds_seen_events

    @property
    def holds_inherited_events(self) -> bool:
        return len(self.inherited) > CHANCE_OVERLAP * self.scored
