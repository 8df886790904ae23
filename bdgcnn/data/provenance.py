"""What a run was made from: its files, its splits and its events."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from bdgcnn.data.recogniser import NEW
from bdgcnn.data.sample import Tally
from bdgcnn.data.seen import LEFT_OUT, SeenSample
from bdgcnn.data.splits import among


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

    def is_same_tree(self, uuid: str, version: str) -> bool:
        """Whether a tree with that `uuid` and `version` is the one that the run read."""
        return self.version == version if self.version else self.uuid == uuid


@dataclass(frozen=True)
class Provenance:
    """What a run was made from.

    Attributes:
        files: its files, in order.
        splits: the number of usable rows in each split, by the split's name.
        digests: a hash of the usable rows in each split, to tell whether files still hold them.
        effective_training_events: (Σw)²/Σw² of the training split.
        tally: what became of all the rows of its files.
        seen: the rows of those files, last. Before them come the samples of any runs that it was tuned or
            recalibrated from.
        warm_start: the model hash of the run that its training started from, if any.
        recalibrated_from: the model hash of the run that it is a recalibration of, if any.
        spectra: of the observers that its training flattened, as `Reweighting.spectra` gives them.
    """

    files: tuple[KnownFile, ...]
    splits: dict[str, int]
    digests: dict[str, int]
    effective_training_events: float
    tally: Tally
    seen: tuple[SeenSample, ...]
    warm_start: str | None = None
    recalibrated_from: str | None = None
    spectra: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The section `sample` of run.json. `seen` is stored apart."""
        return {
            "splits": self.splits,
            "effective_training_events": self.effective_training_events,
            "digests": self.digests,
            **self.tally.as_dict(),
            "files": [asdict(file) for file in self.files],
            "warm_start": self.warm_start,
            "recalibrated_from": self.recalibrated_from,
            "spectra": self.spectra,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], seen: tuple[SeenSample, ...]) -> "Provenance":
        """Rebuild it from what `as_json` gave (`stored`), and the samples `seen`, which are kept apart."""
        return cls(
            files=tuple(KnownFile(**file) for file in stored["files"]),
            splits=stored["splits"],
            digests=stored["digests"],
            effective_training_events=stored["effective_training_events"],
            tally=Tally.from_dict(stored),
            seen=seen,
            warm_start=stored.get("warm_start"),
            recalibrated_from=stored.get("recalibrated_from"),
            spectra=stored.get("spectra", {}),
        )

    def own_splits(self, rows: np.ndarray) -> np.ndarray:
        """[rows]: the split of each of `rows`, which must be of the run's own files; or else LEFT_OUT."""
        *earlier, last = self.seen
        splits = last.exact_copies(rows)[1]
        # Before format 4, a run left out every cloud that an earlier one had seen, and did not record those.
        for sample in earlier if last.split_hashes is None else ():
            splits[among(sample.content_hashes, rows["content_hash"])] = LEFT_OUT
        return splits

    def weight_factors(self, samples: np.ndarray, first_split: int, out_of_fold: bool) -> np.ndarray:
        """[rows]: what makes the held-out rows of each of the run's samples stand for all of that sample.

        `samples` is as `Recognised` has it. `first_split` and `out_of_fold` say which rows are held out.
        """
        shares = np.array([sample.share_held_out(first_split, out_of_fold) for sample in self.seen])
        return np.where(samples == NEW, 1.0, 1 / np.where(shares > 0, shares, 1)[samples])

    @property
    def uuids(self) -> list[str]:
        """The UUIDs of the run's files, in order."""
        return [file.uuid for file in self.files]

    @property
    def has_training_events(self) -> bool:
        """Whether its files hold a training split. They do not once it is recalibrated on other files."""
        return self.splits["train"] > 0
