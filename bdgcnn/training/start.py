"""How a training starts: the checks of its config, the members, and their default priors."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from scipy.optimize import brentq

from bdgcnn.config import Config
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.data.reweighting import flattened_columns
from bdgcnn.data.splits import SPLITS
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.finding import find_sources
from bdgcnn.io.sources import Source
from bdgcnn.model import Run, load
from bdgcnn.model.devices import torch_settings
from bdgcnn.model.inputs import Inputs, batches
from bdgcnn.model.members import Member, build_network, by_fold, member_seed
from bdgcnn.nn import BayesianDGCNN, Clouds
from bdgcnn.nn.weights import bayesian_layers, prior_vectors, standard_noise
from bdgcnn.outputs import local_path
from bdgcnn.training.dataset import Dataset, at_most
from bdgcnn.training.fine_tuning import check_fits, take_over
from bdgcnn.training.journal import check_tensorboard

DRAWS_FOR_GAIN = 32
EVENTS_FOR_GAIN = 32
PRIORS = {"prior", "priors", "logit_variance"}


def check_can_start(config: Config) -> Run | None:
    """Raise InputError unless `config` can be trained. Returns the run that it starts from, if any."""
    if round(sum(getattr(config.data.split, name) for name in SPLITS[1:]), 9) == 1:
        raise InputError("data.split: validation, calibration and test must add up to less than 1.")
    check_tensorboard(config)
    flattened_columns(config)
    if config.training.folds * config.posterior.members > MAX_DRAWS:
        raise InputError(f"training.folds times posterior.members must be at most {MAX_DRAWS:,}.")
    spec = config.posterior
    Member.untrained(config, torch.device("cpu")).posterior.check_can_train()
    key = "training.start_from" if config.training.start_from else "posterior.warm_start"
    folder = config.training.start_from or spec.warm_start
    if not folder:
        return None
    if local_path(folder).resolve() == local_path(config.output).resolve():
        # A restarted job could otherwise start from its own result.
        raise InputError(f"{key} is the output itself. Choose another output.")
    earlier = load(folder, "cpu")
    if len(earlier.model.of_one_fold) < spec.members:
        # Members that share a start stay alike, which would halve the error bars.
        raise InputError(
            f"{key}: {earlier.folder} has {len(earlier.model.of_one_fold)} member(s), and "
            f"each of these {spec.members} needs a start of its own. Give both runs the same "
            "posterior.members."
        )
    if config.training.start_from:
        check_fits(earlier, with_sizes_of(earlier, config))
        return earlier
    if earlier.config.training.folds != config.training.folds or earlier.config.training.fold is not None:
        raise InputError(f"{key}: {earlier.folder} must have the same training.folds, and all of them.")
    member = Member.untrained(with_sizes_of(earlier, config), torch.device("cpu"))
    for theirs in earlier.model.of_one_fold[: spec.members]:
        _start_from(theirs, member)
    return earlier


def with_sizes_of(earlier: Run | None, config: Config) -> Config:
    """`config`, with the keys of `model` that it leaves out taken from an `earlier` run, if any."""
    if not earlier:
        return config
    theirs = earlier.model.members[0].config.model
    return config.replace(
        model=config.model.replace(
            **{
                key: getattr(theirs, key)
                for key in type(theirs).model_fields.keys() - config.model.model_fields_set - PRIORS
            }
        )
    )


def check_systematics(config: Config, sources: Sequence[Source] = ()) -> None:
    """Raise InputError now, and not only in the fit, for a systematic of `config` that cannot be read.

    Any `sources` take the place of its files.
    """
    if config.systematics:
        EventStream(
            (sources or find_sources(config.data.files, config.data))[:1],
            config,
            labelled=True,
            shifts=config.systematics,
        ).check()
    for shift in config.systematics.values():
        for _, groups in shift.files or ():
            if groups:
                EventStream(find_sources(groups, config.data), config, labelled=True).check()


def starting_members(config: Config, device: torch.device, earlier: Run | None) -> dict[int, Member]:
    """The untrained members that `config` asks of this job, on `device`, by their numbers.

    The numbers count on through the folds. With an `earlier` run, the means start from its members'.
    """
    spec, training = config.posterior, config.training
    numbers = [spec.member] if spec.member else range(1, spec.members + 1)
    folds = range(training.folds) if training.fold is None else [training.fold]
    # A member's config does not say which job trained it, so a joined run equals one trained in one job.
    whole = config.replace(posterior=spec.replace(member=None), training=training.replace(fold=None))
    members = {}
    for fold, number in product(folds, numbers):
        # Each fold has the same seeds, and so the same bootstraps: a draw then moves all the folds together.
        own = whole.replace(seed=member_seed(config.seed, number))
        member = Member.untrained(own, device, fold if training.folds > 1 else None)
        members[fold * spec.members + number] = member
        if earlier and training.start_from:
            take_over(earlier.model.of_one_fold[number - 1], member)
        elif earlier:
            _start_from(earlier.model.members[by_fold(earlier.model.members)[fold][number - 1]], member)
    return members


@torch.no_grad()
def _start_from(earlier: Member, member: Member) -> None:
    theirs, ours = bayesian_layers(earlier.network), bayesian_layers(member.network)
    if [layer.mean.shape for layer in theirs] != [layer.mean.shape for layer in ours]:
        raise InputError("posterior.warm_start: that run's layers have other sizes. Use the same `model`.")
    for source, layer in zip(theirs, ours, strict=True):
        layer.mean.copy_(source.mean)


def some_clouds(inputs: Inputs, dataset: Dataset, count: int) -> Clouds:
    """One batch of up to `count` training events of `dataset`, as `inputs` gives them to a network."""
    positions = next(batches(dataset.sample, at_most(dataset.train, count), draws=1))
    return inputs.clouds(dataset.sample.take(positions))


@torch.no_grad()
def prior_logits(network: BayesianDGCNN, clouds: Clouds, draws: int, seed: int) -> np.ndarray:
    """The logits [draws, events, channels] of `clouds`, under `draws` networks drawn from the prior.

    The prior is that of `network`, and `seed` fixes the draws.
    """
    with torch_settings(network, torch.device("cpu")):
        mean, log_scale = prior_vectors(network)
        noise = torch.stack([standard_noise(seed, index, len(mean)) for index in range(draws)])
        return network.logits(clouds, mean + log_scale.exp() * noise.float()).numpy()


def default_gain(inputs: Inputs, dataset: Dataset) -> float:
    """The gain g at which the prior's logits have the mean square `model.logit_variance`.

    Every layer gets the prior N(0, g² / its number of inputs). The network is that of the config of `inputs`,
    and is tried on a few training events of `dataset`.
    """
    network = build_network(inputs.config, 0)
    clouds = some_clouds(inputs, dataset, EVENTS_FOR_GAIN)

    def excess(log_gain: float) -> float:
        for layer in bayesian_layers(network):
            layer.prior_mean.data.zero_()
            layer.prior_log_scale.data.fill_(log_gain - 0.5 * math.log(layer.in_features))
        variance = np.square(prior_logits(network, clouds, DRAWS_FOR_GAIN, seed=0), dtype=float).mean()
        # A deep network overflows at the wide end of the search.
        variance = np.nan_to_num(variance, nan=1e100, posinf=1e100)
        return math.log(variance / inputs.config.model.logit_variance)

    # Rounded, so that members trained on different machines get the same prior.
    return float(f"{math.exp(brentq(excess, -8, 4, xtol=1e-3)):.3g}")
