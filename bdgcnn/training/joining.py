"""Making one run of several: joining members, or averaging with fitted weights."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bdgcnn.config import Config, with_data_settings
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
    if len({(m.config.seed, m.config.model.model_dump_json(), m.config.posterior) for m in members}) < len(
        members
    ):
        raise InputError("join: the same member is given twice. Give each job its own posterior.member.")
    config, dataset = _common_sample(loaded, output, settings, overwrite)
    planned = max(run.config.posterior.members for run in loaded)
    if len(members) < planned:
        log.warning("Joining %d members, where posterior.members is %d.", len(members), planned)
    return _finish(members, loaded, config, dataset, overwrite)


def average(runs: Sequence[Run], output: str | Path, *, overwrite: bool = False) -> tuple[Run, list[float]]:
    """The mixture of the runs that has the lowest NLL on their validation split, and their shares in it."""
    (config, dataset), true = _common_sample(runs, output, (), overwrite), []
    for run in runs:
        draws = Draws(run.members, run.config.posterior.draws)
        logits, channels, weights = validation_logits(draws, run.inputs, dataset)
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
    return _finish(members, runs, config, dataset, overwrite), shares


def _common_sample(
    runs: Sequence[Run], output: str | Path, settings: Sequence[str], overwrite: bool
) -> tuple[Config, Dataset]:
    if not runs or any(run.folder.resolve() == local_path(output).resolve() for run in runs):
        raise InputError(f"Give the runs to combine, and an output that is none of them, unlike {output}.")
    check_run_folder(output, overwrite)
    config = with_data_settings(runs[0].config, settings).replace(output=output)
    dataset = Dataset.prepare(config, find_sources(config.data.files))
    for run in runs:
        check_same_sample(run, config, dataset, "The runs cannot be combined")
    return config, dataset


def _finish(
    members: list[Member], runs: Sequence[Run], config: Config, dataset: Dataset, overwrite: bool
) -> Run:
    if len(members) > MAX_DRAWS:
        raise InputError(f"The runs have {len(members):,} members; the limit is {MAX_DRAWS:,}.")
    draws = max(len(members), *(run.config.posterior.draws for run in runs))
    posterior = config.posterior.replace(member=None, members=len(members), draws=draws)
    config = dataset.recorded_in(config.replace(posterior=posterior))
    return finish_run(members, dataclasses.replace(runs[0].inputs, config=config), dataset, overwrite)
