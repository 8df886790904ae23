"""The cached sample in its four splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from bdgcnn.config import Config
from bdgcnn.data.cache import Cached, cached_sample
from bdgcnn.data.ranges import odd_files_out
from bdgcnn.data.sample import Sample, Tally
from bdgcnn.data.scaling import Scaling
from bdgcnn.data.sources import Source
from bdgcnn.data.splits import (
    CHANCE_OVERLAP,
    DIGEST_RANGE,
    SPLITS,
    FittedEvents,
    among,
    assign_splits,
    digest,
)
from bdgcnn.errors import InputError
from bdgcnn.progress import log
from bdgcnn.run import Run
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
    versions: list[str]
    train: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray
    test: np.ndarray
    #: The content of the events that the networks were fitted on before they met this sample.
    inherited: np.ndarray

    @classmethod
    def prepare(cls, config: Config, sources: Sequence[Source]) -> "Dataset":
        cached = cached_sample(config, sources)
        dataset = cls._split(config, sources, cached, np.zeros(0, np.uint64))
        dataset._check_filled("train", "validation", "test")
        for name, share in dataset.class_priors(config).items():
            if not share > 0:
                raise InputError(
                    f"channels.{name} has no training events, or no positive total weight ({cached.tally}). "
                    "Check its label values, or remove it."
                )
        for warning in odd_files_out(cached.sample, config.input_names, sources):
            log.warning("%s", warning)
        return dataset

    @classmethod
    def for_recalibration(cls, config: Config, sources: Sequence[Source], run: Run) -> "Dataset":
        """Files that are new to `run`, or else those that it was last recalibrated on."""
        cached, fitted = cached_sample(config, sources), run.fitted_events
        rows, inherited = cached.sample.rows, fitted.inherited
        if cached.uuids != [file["uuid"] for file in run.sample["files"]]:
            inherited = np.union1d(fitted.by_content, inherited)
            edges = np.searchsorted(rows["source"], np.arange(len(sources) + 1))
            for source, uuid, (start, stop) in zip(sources, cached.uuids, pairwise(edges), strict=True):
                known = fitted.contains(rows[start:stop], *run.recognises(uuid, config, True))
                if known.sum() > CHANCE_OVERLAP * len(known):
                    raise InputError(
                        f"{source} holds events that {run.folder} was fitted on. Give only new files; or "
                        "none, to use the run's own splits again."
                    )
        dataset = cls._split(config, sources, cached, inherited)
        dataset._check_filled("validation", "calibration", "test")
        return dataset

    @classmethod
    def _split(
        cls, config: Config, sources: Sequence[Source], cached: Cached, inherited: np.ndarray
    ) -> "Dataset":
        sample, tally, uuids, versions = cached
        tally.log("Events")
        which = assign_splits(sample.rows["event_hash"], config.data.split)
        used = ~among(inherited, sample.rows["content_hash"])
        train, validation, calibration, test = (
            np.flatnonzero(used & (which == at)) for at in range(len(SPLITS))
        )
        validation = at_most(validation, MOST_VALIDATION_EVENTS)
        dataset = cls(
            sample, tally, sources, uuids, versions, train, validation, calibration, test, inherited
        )
        log.info("Splits: %s", ", ".join(f"{len(getattr(dataset, name)):,} {name}" for name in SPLITS))
        if negative := int((sample.rows["weight"] < 0).sum()):
            log.info("%s events have negative weights; they count with their sign.", f"{negative:,}")
        return dataset

    def _check_filled(self, *splits: str) -> None:
        weights = self.sample.rows["weight"]
        for name in splits:
            if not weights[getattr(self, name)].sum() > 0:
                ids = len(np.unique(self.sample.rows["event_hash"]))
                raise InputError(
                    f"The {name} split has no events, or no positive total weight. There are "
                    f"{len(weights):,} usable events with {ids:,} distinct ids: add events, or check "
                    "data.event_id, data.weight and data.split."
                )

    def recorded_in(self, config: Config) -> Config:
        """The config with the very files that were used, so that it means the same from any folder."""
        files = [{"files": str(source), "channel": source.channel} for source in self.sources]
        return config.replace(data=config.data.replace(files=files))

    def mix(self, positions: np.ndarray, channel_count: int) -> np.ndarray:
        rows = self.sample.rows
        sums = np.bincount(rows["channel"][positions], rows["weight"][positions], channel_count)
        return sums / sums.sum()

    def class_priors(self, config: Config) -> dict[str, float]:
        return dict(zip(config.channels, self.mix(self.train, len(config.channels)).tolist(), strict=True))

    def thinned(self, positions: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
        """At most that many of each channel, and how many events each of them stands for."""
        channels, factors = self.sample.rows["channel"][positions], np.zeros(len(positions))
        for channel in np.unique(channels):
            own = np.flatnonzero(channels == channel)
            factors[at_most(own, most)] = max(1, len(own) / most)
        return positions[factors > 0], factors[factors > 0]

    def scalings(self) -> tuple[Scaling, Scaling]:
        """For the point columns and for the event features, from training events alone."""
        count = max(1, int(MOST_POINTS_FOR_SCALING / self.sample.rows["size"].mean()))
        part = self.sample.take(at_most(self.train, count))
        return Scaling.fit(part.points), Scaling.fit(part.rows["event_features"])

    def fitted_events(self) -> FittedEvents:
        fitted, rows = np.concatenate([self.train, self.validation, self.calibration]), self.sample.rows
        return FittedEvents.of(rows["content_hash"][fitted], rows["event_hash"][fitted], self.inherited)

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
                {"uuid": uuid, "version": version, "channel": source.channel}
                for uuid, version, source in zip(self.uuids, self.versions, self.sources, strict=True)
            ],
        }


def at_most(positions: np.ndarray, count: int) -> np.ndarray:
    if len(positions) <= count:
        return positions
    return np.sort(np.random.default_rng(0).choice(positions, count, replace=False))
