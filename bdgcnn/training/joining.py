"""Making one run of several: joining members, or averaging with fitted weights."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bdgcnn.config import Config
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.data.sources import find_sources
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path
from bdgcnn.progress import log
from bdgcnn.run import Run, load
from bdgcnn.run.members import Draws, Member
from bdgcnn.run.trained import probabilities
from bdgcnn.stats.calibration import fit_mixture
from bdgcnn.training.calibration import check_run_folder, finish_run, validation_logits
from bdgcnn.training.dataset import Dataset


def check_same_sample(run: Run, config: Config, dataset: Dataset, purpose: str) -> None:
    """Otherwise one model's training events could be the calibration or test events of the other."""
    for key in ("channels", "points", "event_features"):
        if run.config.model_dump_json(include={key}) != config.model_dump_json(include={key}):
            raise InputError(f"{purpose}: {run.folder} has other `{key}`, so its networks take other inputs.")
    ours = dataset.summary()
    if any(run.sample[key] != ours[key] for key in ("splits", "digests")):
        raise InputError(
            f"{purpose}: {run.folder} was trained on other events, weights or splits, or its files have "
            "changed since."
        )


def join(given: Sequence[Run | str | Path], output: str | Path, *, overwrite: bool = False) -> Run:
    """All the runs' members in equal shares, calibrated anew, as if one job had trained them."""
    runs = [run if isinstance(run, Run) else load(run) for run in given]
    dataset = _common_dataset(runs, output, overwrite)
    members = [dataclasses.replace(member, share=1.0) for run in runs for member in run.members]
    made = [(member.config.seed, member.config.model, member.config.posterior) for member in members]
    for _ in (key for index, key in enumerate(made) if key in made[:index]):
        raise InputError("join: the same member is given twice. Give each job its own posterior.member.")
    planned = max(run.config.posterior.members for run in runs)
    if len(members) < planned:
        log.warning("Joining %d members, where posterior.members is %d.", len(members), planned)
    return _finish(members, runs, dataset, output, overwrite)


def average(runs: Sequence[Run], output: str | Path, *, overwrite: bool = False) -> tuple[Run, list[float]]:
    """The mixture of the runs that has the lowest NLL on their validation split, and their shares in it."""
    dataset, true = _common_dataset(runs, output, overwrite), []
    for run in runs:
        logits, channels, weights = validation_logits(
            Draws(run.members, run.config.posterior.draws), run.inputs, dataset
        )
        true.append(probabilities(logits, run.temperature).mean[np.arange(len(channels)), channels])
    shares = fit_mixture(np.array(true), weights).tolist()
    members = [
        dataclasses.replace(
            member,
            share=share * member.share / sum(other.share for other in run.members),
            temperature=run.temperature * member.temperature,
        )
        for run, share in zip(runs, shares, strict=True)
        for member in run.members
    ]
    return _finish(members, runs, dataset, output, overwrite), shares


def _common_dataset(runs: Sequence[Run], output: str | Path, overwrite: bool) -> Dataset:
    check_run_folder(output, overwrite)
    if any(run.folder.resolve() == local_path(output).resolve() for run in runs):
        raise InputError(f"{output} is one of the runs to combine. Choose another output.")
    config = runs[0].config.replace(output=output)
    dataset = Dataset.prepare(config, find_sources(config.data.files))
    for run in runs:
        check_same_sample(run, config, dataset, "The runs cannot be combined")
    return dataset


def _finish(
    members: list[Member], runs: Sequence[Run], dataset: Dataset, output: str | Path, overwrite: bool
) -> Run:
    first = runs[0].config
    if len(members) > MAX_DRAWS:
        raise InputError(f"The runs have {len(members):,} members; the limit is {MAX_DRAWS:,}.")
    draws = max(len(members), *(run.config.posterior.draws for run in runs))
    posterior = first.posterior.replace(member=None, members=len(members), draws=draws)
    inputs = dataclasses.replace(runs[0].inputs, config=first.replace(output=output, posterior=posterior))
    return finish_run(members, inputs, dataset, find_sources(first.data.files), overwrite)
