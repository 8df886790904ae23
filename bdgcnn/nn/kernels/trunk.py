"""The DGCNN from points to pooled features, one cloud at a time, so that a cloud never leaves the cache.

A `plan` is the architecture's `table`, with a row for each block and a last for the fusing layer. Each
layer's weights are a matrix [inputs + 1, outputs] with the bias last. A cloud of n points leaves a record
that the backward pass reads, where W is the sum of the blocks' widths:

    hidden [n, W]   every block's output
    sent   [n, w]   per block: what each point sends to its neighbours
    normal [n, w]   per block: LayerNorm's output
    fused  [n, f]   the fusing layer's output before its ReLU
    spread [n]      per block: LayerNorm's inverse standard deviation
"""

import numpy as np

from bdgcnn.jit import compiled
from bdgcnn.nn.architecture import LAYER_NORM_EPSILON
from bdgcnn.nn.kernels.gather_max import STRIP, strip_max
from bdgcnn.nn.kernels.matmul import affine
from bdgcnn.nn.kernels.neighbours import cloud_neighbours
from bdgcnn.nn.kernels.pairs import add_pair_maxima
from bdgcnn.nn.kernels.simd import (
    LANES,
    Pointer,
    address,
    ahead,
    lane_sum,
    load,
    maximum,
    multiply_add,
    splat,
    square_root,
    store,
)

# The columns of a plan.
INPUTS, OUTPUTS, WEIGHTS_AT, MIX_AT, COLUMN, GRAPH_AXES, PAIRS = range(7)


@compiled
def record_parts(record: Pointer, plan: np.ndarray, block: int, points: int) -> tuple[Pointer, ...]:
    """Where `sent`, `normal` and `spread` of row `block` of the `plan` lie in a `record` of `points`."""
    total, fused_width, column = plan[-1, INPUTS], plan[-1, OUTPUTS], plan[block, COLUMN]
    return (
        ahead(record, points * (total + column)),
        ahead(record, points * (2 * total + column)),
        ahead(record, points * (3 * total + fused_width + block)),
    )


@compiled
def _aggregate(
    points: int, width: int, graph: Pointer, k: int,
    sent: Pointer, normal: Pointer, spread: Pointer, active: Pointer,
) -> None:  # fmt: skip
    """Add max(sent[j]) − sent[i] to `normal`, normalise it in place, and put its ReLU in `active`."""
    zero, share, count = splat(0.0), splat(1 / width), min(k, points)
    # Three loops, so that one point's sums overlap with the next one's instead of being waited for.
    for i in range(points):
        total = zero
        for at in range(i * width, (i + 1) * width, STRIP):
            left, right = strip_max(ahead(sent, at - i * width), width, ahead(graph, i * k), count)
            left = load(normal, at) + (left - load(sent, at))
            right = load(normal, at + 8) + (right - load(sent, at + 8))
            store(normal, at, left), store(normal, at + 8, right)
            total = total + (left + right)
        store(active, i * width, lane_sum(total) * share)
    for i in range(points):
        mean, squares = load(active, i * width), zero
        for at in range(i * width, (i + 1) * width, LANES):
            centred = load(normal, at) - mean
            squares = multiply_add(centred, centred, squares)
        variance = multiply_add(lane_sum(squares), share, splat(LAYER_NORM_EPSILON))
        store(active, i * width + 8, splat(1.0) / square_root(variance))
    for i in range(points):
        mean, inverse = load(active, i * width), load(active, i * width + 8)
        spread[i] = active[i * width + 8]
        for at in range(i * width, (i + 1) * width, LANES):
            value = (load(normal, at) - mean) * inverse
            store(normal, at, value), store(active, at, maximum(zero, value))


@compiled
def add_rows(points: int, width: int, source: Pointer, source_row: int, out: Pointer, out_row: int) -> None:
    """`out[points, width] += source`, for any width. `source_row` and `out_row` are the strides."""
    whole = width - width % LANES
    for i in range(points):
        row, target = ahead(source, i * source_row), ahead(out, i * out_row)
        for column in range(0, whole, LANES):
            store(target, column, load(target, column) + load(row, column))
        for column in range(whole, width):
            target[column] += row[column]


@compiled
def _cloud_forward(
    points: int, features: Pointer, plan: np.ndarray, weights: Pointer, zeros: Pointer, k: int,
    graphs: Pointer, graph_step: int, record: Pointer, active: Pointer, scratch: Pointer, pooled: Pointer,
    pairs: Pointer, slots: Pointer,
) -> None:  # fmt: skip
    """One cloud through one network. The first graph is given; later ones go `graph_step` further on."""
    total, x, x_row, graph = plan[-1, INPUTS], features, plan[0, INPUTS], graphs
    for block in range(len(plan) - 1):
        inputs, width = plan[block, INPUTS], plan[block, OUTPUTS]
        if plan[block, GRAPH_AXES]:
            graph = ahead(graph, graph_step)
            cloud_neighbours(points, plan[block, GRAPH_AXES], x, x_row, k, 0.0, scratch, graph)
        sent, normal, spread = record_parts(record, plan, block, points)
        # W₁ xᵢ + b + max W₂ (xⱼ − xᵢ): `normal` starts as W₁ x + b, and `sent` is W₂ x.
        edge = ahead(weights, plan[block, WEIGHTS_AT])
        of_pairs, pair_weights = plan[block, PAIRS], ahead(edge, 2 * inputs * width)
        affine(points, inputs, width, x, x_row, edge, ahead(pair_weights, of_pairs * width), normal, width)
        affine(points, inputs, width, x, x_row, ahead(edge, inputs * width), zeros, sent, width)
        if of_pairs:
            add_pair_maxima(
                points, width, graph, k, sent, pairs, of_pairs, pair_weights, slots, active, normal
            )
        # With pairs the maxima are in already, and a graph of each point alone adds nothing.
        _aggregate(
            points, width, slots if of_pairs else graph, 1 if of_pairs else k, sent, normal, spread, active
        )
        mix, out = ahead(weights, plan[block, MIX_AT]), ahead(record, plan[block, COLUMN])
        affine(points, width, width, active, width, mix, ahead(mix, width * width), out, total)
        add_rows(points, min(inputs, width), x, x_row, out, total)
        x, x_row = out, total
    width, fuse = plan[-1, OUTPUTS], ahead(weights, plan[-1, WEIGHTS_AT])
    fused = ahead(record, points * 3 * total)
    affine(points, total, width, record, total, fuse, ahead(fuse, total * width), fused, width)
    # Pooling: Σ ReLU(fused) / √n.
    zero, scale = splat(0.0), splat(1 / np.sqrt(max(points, 1)))
    for column in range(0, width, STRIP):
        left = right = zero
        for at in range(column, points * width, width):
            left, right = left + maximum(zero, load(fused, at)), right + maximum(zero, load(fused, at + 8))
        store(pooled, column, left * scale), store(pooled, column + 8, right * scale)


@compiled
def forward(
    features: np.ndarray, coordinates: np.ndarray, offsets: np.ndarray, first: int, stop: int,
    plan: np.ndarray, weights: np.ndarray, tolerance: float, graphs: np.ndarray,
    records: np.ndarray, keep: bool, zeros: np.ndarray, active: np.ndarray, scratch: np.ndarray,
    pooled: np.ndarray, pairs: np.ndarray, slots: np.ndarray,
) -> None:  # fmt: skip
    """Put a range of clouds through the trunk, under each of several networks.

    Args:
        features, coordinates: the whole batch's, [points, inputs] and [points, axes].
        offsets, first, stop: the clouds' bounds [clouds + 1], and the range of clouds to do.
        plan, weights: the architecture, and the networks [draws, trunk weights].
        tolerance: within which distances in the first graph are tied.
        graphs: [graphs, points, k], filled with each point's neighbours within its cloud.
        records, keep: [points, record width]. With `keep`, each cloud has its own part, for the backward
            pass; otherwise all reuse its beginning.
        zeros: the bias of a product that has none.
        active, scratch: room for one block's ReLU on the largest cloud, and for `cloud_neighbours`.
        pooled: [draws, clouds, fused width], filled with Σ ReLU(fused) / √n.
        pairs: [points, k, pair features]. If there are any, the first of `graphs` is given.
        slots: 0, 1, 2, ..., as many as the largest cloud has points.
    """
    k, axes = graphs.shape[2], coordinates.shape[1]
    for draw in range(len(weights)):
        for cloud in range(first, stop):
            start, points = offsets[cloud], offsets[cloud + 1] - offsets[cloud]
            graph = ahead(address(graphs), start * k)
            if draw == 0 and not plan[0, PAIRS]:
                position = ahead(address(coordinates), start * axes)
                cloud_neighbours(points, axes, position, axes, k, tolerance, address(scratch), graph)
            record = ahead(address(records), start * records.shape[1] if keep else 0)
            _cloud_forward(
                points, ahead(address(features), start * features.shape[1]),
                plan, ahead(address(weights), draw * weights.shape[1]), address(zeros), k,
                graph, graphs.shape[1] * k, record, address(active), address(scratch),
                ahead(address(pooled), (draw * pooled.shape[1] + cloud) * pooled.shape[2]),
                ahead(address(pairs), start * k * plan[0, PAIRS]), address(slots),
            )  # fmt: skip
