"""The trunk as Triton kernels. Importing this needs Triton, which comes with a CUDA build of torch."""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bdgcnn.nn.architecture import GRID_TOLERANCE, Architecture
from bdgcnn.nn.clouds import Clouds
from bdgcnn.nn.gpu_kernels import backward, forward, neighbours, tiles

TILE, STRIP, SHARDS = tiles.TILE.value, tiles.STRIP.value, backward.SHARDS.value
# Without gradients, draws go through together until their records have this many floats.
FLOATS_AT_ONCE = 2**28


def _parts(count: int, size: int) -> int:
    return -(-count // size)


def _padded(count: int) -> int:
    """Triton's tensors have powers of two as lengths."""
    return max(16, 1 << (count - 1).bit_length())


def options_of(kernel: Any) -> dict[str, int]:
    """How a `kernel` is compiled. Loops are too short to gain from being pipelined."""
    return {"num_warps": 1 if kernel is neighbours.search else 4, "num_stages": 1}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    """Run one `kernel` with those `arguments`, in a `grid` of programs."""
    kernel[grid](*arguments, **options_of(kernel))


def search(x: Tensor, ptr: Tensor, k: int, tolerance: float) -> Tensor:
    """The table [points, k] of `bdgcnn.nn.knn`, for the same `x`, `ptr`, `k` and `tolerance`."""
    table = torch.empty(len(x), k, dtype=torch.int32, device=x.device)
    arguments = x.contiguous(), len(x), x.shape[1], ptr, len(ptr) - 1, 0, float(tolerance), table
    launch(neighbours.search, (_parts(len(x), TILE), 1), *arguments, tolerance > 0, x.shape[1], k)
    return table


class _Block(NamedTuple):
    """A row of the architecture's `table`, and where the block's columns are in a point's record."""

    inputs: int
    width: int
    edge_at: int
    mix_at: int
    axes: int
    pair_features: int
    x: int
    out: int
    sent: int
    normal: int
    winner: int
    spread: int
    d_x: int
    d_out: int
    d_summed: int


class _Layout:
    """The columns of a point's record under an `architecture`; with `keep`, those of the way back too."""

    def __init__(self, architecture: Architecture, keep: bool) -> None:
        self.row = 0
        *rows, (self.total, self.fused_width, self.fuse_at, *_) = architecture.table
        self._take(architecture.in_features)
        self.hidden, self.fused = self._take(self.total), self._take(self.fused_width)
        sent, normal, winner, d_hidden, d_summed = (self._take(self.total * keep) for _ in range(5))
        self.d_hidden, self.d_fused = d_hidden, self._take(self.fused_width * keep)
        spread = self._take(len(rows) * keep)
        self.blocks = []
        for number, (inputs, width, edge_at, mix_at, at, axes, pairs) in enumerate(rows):
            # A block's `sent` is needed only until its output is known. Its gradient then takes its place.
            own_sent = sent + at if keep else self.row
            x = self.hidden + at - inputs if number else 0
            places = (
                normal + at,
                winner + at,
                spread + number,
                d_hidden + at - inputs,
                d_hidden + at,
                d_summed + at,
            )
            self.blocks.append(
                _Block(inputs, width, edge_at, mix_at, axes, pairs, x, self.hidden + at, own_sent, *places)
            )
        self._take(0 if keep else max(architecture.widths))

    def _take(self, columns: int) -> int:
        first = self.row
        self.row += 16 * _parts(columns, 16)  # aligned columns are read four at a time
        return first

    def jobs(self) -> Iterator[tuple[int, ...]]:
        """The rows of the table that `backward.to_weights` reads."""
        end = self.fuse_at + self.total * self.fused_width
        layers = [(self.hidden, self.total, self.d_fused, self.fused_width, self.fuse_at, end, False)]
        for own in self.blocks:
            square, bias_at = (
                own.inputs * own.width,
                own.edge_at + (2 * own.inputs + own.pair_features) * own.width,
            )
            layers += [
                (own.x, own.inputs, own.d_summed, own.width, own.edge_at, bias_at, False),
                (own.x, own.inputs, own.sent, own.width, own.edge_at + square, -1, False),
                (own.normal, own.width, own.d_out, own.width, own.mix_at, own.mix_at + own.width**2, True),
            ]
        for x, inputs, d_y, outputs, at, bias_at, is_rectified in layers:
            for down, across in product(range(0, inputs, STRIP), range(0, outputs, STRIP)):
                own_bias = bias_at + across if bias_at >= 0 and not down else -1
                place = at + down * outputs + across
                yield (
                    x + down,
                    inputs - down,
                    d_y + across,
                    outputs - across,
                    place,
                    outputs,
                    own_bias,
                    is_rectified,
                )


_layout = functools.cache(_Layout)


@functools.cache
def _jobs(architecture: Architecture, device: torch.device) -> Tensor:
    return torch.tensor(list(_layout(architecture, True).jobs()), dtype=torch.int32).to(device)


def trunk(architecture: Architecture, clouds: Clouds, weights: Tensor) -> Tensor:
    """Pooled features [draws, clouds, fused_width] of `clouds`, under `weights[draws, trunk_size]`.

    The `architecture` must be one that `fits_gpu`. The clouds' arrays may go on past their last point.
    """
    expected = [len(clouds.pos), architecture.in_features]
    if list(clouds.x.shape) != expected:
        raise ValueError(f"Expected x of shape {expected}, but got {list(clouds.x.shape)}.")
    graph = (
        search(clouds.pos, clouds.ptr, architecture.k, GRID_TOLERANCE)
        if clouds.graph is None
        else clouds.graph
    )
    if torch.is_grad_enabled() and weights.requires_grad:
        return _Differentiable.apply(weights, architecture, clouds, graph)
    together = max(1, FLOATS_AT_ONCE // max(1, len(clouds.x) * _layout(architecture, False).row))
    parts = [_Pass(architecture, clouds, graph, own, keep=False).forward() for own in weights.split(together)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class _Pass:
    """One batch on its way through the trunk, with what the way back needs if `keep` is set."""

    def __init__(
        self, architecture: Architecture, clouds: Clouds, graph: Tensor, weights: Tensor, keep: bool
    ) -> None:
        self.architecture, self.clouds, self.keep = architecture, clouds, keep
        self.layout = _layout(architecture, keep)
        room, self.draws = len(clouds.x), len(weights)
        weights = weights.detach() if weights.stride(1) == 1 else weights.detach().contiguous()
        records = weights.new_empty(self.draws, room, self.layout.row)
        #: The arguments that the kernels start with.
        self.batch = records, room, self.layout.row, clouds.ptr, len(clouds)
        self.networks = weights, weights.stride(0)
        self.cloud = torch.empty(room, dtype=torch.int32, device=weights.device)
        self.graph = graph.contiguous(), architecture.k
        self.pairs = weights if clouds.pairs is None else clouds.pairs.contiguous()

    def _on_tiles(self, kernel: Any, columns: int, *arguments: Any) -> None:
        """Launch a program for each tile, each draw and each strip of that many `columns`."""
        grid = _parts(len(self.cloud), TILE), self.draws, _parts(columns, STRIP)
        launch(kernel, grid, *self.batch, *arguments)

    def _multiply(
        self, x: int, inputs: int, out: int, outputs: int, *matrix: int, with_bias: bool = False
    ) -> None:
        self._on_tiles(forward.multiply, outputs, *self.networks, x, inputs, out, outputs, *matrix, with_bias)

    def forward(self) -> Tensor:
        layout, width = self.layout, self.layout.fused_width
        self._on_tiles(
            forward.begin, 1, self.cloud, self.clouds.x.contiguous(), self.architecture.in_features
        )
        (graph, k), step = self.graph, 0
        for own in layout.blocks:
            if own.axes:
                graph, step = graph.new_empty(self.draws, len(self.cloud), k), len(self.cloud)
                self._on_tiles(neighbours.search, 1, own.x, 0.0, graph, False, own.axes, k)
            self._multiply(
                own.x, own.inputs, own.sent, own.width, own.edge_at + own.inputs * own.width, own.width, 1
            )
            self._on_tiles(
                forward.block, 1, *self.networks, graph, step, self.pairs, own.pair_features,
                own.x, own.inputs, own.out, own.width, own.edge_at, own.mix_at,
                own.sent, own.normal, own.winner, own.spread,
                self.keep, k, _padded(own.width),
            )  # fmt: skip
        self._multiply(
            layout.hidden, layout.total, layout.fused, width, layout.fuse_at, width, 1, with_bias=True
        )
        pooled = self.batch[0].new_empty(self.draws, len(self.clouds), width)
        launch(
            forward.pool,
            (len(self.clouds), self.draws, _parts(width, STRIP)),
            *self.batch,
            layout.fused,
            width,
            pooled,
        )
        return pooled

    def backward(self, d_pooled: Tensor) -> Tensor:
        layout, width = self.layout, self.layout.fused_width
        self._on_tiles(
            backward.unpool, width, self.cloud, layout.fused, layout.d_fused, width, d_pooled.contiguous()
        )
        self._multiply(layout.d_fused, width, layout.d_hidden, layout.total, layout.fuse_at, 1, width)
        for own in reversed(layout.blocks):
            of_norm = own.mix_at, own.normal, own.spread, own.d_summed, _padded(own.width)
            self._on_tiles(backward.through_mix_and_norm, 1, *self.networks, own.d_out, own.width, *of_norm)
            self._on_tiles(
                backward.through_maximum, own.width, self.cloud, own.width, own.winner, own.d_summed, own.sent
            )
            if own.x:
                of_edge = own.edge_at, own.d_summed, own.sent
                self._on_tiles(
                    backward.to_input,
                    own.inputs,
                    *self.networks,
                    own.d_x,
                    own.inputs,
                    own.d_out,
                    own.width,
                    *of_edge,
                )
        size, jobs = self.architecture.trunk_size, _jobs(self.architecture, d_pooled.device)
        shards = d_pooled.new_empty(self.draws, SHARDS, size)
        launch(backward.to_weights, (SHARDS, self.draws, len(jobs)), *self.batch, jobs, shards, size)
        first = layout.blocks[0]
        if first.pair_features:
            launch(
                backward.to_pair_weights, (SHARDS, self.draws, first.pair_features),
                *self.batch, shards, size,
                *self.graph, self.pairs, first.pair_features, first.width, first.winner, first.d_summed,
                first.edge_at + 2 * first.inputs * first.width, _padded(first.width),
            )  # fmt: skip
        return shards.sum(dim=1)


class _Differentiable(torch.autograd.Function):
    """A pass through the trunk, as a torch operation with a gradient for its weights."""

    @staticmethod
    def forward(
        ctx: Any, weights: Tensor, architecture: Architecture, clouds: Clouds, graph: Tensor
    ) -> Tensor:
        ctx.kept = _Pass(architecture, clouds, graph, weights, keep=True)
        return ctx.kept.forward()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.kept.backward(d_pooled), None, None, None
