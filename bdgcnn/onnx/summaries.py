"""From the networks' outputs to the model's, which are named after the ntuple's branches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bdgcnn.model.scoring import Scorer
from bdgcnn.onnx.graph import Graph
from bdgcnn.onnx.inputs import Cloud
from bdgcnn.stats.regression import LOG_WIDTH_LIMIT


@dataclass(frozen=True)
class Output:
    """One result for one tau.

    Attributes:
        name: what the model's caller asks for.
        tensor: the graph's own name for it.
        dtype, shape: as it is declared, unless the model is for CMSSW.
    """

    name: str
    tensor: str
    dtype: DTypeLike
    shape: list[int]


def summaries(graph: Graph, outputs: str, cloud: Cloud, scorer: Scorer) -> list[Output]:
    """Add to `graph` what `scorer` makes of the networks' `outputs[draws, ·]` for a `cloud`.

    For one that is not scored, each holds what the ntuple would.
    """
    found = []
    if scorer.config.classifies:
        logits = graph.pick(outputs, range(len(scorer.model.channels)), 1)
        draws = graph.op("Softmax", graph.op("Div", logits, graph.constant(scorer.model.temperature)), axis=1)
        found += _of_channels(graph, draws, cloud.is_scored, scorer)
    for at, name in enumerate(scorer.config.targets):
        for suffix, value in _of_target(graph, outputs, cloud, scorer, at).items():
            tensor = graph.op("Where", cloud.is_scored, value, graph.constant(np.nan))
            shape = [scorer.draws if suffix == "_draws" else 1]
            found.append(Output(f"target_{name}{suffix}", tensor, np.float32, shape))
    return found


def _of_target(graph: Graph, outputs: str, cloud: Cloud, scorer: Scorer, at: int) -> dict[str, str]:
    """`Inputs.regressed`, `Regressed` and `Intervals` for one target, by each output's suffix."""
    assert cloud.references
    assert scorer.intervals
    scaling, limit = scorer.model.inputs.target_scaling, graph.constant(LOG_WIDTH_LIMIT)
    first, count = len(scorer.model.channels), len(scorer.config.targets)
    reference = graph.pick(cloud.references, [at], 0)
    unit = graph.op("Mul", reference, graph.constant(scaling.spread[at]))
    # The centre is added last, so that rounding does not eat the spread of a target far from 0.
    centre = graph.op("Mul", reference, graph.constant(scaling.centre[at]))
    means = graph.op("Mul", graph.pick(outputs, first + at, 1), unit)
    raw = graph.op("Div", graph.pick(outputs, first + count + at, 1), limit)
    widths = graph.op("Exp", graph.op("Mul", graph.op("Tanh", raw), limit))
    widths = graph.op("Mul", graph.op("Mul", widths, unit), graph.constant(scorer.model.width_factors[at]))

    def of_first(draws: int) -> tuple[str, str, str]:
        own, own_widths = (graph.pick(part, range(draws), 0) for part in (means, widths))
        mean = graph.mean(own, 0, keep=True)
        steps = graph.op("Sub", own, mean)
        between, within = (
            graph.mean(graph.op("Mul", part, part), 0, keep=True) for part in (steps, own_widths)
        )
        total = graph.op("Sqrt", graph.op("Add", between, within))
        return graph.op("Add", mean, centre), total, graph.op("Sqrt", between)

    found = dict(zip(("", "_std", "_std_epistemic"), of_first(scorer.draws), strict=True))
    mean, total, _ = of_first(scorer.intervals.draws)
    reach = graph.op("Mul", total, graph.constant(scorer.intervals.reaches(scorer.alpha)[at]))
    ends = {"_low": graph.op("Sub", mean, reach), "_high": graph.op("Add", mean, reach)}
    return found | ends | {"_draws": graph.op("Add", means, centre)}


def _of_channels(graph: Graph, draws: str, is_scored: str, scorer: Scorer) -> list[Output]:
    """`Predictions` and the conformal set, from the probabilities `draws`."""
    channels = len(scorer.model.channels)
    precise = graph.cast(draws, np.float64)
    precise_mean = graph.mean(precise, 0)
    deviation = graph.op("Sub", precise, precise_mean)
    variance = graph.cast(graph.mean(graph.op("Mul", deviation, deviation), 0), np.float32)
    mean = graph.cast(precise_mean, np.float32)
    entropy = _entropy(graph, mean)
    information = graph.op("Relu", graph.op("Sub", entropy, graph.mean(_entropy(graph, draws), 0)))
    best = graph.cast(graph.op("ArgMax", mean), np.int32)

    outputs = []
    for name, value, dtype, shape, unscored in (
        ("prob", mean, np.float32, [channels], np.nan),
        ("std", graph.op("Sqrt", variance), np.float32, [channels], np.nan),
        ("draws", draws, np.float32, [scorer.draws, channels], np.nan),
        ("pred", best, np.int32, [1], -1),
        ("entropy", entropy, np.float32, [1], np.nan),
        ("mutual_info", information, np.float32, [1], np.nan),
    ):
        tensor = graph.op("Where", is_scored, value, graph.constant(unscored, dtype))
        outputs.append(Output(name, tensor, dtype, shape))
    if not scorer.config.conformal.cuts_on_probability:
        # The other sets depend on an observer, or on a hash of the stored branches.
        return outputs
    rule = conformal_rule(scorer)
    score = graph.cast(graph.mean(graph.pick(precise, range(rule["draws"]), 0), 0), np.float32)
    ruled_out = graph.op("Less", score, graph.constant(rule["thresholds"]))
    inset = graph.op("And", is_scored, graph.op("Not", ruled_out))
    return [*outputs, Output("inset", inset, bool, [channels])]


def _entropy(graph: Graph, x: str) -> str:
    """−Σ p ln p in nats, over the last axis of the probabilities `x`."""
    logs = graph.op("Log", graph.op("Max", x, graph.constant(np.finfo(np.float32).tiny)))
    return graph.op("Neg", graph.sum(graph.op("Mul", x, logs), -1, keep=True))


def conformal_rule(scorer: Scorer) -> dict[str, Any]:
    """How `scorer` makes its conformal sets, for the metadata.

    A channel is in the set if its score, from the first `draws` draws, reaches its threshold.
    """
    conformal = scorer.conformal
    spec = scorer.config.conformal
    thresholds = conformal.probability_thresholds if spec.cuts_on_probability else conformal.thresholds
    rule = {"draws": conformal.draws, "thresholds": thresholds(scorer.alpha)}
    return spec.model_dump(exclude={"alpha"}) | rule
