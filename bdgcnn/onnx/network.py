"""`BayesianDGCNN` in ONNX, for one cloud and a stack of networks. Hidden tensors are [networks, n, ·]."""

import numpy as np

from bdgcnn.model.inputs import Inputs
from bdgcnn.nn.architecture import LAYER_NORM_EPSILON, Block
from bdgcnn.onnx.frozen import Stack
from bdgcnn.onnx.graph import Graph
from bdgcnn.onnx.inputs import Cloud
from bdgcnn.onnx.neighbours import first_neighbours, later_neighbours
from bdgcnn.onnx.pairs import pair_features


def network_outputs(graph: Graph, cloud: Cloud, inputs: Inputs, stack: Stack) -> str:
    """Add to `graph` the networks of `stack`, run on a `cloud` of a run with those `inputs`.

    Returns [networks, outputs]: the logits over the temperature, and then what gives the targets.
    """
    points = graph.cast(cloud.size, np.float32)
    summed = graph.sum(_trunk(graph, cloud, inputs, stack), 1, keep=True)
    pooled = graph.pick(graph.op("Div", summed, graph.op("Sqrt", points)), stack.trunk_of_network, 0)
    extras = graph.op("Concat", graph.op("Log", points), *filter(None, [cloud.event_features]), axis=0)
    extras = graph.op("Expand", extras, graph.integers(len(stack), 1, 1))
    x = graph.op("Concat", _normalise(graph, pooled), extras, axis=2)
    *hidden, output = stack.architecture.head
    for layer in hidden:
        x = graph.op("Relu", _linear(graph, x, stack.weights[layer]))
    is_logit = np.arange(output.outputs) < len(inputs.config.channels)
    divisors = np.where(is_logit, stack.temperatures[:, None], 1)
    return graph.op(
        "Div", graph.pick(_linear(graph, x, stack.weights[output]), 0, 1), graph.constant(divisors)
    )


def _trunk(graph: Graph, cloud: Cloud, inputs: Inputs, stack: Stack) -> str:
    """The blocks and the fusing layer, up to the pooling: [trunks, n, fused width]."""
    outputs = []
    # Each network's points follow the last one's in the list that neighbours are gathered from.
    offsets = graph.op("Mul", graph.constant(np.arange(stack.trunks)[:, None], np.int64), cloud.size)
    table = first_neighbours(graph, cloud, len(inputs.config.points.coordinates), stack.architecture.k)
    pairs = pair_features(graph, cloud, inputs, table) if stack.architecture.pair_features else None
    x = graph.with_axis(cloud.features, 0)
    for block in stack.architecture.blocks:
        if block.graph_features:
            hidden = graph.part(x, graph.integers(0), graph.integers(block.graph_features), 2)
            table = later_neighbours(graph, cloud, hidden, stack.trunks, stack.architecture.k)
        convolved = _edge_conv(graph, x, graph.op("Add", table, offsets), pairs, stack, block)
        update = _linear(graph, graph.op("Relu", _normalise(graph, convolved)), stack.weights[block.mix])
        if block.inputs < block.width:
            x = graph.op("Pad", x, graph.integers(0, 0, 0, 0, 0, block.width - block.inputs))
        elif block.inputs > block.width:
            x = graph.pick(x, range(block.width), 2)
        x = graph.op("Add", update, x)
        outputs.append(x)
    joined = graph.op("Concat", *outputs, axis=2)
    return graph.op("Relu", _linear(graph, joined, stack.weights[stack.architecture.fuse]))


def _edge_conv(graph: Graph, x: str, table: str, pairs: str | None, stack: Stack, block: Block) -> str:
    """`BayesianEdgeConv`, with its first layer split as (W₁ − W₂) xᵢ + W₂ xⱼ + W₃ eᵢⱼ."""
    first, *later = (stack.weights[layer] for layer in block.edge)
    for_centre, for_difference, for_pairs = np.split(first[:, :-1], [block.inputs, 2 * block.inputs], axis=1)
    own = _linear(graph, x, np.concatenate([for_centre - for_difference, first[:, -1:]], axis=1))
    sent = graph.op("Flatten", graph.op("MatMul", x, graph.constant(for_difference)), axis=2)
    edges = graph.op("Gather", sent, table)
    if pairs and block.pair_features:
        edges = graph.op("Add", edges, graph.op("MatMul", pairs, graph.constant(for_pairs)))
    reduction = f"Reduce{stack.architecture.aggregation.title()}"
    if not later:
        return graph.op("Add", own, graph.op(reduction, edges, axes=[0], keepdims=0))
    edges = graph.op("Add", own, edges)
    for weights in later:
        edges = _linear(graph, graph.op("Relu", edges), weights)
    return graph.op(reduction, edges, axes=[0], keepdims=0)


def _linear(graph: Graph, x: str, weights: np.ndarray) -> str:
    product = graph.op("MatMul", x, graph.constant(weights[:, :-1]))
    return graph.op("Add", product, graph.constant(weights[:, -1:]))


def _normalise(graph: Graph, x: str) -> str:
    """LayerNorm, spelled out since the opset has no such operator."""
    centred = graph.op("Sub", x, graph.mean(x, 2, keep=True))
    variance = graph.mean(graph.op("Mul", centred, centred), 2, keep=True)
    spread = graph.op("Sqrt", graph.op("Add", variance, graph.constant(LAYER_NORM_EPSILON)))
    return graph.op("Div", centred, spread)
