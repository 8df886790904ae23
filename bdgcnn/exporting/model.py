"""The whole ONNX model: inputs, networks, and outputs named after the ntuple's branches."""

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper

from bdgcnn.exporting.frozen import freeze
from bdgcnn.exporting.graph import IR_VERSION, OPSET, Graph, declare
from bdgcnn.exporting.inputs import event_inputs, point_inputs, prepare_cloud
from bdgcnn.exporting.metadata import conformal_rule
from bdgcnn.exporting.network import probabilities
from bdgcnn.run.scoring import Scorer
from bdgcnn.version import __version__


def build_model(scorer: Scorer) -> ModelProto:
    graph, config = Graph(), scorer.run.config
    cloud = prepare_cloud(graph, scorer.run.inputs)
    stacked, row_of_draw, rows = [], np.empty(scorer.draws, np.int64), 0
    for stack in freeze(scorer.run, scorer.draws):
        stacked.append(probabilities(graph, cloud, len(config.points.coordinates), stack))
        for draw, network in stack.network_of_draw.items():
            row_of_draw[draw] = rows + network
        rows += len(stack)
    draws = graph.pick(graph.op("Concat", *stacked, axis=0), row_of_draw, 0)
    outputs = _outputs(graph, draws, cloud.is_scored, scorer)
    inputs = [declare(name, np.float64, ["points"]) for name in dict.fromkeys(point_inputs(config))]
    inputs += [declare(name, np.float64, [1]) for name in dict.fromkeys(event_inputs(config))]
    return helper.make_model(
        graph.finish(inputs, outputs),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="bdgcnn",
        producer_version=__version__,
    )


def _outputs(graph: Graph, draws: str, is_scored: str, scorer: Scorer) -> list[ValueInfoProto]:
    """`Predictions` and the conformal set, or what the ntuple holds for a row that is not scored."""
    channels, rule = len(scorer.run.channels), conformal_rule(scorer)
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
        graph.op("Where", is_scored, value, graph.constant(unscored, dtype), name=name)
        outputs.append(declare(name, dtype, shape))
    if not scorer.config.conformal.cuts_on_probability:
        # The other sets depend on an observer, or on a hash of the stored branches.
        return outputs
    score = graph.cast(graph.mean(graph.pick(precise, range(rule["draws"]), 0), 0), np.float32)
    ruled_out = graph.op("Less", score, graph.constant(rule["thresholds"]))
    graph.op("And", is_scored, graph.op("Not", ruled_out), name="inset")
    return [*outputs, declare("inset", bool, [channels])]


def _entropy(graph: Graph, x: str) -> str:
    logs = graph.op("Log", graph.op("Max", x, graph.constant(np.finfo(np.float32).tiny)))
    return graph.op("Neg", graph.sum(graph.op("Mul", x, logs), -1, keep=True))
