"""Ntuples that `predict` wrote, read by the fit of fractions in place of the files that they were made of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config.channels import UNCLAIMED, UNCLAIMED_NAME
from bdgcnn.data.event_weights import WeightCheck, is_normalised
from bdgcnn.data.recogniser import NEW
from bdgcnn.data.sample import Sample, Tally, row_type
from bdgcnn.data.shifts import Shifts, weights_of
from bdgcnn.data.splits import TRAIN, VALIDATION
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
    """Some rows of an ntuple, with their scores in `fit`.

    `sample`, `restoring`, `held_out` and `chosen` are as in `Events`.
    """

    sample: Sample
    restoring: np.ndarray
    held_out: np.ndarray
    chosen: np.ndarray
    fit: FitRows


@dataclass(frozen=True)
class StoredFile:
    """One ntuple: its `metadata`, and its `source`, with any channel and normalisation of its input."""

    source: Source
    metadata: dict[str, Any]

    @property
    def weight(self) -> str | None:
        """The expression for its weights, if its input had them."""
        return self.metadata["weight"]

    @property
    def lacking(self) -> list[str]:
        """The label, observers and other weights that its input could not give."""
        return self.metadata["lacking"]


def _as_listed(source: Source, metadata: dict[str, Any], run: Run) -> Source:
    """The ntuple `source` with the channel and the normalisation that the run knows its input by."""
    uuid = metadata["source_identity"].split()[0]
    is_labelled = run.config.data.label and run.config.data.label not in metadata.get("lacking", ())
    if uuid not in run.provenance.uuids and is_labelled and not run.config.data.files[0].cross_section:
        return source
    return run.as_known(source, uuid)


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
        self._provenance = run.provenance
        self.locations = [source.location for source in sources]
        self.config = scorer.config
        self._labelled = labelled
        self._first_split = first_split
        self._shifts = {name: shift for name, shift in shifts.items() if not shift.files}
        self.files = []
        for source in sources:
            metadata = read_metadata(source.location)
            is_listed = source.channel or source.cross_section
            if labelled and not is_listed:
                source = _as_listed(source, metadata, run)
            self.files.append(StoredFile(source, metadata))
            self._check(self.files[-1], scorer)
        self.sources = [file.source for file in self.files]
        self.restores_weights = labelled and is_normalised(self.config, self.sources)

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
        label = None if file.source.channel else data.label
        needed = [label, *(text for shift in self._shifts.values() for text in weights_of(shift))]
        is_whole = (
            (label or file.source.channel) and file.weight == data.weight and not {*needed} & {*file.lacking}
        )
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
                if self._labelled and file.source.channel:
                    rows["channel"] = list(self.config.channels).index(file.source.channel)
                sample = Sample(rows, np.zeros((0, 0)))
                is_unclaimed = self._labelled & (rows["channel"] == UNCLAIMED)
                # `predict` leaves out a row of the training split, even if it is in no channel.
                held_out = (columns["split"] >= self._first_split) | (
                    is_unclaimed & (columns["split"] > TRAIN)
                )
                restoring = self._restoring(columns, held_out, is_unclaimed)
                factors = restoring * file.source.norm if self.restores_weights else 1.0
                rows["weight"] *= file.source.norm
                tally = Tally.of(rows, list(self.config.channels) if self._labelled else ())
                rows["weight"] = columns["weight"] * factors
                chosen = np.flatnonzero(held_out & sample.is_scored)
                if findings:
                    findings.tally.add(tally)
                    findings.tally.unclaimed += Counter(
                        {UNCLAIMED_NAME: int((is_unclaimed & sample.is_scored).sum())}
                    )
                    findings.add(sample, chosen)
                    findings.left_out += int(sample.is_scored.sum()) - len(chosen)
                yield StoredEvents(sample, restoring, held_out, chosen, fit.with_weights_times(factors))

    def _restoring(
        self, columns: dict[str, np.ndarray], held_out: np.ndarray, is_unclaimed: np.ndarray
    ) -> np.ndarray:
        samples = columns.get("seen_in", np.full(len(held_out), NEW))  # format 3 did not store it
        factors = partial(
            self._provenance.weight_factors, samples, out_of_fold=self.config.training.folds > 1
        )
        return np.where(
            held_out, np.where(is_unclaimed, factors(VALIDATION), factors(self._first_split)), 1.0
        )

    def shares_kept_by_cut(self, other_cut: str | None) -> np.ndarray:
        """As `EventStream` has it. An ntuple cannot tell for an `other_cut` than its own."""
        if not self.config.data.has_cut(other_cut):
            raise InputError("An ntuple cannot be cut again.")
        return np.ones(len(self.config.channels) + 1)
