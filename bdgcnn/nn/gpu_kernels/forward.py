"""From points to pooled features.

Arguments that all the kernels share, and that their docstrings leave out:

    records, room, row   the points' records, [draws, room, row]
    ptr, clouds          the clouds' bounds, and their number
    weights, size        the networks, and the stride from one to the next
    cloud                [room]: each point's cloud
"""

import triton
import triton.language as tl

from bdgcnn.nn.architecture import LAYER_NORM_EPSILON
from bdgcnn.nn.gpu_kernels.neighbours import cloud_of
from bdgcnn.nn.gpu_kernels.tiles import STRIP, TILE, bias, is_spare, matrix, product, read, tile_of, write

EPSILON = tl.constexpr(LAYER_NORM_EPSILON)
#: Compiles one kernel for any values of the arguments that change from batch to batch.
kernel = triton.jit(do_not_specialize=["room", "clouds", "size", "graph_step"])


@triton.jit
def own_draw(records: tl.tensor, room: int, row: int) -> tl.tensor:
    """The records of the program's draw."""
    return records + tl.program_id(1).to(tl.int64) * room * row


@kernel
def begin(
    records: tl.tensor,
    room: int,
    row: int,
    ptr: tl.tensor,
    clouds: int,
    cloud: tl.tensor,
    x: tl.tensor,
    inputs: int,
) -> None:
    """Fill `cloud`, and copy `x[points, inputs]` to the start of the records."""
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        if tl.program_id(1) == 0:
            tl.store(cloud + points, cloud_of(points, ptr, clouds), exists)
        rows = own_draw(records, room, row) + points * row
        for first in range(0, inputs, STRIP):
            write(
                rows + first, exists, inputs - first, read(x + points * inputs + first, inputs - first, STRIP)
            )


@kernel
def multiply(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, weights: tl.tensor, size: int,
    x_at: int, inputs: int, out_at: int, outputs: int, matrix_at: int, down: int, across: int,
    WITH_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply the `inputs` columns from `x_at` into the `outputs` from `out_at`, a strip in each program.

    The weights start at `matrix_at`, with the strides `down` and `across`. `WITH_BIAS`, a last row is added.
    """
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        rows, first = own_draw(records, room, row) + points * row, tl.program_id(2) * STRIP
        own = weights + tl.program_id(1) * size + matrix_at + first * across
        out = product(rows + x_at, own, inputs, outputs - first, down, across, STRIP)
        if WITH_BIAS:
            out += bias(own + inputs * down, outputs - first, STRIP)
        write(rows + out_at + first, exists, outputs - first, out)


@kernel
def block(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, weights: tl.tensor, size: int,
    graph: tl.tensor, graph_step: int, pairs: tl.tensor, PAIRS: tl.constexpr,
    x_at: int, inputs: int, out_at: int, width: int, edge_at: int, mix_at: int,
    sent_at: int, normal_at: int, winner_at: int, spread_at: int,
    KEEP: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """One block, from its graph to its output. No value is stored for an edge.

    Args:
        graph, K, graph_step: [draws, room, K], with 0 as the step from draw to draw if all share one.
        pairs, PAIRS: [room, K, PAIRS].
        x_at, inputs, out_at, width: its input and its output.
        edge_at, mix_at: its layers.
        sent_at: W₂ x, which is there already.
        normal_at, winner_at, spread_at, KEEP: what the way back needs, and whether to store it: LayerNorm's
            output, the neighbour that gave each maximum, and the inverse standard deviation.
        PADDED: a power of two, at least the width.
    """
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        own = own_draw(records, room, row)
        rows, table = own + points * row, graph + (tl.program_id(1).to(tl.int64) * graph_step + points) * K
        edge, mix = weights + tl.program_id(1) * size + edge_at, weights + tl.program_id(1) * size + mix_at
        largest = tl.full([TILE, PADDED], float("-inf"), tl.float32)
        winner = tl.full([TILE, PADDED], -1, tl.int32)
        for slot in tl.static_range(K):
            other = tl.load(table + slot)
            message = read(own + tl.maximum(other, 0).to(tl.int64) * row + sent_at, width, PADDED)
            for feature in range(PAIRS):
                value = tl.load(pairs + (points * K + slot) * PAIRS + feature)
                message += value[:, None] * bias(edge + (2 * inputs + feature) * width, width, PADDED)
            wins = (other >= 0)[:, None] & (message > largest)
            largest, winner = tl.where(wins, message, largest), tl.where(wins, other[:, None], winner)

        # W₁ xᵢ + b + max W₂ (xⱼ − xᵢ), and then LayerNorm.
        summed = product(rows + x_at, edge, inputs, width, width, 1, PADDED)
        summed += bias(edge + (2 * inputs + PAIRS) * width, width, PADDED)
        summed += largest - read(rows + sent_at, width, PADDED)
        centred = tl.where(
            tl.arange(0, PADDED)[None, :] < width, summed - tl.sum(summed, 1)[:, None] / width, 0
        )
        spread = 1 / tl.sqrt_rn(tl.sum(centred * centred, 1) / width + EPSILON)
        normal = centred * spread[:, None]
        if KEEP:
            write(rows + normal_at, exists, width, normal)
            write(rows + winner_at, exists, width, winner.to(tl.float32, bitcast=True))
            tl.store(rows + spread_at, spread, exists)
        out = read(rows + x_at, tl.minimum(inputs, width), PADDED) + bias(mix + width * width, width, PADDED)
        active = tl.where(normal < 0, 0, normal)  # unlike a maximum, it passes NaN on
        out = tl.dot(active, matrix(mix, width, width, width, 1, PADDED, PADDED), out, input_precision="ieee")
        write(rows + out_at, exists, width, out)


@kernel
def pool(
    records: tl.tensor,
    room: int,
    row: int,
    ptr: tl.tensor,
    clouds: int,
    fused_at: int,
    width: int,
    pooled: tl.tensor,
) -> None:
    """Fill `pooled[draws, clouds, width]` with Σ ReLU / √n of the columns from `fused_at`."""
    point, stop = tl.load(ptr + tl.program_id(0)), tl.load(ptr + tl.program_id(0) + 1)
    root = tl.sqrt_rn(tl.maximum(stop - point, 1).to(tl.float32))
    columns = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    values = own_draw(records, room, row) + fused_at + columns[None, :]
    total = tl.zeros([TILE, STRIP], tl.float32)
    while point < stop:
        points = (point + tl.arange(0, TILE))[:, None]
        fused = tl.load(values + points * row, (points < stop) & (columns[None, :] < width), 0)
        total += tl.where(fused < 0, 0, fused)
        point += TILE
    place = (tl.program_id(1).to(tl.int64) * clouds + tl.program_id(0)) * width
    tl.store(pooled + place + columns, tl.sum(total, 0) / root, columns < width)
