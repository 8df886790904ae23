"""One probability ntuple for each input file."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config.schema import DataSection
from bdgcnn.data.shifts import Shifts
from bdgcnn.data.splits import TRAIN
from bdgcnn.data.streams import CheckedFile, Events, EventStream
from bdgcnn.errors import InputError, JobError
from bdgcnn.io.arrays import is_array
from bdgcnn.io.finding import given_sources
from bdgcnn.io.fit_tree import FIT_TREE, knots_of
from bdgcnn.io.ntuple import (
    FRIENDS,
    NTUPLE_FORMAT,
    PARQUET_SUFFIX,
    SUFFIX,
    TREE,
    Columns,
    NtupleWriter,
    ParquetWriter,
    add_friends,
    read_friends,
    read_metadata,
)
from bdgcnn.io.sources import Files, Source
from bdgcnn.model import Run
from bdgcnn.model.chunks import ScoredChunk
from bdgcnn.model.columns import ntuple_columns
from bdgcnn.model.scoring import Scorer
from bdgcnn.outputs import atomic_file, check_free, check_not_read, check_writable, plain_json
from bdgcnn.progress import log

DATA_KEYS_OF_A_RECIPE = {
    "cut",
    "objects",
    "event_id",
    "label",
    "observers",
    "weight",
    "friends",
    "arithmetic",
}

Pairs = Sequence[tuple[Source, Path]]


def pair_up(files: Files, folder: Path, data: DataSection | None = None) -> Pairs:
    """Each input among `files`, as `data` reads them, with the path of its ntuple in `folder`."""
    if is_array(files):
        raise InputError("predict writes an ntuple for each file. For an array, call run.predict(events).")
    named = given_sources(files)
    # When a job that writes beside its inputs starts again, *.root matches what it has finished.
    ntuples = [own.location for own in named if own.location.endswith((SUFFIX, PARQUET_SUFFIX))]
    others = [own.location for own in named if own.location not in set(ntuples)] if ntuples else []
    written = (
        {os.path.realpath(path) for path in _output_paths(given_sources(others, data), folder)}
        if others
        else set()
    )
    finished = {
        name for name in ntuples if os.path.realpath(name) in written and _stored_metadata(Path(name))
    }
    sources = given_sources([own.location for own in named if own.location not in finished], data)
    return list(zip(sources, _output_paths(sources, folder), strict=True))


def _output_paths(sources: Sequence[Source], folder: Path) -> list[Path]:
    """Inputs keep their folders below their common parent, so that equal names do not collide."""
    parent = os.path.commonpath([source.path.parent for source in sources])

    def name_of(source: Source) -> str:
        stem = str(source.path.relative_to(parent)).removesuffix(
            source.path.suffix if source.is_parquet else ".root"
        )
        tree = "." + re.sub(r"[^\w-]", "_", source.tree) if source.tree else ""
        return stem + tree + (PARQUET_SUFFIX if source.is_parquet else SUFFIX)

    names = [name_of(source) for source in sources]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"Two inputs would both be written to {name}. Predict them apart.")
    return [folder / name for name in names]


def _stored_metadata(path: Path) -> dict[str, Any]:
    try:
        return read_metadata(path)
    except InputError:
        return {}


@dataclass
class FittedShare:
    """How much of a file the network was trained on, among the rows that can be scored.

    Attributes:
        rows, weight: the number of rows of the training split, and the sum of their event weights.
        total_weight: the same sum over all the rows that can be scored.
    """

    rows: int = 0
    weight: float = 0.0
    total_weight: float = 0.0

    def add(self, events: Events) -> None:
        """Count the rows of one chunk of `events`."""
        event_weights = events.sample.rows["weight"]
        is_fitted = events.sample.is_scored & (events.splits == TRAIN)
        self.rows += int(is_fitted.sum())
        # Scoring does not need the event weights, so a bad one leaves only this share undefined.
        with np.errstate(all="ignore"):
            self.weight += float(event_weights[is_fitted].sum())
            self.total_weight += float(event_weights[events.sample.is_scored].sum())

    @property
    def weight_share(self) -> float:
        """The training rows' share of the event weight; 0 if there are none."""
        if not self.rows:
            return 0.0
        return self.weight / self.total_weight if self.total_weight else float("nan")

    def warning(self, are_scored: bool) -> str:
        """What the user must know of these rows, which depends on whether they `are_scored`."""
        facts = f"{self.rows:,} rows, with {self.weight_share:.2%} of the weight, are of the training split"
        if are_scored:
            return f"{facts} and have status bit 16. They look better separated than any data can be."
        return (
            f"{facts}. They have status bit 16 and are not scored, so multiply every weight by "
            "bdgcnn_weight_factor. To have every event scored fairly, train with training.folds: 5. "
            "--score-fitted scores them as they are."
        )


@dataclass(frozen=True)
class NtupleMaker:
    """Writes ntuples with the `scorer` of a `run`.

    Attributes:
        save_draws: also write each draw's probabilities.
        score_fitted: also score the rows that the network was trained on.
        systematics: also score them under the declared systematics.
    """

    run: Run
    scorer: Scorer
    save_draws: bool
    score_fitted: bool
    systematics: bool = False

    def stream(self, sources: Sequence[Source]) -> EventStream:
        """The events of the files `sources`, with the rows that are to be scored chosen."""
        return self.run.to_predict(sources, self.scorer, self.score_fitted, self.systematics)

    @property
    def _systematics(self) -> Shifts:
        return self.scorer.config.systematics if self.systematics else {}

    def _trees(self, events: Events) -> dict[str, Columns]:
        chunk = ScoredChunk(self.scorer, events)
        fit_rows = chunk.fit_rows(knots_of(self._systematics))
        for_fit = fit_rows.columns(events.sample.rows, events.splits, events.recognised.samples)
        return {TREE: ntuple_columns(chunk, self.save_draws, self.systematics), FIT_TREE: for_fit}

    def recipe(self, file: CheckedFile) -> dict[str, Any]:
        """All that decides the ntuple of `file`. A finished ntuple is kept if it stores the same."""
        config = self.scorer.config
        recipe = {
            "format_version": NTUPLE_FORMAT,
            **{key: value for key, value in self.scorer.facts.items() if key != "device"},
            "channels": self.scorer.model.channels.names,
            "targets": list(config.targets),
            "discriminants": {name: own.model_dump() for name, own in config.discriminants.items()},
            "class_priors": self.scorer.assumed.shares,
            "training_priors": self.scorer.model.class_priors,
            "has_sets": self.scorer.has_sets,
            "conformal": config.conformal.model_dump(exclude={"alpha"}),
            "ood": config.ood.model_dump(),
            "alpha": self.scorer.alpha,
            "seed": config.seed,
            "save_draws": self.save_draws,
            "score_fitted": self.score_fitted,
            "systematics": {name: shift.model_dump() for name, shift in self._systematics.items()},
            "source_file": file.source.public_location,
            "source_tree": file.tree,
            "source_identity": file.identity,
            "data": config.data.model_dump(include=DATA_KEYS_OF_A_RECIPE),
        }
        return plain_json(recipe)

    def write(self, file: CheckedFile, target: Path, overwrite: bool) -> None:
        """Score `file`, and write its ntuple to `target`, which may exist only with `overwrite`."""
        stream = self.stream([file.source])
        fitted = FittedShare()
        file = file if file.is_blank else stream.files[0]
        findings = stream.new_findings(uses_weights=False)
        make_writer = ParquetWriter if file.source.is_parquet else NtupleWriter
        with (
            atomic_file(target, overwrite) as handle,
            closing(make_writer(handle, self._trees(file.example))) as writer,
        ):
            for events in stream.read(file.source.path.name, findings):
                writer.add(self._trees(events))
                fitted.add(events)
            # The rows that are left out are told of here, with their weight.
            findings.left_out = 0
            notes = [fitted.warning(self.score_fitted)] if fitted.rows else []
            counts = findings.tally.as_dict() | {"fitted": fitted.rows}
            outcome = {
                "device": self.scorer.facts["device"],
                "priors_source": self.scorer.assumed.source,
                "weight": file.weight,
                "lacking": file.lacking,
                "input_warnings": findings.input_warnings,
                "counts": counts,
                "fitted": dataclasses.asdict(fitted) | {"weight_share": fitted.weight_share},
                "warnings": self.scorer.warnings + findings.warnings + notes,
            }
            totals = {key: count for key, count in counts.items() if key != "unclaimed_labels"}
            totals |= {"fitted_weight": fitted.weight, "total_weight": fitted.total_weight}
            if writer.finish(self.recipe(file) | outcome, totals) != file.entries:
                raise JobError(
                    f"{file.source} did not yield all its {file.entries:,} entries; nothing was written."
                )
        findings.log(target)
        for note in notes:
            log.warning("%s: %s", file.source, note)


@dataclass(frozen=True)
class PredictionPlan:
    """The ntuples that one job writes.

    Attributes:
        pairs: all the command's inputs and ntuples, of which a shard has only some.
        files, targets: this job's.
        finished: by target, the warnings of those that are there already, from the same recipe.
        overwrite: whether others that exist are replaced.
        keeps_finished: false if the finished ones are made again.
        maker, folder: what writes them, and where they and their list go.
    """

    maker: NtupleMaker
    folder: Path
    pairs: Pairs
    files: Sequence[CheckedFile]
    targets: Sequence[Path]
    finished: dict[Path, list[str]]
    overwrite: bool
    keeps_finished: bool

    @classmethod
    def checked(
        cls,
        maker: NtupleMaker,
        pairs: Pairs,
        own: slice,
        folder: Path,
        overwrite: bool,
        reads: Sequence[str | Path],
    ) -> "PredictionPlan":
        """Check the inputs and outputs, and find the ntuples that are finished already.

        Args:
            maker, pairs, folder, overwrite: as the attributes.
            own: the part of `pairs` that this job writes.
            reads: the command's other inputs, none of which may be written over.
        """
        reads = [*reads, *maker.run.reads, *(name for source, _ in pairs for name in source.locations)]
        check_not_read([folder / FRIENDS, *(target for _, target in pairs)], reads)
        check_writable(folder)
        check_free([folder / FRIENDS], overwrite=True)
        read_friends(folder)
        files = maker.stream([source for source, _ in pairs[own]]).files
        targets = [target for _, target in pairs[own]]
        finished = {}
        for file, target in zip(files, targets, strict=True):
            stored = _stored_metadata(target)
            changed = [key for key, value in maker.recipe(file).items() if stored.get(key) != value]
            if not changed:
                finished[target] = stored["warnings"]
            elif stored and not overwrite:
                raise InputError(
                    f"{target} exists, but was made with another {', '.join(changed)}. Choose another "
                    "output, or pass --overwrite to replace it."
                )
            else:
                check_writable(target.parent)
                check_free([target], overwrite)
        return cls(maker, folder, pairs, files, targets, finished, overwrite, keeps_finished=not overwrite)

    def run(self) -> list[Path]:
        """Write the ntuples and the list of pairs. Returns this job's ntuples."""
        for file, target in zip(self.files, self.targets, strict=True):
            if target not in self.finished or not self.keeps_finished:
                self.maker.write(file, target, self.overwrite)
                continue
            log.info("%s is already finished", target)
            for warning in self.finished[target]:
                log.warning("%s", warning)
        add_friends(self.folder, self.pairs)
        return list(self.targets)
