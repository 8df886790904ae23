"""The whole of `train`: check, preprocess, fit each member, and finish the run."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bdgcnn.config import Config, load_config
from bdgcnn.cores import granted_cores
from bdgcnn.data.sources import find_sources
from bdgcnn.errors import Diverged, InputError, JobError
from bdgcnn.outputs import local_path
from bdgcnn.progress import log
from bdgcnn.run import Run, load
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.network import set_priors
from bdgcnn.training.calibration import claim_run_folder, finish_run
from bdgcnn.training.checkpoint import (
    Checkpoint,
    changed_inputs,
    changed_settings,
    events_of,
    inputs_of,
    settings_of,
)
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.joining import check_same_sample
from bdgcnn.training.journal import clear_tensorboard
from bdgcnn.training.loop import Training
from bdgcnn.training.priors import default_gain
from bdgcnn.training.start import starting_members
from bdgcnn.training.team import Team, join_team


def train(config: Config | Mapping[str, Any] | str | Path, *, overwrite: bool = False) -> Run:
    """Train, calibrate and report into the config's `output`. `config` is a YAML file or a mapping.

    An unfinished run in `output` goes on. Under torchrun or srun, all ranks train the one run together.
    """
    config = load_config(config)
    with join_team(config.training.device) as (team, device):
        _check_ranks_agree(team, {"output": config.output} | settings_of(config), changed_settings)
        if not team.is_leader:
            _fit(config, team, device, None)
            team.from_leader(None)
            return load(config.output, str(device))
        with claim_run_folder(config.output, overwrite, resumes=True) as may_replace:
            checkpoint = Checkpoint(local_path(config.output), config, overwrite)
            try:
                training, inputs, dataset, started_from = _fit(config, team, device, checkpoint)
                members = training.finish()
            except Diverged as error:
                if not checkpoint.members:
                    raise
                checkpoint.mark_diverged()
                raise Diverged(
                    f"{error} The last good state is kept in {checkpoint.path}; a lower rate can use it."
                ) from None
            run = finish_run(members, inputs, dataset, may_replace, started_from=started_from)
        # The run is whole by now, whatever has become of the ranks that wait for it.
        with suppress(JobError):
            team.from_leader(None)
        return run


def _check_ranks_agree(team: Team, own: Any, changes: Callable[[Any, Any], list[str]]) -> None:
    first, *others = team.everyones(own)
    for rank, theirs in enumerate(others, 1):
        for change in changes(first, theirs):
            raise InputError(
                f"The ranks of a job train one run, but from rank 0 to rank {rank}, {change}. Give all the "
                "same config and files; start independent trainings as separate jobs."
            )


def _fit(
    config: Config, team: Team, device: torch.device, checkpoint: Checkpoint | None
) -> tuple[Training, Inputs, Dataset, str | None]:
    """The last is the model hash of the warm start."""
    spec, sources = config.posterior, find_sources(config.data.files)
    members, earlier = starting_members(config, device)
    dataset = team.in_turn(partial(Dataset.prepare, config, sources))
    identity = inputs_of(sources, dataset.versions, earlier) | {"events": events_of(dataset)}
    _check_ranks_agree(team, identity, changed_inputs)
    inputs = Inputs(dataset.recorded_in(config), *dataset.scalings())
    if earlier:
        check_same_sample(earlier, inputs, dataset, "posterior.warm_start")
    if checkpoint:
        checkpoint.check_inputs(identity)
        if checkpoint.members:
            log.info("Going on with the unfinished run in %s", config.output)
        else:
            clear_tensorboard(local_path(config.output))

    gain = team.from_leader(default_gain(inputs, dataset) if team.is_leader else 0.0)
    where = f"{device} with {granted_cores()} core(s)" + f", as one of {team.size} ranks" * (team.size > 1)
    log.info("Training a %s posterior on %s, beta = %g", spec.method, where, spec.beta)
    for member in members.values():
        set_priors(member.network, config, gain)
    training = Training(members, inputs, dataset, team, checkpoint)
    training.fit()
    return training, inputs, dataset, identity["warm_start"]
