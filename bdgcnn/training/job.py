"""The whole of `train`: check, preprocess, fit each member, and finish the run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from bdgcnn.config import Config, load_config
from bdgcnn.cores import granted_cores
from bdgcnn.data.sources import find_sources
from bdgcnn.data.splits import SPLITS
from bdgcnn.errors import InputError
from bdgcnn.nn.weights import bayesian_layers
from bdgcnn.progress import log
from bdgcnn.run import Run, load
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.members import Member, member_seed
from bdgcnn.run.network import pick_device, set_priors
from bdgcnn.training.calibration import check_run_folder, finish_run
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.joining import check_same_sample
from bdgcnn.training.loop import train_members
from bdgcnn.training.priors import default_gain


def train(config: Config | Mapping[str, Any] | str | Path, *, overwrite: bool = False) -> Run:
    """Train, calibrate and report into the config's `output`. `config` is a YAML file or a mapping."""
    config = load_config(config)
    check_run_folder(config.output, overwrite)
    if round(sum(getattr(config.data.split, name) for name in SPLITS[1:]), 9) == 1:
        raise InputError("data.split: validation, calibration and test must add up to less than 1.")
    sources = find_sources(config.data.files)
    spec = config.posterior
    device = pick_device(config.training.device)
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
    dataset = Dataset.prepare(config, sources)
    inputs = Inputs(dataset.recorded_in(config), *dataset.scalings())
    if earlier:
        check_same_sample(earlier, inputs, dataset, "posterior.warm_start")
        for number, member in members.items():
            _start_from(earlier.members[number - 1], member)

    gain = default_gain(inputs, dataset)
    log.info(
        "Training a %s posterior on %s with %d core(s), beta = %g",
        spec.method,
        device,
        granted_cores(),
        spec.beta,
    )
    for member in members.values():
        set_priors(member.network, config, gain)
    return finish_run(train_members(members, inputs, dataset), inputs, dataset, overwrite)


@torch.no_grad()
def _start_from(earlier: Member, member: Member) -> None:
    theirs, ours = bayesian_layers(earlier.network), bayesian_layers(member.network)
    if [layer.mean.shape for layer in theirs] != [layer.mean.shape for layer in ours]:
        raise InputError("posterior.warm_start: that run's layers have other sizes. Use the same `model`.")
    for source, layer in zip(theirs, ours, strict=True):
        layer.mean.copy_(source.mean)
