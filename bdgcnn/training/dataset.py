"""The cached sample in its four splits."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.data.cache import ROWS_AT_ONCE, cached_sample
from bdgcnn.data.event_weights import WeightCheck
from bdgcnn.data.provenance import Provenance
from bdgcnn.data.ranges import Distributions, odd_files_out
from bdgcnn.data.repeats import first_copies
from bdgcnn.data.reweighting import Reweighting
from bdgcnn.data.sample import Sample, Tally
from bdgcnn.data.scaling import Scaling
from bdgcnn.data.seen import SeenSample
from bdgcnn.data.splits import DIGEST_RANGE, SPLITS, digest, repeat_keys
from bdgcnn.data.streams import EventStream, Findings
from bdgcnn.data.target_scale import TargetScale
from bdgcnn.errors import InputError
from bdgcnn.io.finding import find_sources
from bdgcnn.model.inputs import Inputs
from bdgcnn.progress import log
from bdgcnn.stats.weighted import effective_count
from bdgcnn.training.splitting import Origin

# Enough for a temperature and for quantiles; more would only cost time and memory.
MOST_VALIDATION_EVENTS = 20_000
MOST_POINTS_FOR_SCALING = 1_000_000
FEWEST_EVENTS_OF_A_TARGET = 5
MOST_EVENTS_FOR_SPECTRA = 1_000_000
# Of a GPU's, for the points at one value of the systematics.
SHARE_OF_FREE_MEMORY = 0.2


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a labelled stream, in four splits.

    Attributes:
        stream: the files that they were read from.
        sample: the usable rows, with their points.
        tally: what became of all the rows, usable or not.
        varied: the same rows several times over, each at random values of the systematics; perhaps none.
        train, validation, calibration, test: positions in `sample`. With folds, `train` and `test` are the
            same, since each event is tested on networks that have not seen it.
        seen: the record of these rows, after those of the samples that the networks met before.
    """

    stream: EventStream
    sample: Sample
    tally: Tally
    varied: list[Sample]
    train: np.ndarray
    validation: np.ndarray
    calibration: np.ndarray
    test: np.ndarray
    seen: tuple[SeenSample, ...]
    _on_card: dict[int, np.ndarray | Tensor] = field(default_factory=dict)

    @classmethod
    def for_training(cls, stream: EventStream, origin: Origin | None = None) -> "Dataset":
        """Read, cache and split the events of `stream`, and check that they can be trained on.

        The `origin` says what the networks have seen before, if anything.
        """
        origin = origin or Origin()
        dataset = cls._split(stream, origin)
        if origin.earlier and not len(dataset.train):
            raise InputError("The run of training.start_from has seen these events already. Give new files.")
        if not len(dataset.test) and any(sample.trains_on_test for sample in origin.earlier):
            raise InputError(
                "The run of training.start_from has folds, and kept none of these events for a test. Add "
                "new files, or train anew."
            )
        dataset._check_filled("train", "validation", "test")
        after_earlier = (
            " The files of training.start_from do not count: give new ones." if origin.earlier else ""
        )
        for name, share in dataset.class_priors(stream.config).items():
            if not share > 0:
                raise InputError(
                    f"channels.{name} has no training events, or no positive total weight ({dataset.tally}). "
                    f"Check its label values, or remove it.{after_earlier}"
                )
        dataset._check_targets()
        for fold in range(folds if (folds := stream.config.training.folds) > 1 else 0):
            dataset.without_fold(fold)._check_filled("train", "validation")
            dataset.of_fold(fold)._check_filled("validation", "test")
        for warning in odd_files_out(dataset.sample, stream.config.input_names, stream.sources):
            log.warning("%s", warning)
        return dataset

    @classmethod
    def for_recalibration(cls, stream: EventStream, origin: Origin) -> "Dataset":
        """Read, cache and split the events of `stream`, less those that the `origin` was trained on."""
        dataset = cls._split(stream, origin)
        dataset._check_filled("validation", "calibration", "test")
        return dataset

    @classmethod
    def _split(cls, stream: EventStream, origin: Origin) -> "Dataset":
        sample, tally, dropped, varied = cached_sample(stream)
        weight_check = WeightCheck(stream.config, stream.sources, labelled=True)
        for start in range(0, len(sample), ROWS_AT_ONCE):
            weight_check.add(sample.rows[start : start + ROWS_AT_ONCE])
        weight_check.check_scale()
        weight_check.refuse_heavy_events()
        findings = Findings(None, None)
        findings.tally.add(tally)
        findings.log("Events")

        splits, seen = origin.split(stream, sample.rows, dropped)
        trains_on_test = seen[-1].trains_on_test
        train, validation, calibration, test = (np.flatnonzero(splits == at) for at in range(len(SPLITS)))
        validation = at_most(validation, MOST_VALIDATION_EVENTS)
        test = train if trains_on_test else test
        dataset = cls(stream, sample, tally, varied, train, validation, calibration, test, seen)
        counts = [f"{len(getattr(dataset, name)):,} {name}" for name in SPLITS]
        if trains_on_test:
            counts = [f"{counts[0]} and test, in {stream.config.training.folds} folds", *counts[1:3]]
        log.info("Splits: %s", ", ".join(counts))
        if negative := int((sample.rows["weight"] < 0).sum()):
            log.info("%s events have negative weights; they count with their sign.", f"{negative:,}")
        return dataset

    def _check_targets(self) -> None:
        for at, (name, target) in enumerate(self.stream.config.targets.items()):
            for split in ("train", "validation"):
                truths, references = (
                    self.sample.rows[key][getattr(self, split), at] for key in ("targets", "references")
                )
                known = np.isfinite(truths / references).sum()
                if known < FEWEST_EVENTS_OF_A_TARGET:
                    is_lacking = all(target.value in file.lacking for file in self.stream.files)
                    cause = (
                        "no file has its branches"
                        if is_lacking
                        else "elsewhere it is not finite or not wanted, or its ratio_to is 0"
                    )
                    raise InputError(
                        f"targets.{name}: {known} events of the {split} split have {target.value!r}; {cause}."
                    )

    def _check_filled(self, *splits: str) -> None:
        for name in splits:
            if not self.sample.rows["weight"][getattr(self, name)].sum() > 0:
                ids = len(np.unique(self.sample.rows["event_hash"]))
                raise InputError(
                    f"The {name} split has no events, or no positive total weight. There are "
                    f"{len(self.sample):,} usable events with {ids:,} distinct ids: add events, or check "
                    "data.event_id, data.weight and data.split."
                )

    def _where(self, wanted: np.ndarray, *splits: str) -> "Dataset":
        """With only the rows `wanted[rows]` left in those `splits`."""
        kept: dict[str, Any] = {name: getattr(self, name)[wanted[getattr(self, name)]] for name in splits}
        return replace(self, **kept)

    def without_fold(self, fold: int | None) -> "Dataset":
        """What the networks of that `fold` may learn from and be stopped by. With None, all of it."""
        return self if fold is None else self._where(self.sample.rows["fold"] != fold, "train", "validation")

    def of_fold(self, fold: int) -> "Dataset":
        """What the networks of that `fold` alone can be calibrated and tested on."""
        return self._where(self.sample.rows["fold"] == fold, "validation", "calibration", "test")

    def across_systematics(self, turn: int = 0) -> Sample:
        """The rows, each at random values of the systematics. Another `turn` gives other values."""
        return self.varied[turn % len(self.varied)] if self.varied else self.sample

    @cached_property
    def reweighting(self) -> Reweighting:
        """The factors on the weights, from the training events or, with none, the validation events."""
        chosen = at_most(self.train if len(self.train) else self.validation, MOST_EVENTS_FOR_SPECTRA)
        return Reweighting.fit(self.stream.config, self.sample.rows[chosen])

    @cached_property
    def training_weights(self) -> tuple[float, float]:
        """The mean of the weights that the training events are given, and their effective number."""
        parts = np.array_split(self.train, 1 + len(self.train) // ROWS_AT_ONCE)
        weights = np.concatenate([self.reweighting.weights(self.sample.rows[part]) for part in parts])
        return weights.mean(), effective_count(weights)

    @property
    def validation_rows(self) -> np.ndarray:
        """Those of the validation split, with the flattened weights that the probabilities assume."""
        rows = self.sample.rows[self.validation]
        rows["weight"] = self.reweighting.flattened(rows)
        return rows

    def points_for(self, sample: Sample, device: torch.device) -> np.ndarray | Tensor:
        """The points of one `sample` from `across_systematics`: on `device`, if that is a GPU with room."""
        if device.type == "cuda" and id(sample) not in self._on_card:
            fits = sample.points.nbytes < SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]
            self._on_card[id(sample)] = torch.tensor(sample.points, device=device) if fits else sample.points
        return self._on_card[id(sample)] if device.type == "cuda" else sample.points

    def recorded_in(self, config: Config) -> Config:
        """`config` with the very files that were used, so that it means the same from any folder."""
        return with_found_files(config).with_data(
            files=[source.as_group(self.stream.shared_friends) for source in self.stream.sources],
            friends=self.stream.shared_friends,
        )

    def mix(self, positions: np.ndarray, channel_count: int) -> np.ndarray:
        """[channel_count]: each channel's share of the event weight of the rows at `positions`.

        The shares of all `channel_count` channels add up to 1.
        """
        rows = self.sample.rows
        sums = np.bincount(rows["channel"][positions], rows["weight"][positions], channel_count)
        return sums / sums.sum()

    def class_priors(self, config: Config) -> dict[str, float]:
        """The mix of the training split, by the names of the channels in `config`."""
        return dict(zip(config.channels, self.mix(self.train, len(config.channels)).tolist(), strict=True))

    def _by_channel(self, positions: np.ndarray) -> list[np.ndarray]:
        channels = self.sample.rows["channel"][positions]
        return [positions[channels == channel] for channel in np.unique(channels)]

    def _distinct(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first copy of each event, and the summed weight of all its copies."""
        rows = self.sample.rows[positions]
        first = first_copies(repeat_keys(rows))
        is_first = first == np.arange(len(rows))
        return positions[is_first], np.bincount(first, rows["weight"], len(rows))[is_first]

    def calibration_events(self, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Up to `most` distinct events of each channel, from the calibration split.

        Returns their positions, and the event weight that each stands for. Both are [events].
        """
        chosen = [np.zeros(0, int)]
        event_weights = [np.zeros(0)]
        for own in self._by_channel(self.calibration):
            positions, summed = self._distinct(own)
            kept = at_most(np.arange(len(positions)), most)
            chosen.append(positions[kept])
            event_weights.append(summed[kept] * (len(positions) / len(kept)))
        order = np.argsort(np.concatenate(chosen))
        return np.concatenate(chosen)[order], np.concatenate(event_weights)[order]

    def reference_events(self, most: int) -> np.ndarray:
        """The positions of up to `most` events of each channel, which show what a usual event is like.

        They are chosen by event weight, so a heavy event can stand twice.
        """
        chosen = []
        # A recalibration has no training events.
        for own in self._by_channel(self.train if len(self.train) else self.validation):
            event_weights = self.sample.rows["weight"][own].clip(min=0)
            count = min(most, int(np.count_nonzero(event_weights)))
            if (event_weights == event_weights[0]).all():
                chosen.append(at_most(own, count))
            else:
                # Even steps along the summed weights of the shuffled events.
                order = np.random.default_rng(0).permutation(len(own))
                steps = (np.arange(count) + 0.5) * event_weights.sum() / count
                chosen.append(own[order[np.searchsorted(np.cumsum(event_weights[order]), steps)]])
        return np.sort(np.concatenate(chosen))

    @property
    def _rows_for_scaling(self) -> int:
        return max(1, int(MOST_POINTS_FOR_SCALING / self.sample.rows["size"].mean()))

    def inputs(self, config: Config) -> Inputs:
        """The inputs of `config`, with the centre and spread that each has in the training events."""
        part = self.sample.take(at_most(self.train, self._rows_for_scaling))
        inputs = Inputs(config, Scaling.fit(part.points), Scaling.fit(part.rows["event_features"]))
        if config.points.pairs.expressions:
            some = part.take(at_most(np.arange(len(part)), max(1, len(part) // 10, min(len(part), 200))))
            inputs = replace(inputs, pair_scaling=Scaling.fit_finite(inputs.pair_values(some)))
        rows = self.sample.rows[at_most(self.train, MOST_EVENTS_FOR_SPECTRA if config.targets else 0)]
        scales = (
            TargetScale.fit(name, spec, rows["targets"][:, at], rows["references"][:, at])
            for at, (name, spec) in enumerate(config.targets.items())
        )
        return replace(inputs, target_scales=tuple(scales))

    def distributions(self) -> Distributions:
        """How each input is distributed in the training events, for later files to be compared with."""
        by_channel = self._by_channel(self.train)
        most = max(1, self._rows_for_scaling // len(by_channel))
        return Distributions.fit([self.sample.take(at_most(own, most)) for own in by_channel])

    def digests(self) -> dict[str, int]:
        """Each split's `digest`: a number by which two runs can tell that they had the same events."""
        digests = {}
        for name in SPLITS:
            parts = np.array_split(getattr(self, name), 1 + len(getattr(self, name)) // ROWS_AT_ONCE)
            digests[name] = sum(digest(self.sample.rows[part]) for part in parts) % DIGEST_RANGE
        return digests

    def provenance(self, config: Config) -> Provenance:
        """The record of these files and events, for a run that is made from them with `config`."""
        return Provenance(
            files=tuple(file.known_as for file in self.stream.files),
            splits={name: len(getattr(self, name)) for name in SPLITS},
            digests=self.digests(),
            effective_training_events=effective_count(self.sample.rows["weight"][self.train]),
            tally=self.tally,
            seen=self.seen,
            spectra=self.reweighting.spectra(
                config, self.sample.rows[at_most(self.train, MOST_EVENTS_FOR_SPECTRA)]
            )
            if len(self.train)
            else {},
        )


def with_found_files(config: Config) -> Config:
    """`config` with the very files that its systematics name, in place of patterns and relative paths."""
    systematics = dict(config.systematics)
    for name, shift in systematics.items():
        if shift.files:
            sides = {
                side: [own.as_group() for own in find_sources(groups)]
                for side, groups in shift.files
                if groups
            }
            systematics[name] = shift.replace(files=sides)
    return config.replace(systematics=systematics)


def at_most(positions: np.ndarray, count: int) -> np.ndarray:
    """A random `count` of the `positions`, sorted and the same at every call; all if there are no more."""
    if len(positions) <= count:
        return positions
    return np.sort(np.random.default_rng(0).choice(positions, count, replace=False))
