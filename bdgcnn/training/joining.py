"""Making one run of several: joining members, or averaging with fitted weights."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bdgcnn.config import Config, with_settings
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.data.sources import Source, find_sources
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path
from bdgcnn.progress import log
from bdgcnn.run import Run, load
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.members import Draws, Member, owners
from bdgcnn.stats.calibration import fit_mixture
from bdgcnn.stats.predictions import probabilities
from bdgcnn.training.calibration import claim_run_folder, finish_run, validation_logits
from bdgcnn.training.dataset import Dataset

FEWEST_DRAWS_OF_AN_AVERAGE = 64


def check_same_sample(run: Run, inputs: Inputs, dataset: Dataset, purpose: str) -> None:
    """Otherwise one model's training events could be the calibration or test events of the other."""
    for key in ("channels", "points", "event_features"):
        if run.config.model_dump_json(include={key}) != inputs.config.model_dump_json(include={key}):
            raise InputError(f"{purpose}: {run.folder} has other `{key}`, so its networks take other inputs.")
    ours = dataset.summary()
    if any(run.sample[key] != ours[key] for key in ("splits", "digests")):
        raise InputError(
            f"{purpose}: {run.folder} was trained on other events, weights or splits, or its files have "
            "changed since."
        )
    for theirs, own in (
        (run.inputs.point_scaling, inputs.point_scaling),
        (run.inputs.event_scaling, inputs.event_scaling),
    ):
        if not np.allclose([theirs.centre, theirs.spread], [own.centre, own.spread], rtol=1e-5, atol=0):
            raise InputError(
                f"{purpose}: {run.folder} scales its inputs otherwise. List the files in one order."
            )


def own_dataset(runs: Sequence[Run], config: Config, purpose: str, sources: Sequence[Source] = ()) -> Dataset:
    """The events that all the runs were trained on, from `sources` or the files that `config` names."""
    for run in (run for run in runs if not run.sample["splits"]["train"]):
        raise InputError(
            f"{purpose}: {run.folder} was recalibrated on other files, so it has no training events. Use the "
            "run that it was made from."
        )
    dataset = Dataset.prepare(config, sources or find_sources(config.data.files))
    for run in runs:
        check_same_sample(run, dataclasses.replace(runs[0].inputs, config=config), dataset, purpose)
    return dataset


def join(
    runs: Sequence[Run | str | Path],
    output: str | Path,
    *,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> Run:
    """All the runs' members in equal shares, calibrated anew, as if one job had trained them.

    It reads the training files; if they have moved, `settings` can give data.files.
    """
    loaded = [run if isinstance(run, Run) else load(run) for run in runs]
    members = [dataclasses.replace(member, share=1.0) for run in loaded for member in run.members]
    networks = {member.posterior.draws(0, 1).cpu().numpy().tobytes() for member in members}
    if len(networks) < len(members):
        raise InputError("join: the same member is given twice. Give each job its own posterior.member.")
    planned = max((run.config.posterior.members for run in loaded), default=0)
    if len(members) < planned:
        log.warning("Joining %d members, where posterior.members is %d.", len(members), planned)
    draws = max((run.config.posterior.draws for run in loaded), default=0)
    if len(members) != planned:
        draws += -draws % len(members)
    with _common_sample(loaded, output, settings, overwrite) as (config, dataset):
        return _finish(members, draws, loaded[0], config, dataset, overwrite)


def average(
    runs: Sequence[Run], output: str | Path, *, settings: Sequence[str] = (), overwrite: bool = False
) -> tuple[Run, list[float]]:
    """The mixture of the runs that has the lowest NLL on their validation split, and their shares in it."""
    with _common_sample(runs, output, settings, overwrite) as (config, dataset):
        members, count, shares = _best_mixture(runs, dataset)
        return _finish(members, count, runs[0], config, dataset, overwrite), shares


def _best_mixture(runs: Sequence[Run], dataset: Dataset) -> tuple[list[Member], int, list[float]]:
    """Its members, its number of draws, and each run's share."""
    true = []
    for run in runs:
        draws = Draws(run.members, run.config.posterior.draws)
        logits, channels, weights = validation_logits(draws, run.inputs, dataset)
        true.append(probabilities(logits, run.temperature).mean[np.arange(len(channels)), channels])
    pairs = [(index, run, member) for index, run in enumerate(runs) for member in run.members]
    fitted = fit_mixture(np.array(true), weights)
    wanted = [fitted[at] * member.share / sum(m.share for m in run.members) for at, run, member in pairs]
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


@contextmanager
def _common_sample(
    runs: Sequence[Run], output: str | Path, settings: Sequence[str], overwrite: bool
) -> Iterator[tuple[Config, Dataset]]:
    if not runs or any(run.folder.resolve() == local_path(output).resolve() for run in runs):
        raise InputError(f"Give the runs to combine, and an output that is none of them, unlike {output}.")
    config = with_settings(runs[0].config, settings).replace(output=output)
    with claim_run_folder(output, overwrite):
        yield config, own_dataset(runs, config, "The runs cannot be combined")


def _finish(
    members: list[Member], draws: int, first: Run, config: Config, dataset: Dataset, overwrite: bool
) -> Run:
    if len(members) > MAX_DRAWS:
        raise InputError(f"The runs have {len(members):,} members; the limit is {MAX_DRAWS:,}.")
    posterior = config.posterior.replace(member=None, members=len(members), draws=min(draws, MAX_DRAWS))
    config = dataset.recorded_in(config.replace(posterior=posterior))
    return finish_run(
        members,
        dataclasses.replace(first.inputs, config=config),
        dataset,
        overwrite,
        started_from=first.sample.get("warm_start"),
    )
