"""`bdgcnn.model.pairs` in ONNX."""

import numpy as np

from bdgcnn.expressions.pairs import run_on_edges
from bdgcnn.expressions.parse import Call
from bdgcnn.model.inputs import Inputs
from bdgcnn.model.pairs import PAIR_LIMIT
from bdgcnn.onnx.graph import Graph
from bdgcnn.onnx.inputs import Cloud

_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}
_COMPARISONS = {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual", "==": "Equal"}


def pair_features(graph: Graph, cloud: Cloud, inputs: Inputs, table: str) -> str:
    """Add to `graph` the scaled features that `inputs` gives the edges of `cloud`.

    `table` is the first graph, [slots, 1, n]. The result is [slots, 1, n, features].
    """
    spec = inputs.config.points.pairs
    values: dict[str, str] = {}
    for at, name in enumerate(spec.ends):
        column = graph.pick(cloud.pair_ends, at, 1)
        values |= {f"{name}.i": column, f"{name}.j": graph.op("Gather", column, table)}

    def apply(call: Call, *arguments: str) -> str:
        if call.function in _COMPARISONS:
            return graph.cast(graph.op(_COMPARISONS[call.function], *arguments), np.float32)
        kind = "Neg" if call == ("-", 1) else _OPERATORS.get(call.function, call.function.title())
        return graph.op(kind, *arguments)

    shape = graph.op("Shape", table)
    features = [run_on_edges(text, values.__getitem__, graph.constant, apply) for text in spec.expressions]
    joined = graph.op(
        "Concat", *(graph.with_axis(graph.op("Expand", own, shape), 3) for own in features), axis=3
    )
    centred = graph.op("Sub", joined, graph.constant(inputs.pair_scaling.centre))
    scaled = graph.op("Div", centred, graph.constant(inputs.pair_scaling.spread))
    zero, one = graph.constant(0, np.int64), graph.constant(1, np.int64)
    is_itself = graph.op("Equal", table, graph.op("Range", zero, graph.pick(cloud.size, 0, 0), one))
    is_void = graph.op("Or", graph.op("IsNaN", scaled), graph.with_axis(is_itself, 3))
    known = graph.op("Where", is_void, graph.constant(0), scaled)
    return graph.op("Clip", known, graph.constant(-PAIR_LIMIT), graph.constant(PAIR_LIMIT))
