"""A finished run."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.channels import Channels
from bdgcnn.config import Config
from bdgcnn.data.reader import Chunk
from bdgcnn.data.splits import SPLITS, FittedEvents, assign_splits
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.members import Member
from bdgcnn.run.reference import Reference
from bdgcnn.stats.conformal import Calibration
from bdgcnn.stats.unusual import Usual


@dataclass(frozen=True)
class Run:
    """What `bdgcnn.train` and `bdgcnn.load` return.

    Attributes:
        reference, usual: what unusual events are held against; format 1 stored neither.
        class_priors: each channel's share of the training weight, which the probabilities assume.
        sample: how many events each split had, and what became of the others.
        model_hash: covers everything that decides a prediction.
        copies: the UUIDs of other files that are known to hold the events of its own.
    """

    folder: Path
    inputs: Inputs
    members: tuple[Member, ...]
    temperature: float
    calibration: Calibration
    reference: Reference | None
    usual: Usual | None
    fitted_events: FittedEvents
    class_priors: dict[str, float]
    sample: dict[str, Any]
    model_hash: str
    copies: frozenset[str] = frozenset()

    @property
    def config(self) -> Config:
        return self.inputs.config

    @property
    def channels(self) -> Channels:
        return self.config.channel_order

    @property
    def history(self) -> list[dict[str, Any]]:
        """One entry for each epoch of each member."""
        return [
            {"member": n, **record} for n, member in enumerate(self.members, 1) for record in member.history
        ]

    @property
    def description(self) -> str:
        """The posterior in a few words."""
        specs = [member.config.posterior for member in self.members]
        kinds = Counter((spec.method, spec.hmc.beta if spec.method == "hmc" else spec.beta) for spec in specs)
        return " + ".join(
            f"{count} × {method} (β = {beta:g}{', tempered' * (beta < 1 and method != 'point')})"
            for (method, beta), count in kinds.items()
        )

    @property
    def upgrade_step(self) -> str:
        return f"`bdgcnn recalibrate {shlex.quote(str(self.folder))} --output NEW` makes a run that has it."

    def recognises(self, file_uuid: str, read_with: Config, has_ids: bool) -> tuple[bool, bool]:
        """Whether the rows' event hashes are comparable with ours, and whether the file is one of ours."""
        ids = self.config.data.event_id
        own_file = file_uuid in self.copies or any(f["uuid"] == file_uuid for f in self.sample["files"])
        return has_ids and read_with.data.event_id == ids and (bool(ids) or own_file), own_file

    def was_fitted_on(self, chunk: Chunk, read_with: Config) -> np.ndarray:
        """Which rows were training, validation or calibration events."""
        return self._in_splits_before("test", chunk, read_with)

    def has_learned_from(self, chunk: Chunk, read_with: Config) -> np.ndarray:
        """The same, less the calibration events where it can tell them: those never moved a probability."""
        return self._in_splits_before("calibration", chunk, read_with)

    def _in_splits_before(self, split: str, chunk: Chunk, read_with: Config) -> np.ndarray:
        """In our own files it takes in the rows that our cut dropped, or the rest would be mostly those."""
        rows, known = chunk.sample.rows, self.recognises(chunk.file_uuid, read_with, chunk.has_ids)
        if not all(known):
            return self.fitted_events.contains(rows, *known)
        splits = assign_splits(rows["event_hash"], self.config.data.split)
        return (splits < SPLITS.index(split)) | self.fitted_events.inherits(rows)
