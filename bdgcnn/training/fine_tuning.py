"""`training.start_from`: an earlier run's posterior as the prior, and as the start, for other events."""

import math
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.data.recogniser import NEW
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.expressions import needs, parse
from bdgcnn.io.opening import open_tree
from bdgcnn.model import Run
from bdgcnn.model.devices import torch_settings
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.members import Member, build_network
from bdgcnn.nn.weights import bayesian_layers, layout_of, mean_weights
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.problem import Classification
from bdgcnn.training.team import Team

BATCHES_FOR_CURVATURE = 16


def _what_rows_are_known_by(config: Config) -> dict[str, object]:
    points = config.points
    defined, _ = needs(filter(None, [points.cut]), points.define)
    return {
        "coordinates or features": [
            parse(text).steps for text in (*points.coordinates, *points.features, *config.event_features)
        ],
        "branches in its inputs, sort_by or ratio_to": set(needs(config.all_inputs, points.define)[1]),
        "points.cut": [parse(text or "1").steps for text in (points.cut, *map(points.define.get, defined))],
        "points.index, points.collections or data.objects": (
            points.index,
            points.collections,
            config.data.objects,
        ),
    }


def check_fits(earlier: Run, config: Config) -> None:
    """Raise InputError unless the `earlier` run has the inputs and the layers of `config`."""
    for key, own in _what_rows_are_known_by(config).items():
        if own != _what_rows_are_known_by(earlier.config)[key]:
            raise InputError(
                f"training.start_from: {earlier.folder} has other {key}. They must stay, so that its "
                "weights mean the same and its events are still recognised."
            )
    ours = build_network(config, 0).architecture
    for member in earlier.model.of_one_fold[: config.posterior.members]:
        theirs = replace(member.network.architecture, classes=ours.classes)
        if other := [
            name for name in theirs.__dataclass_fields__ if getattr(theirs, name) != getattr(ours, name)
        ]:
            raise InputError(
                f"training.start_from: {earlier.folder} has {other[0]} {getattr(theirs, other[0])}, and "
                f"this config {getattr(ours, other[0])}. Give the same pairs, and leave out `model`."
            )


def check_ids_find_its_events(earlier: Run, stream: EventStream) -> None:
    """Raise InputError if `stream` has events of the `earlier` run that only that run's ids would find."""
    config, ids = stream.config, earlier.config.data.event_id
    if not ids or ids == config.data.event_id:
        return
    config = config.with_data(event_id=ids)
    for source in stream.sources:
        with open_tree(source, config.data.tree) as tree:
            if not all(name in tree for name in ids):
                continue
        by_its_ids = earlier.stream([source], config, labelled=True, needs_dropped_rows=False)
        for events in by_its_ids.read("checking"):
            if ((events.recognised.samples != NEW) & ~events.recognised.is_copy).any():
                raise InputError(
                    f"training.start_from: {source} has events of {earlier.folder}, digitised again. So that "
                    f"each keeps its split, use that run's data.event_id: [{', '.join(ids)}]."
                )


def scaled_as(earlier: Run, inputs: Inputs) -> Inputs:
    """`inputs` with the `earlier` run's centres and spreads, which its weights expect. The ranges stay."""
    scalings = {}
    for name in ("point_scaling", "event_scaling", "pair_scaling"):
        theirs, own = getattr(earlier.model.inputs, name), getattr(inputs, name)
        if len(theirs.centre) != len(own.centre):
            raise InputError(
                f"training.start_from: {earlier.folder} has another number of coordinates or of pairs' "
                "inputs."
            )
        scalings[name] = replace(own, centre=theirs.centre, spread=theirs.spread)
    return replace(inputs, **scalings)


@torch.no_grad()
def take_over(earlier: Member, member: Member) -> None:
    """Make the weights of the `earlier` member the start and the prior's means of `member`.

    A channel keeps its output if it keeps its name. Other outputs start afresh, around zero.
    """
    *hidden, output = bayesian_layers(member.network)
    *their_hidden, their_output = bayesian_layers(earlier.network)
    for theirs, layer in zip(their_hidden, hidden, strict=True):
        layer.mean.copy_(theirs.mean)
        layer.centre_prior(theirs.mean)
    means, names = torch.zeros_like(output.mean), list(earlier.config.channels)
    for at, name in enumerate(member.config.channels):
        if name in names:
            output.mean[:, at] = means[:, at] = their_output.mean[:, names.index(name)].to(means)
    output.centre_prior(means)


def _curvatures(member: Member, inputs: Inputs, dataset: Dataset) -> list[float]:
    """Each layer's mean Fisher information for a weight, from one event. It needs no label."""
    problem = Classification(member, inputs, dataset, Team(), bootstrapped=False)
    weights = mean_weights(member.network).detach().requires_grad_()
    generator = torch.Generator(member.device).manual_seed(member.config.seed)
    squares: list[Tensor] = []
    with torch_settings(member.network, member.device):
        for batch in islice(problem.epoch(0, augmented=False), BATCHES_FOR_CURVATURE):
            outputs = problem.outputs(batch.inputs, weights.unsqueeze(0))
            nll = problem.nll(outputs, problem.simulate(outputs.detach(), generator))
            squares.append(torch.autograd.grad(nll.sum(), weights)[0].square() / len(nll))
    return [
        own.mean().item() for own in layout_of(bayesian_layers(member.network)).split(torch.stack(squares))
    ]


def prior_scales(earlier: Run, member: Member, inputs: Inputs, dataset: Dataset) -> list[float]:
    """Each layer's scale s, from the Laplace approximation to the posterior of the `earlier` run.

    1/s² is its prior's precision plus w N F / β: N events, each with the curvature F, count with the weight w
    of `training.start_weight`, in a loss that has β before the prior. F is measured for `member` on the
    events of `dataset`, scaled by `inputs`. The output layer keeps its scale if it has new outputs.
    """
    config = member.config
    events = (
        config.training.start_weight * earlier.provenance.effective_training_events / config.posterior.beta
    )
    layers = bayesian_layers(earlier.model.members[0].network)
    curvatures = _curvatures(member, inputs, dataset)
    if config.targets or not set(config.channels) <= set(earlier.config.channels):
        curvatures[-1] = 0.0
    return [
        (math.exp(-2 * own.prior_log_scale.item()) + events * added) ** -0.5
        for own, added in zip(layers, curvatures, strict=True)
    ]
