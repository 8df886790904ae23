"""The first block's maximum over neighbours when its edges have features, and that maximum's gradient.

An edge's message is sent[j] + pair[i, slot] @ weights. `slots` holds 0, 1, 2, ..., and `room` has space for
two tables [count, width].
"""

from bdgcnn.jit import compiled
from bdgcnn.nn.kernels.gather_max import STRIP, point_max_backward, strip_max
from bdgcnn.nn.kernels.matmul import add_weight_gradient
from bdgcnn.nn.kernels.simd import LANES, Pointer, ahead, load, multiply_add, splat, store


@compiled
def _messages(
    width: int,
    neighbours: Pointer,
    count: int,
    sent: Pointer,
    pairs: Pointer,
    features: int,
    weights: Pointer,
    out: Pointer,
) -> None:
    """One point's messages, `out[count, width]`."""
    for slot in range(count):
        for column in range(0, width, STRIP):
            at = neighbours[slot] * width + column
            left, right = load(sent, at), load(sent, at + 8)
            for feature in range(features):
                value, row = splat(pairs[slot * features + feature]), ahead(weights, feature * width + column)
                left, right = (
                    multiply_add(value, load(row, 0), left),
                    multiply_add(value, load(row, 8), right),
                )
            store(out, slot * width + column, left), store(out, slot * width + column + 8, right)


@compiled
def add_pair_maxima(
    points: int, width: int, graph: Pointer, k: int, sent: Pointer,
    pairs: Pointer, features: int, weights: Pointer, slots: Pointer, room: Pointer, out: Pointer,
) -> None:  # fmt: skip
    """Add max over j of the message, less sent[i], to `out[points, width]`.

    Args:
        points, width, sent: what each point sends, and its shape.
        graph, k: [points, k], the neighbours.
        pairs, features, weights: [points, k, features], and [features, width].
        slots, room: as above.
    """
    count = min(k, points)
    for i in range(points):
        _messages(
            width, ahead(graph, i * k), count, sent, ahead(pairs, i * k * features), features, weights, room
        )
        for at in range(i * width, (i + 1) * width, STRIP):
            left, right = strip_max(ahead(room, at - i * width), width, slots, count)
            store(out, at, load(out, at) + (left - load(sent, at)))
            store(out, at + 8, load(out, at + 8) + (right - load(sent, at + 8)))


@compiled
def pair_maxima_backward(
    points: int, width: int, graph: Pointer, k: int, sent: Pointer,
    pairs: Pointer, features: int, weights: Pointer, slots: Pointer, room: Pointer,
    d_max: Pointer, d_sent: Pointer, d_weights: Pointer,
) -> None:  # fmt: skip
    """Add the gradient `d_max[points, width]` of the maxima to `d_sent` and to `d_weights`.

    `points`, `width`, `graph`, `k`, `sent`, `pairs`, `features`, `weights`, `slots` and `room` are as for
    `add_pair_maxima`.
    """
    count = min(k, points)
    d_messages = ahead(room, count * width)
    for i in range(points):
        neighbours, own = ahead(graph, i * k), ahead(pairs, i * k * features)
        _messages(width, neighbours, count, sent, own, features, weights, room)
        for at in range(0, count * width, LANES):
            store(d_messages, at, splat(0.0))
        point_max_backward(room, width, slots, count, ahead(d_max, i * width), d_messages)
        add_weight_gradient(count, features, width, own, features, d_messages, width, d_weights)
        for slot in range(count):
            for column in range(0, width, LANES):
                at = neighbours[slot] * width + column
                store(d_sent, at, load(d_sent, at) + load(d_messages, slot * width + column))
