"""The cached sample in its four splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdgcnn.config import Config
from bdgcnn.data.cache import cached_sample
from bdgcnn.data.ranges import odd_files_out
from bdgcnn.data.sample import Sample, Tally
from bdgcnn.data.scaling import Scaling
from bdgcnn.data.sources import Source
from bdgcnn.data.splits import DIGEST_RANGE, SPLITS, FittedEvents, assign_splits, digest
from bdgcnn.errors import InputError
from bdgcnn.progress import log
from bdgcnn.stats.weighted import effective_count

# Enough for a temperature and for quantiles; more would only cost time and memory.
MOST_VALIDATION_EVENTS = 20_000
MOST_POINTS_FOR_SCALING = 1_000_000


@dataclass(frozen=True)
class Dataset:
    """`train`, `validation`, `calibration` and `test` are positions in `sample`."""

    sample: Sample
    tally: Tally
    sources: Sequence[Source]
    uuids: list[str]
    train: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray
    test: np.ndarray

    @classmethod
    def prepare(cls, config: Config, sources: Sequence[Source]) -> "Dataset":
        sample, tally, uuids = cached_sample(config, sources)
        tally.log("Events")
        which = assign_splits(sample.rows["event_hash"], config.data.split)
        train, validation, calibration, test = (np.flatnonzero(which == at) for at in range(len(SPLITS)))
        dataset = cls(
            sample,
            tally,
            sources,
            uuids,
            train,
            at_most(validation, MOST_VALIDATION_EVENTS),
            calibration,
            test,
        )
        log.info("Splits: %s", ", ".join(f"{len(getattr(dataset, name)):,} {name}" for name in SPLITS))
        dataset._check(config)
        for warning in odd_files_out(sample, config.input_names, sources):
            log.warning("%s", warning)
        return dataset

    def _check(self, config: Config) -> None:
        weights = self.sample.rows["weight"]
        for name in ("train", "validation", "test"):
            if not weights[getattr(self, name)].sum() > 0:
                ids = len(np.unique(self.sample.rows["event_hash"]))
                raise InputError(
                    f"The {name} split has no events, or no positive total weight. There are "
                    f"{len(weights):,} usable events with {ids:,} distinct ids: add events, or check "
                    "data.event_id, data.weight and data.split."
                )
        for name, share in self.class_priors(config).items():
            if not share > 0:
                raise InputError(
                    f"channels.{name} has no training events, or no positive total weight ({self.tally}). "
                    "Check its label values, or remove it."
                )
        if negative := int((weights < 0).sum()):
            log.info("%s events have negative weights; they count with their sign.", f"{negative:,}")

    def recorded_in(self, config: Config) -> Config:
        """The config with the very files that were used, so that it means the same from any folder."""
        files = [{"files": str(source), "channel": source.channel} for source in self.sources]
        return config.replace(data=config.data.replace(files=files))

    def class_priors(self, config: Config) -> dict[str, float]:
        rows = self.sample.rows
        sums = np.bincount(rows["channel"][self.train], rows["weight"][self.train], len(config.channels))
        return dict(zip(config.channels, (sums / sums.sum()).tolist(), strict=True))

    def scalings(self) -> tuple[Scaling, Scaling]:
        """For the point columns and for the event features, from training events alone."""
        count = max(1, int(MOST_POINTS_FOR_SCALING / self.sample.rows["size"].mean()))
        part = self.sample.take(at_most(self.train, count))
        return Scaling.fit(part.points), Scaling.fit(part.rows["event_features"])

    def fitted_events(self) -> FittedEvents:
        fitted, rows = np.concatenate([self.train, self.validation, self.calibration]), self.sample.rows
        return FittedEvents.of(rows["content_hash"][fitted], rows["event_hash"][fitted])

    def _digest(self, positions: np.ndarray) -> int:
        parts = np.array_split(positions, 1 + len(positions) // 65_536)
        return sum(digest(self.sample.rows[part]) for part in parts) % DIGEST_RANGE

    def summary(self) -> dict[str, Any]:
        return {
            "splits": {name: len(getattr(self, name)) for name in SPLITS},
            "effective_training_events": effective_count(self.sample.rows["weight"][self.train]),
            "digests": {name: self._digest(getattr(self, name)) for name in SPLITS},
            **self.tally.as_dict(),
            "files": [
                {"uuid": uuid, "channel": source.channel}
                for uuid, source in zip(self.uuids, self.sources, strict=True)
            ],
        }


def at_most(positions: np.ndarray, count: int) -> np.ndarray:
    if len(positions) <= count:
        return positions
    return np.sort(np.random.default_rng(0).choice(positions, count, replace=False))
