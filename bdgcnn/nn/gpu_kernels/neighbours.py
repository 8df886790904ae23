"""Each point's cloud, and its exact nearest neighbours. `bdgcnn.nn.knn` states the tie rule."""

import triton
import triton.language as tl

from bdgcnn.nn.gpu_kernels.tiles import TILE, is_spare, tile_of

CANDIDATES_AT_ONCE = tl.constexpr(4)


@triton.jit
def cloud_of(points: tl.tensor, ptr: tl.tensor, clouds: int) -> tl.tensor:
    """Which of the `clouds` that `ptr` bounds holds each of the `points`, by bisection."""
    low = tl.zeros([TILE], tl.int32)
    high = low + clouds
    while tl.max(high - low) > 1:
        middle = (low + high) // 2
        is_before = tl.load(ptr + middle) <= points
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def _least(
    x: tl.tensor, row: int, points: tl.tensor, starts: tl.tensor, stops: tl.tensor,
    low: tl.tensor, high: tl.tensor, BY_CLASS: tl.constexpr, AXES: tl.constexpr, K: tl.constexpr,
) -> tuple:  # fmt: skip
    """The K least ranks in order, and their points. Of equal ranks, the earlier point wins.

    The rank is the squared distance or, `BY_CLASS`, 0 below `low`, 2 above `high` and 1 between. Each thread
    has one point, and keeps its list in registers.
    """
    ranks, found = (tl.full([TILE], float("inf"), tl.float32),) * K, (tl.full([TILE], -1, tl.int32),) * K
    for first in range(0, tl.max(stops - starts), CANDIDATES_AT_ONCE):
        for ahead in tl.static_range(CANDIDATES_AT_ONCE):
            other = starts + first + ahead
            theirs, rank = x + tl.minimum(other, stops - 1).to(tl.int64) * row, tl.zeros([TILE], tl.float32)
            for axis in tl.static_range(AXES):
                step = tl.load(x + points.to(tl.int64) * row + axis) - tl.load(theirs + axis)
                rank = tl.fma(step, step, rank)
            if BY_CLASS:
                rank = (rank >= low).to(tl.float32) + (rank > high).to(tl.float32)
            rank = tl.where(other < stops, tl.minimum(rank, 3e38), float("inf"))
            ranks, found = _inserted(ranks, found, rank, other, K)
    return ranks, found


@triton.jit
def _inserted(ranks: tl.tuple, found: tl.tuple, rank: tl.tensor, other: tl.tensor, K: tl.constexpr) -> tuple:
    """The sorted lists with a new `rank` and its point. Those that it beats move down by one."""
    new_ranks, new_found = (tl.minimum(rank, ranks[0]),), (tl.where(rank < ranks[0], other, found[0]),)
    for slot in tl.static_range(1, K):
        moves, takes = rank < ranks[slot - 1], rank < ranks[slot]
        new_ranks += (tl.where(moves, ranks[slot - 1], tl.minimum(rank, ranks[slot])),)  # type: ignore[assignment]
        new_found += (tl.where(moves, found[slot - 1], tl.where(takes, other, found[slot])),)  # type: ignore[assignment]
    return new_ranks, new_found


@triton.jit(do_not_specialize=["room", "clouds"])
def search(
    x: tl.tensor, room: int, row: int, ptr: tl.tensor, clouds: int, x_at: int, tolerance: float,
    table: tl.tensor, WITH_TOLERANCE: tl.constexpr, AXES: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """Find each point's neighbours. It is meant for one warp.

    Args:
        x, room, row: [draws, room, row].
        ptr, clouds: the clouds' bounds, and their number.
        x_at, AXES: the first column of the coordinates, and how many there are.
        tolerance, WITH_TOLERANCE: as for `bdgcnn.nn.knn`, and whether it is above 0.
        table, K: [draws, room, K], to be filled, with −1 in the empty slots.
    """
    if not is_spare(tl.program_id(0), ptr, clouds):
        points, exists = tile_of(tl.program_id(0), ptr, clouds)
        cloud, first = cloud_of(points, ptr, clouds), tl.program_id(1).to(tl.int64) * room
        starts, stops = tl.load(ptr + cloud).to(tl.int32), tl.load(ptr + cloud + 1).to(tl.int32)
        own, unused = x + first * row + x_at, tl.zeros([TILE], tl.float32)
        ranks, found = _least(own, row, points, starts, stops, unused, unused, False, AXES, K)
        if WITH_TOLERANCE:
            low, high = ranks[K - 1] * (1 - tolerance), ranks[K - 1] * (1 + tolerance)
            ranks, found = _least(own, row, points, starts, stops, low, high, True, AXES, K)
        for slot in tl.static_range(K):
            tl.store(table + (first + points) * K + slot, found[slot], exists)
