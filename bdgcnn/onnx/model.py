"""The whole ONNX model: inputs, networks, outputs named after the ntuple's branches, and metadata."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import DTypeLike
from onnx import ModelProto, ValueInfoProto, helper

from bdgcnn.expressions import needs
from bdgcnn.model.scoring import Scorer
from bdgcnn.onnx.frozen import freeze
from bdgcnn.onnx.graph import IR_VERSION, OPSET, Graph, declare
from bdgcnn.onnx.inputs import FOLD, Cloud, declare_inputs, prepare_cloud
from bdgcnn.onnx.network import probabilities
from bdgcnn.version import __version__

EXPORT_FORMAT = 1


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


def build_model(scorer: Scorer, cmssw: bool) -> ModelProto:
    """The model that scores one tau as `scorer` does.

    With `cmssw`, every input and output is float, and has a leading batch axis of length 1.
    """
    graph = Graph()
    config = scorer.model.config
    inputs, doubles = declare_inputs(graph, config, cmssw)
    cloud = prepare_cloud(graph, scorer.model.inputs, doubles)
    if config.training.folds == 1:
        draws = _draws(graph, cloud, scorer, fold=0)
    else:
        by_fold = [
            _draws_if_in_fold(graph, cloud, scorer, fold, doubles[FOLD])
            for fold in range(config.training.folds)
        ]
        draws = graph.op("Sum", *by_fold)
    results = _outputs(graph, draws, cloud.is_scored, scorer)
    outputs = [_declare_output(graph, output, cmssw) for output in results]
    return helper.make_model(
        graph.finish(inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="bdgcnn",
        producer_version=__version__,
    )


def _draws(graph: Graph, cloud: Cloud, scorer: Scorer, fold: int) -> str:
    """The probabilities [draws, channels] under the networks of that `fold`."""
    stacked = []
    place_of_draw = np.empty(scorer.draws, np.int64)
    networks = 0
    for stack in freeze(scorer.networks, scorer.model.temperature, fold):
        stacked.append(probabilities(graph, cloud, len(scorer.model.config.points.coordinates), stack))
        for draw, network in stack.network_of_draw.items():
            place_of_draw[draw] = networks + network
        networks += len(stack)
    return graph.pick(graph.op("Concat", *stacked, axis=0), place_of_draw, 0)


def _draws_if_in_fold(graph: Graph, cloud: Cloud, scorer: Scorer, fold: int, given: str) -> str:
    """`_draws` if the input `given` is that `fold`. Otherwise they are zeros, and no network is run."""
    shape = [scorer.draws, len(scorer.model.channels)]
    inside, outside = Graph(graph), Graph(graph)
    branches = {
        "then_branch": inside.finish([], [declare(_draws(inside, cloud, scorer, fold), np.float32, shape)]),
        "else_branch": outside.finish(
            [], [declare(outside.op("Identity", outside.constant(np.zeros(shape))), np.float32, shape)]
        ),
    }
    return graph.op("If", graph.op("Equal", graph.cast(given, np.float32), graph.constant(fold)), **branches)


def _declare_output(graph: Graph, output: Output, cmssw: bool) -> ValueInfoProto:
    if cmssw:
        # CMSSW's wrapper reads the bytes of every output as floats, whatever its type.
        as_float = graph.cast(output.tensor, np.float32)
        graph.op("Unsqueeze", as_float, graph.integers(0), name=output.name)
        return declare(output.name, np.float32, [1, *output.shape])
    graph.op("Identity", output.tensor, name=output.name)
    return declare(output.name, output.dtype, output.shape)


def _outputs(graph: Graph, draws: str, is_scored: str, scorer: Scorer) -> list[Output]:
    """`Predictions` and the conformal set, or what the ntuple holds for a row that is not scored."""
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


def describe(scorer: Scorer) -> dict[str, Any]:
    """The exported model's metadata: what a caller needs to feed it and read it as `scorer` would."""
    config = scorer.model.config
    points = config.points
    texts = filter(None, (*config.input_names, points.sort_by, points.cut, config.data.cut))
    return {
        "format_version": EXPORT_FORMAT,
        "package_version": __version__,
        "onnx_version": onnx.__version__,
        "onnxruntime_version": onnxruntime.__version__,
        "model_hash": scorer.model.hash,
        "seed": config.seed,
        "draws": scorer.draws,
        "folds": config.training.folds,
        "event_id": config.data.event_id,
        "channels": scorer.model.channels.names,
        "class_priors": scorer.model.class_priors,
        "alpha": scorer.alpha,
        "conformal": conformal_rule(scorer),
        # Pairs, since each may use those before it and JSON readers need not keep an object's order.
        "definitions": [[name, points.define[name]] for name in needs(texts, points.define)[0]],
        "coordinates": points.coordinates,
        "features": points.features,
        "event_features": config.event_features,
        "sort_by": points.sort_by,
        "max": points.max,
        "cut": config.data.cut,
        "point_cut": points.cut,
        "objects": config.data.objects,
        "point_index": points.index,
        "warnings": scorer.warnings,
    }
