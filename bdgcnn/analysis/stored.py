"""Ntuples that `predict` wrote, read by the fit of fractions in place of the files that they were made of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config.channels import UNCLAIMED, UNCLAIMED_NAME
from bdgcnn.data.event_weights import WeightCheck
from bdgcnn.data.sample import Sample, Tally, row_type
from bdgcnn.data.shifts import Shifts, weights_of
from bdgcnn.data.splits import TRAIN
from bdgcnn.data.streams import Findings
from bdgcnn.errors import InputError
from bdgcnn.io.fit_tree import ROW_FIELDS, FitRows, knots_of, read_fit_tree
from bdgcnn.io.ntuple import read_metadata
from bdgcnn.io.sources import Source
from bdgcnn.model import Run
from bdgcnn.model.scoring import Scorer
from bdgcnn.outputs import plain_json


@dataclass(frozen=True)
class StoredEvents:
    """Some rows of an ntuple, with scores in `fit`. `sample`, `held_out` and `chosen` are as in `Events`."""

    sample: Sample
    held_out: np.ndarray
    chosen: np.ndarray
    fit: FitRows


@dataclass(frozen=True)
class StoredFile:
    """One ntuple: its `source`, its `metadata`, and the `channel` of all its events if they share one."""

    source: Source
    metadata: dict[str, Any]
    channel: str | None

    @property
    def weight(self) -> str | None:
        """The expression for its weights, if its input had them."""
        return self.metadata["weight"]

    @property
    def lacking(self) -> list[str]:
        """The label, observers and other weights that its input could not give."""
        return self.metadata["lacking"]


class StoredStream:
    """The rows of the ntuples `sources`, with what the fit uses of an `EventStream`.

    Args:
        run, scorer: what the ntuples must have been made with.
        labelled, first_split, shifts: as for `EventStream`. Rows in no channel are kept.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        run: Run,
        scorer: Scorer,
        labelled: bool,
        first_split: int,
        shifts: Shifts,
    ) -> None:
        self.sources = sources
        self.locations = [source.location for source in sources]
        self.config = scorer.config
        self._labelled = labelled
        self._first_split = first_split
        self._shifts = {name: shift for name, shift in shifts.items() if not shift.files}
        channels = {file.uuid: file.channel for file in run.provenance.files}
        self.files = []
        for source in sources:
            metadata = read_metadata(source.location)
            file = StoredFile(
                source, metadata, source.channel or channels.get(metadata["source_identity"].split()[0])
            )
            self._check(file, scorer)
            self.files.append(file)

    def _check(self, file: StoredFile, scorer: Scorer) -> None:
        stored, data = file.metadata, self.config.data
        again = "Predict again, or give the file that it was made of."
        if "lacking" not in stored:
            raise InputError(
                f"{file.source} is from an earlier release, which stored too little for a fit. {again}"
            )
        pairs = {
            "model": (stored["model_hash"], scorer.model.hash),
            "--draws": (stored["draws"], scorer.draws),
            "ood": (stored["ood"], self.config.ood.model_dump()),
            "data.cut": (data.has_cut(stored["data"]["cut"]), True),
            **{
                f"data.{key}": (stored["data"][key], getattr(data, key))
                for key in ("objects", "label", "weight")
            },
            **{
                f"systematics.{name}": (stored["systematics"].get(name), own.model_dump())
                for name, own in self._shifts.items()
            },
        }
        if self._shifts and not stored["systematics"]:
            raise InputError(
                f"{file.source} was made without --systematics, which the simulation needs. {again}"
            )
        if other := [key for key, (theirs, own) in pairs.items() if theirs != plain_json(own)]:
            raise InputError(
                f"{file.source} was made with another {', '.join(other)} than this fit has. {again}"
            )
        if absent := [text for text in data.observers if text not in stored["data"]["observers"]]:
            raise InputError(
                f"{file.source} lacks the observer {absent[0]!r}. Add it to data.observers. {again}"
            )
        label = None if file.channel else data.label
        needed = [label, *(text for shift in self._shifts.values() for text in weights_of(shift))]
        is_whole = (label or file.channel) and file.weight == data.weight and not {*needed} & {*file.lacking}
        if self._labelled and not is_whole:
            raise InputError(
                f"{file.source} is of a file that lacks the label or a weight, so it is no simulation."
            )

    def new_findings(self) -> Findings:
        """Empty findings for one pass, to hand to `read`."""
        return Findings(None, WeightCheck(self.config, self.sources, self._labelled), keeps_unclaimed=True)

    def read(self, description: str, findings: Findings | None = None) -> Iterator[StoredEvents]:
        """Go through the rows once, keeping `findings` up to date. No bar shows the `description`."""
        for index, file in enumerate(self.files):
            observers = [
                file.metadata["data"]["observers"].index(text) for text in self.config.data.observers
            ]
            for columns, fit in read_fit_tree(Path(file.source.location), knots_of(self._shifts), observers):
                rows = np.zeros(len(columns["split"]), row_type(self.config))
                for name in (*ROW_FIELDS, "weight"):
                    rows[name] = columns[name]
                rows["source"] = index
                if self._labelled and file.channel:
                    rows["channel"] = list(self.config.channels).index(file.channel)
                sample = Sample(rows, np.zeros((0, 0)))
                is_unclaimed = self._labelled & (rows["channel"] == UNCLAIMED)
                # `predict` leaves out a row of the training split, even if it is in no channel.
                held_out = (columns["split"] >= self._first_split) | (
                    is_unclaimed & (columns["split"] > TRAIN)
                )
                chosen = np.flatnonzero(held_out & sample.is_scored)
                if findings:
                    findings.tally.add(Tally.of(rows["status"], np.zeros(0)))
                    findings.tally.unclaimed += Counter(
                        {UNCLAIMED_NAME: int((is_unclaimed & sample.is_scored).sum())}
                    )
                    findings.add(sample, chosen)
                    findings.left_out += int(sample.is_scored.sum()) - len(chosen)
                yield StoredEvents(sample, held_out, chosen, fit)

    def shares_kept_by_cut(self, other_cut: str | None) -> np.ndarray:
        """As `EventStream` has it. An ntuple cannot tell for an `other_cut` than its own."""
        if not self.config.data.has_cut(other_cut):
            raise InputError("An ntuple cannot be cut again.")
        return np.ones(len(self.config.channels) + 1)
