"""From the pooled features' gradient to the weights'. `forward` lists the arguments that all kernels share.

Nothing is added atomically: every sum has a fixed order, so a training repeats bit for bit.
"""

import triton.language as tl

from bdgcnn.nn.gpu_kernels.forward import kernel, own_draw
from bdgcnn.nn.gpu_kernels.tiles import STRIP, TILE, is_spare, product, read, tile_of, write

#: The weights' gradient is summed in this many parts, of which torch takes the total.
SHARDS = tl.constexpr(32)
SENDERS_AT_ONCE = tl.constexpr(16)


@kernel
def unpool(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, cloud: tl.tensor,
    fused_at: int, d_fused_at: int, width: int, d_pooled: tl.tensor,
) -> None:  # fmt: skip
    """The gradient of the `width` columns from `fused_at`, from `d_pooled`, into those from `d_fused_at`."""
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        first, own = tl.program_id(2) * STRIP, tl.load(cloud + points)
        rows = own_draw(records, room, row) + points * row + first
        root = tl.sqrt_rn((tl.load(ptr + own + 1) - tl.load(ptr + own)).to(tl.float32))
        d_sum = read(d_pooled + (tl.program_id(1) * clouds + own) * width + first, width - first, STRIP)
        is_active = read(rows + fused_at, width - first, STRIP) > 0
        write(rows + d_fused_at, exists, width - first, tl.where(is_active, d_sum / root[:, None], 0))


@kernel
def through_mix_and_norm(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, weights: tl.tensor, size: int,
    d_out_at: int, width: int, mix_at: int, normal_at: int, spread_at: int, d_summed_at: int,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """From the gradient of a block's output, at `d_out_at`, to that of its EdgeConv's, at `d_summed_at`.

    `width`, `mix_at`, `normal_at`, `spread_at` and `PADDED` are as for `forward.block`.
    """
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        rows = own_draw(records, room, row) + points * row
        mix, normal = weights + tl.program_id(1) * size + mix_at, read(rows + normal_at, width, PADDED)
        d_normal = tl.where(normal > 0, product(rows + d_out_at, mix, width, width, 1, width, PADDED), 0)
        shared = (tl.sum(d_normal, 1)[:, None] + normal * tl.sum(d_normal * normal, 1)[:, None]) / width
        write(rows + d_summed_at, exists, width, (d_normal - shared) * tl.load(rows + spread_at)[:, None])


@kernel
def through_maximum(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, cloud: tl.tensor,
    width: int, winner_at: int, d_summed_at: int, d_sent_at: int,
) -> None:  # fmt: skip
    """Each point collects, at `d_sent_at`, the gradient at `d_summed_at` of the maxima that it gave.

    `width` and `winner_at` are as for `forward.block`.
    """
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        first = tl.program_id(2) * STRIP
        own, of_point = own_draw(records, room, row) + first, tl.load(cloud + points)
        other, stop = tl.load(ptr + tl.min(of_point)), tl.load(ptr + tl.max(of_point) + 1)
        columns, senders = tl.arange(0, STRIP)[None, :], points.to(tl.int32)[:, None]
        total = -read(own + points * row + d_summed_at, width - first, STRIP)
        while other < stop:
            for ahead in tl.static_range(SENDERS_AT_ONCE):
                theirs = own + (other + ahead) * row + columns
                wanted = columns < tl.where(other + ahead < stop, width - first, 0)
                winner = tl.load(theirs + winner_at, wanted, 0).to(tl.int32, bitcast=True)
                total += tl.where(winner == senders, tl.load(theirs + d_summed_at, wanted, 0), 0)
            other += SENDERS_AT_ONCE
        write(own + points * row + d_sent_at, exists, width - first, total)


@kernel
def to_input(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, weights: tl.tensor, size: int,
    d_x_at: int, inputs: int, d_out_at: int, width: int, edge_at: int, d_summed_at: int, d_sent_at: int,
) -> None:  # fmt: skip
    """Add a block's part to the gradient of its `inputs`, at `d_x_at`.

    It comes through its `width` outputs at `d_out_at`, and from `d_summed_at` and `d_sent_at` through the
    layer at `edge_at`.
    """
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        rows, first = own_draw(records, room, row) + points * row, tl.program_id(2) * STRIP
        edge, left = weights + tl.program_id(1) * size + edge_at + first * width, inputs - first
        total = read(rows + d_x_at + first, left, STRIP) + read(rows + d_out_at + first, width - first, STRIP)
        total += product(rows + d_summed_at, edge, width, left, 1, width, STRIP)
        total += product(rows + d_sent_at, edge + inputs * width, width, left, 1, width, STRIP)
        write(rows + d_x_at + first, exists, left, total)


@kernel
def to_weights(
    records: tl.tensor,
    room: int,
    row: int,
    ptr: tl.tensor,
    clouds: int,
    jobs: tl.tensor,
    shards: tl.tensor,
    size: int,
) -> None:
    """Fill `shards[draws, SHARDS, size]` with xᵀ dy. A program does a square of weights: a row of `jobs`.

    That row has x's first column and its width, the same of dy, the square's place and stride, the bias's
    place or −1, and whether x goes through a ReLU.
    """
    job = jobs + tl.program_id(2) * 8
    inputs, outputs, bias_at = tl.load(job + 1), tl.load(job + 3), tl.load(job + 6)
    floor = tl.where(tl.load(job + 7) > 0, 0, float("-inf"))
    total, sums = tl.zeros([STRIP, STRIP], tl.float32), tl.zeros([TILE, STRIP], tl.float32)
    tile = tl.program_id(0)
    while not is_spare(tile, ptr, clouds):
        points, exists = tile_of(tile, ptr, clouds)
        rows = own_draw(records, room, row) + points * row
        x = tl.maximum(read(rows + tl.load(job), inputs, STRIP), floor)
        d_y = tl.where(exists[:, None], read(rows + tl.load(job + 2), outputs, STRIP), 0)
        total = tl.dot(tl.trans(x), d_y, total, input_precision="ieee")
        sums += d_y
        tile += SHARDS
    shard, places = shards + (tl.program_id(1) * SHARDS + tl.program_id(0)) * size, tl.arange(0, STRIP)
    write(shard + tl.load(job + 4) + places * tl.load(job + 5), places < inputs, outputs, total)
    if bias_at >= 0:
        tl.store(shard + bias_at + places, tl.sum(sums, 0), places < outputs)


@kernel
def to_pair_weights(
    records: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, shards: tl.tensor, size: int,
    graph: tl.tensor, k: int, pairs: tl.tensor, pair_features: int,
    width: int, winner_at: int, d_summed_at: int, matrix_at: int, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    """As `to_weights`, into `shards`, for the weights of one pair feature. The first's are at `matrix_at`.

    `graph`, `k`, `pairs`, `pair_features`, `width`, `winner_at`, `d_summed_at` and `PADDED` are as before.
    """
    total, tile, feature = tl.zeros([TILE, PADDED], tl.float32), tl.program_id(0), tl.program_id(2)
    while not is_spare(tile, ptr, clouds):
        points, exists = tile_of(tile, ptr, clouds)
        rows = own_draw(records, room, row) + points * row
        winner = read(rows + winner_at, width, PADDED).to(tl.int32, bitcast=True)
        d_summed = tl.where(exists[:, None], read(rows + d_summed_at, width, PADDED), 0)
        for slot in range(k):
            value = tl.load(pairs + (points * k + slot) * pair_features + feature)[:, None]
            total += tl.where(winner == tl.load(graph + points * k + slot)[:, None], value * d_summed, 0)
        tile += SHARDS
    shard, columns = shards + (tl.program_id(1) * SHARDS + tl.program_id(0)) * size, tl.arange(0, PADDED)
    tl.store(shard + matrix_at + feature * width + columns, tl.sum(total, 0), columns < width)
