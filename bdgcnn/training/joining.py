"""Making one run of several: joining members, or averaging with fitted weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdgcnn.config import Config
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.data.provenance import Provenance
from bdgcnn.data.splits import DIGEST_RANGE, TEST, TRAIN, digest
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Source
from bdgcnn.model import Run
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member, owners
from bdgcnn.model.model import Draws
from bdgcnn.outputs import OutputFolder, output_path
from bdgcnn.stats.predictions import probabilities
from bdgcnn.stats.reliability import fit_mixture
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.finishing import checked_run_folder, finish_run, holding, validation_logits
from bdgcnn.training.splitting import Origin

FEWEST_DRAWS_OF_AN_AVERAGE = 64


def check_same_sample(run: Run, inputs: Inputs, digests: dict[str, int], purpose: str) -> None:
    """Raise InputError unless `run` has the same inputs, events and splits as another model.

    Otherwise one model's training events could be the calibration or test events of the other.

    Args:
        inputs, digests: the other model's scaling and config, and the digests of some of its splits.
        purpose: begins the message.
    """
    for key in ("channels", "points", "event_features", "targets"):
        if run.config.model_dump_json(include={key}) != inputs.config.model_dump_json(include={key}):
            raise InputError(f"{purpose}: {run.folder} has other `{key}`, so its networks take other inputs.")
    if run.config.points.pairs.expressions and run.config.model.k != inputs.config.model.k:
        raise InputError(f"{purpose}: {run.folder} has another model.k, and so other pairs.")
    if run.config.training.folds != inputs.config.training.folds:
        raise InputError(f"{purpose}: {run.folder} has another number of training.folds.")
    if any(run.provenance.digests[split] != own for split, own in digests.items()):
        raise InputError(
            f"{purpose}: {run.folder} was trained on other events, weights or splits, or its files have "
            "changed since."
        )
    for theirs, own in (
        (run.model.inputs.point_scaling, inputs.point_scaling),
        (run.model.inputs.event_scaling, inputs.event_scaling),
    ):
        if not np.allclose([theirs.centre, theirs.spread], [own.centre, own.spread], rtol=1e-5, atol=0):
            raise InputError(
                f"{purpose}: {run.folder} scales its inputs otherwise. List the files in one order."
            )


def own_events(
    runs: Sequence[Run], config: Config, purpose: str, sources: Sequence[Source] = ()
) -> EventStream:
    """The checked stream of the events that all the `runs` were trained on.

    Args:
        config: says how to read them, and names the files unless `sources` does.
        purpose: begins the message, if these are not their events.
    """
    first = runs[0]
    for run in runs:
        if not run.provenance.has_training_events:
            raise InputError(
                f"{purpose}: {run.folder} was recalibrated on other files, so it has no training events. Use "
                "the run that it was made from."
            )
        check_same_sample(run, first.model.inputs, first.provenance.digests, purpose)
    stream = EventStream.of_config(config, sources)
    if not (stream.is_of(first.provenance) and config.data == first.config.data):
        check_same_sample(first, first.model.inputs, _digests_of(stream, first.provenance), purpose)
    return stream


def _digests_of(stream: EventStream, provenance: Provenance) -> dict[str, int]:
    """Of the two splits that a dataset takes whole."""
    digests = {"train": 0, "test": 0}
    for events in stream.read("checking"):
        rows = events.sample.rows[events.chosen]
        has_folds = stream.config.training.folds > 1
        splits = provenance.own_splits(rows)
        for name, split in (("train", TRAIN), ("test", TRAIN if has_folds else TEST)):
            digests[name] = (digests[name] + digest(rows[splits == split])) % DIGEST_RANGE
    return digests


def own_dataset(run: Run, stream: EventStream, purpose: str) -> Dataset:
    """The dataset that `run` was trained on, from the `stream` that `own_events` gave.

    If the events differ, it raises an InputError whose message begins with `purpose`.
    """
    dataset = Dataset.for_training(stream, Origin.as_recorded(run.provenance))
    check_same_sample(run, run.model.inputs, dataset.digests(), purpose)
    return dataset


@dataclass(frozen=True)
class Combination:
    """Some `runs` that were all trained on the events of `stream`, and the `folder` for one made of them."""

    runs: Sequence[Run]
    stream: EventStream
    folder: OutputFolder

    PURPOSE = "The runs cannot be combined"

    @classmethod
    def checked(
        cls, runs: Sequence[Run], config: Config, output: str | Path, overwrite: bool
    ) -> "Combination":
        """Raise InputError unless the `runs` can be made into one.

        Args:
            config: the first run's, after `--set`.
            output, overwrite: the new run's folder, and whether a run in it may be replaced.
        """
        if any(run.folder.resolve() == output_path(output).resolve() for run in runs):
            raise InputError(
                f"Give the runs to combine, and an output that is none of them, unlike {output}."
            )
        if (members := sum(len(run.model.members) for run in runs)) > MAX_DRAWS:
            raise InputError(f"The runs have {members:,} members; the limit is {MAX_DRAWS:,}.")
        stream = own_events(runs, config.replace(output=output), cls.PURPOSE)
        reads = [*stream.locations, *(name for run in runs for name in run.reads)]
        return cls(runs, stream, checked_run_folder(output, overwrite, reads))

    def join(self, members: list[Member], draws: int) -> Run:
        """Write the run that has these `members` and that many `draws`."""
        with holding(self.folder):
            return self._finish(members, draws, own_dataset(self.runs[0], self.stream, self.PURPOSE))

    def average(self) -> tuple[Run, list[float]]:
        """Write the mixture with the lowest NLL on the validation split. Returns it and each run's share."""
        with holding(self.folder):
            dataset = own_dataset(self.runs[0], self.stream, self.PURPOSE)
            members, draws, shares = _best_mixture(self.runs, dataset)
            return self._finish(members, draws, dataset), shares

    def _finish(self, members: list[Member], draws: int, dataset: Dataset) -> Run:
        first = self.runs[0]
        config = self.stream.config
        posterior = config.posterior.replace(
            member=None, members=len(members) // config.training.folds, draws=min(draws, MAX_DRAWS)
        )
        recorded = dataset.recorded_in(
            config.replace(posterior=posterior, training=config.training.replace(fold=None))
        )
        inputs = dataclasses.replace(first.model.inputs, config=recorded)
        warm_start = first.provenance.warm_start
        return finish_run(members, inputs, dataset, self.folder.overwrite, started_from=warm_start)


def _best_mixture(runs: Sequence[Run], dataset: Dataset) -> tuple[list[Member], int, list[float]]:
    """The mixture with the lowest validation NLL: its members, its number of draws, and each run's share."""
    true = []  # [runs, events]: the probability that each run gives to the true channel
    for run in runs:
        draws = Draws(run.model.members, run.config.posterior.draws)
        logits, channels, event_weights = validation_logits(draws, run.model.inputs, dataset)
        true.append(probabilities(logits, run.temperature).mean[np.arange(len(channels)), channels])
    pairs = [(index, run, member) for index, run in enumerate(runs) for member in run.model.members]
    fitted = fit_mixture(np.array(true), event_weights)
    wanted = [
        fitted[at] * member.share / sum(m.share for m in run.model.members) for at, run, member in pairs
    ]
    # Shares are whole draws in the end, so those are what is stored and reported.
    count = min(MAX_DRAWS, max(FEWEST_DRAWS_OF_AN_AVERAGE, 4 * len(pairs)))
    given = np.bincount(owners(wanted, count), minlength=len(pairs)) / count
    members = [
        dataclasses.replace(member, share=share, temperature=run.temperature * member.temperature)
        for (_, run, member), share in zip(pairs, given.tolist(), strict=True)
        if share
    ]
    shares = np.bincount([index for index, _, _ in pairs], given).tolist()
    return members, count, shares
