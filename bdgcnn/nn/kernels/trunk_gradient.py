"""The gradient of `bdgcnn.nn.kernels.trunk` with respect to its weights."""

import numpy as np

from bdgcnn.jit import compiled
from bdgcnn.nn.kernels.gather_max import point_max_backward
from bdgcnn.nn.kernels.matmul import add_column_sums, add_product, add_weight_gradient, affine
from bdgcnn.nn.kernels.pairs import pair_maxima_backward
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
    store,
    where_greater,
)
from bdgcnn.nn.kernels.trunk import (
    COLUMN,
    GRAPH_AXES,
    INPUTS,
    MIX_AT,
    OUTPUTS,
    PAIRS,
    WEIGHTS_AT,
    add_rows,
    record_parts,
)


@compiled
def _transpose(rows: int, columns: int, source: Pointer, out: Pointer) -> None:
    for column in range(columns):
        for row in range(rows):
            out[column * rows + row] = source[row * columns + column]


@compiled
def transpose_weights(plan: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Copy the `weights` of the `plan` to the same places in `out`, with each matrix transposed.

    An edge layer counts as two matrices: for xᵢ and for xⱼ − xᵢ. Its weights for pairs are copied as they
    are, and biases not at all.
    """
    for row in range(len(plan)):
        inputs, width, at = plan[row, INPUTS], plan[row, OUTPUTS], plan[row, WEIGHTS_AT]
        source, target = ahead(address(weights), at), ahead(address(out), at)
        _transpose(inputs, width, source, target)
        if row < len(plan) - 1:
            second, mix = inputs * width, plan[row, MIX_AT] - at
            _transpose(inputs, width, ahead(source, second), ahead(target, second))
            for at in range(2 * second, 2 * second + plan[row, PAIRS] * width):
                target[at] = source[at]
            _transpose(width, width, ahead(source, mix), ahead(target, mix))


@compiled
def _normalise_backward(
    points: int, width: int, normal: Pointer, spread: Pointer, gradient: Pointer, d_sent: Pointer
) -> None:
    """Take `gradient` back through ReLU and LayerNorm in place, and start `d_sent` at its negative.

    With y = `normal` and g the gradient where y > 0, the result is (g − mean(g) − y mean(g y)) × `spread`.
    """
    zero, share = splat(0.0), splat(1 / width)
    for i in range(points):
        total = along = zero
        for at in range(i * width, (i + 1) * width, LANES):
            passed = where_greater(load(normal, at), zero, load(gradient, at))
            store(gradient, at, passed)
            total, along = total + passed, multiply_add(passed, load(normal, at), along)
        store(d_sent, i * width, lane_sum(total) * share)
        store(d_sent, i * width + 8, lane_sum(along) * share)
    for i in range(points):
        total, along, inverse = load(d_sent, i * width), load(d_sent, i * width + 8), splat(spread[i])
        for at in range(i * width, (i + 1) * width, LANES):
            value = (load(gradient, at) - multiply_add(load(normal, at), along, total)) * inverse
            store(gradient, at, value), store(d_sent, at, zero - value)


@compiled
def _cloud_backward(
    points: int, features: Pointer, plan: np.ndarray, transposed: Pointer, zeros: Pointer, k: int,
    graphs: Pointer, graph_step: int, record: Pointer, scratch: Pointer, d_pooled: Pointer, out: Pointer,
    pairs: Pointer, slots: Pointer,
) -> None:  # fmt: skip
    """Add one cloud's gradient to `out`: through the pooling and the fusing layer, then block by block."""
    total, width, at = plan[-1, INPUTS], plan[-1, OUTPUTS], plan[-1, WEIGHTS_AT]
    d_hidden, d_fused = scratch, ahead(scratch, points * total)
    fused, zero, scale = ahead(record, points * 3 * total), splat(0.0), splat(1 / np.sqrt(max(points, 1)))
    for i in range(points):
        for column in range(0, width, LANES):
            passed = where_greater(load(fused, i * width + column), zero, load(d_pooled, column) * scale)
            store(d_fused, i * width + column, passed)
    add_weight_gradient(points, total, width, record, total, d_fused, width, ahead(out, at))
    add_column_sums(points, width, d_fused, width, ahead(out, at + total * width))
    affine(points, width, total, d_fused, width, ahead(transposed, at), zeros, d_hidden, total)

    for block in range(len(plan) - 2, -1, -1):
        inputs, width, edge = plan[block, INPUTS], plan[block, OUTPUTS], plan[block, WEIGHTS_AT]
        second, mix = edge + inputs * width, plan[block, MIX_AT]
        sent, normal, spread = record_parts(record, plan, block, points)
        d_out, d_own, d_sent = ahead(d_hidden, plan[block, COLUMN]), d_fused, ahead(d_fused, points * width)

        active = d_sent
        for at in range(0, points * width, LANES):
            store(active, at, maximum(zero, load(normal, at)))
        add_weight_gradient(points, width, width, active, width, d_out, total, ahead(out, mix))
        add_column_sums(points, width, d_out, total, ahead(out, mix + width * width))
        affine(points, width, width, d_out, total, ahead(transposed, mix), zeros, d_own, width)
        _normalise_backward(points, width, normal, spread, d_own, d_sent)

        graph = ahead(graphs, graph_step * block if plan[block, GRAPH_AXES] else 0)
        of_pairs, third = plan[block, PAIRS], second + inputs * width
        if of_pairs:
            pair_maxima_backward(
                points, width, graph, k, sent, pairs, of_pairs, ahead(transposed, third), slots,
                ahead(d_sent, points * width), d_own, d_sent, ahead(out, third),
            )  # fmt: skip
        for i in range(0 if of_pairs else points):
            d_max = ahead(d_own, i * width)
            point_max_backward(sent, width, ahead(graph, i * k), min(k, points), d_max, d_sent)
        x, x_row = (ahead(record, plan[block - 1, COLUMN]), total) if block else (features, inputs)
        add_weight_gradient(points, inputs, width, x, x_row, d_own, width, ahead(out, edge))
        add_weight_gradient(points, inputs, width, x, x_row, d_sent, width, ahead(out, second))
        add_column_sums(points, width, d_own, width, ahead(out, third + of_pairs * width))
        if block:
            d_x = ahead(d_hidden, plan[block - 1, COLUMN])
            add_product(points, width, inputs, d_own, width, ahead(transposed, edge), d_x, total)
            add_product(points, width, inputs, d_sent, width, ahead(transposed, second), d_x, total)
            add_rows(points, min(inputs, width), d_out, total, d_x, total)


@compiled
def backward(
    features: np.ndarray, offsets: np.ndarray, first: int, stop: int,
    plan: np.ndarray, transposed: np.ndarray, graphs: np.ndarray, records: np.ndarray,
    zeros: np.ndarray, scratch: np.ndarray, d_pooled: np.ndarray, out: np.ndarray,
    pairs: np.ndarray, slots: np.ndarray,
) -> None:  # fmt: skip
    """The gradient of one network's weights, summed over a range of clouds.

    Args:
        features, offsets, first, stop, plan, zeros, pairs, slots: as for `trunk.forward`.
        transposed: the weights, from `transpose_weights`.
        graphs, records: as `trunk.forward` left them with `keep`.
        scratch: room for the gradients of the largest cloud's hidden features.
        d_pooled: [clouds, fused width], the gradient of the pooled features.
        out: [trunk weights], overwritten with the result.
    """
    k = graphs.shape[2]
    for at in range(len(out)):
        out[at] = 0
    for cloud in range(first, stop):
        start, points = offsets[cloud], offsets[cloud + 1] - offsets[cloud]
        _cloud_backward(
            points, ahead(address(features), start * features.shape[1]),
            plan, address(transposed), address(zeros), k, ahead(address(graphs), start * k),
            graphs.shape[1] * k, ahead(address(records), start * records.shape[1]), address(scratch),
            ahead(address(d_pooled), cloud * d_pooled.shape[1]), address(out),
            ahead(address(pairs), start * k * plan[0, PAIRS]), address(slots),
        )  # fmt: skip
