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
from bdgcnn.data.splits import SPLITS
from bdgcnn.errors import InputError, JobError
from bdgcnn.nn.weights import bayesian_layers
from bdgcnn.outputs import local_path
from bdgcnn.progress import log
from bdgcnn.run import Run, load
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.members import Member, member_seed
from bdgcnn.run.network import set_priors
from bdgcnn.training.calibration import claim_run_folder, finish_run
from bdgcnn.training.checkpoint import Checkpoint, changed_inputs, changed_settings, inputs_of, settings_of
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.joining import check_same_sample
from bdgcnn.training.journal import check_tensorboard
from bdgcnn.training.loop import Training
from bdgcnn.training.priors import default_gain
from bdgcnn.training.team import Team, join_team


def train(config: Config | Mapping[str, Any] | str | Path, *, overwrite: bool = False) -> Run:
    """Train, calibrate and report into the config's `output`. `config` is a YAML file or a mapping.

    An unfinished run in `output` goes on. Under torchrun or srun, all ranks train the one run together.
    """
    config = load_config(config)
    if round(sum(getattr(config.data.split, name) for name in SPLITS[1:]), 9) == 1:
        raise InputError("data.split: validation, calibration and test must add up to less than 1.")
    check_tensorboard(config)
    with join_team(config.training.device) as (team, device):
        _check_ranks_agree(team, {"output": config.output} | settings_of(config), changed_settings)
        if not team.is_leader:
            _fit(config, team, device, None)
            team.from_leader(None)
            return load(config.output, str(device))
        with claim_run_folder(config.output, overwrite, resumes=True) as may_replace:
            checkpoint = Checkpoint(local_path(config.output), config, overwrite)
            try:
                training, inputs, dataset = _fit(config, team, device, checkpoint)
                members = training.finish()
            except JobError as error:
                kept = f" The last good state is kept in {checkpoint.path}." * bool(checkpoint.members)
                raise JobError(f"{error}{kept}") from error
            run = finish_run(members, inputs, dataset, may_replace)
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
) -> tuple[Training, Inputs, Dataset]:
    spec, sources = config.posterior, find_sources(config.data.files)
    numbers = [spec.member] if spec.member else range(1, spec.members + 1)
    # A member's config does not say which job trained it, so a joined run equals one trained in one job.
    whole = config.replace(posterior=spec.replace(member=None))
    members = {n: Member.untrained(whole.replace(seed=member_seed(config.seed, n)), device) for n in numbers}
    members[numbers[0]].posterior.check_can_train()
    earlier = load(spec.warm_start, "cpu") if spec.warm_start else None
    if earlier and len(earlier.members) < spec.members:
        # Members that share a start stay alike, which would halve the error bars.
        raise InputError(
            f"posterior.warm_start: {earlier.folder} has {len(earlier.members)} member(s), and each of these "
            f"{spec.members} needs a start of its own. Give both runs the same posterior.members."
        )
    dataset = team.in_turn(partial(Dataset.prepare, config, sources))
    identity = inputs_of(dataset, earlier.model_hash if earlier else None)
    _check_ranks_agree(team, identity, changed_inputs)
    if checkpoint:
        checkpoint.check_inputs(identity)
    inputs = Inputs(dataset.recorded_in(config), *dataset.scalings())
    if earlier:
        check_same_sample(earlier, inputs, dataset, "posterior.warm_start")
        for number, member in members.items():
            _start_from(earlier.members[number - 1], member)

    gain = team.from_leader(default_gain(inputs, dataset) if team.is_leader else 0.0)
    where = f"{device} with {granted_cores()} core(s)" + f", as one of {team.size} ranks" * (team.size > 1)
    log.info("Training a %s posterior on %s, beta = %g", spec.method, where, spec.beta)
    for member in members.values():
        set_priors(member.network, config, gain)
    training = Training(members, inputs, dataset, team, checkpoint)
    training.fit()
    return training, inputs, dataset


@torch.no_grad()
def _start_from(earlier: Member, member: Member) -> None:
    theirs, ours = bayesian_layers(earlier.network), bayesian_layers(member.network)
    if [layer.mean.shape for layer in theirs] != [layer.mean.shape for layer in ours]:
        raise InputError("posterior.warm_start: that run's layers have other sizes. Use the same `model`.")
    for source, layer in zip(theirs, ours, strict=True):
        layer.mean.copy_(source.mean)
