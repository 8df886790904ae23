"""From the networks' outputs to the model's, which are named after the ntuple's branches."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from bdgcnn.model.scoring import Scorer
from bdgcnn.onnx.graph import Graph
from bdgcnn.onnx.inputs import Cloud
from bdgcnn.onnx.targets import target_outputs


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
        dtype = scorer.model.inputs.target_scales[at].dtype
        for suffix, value in target_outputs(graph, outputs, cloud, scorer, at).items():
            tensor = graph.op("Where", cloud.is_scored, value, graph.constant(np.nan, np.float64))
            shape = [scorer.draws if suffix == "_draws" else 1]
            found.append(Output(f"target_{name}{suffix}", graph.cast(tensor, dtype), dtype, shape))
    return found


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
