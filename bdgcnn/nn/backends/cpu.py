"""The compiled trunk of the DGCNN as a torch operation, spread over cores by cloud."""

import threading
import weakref
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from bdgcnn.cores import granted_cores, run_on_all_cores
from bdgcnn.nn.architecture import GRID_TOLERANCE, Architecture
from bdgcnn.nn.clouds import Clouds
from bdgcnn.nn.graph import check_offsets
from bdgcnn.nn.kernels import neighbours, trunk, trunk_gradient
from bdgcnn.nn.kernels.matmul import TILE_COLUMNS

# Gradients are summed within shards and then across them. A fixed number makes the sum, and so a whole
# training, the same on any number of cores.
GRADIENT_SHARDS = 8
# Without gradients, a task takes about this many points through every draw while they are in cache.
POINTS_PER_TASK = 768

_spare_records = threading.local()


def _floats(*shape: int) -> np.ndarray:
    # Unlike NumPy, torch aligns to cache lines.
    return torch.empty(shape, dtype=torch.float32).numpy()


def _shards(offsets: np.ndarray, count: int) -> list[tuple[int, int]]:
    """`count` ranges of clouds with about equally many points."""
    inner = np.searchsorted(offsets, np.arange(1, count) * (offsets[-1] / count))
    return list(pairwise([0, *inner.tolist(), len(offsets) - 1]))


class CompiledTrunk:
    """The blocks, the fusing layer and the pooling as compiled kernels, for an `architecture` that `fits`."""

    def __init__(self, architecture: Architecture) -> None:
        fuse = architecture.fuse
        blocks = len(architecture.blocks)
        #: The architecture as the kernels read it. `bdgcnn.nn.kernels.trunk` names its columns.
        self.plan = np.array(architecture.table, dtype=np.int64)
        self.architecture = architecture
        self.widest = max(architecture.widths)
        self.graph_axes = architecture.graph_features
        self.graph_count = blocks if self.graph_axes else 1
        # Floats for each point: in a cloud's record, rounded up to whole tiles, and in the backward pass.
        self.record_width = 3 * fuse.inputs + fuse.outputs + TILE_COLUMNS * (blocks // TILE_COLUMNS + 1)
        self.gradient_width = fuse.inputs + max(
            fuse.outputs, (4 if architecture.pair_features else 2) * self.widest
        )
        self.zeros = np.zeros(fuse.inputs, np.float32)

    @staticmethod
    def fits(architecture: Architecture) -> bool:
        """Whether the kernels can run `architecture`.

        It must have one layer on each edge, take the maximum, and have widths that fill whole tiles.
        """
        widths = (*architecture.widths, architecture.fused_width)
        fills_tiles = all(width % TILE_COLUMNS == 0 for width in widths)
        return fills_tiles and architecture.edge_layers == 1 and architecture.aggregation == "max"

    def __call__(self, clouds: Clouds, weights: Tensor) -> Tensor:
        """Pooled features [draws, clouds, fused_width] from the trunk's weights [draws, trunk_size]."""
        expected = [len(clouds.pos), int(self.plan[0, trunk.INPUTS])]
        if [len(clouds.x), clouds.x.shape[1]] != expected:
            raise ValueError(f"Expected x of shape {expected}, but got {list(clouds.x.shape)}.")
        if torch.is_grad_enabled() and weights.requires_grad:
            return torch.stack([_Differentiable.apply(draw, self, clouds) for draw in weights])
        return _Pass(self, clouds, weights, keep=False).forward()


class _Pass:
    """One batch on its way through the trunk, with what the way back needs if `keep` is set."""

    def __init__(self, compiled: CompiledTrunk, clouds: Clouds, weights: Tensor, keep: bool) -> None:
        self.compiled = compiled
        self.keep = keep
        self.x = clouds.x.detach().contiguous().numpy()
        self.pos = clouds.pos.detach().contiguous().numpy()
        self.weights = weights.detach().contiguous().numpy()
        self.offsets = check_offsets(clouds.ptr, len(self.x))
        self.largest = int(np.diff(self.offsets).max(initial=0))
        self.graphs = np.empty((compiled.graph_count, len(self.x), compiled.architecture.k), np.int32)
        self.slots = np.arange(self.largest, dtype=np.int32)
        self.pairs = _floats(0, 0, 0)
        if compiled.architecture.pair_features:
            self._take_pairs(clouds)
        self.records = self._borrow_records() if keep else _floats(0, compiled.record_width)

    def _take_pairs(self, clouds: Clouds) -> None:
        assert clouds.graph is not None and clouds.pairs is not None
        self.pairs = clouds.pairs.detach().float().contiguous().numpy()
        sizes = np.diff(self.offsets)
        starts, lasts = (
            np.repeat(own.astype(np.int32), sizes)[:, None] for own in (self.offsets[:-1], sizes - 1)
        )
        # The kernels count within a cloud, and must not be sent out of it.
        np.clip(clouds.graph.numpy() - starts, 0, lasts, out=self.graphs[0], casting="unsafe")

    def _borrow_records(self) -> np.ndarray:
        """An earlier step's memory if it is large enough: faulting in new pages costs a tenth of a step."""
        spares = vars(_spare_records).setdefault("arrays", [])
        size = len(self.x) * self.compiled.record_width
        memory = spares.pop() if spares else None
        if memory is None or len(memory) < size:
            memory = _floats(size + size // 8)
        weakref.finalize(self, spares.append, memory)
        return memory[:size].reshape(len(self.x), self.compiled.record_width)

    def forward(self) -> Tensor:
        """The pooled features [draws, clouds, fused_width]."""
        compiled = self.compiled
        pooled = _floats(len(self.weights), len(self.offsets) - 1, compiled.architecture.fused_width)
        scratch_size = neighbours.scratch_size(self.largest, max(self.pos.shape[1], compiled.graph_axes))

        def work(shard: tuple[int, int]) -> None:
            records = self.records if self.keep else _floats(self.largest, compiled.record_width)
            trunk.forward(
                self.x, self.pos, self.offsets, *shard, compiled.plan, self.weights, GRID_TOLERANCE,
                self.graphs, records, self.keep, compiled.zeros, _floats(self.largest, compiled.widest),
                _floats(scratch_size).view(np.int32), pooled, self.pairs, self.slots,
            )  # fmt: skip

        tasks = max(granted_cores(), len(self.x) // POINTS_PER_TASK if len(self.weights) > 1 else 0)
        run_on_all_cores(work, _shards(self.offsets, tasks))
        return torch.from_numpy(pooled)

    def backward(self, d_pooled: Tensor) -> Tensor:
        """The gradient [trunk_size] of one draw's weights, from `d_pooled[clouds, fused_width]`."""
        compiled = self.compiled
        d_out = d_pooled.contiguous().numpy()
        transposed = _floats(compiled.architecture.trunk_size)
        trunk_gradient.transpose_weights(compiled.plan, self.weights, transposed)
        gradients = _floats(GRADIENT_SHARDS, compiled.architecture.trunk_size)
        shards = _shards(self.offsets, GRADIENT_SHARDS)

        def work(index: int) -> None:
            trunk_gradient.backward(
                self.x, self.offsets, *shards[index], compiled.plan, transposed, self.graphs, self.records,
                compiled.zeros, _floats(self.largest, compiled.gradient_width), d_out, gradients[index],
                self.pairs, self.slots,
            )  # fmt: skip

        run_on_all_cores(work, range(GRADIENT_SHARDS))
        return torch.from_numpy(gradients.sum(axis=0))


class _Differentiable(torch.autograd.Function):
    """One draw's pass through the trunk, as a torch operation with a gradient for its weights."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, compiled: CompiledTrunk, clouds: Clouds) -> Tensor:
        ctx.kept = _Pass(compiled, clouds, weights.unsqueeze(0), keep=True)
        return ctx.kept.forward()[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_pooled: Tensor) -> tuple[Tensor, None, None]:
        return ctx.kept.backward(d_pooled), None, None
