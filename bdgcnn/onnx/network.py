"""`BayesianDGCNN` in ONNX, for one cloud and a stack of networks. Hidden tensors are [trunks, n, ·]."""

import numpy as np

from bdgcnn.model.inputs import Inputs
from bdgcnn.model.stacks import Stack
from bdgcnn.nn.architecture import LAYER_NORM_EPSILON, Architecture, Layer
from bdgcnn.onnx.graph import Graph
from bdgcnn.onnx.inputs import Cloud
from bdgcnn.onnx.neighbours import first_neighbours, later_neighbours
from bdgcnn.onnx.pairs import pair_features


def network_outputs(graph: Graph, cloud: Cloud, inputs: Inputs, stack: Stack) -> str:
    """Add to `graph` the `outputs` [draws here, ·] of `stack`, for a `cloud` of a run with those `inputs`."""
    architecture, points = stack.network.architecture, graph.cast(cloud.size, np.float32)
    matrices = (part.numpy() for part in architecture.layout.split(stack.trunks))
    weights = dict(zip(architecture.layers, matrices, strict=True))
    summed = graph.sum(_trunk(graph, cloud, inputs, architecture, weights), 1, keep=True)
    pooled = graph.op("Div", summed, graph.op("Sqrt", points))
    extras = graph.op("Concat", graph.op("Log", points), *filter(None, [cloud.event_features]), axis=0)
    extras = graph.op("Expand", extras, graph.integers(len(stack.trunks), 1, 1))
    x = graph.op("Concat", _normalise(graph, pooled), extras, axis=2)
    for layer in architecture.head[:-1]:
        x = graph.op("Relu", _linear(graph, x, weights[layer]))
    by_slot = graph.op(
        "Reshape", _linear(graph, x, stack.last_layers.numpy()), graph.integers(-1, architecture.classes)
    )
    slots = stack.last_layers.shape[2] // architecture.classes
    return graph.pick(by_slot, stack.trunk_of_draw * slots + stack.slot_of_draw, 0)


def _trunk(
    graph: Graph, cloud: Cloud, inputs: Inputs, architecture: Architecture, weights: dict[Layer, np.ndarray]
) -> str:
    """The blocks and the fusing layer, up to the pooling: [trunks, n, fused width]."""
    outputs = []
    trunks = len(weights[architecture.fuse])
    # Each network's points follow the last one's in the list that neighbours are gathered from.
    offsets = graph.op("Mul", graph.constant(np.arange(trunks)[:, None], np.int64), cloud.size)
    table = first_neighbours(graph, cloud, len(inputs.config.points.coordinates), architecture.k)
    pairs = pair_features(graph, cloud, inputs, table) if architecture.pair_features else None
    x = graph.with_axis(cloud.features, 0)
    for block in architecture.blocks:
        if block.graph_features:
            hidden = graph.part(x, graph.integers(0), graph.integers(block.graph_features), 2)
            table = later_neighbours(graph, cloud, hidden, trunks, architecture.k)
        layers = [weights[layer] for layer in block.edge]
        convolved = _edge_conv(
            graph, x, graph.op("Add", table, offsets), pairs, block.inputs, layers, architecture.aggregation
        )
        pairs = None
        update = _linear(graph, graph.op("Relu", _normalise(graph, convolved)), weights[block.mix])
        if block.inputs < block.width:
            x = graph.op("Pad", x, graph.integers(0, 0, 0, 0, 0, block.width - block.inputs))
        elif block.inputs > block.width:
            x = graph.pick(x, range(block.width), 2)
        x = graph.op("Add", update, x)
        outputs.append(x)
    joined = graph.op("Concat", *outputs, axis=2)
    return graph.op("Relu", _linear(graph, joined, weights[architecture.fuse]))


def _edge_conv(
    graph: Graph,
    x: str,
    table: str,
    pairs: str | None,
    inputs: int,
    layers: list[np.ndarray],
    aggregation: str,
) -> str:
    """`BayesianEdgeConv`, with its first layer split as (W₁ − W₂) xᵢ + W₂ xⱼ + W₃ eᵢⱼ."""
    first, *later = layers
    for_centre, for_difference, for_pairs = np.split(first[:, :-1], [inputs, 2 * inputs], axis=1)
    own = _linear(graph, x, np.concatenate([for_centre - for_difference, first[:, -1:]], axis=1))
    sent = graph.op("Flatten", graph.op("MatMul", x, graph.constant(for_difference)), axis=2)
    edges = graph.op("Gather", sent, table)
    if pairs:
        edges = graph.op("Add", edges, graph.op("MatMul", pairs, graph.constant(for_pairs)))
    reduction = f"Reduce{aggregation.title()}"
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
