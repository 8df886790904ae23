"""Choosing the GPU's kernels, and holding them against plain torch before a job trusts them."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bdgcnn.errors import JobError
from bdgcnn.nn.architecture import GRID_TOLERANCE, Architecture
from bdgcnn.nn.backends.plain import PlainTrunk
from bdgcnn.nn.clouds import Clouds
from bdgcnn.nn.graph import Neighbours, knn

#: With this environment variable set to 1, a GPU runs plain torch.
PLAIN_GPU = "BDGCNN_PLAIN_GPU"
# A block's mixing layer is held whole in shared memory, and a search's neighbours and axes in registers.
WIDEST, MOST_NEIGHBOURS = 128, 32
CLOUD_SIZES = (1, 2, 7, 40, 3, 90, 9, 17, 25, 12)

Trunk = Callable[[Clouds, Tensor], Tensor]
_passed: set[tuple[Architecture, torch.device, bool]] = set()


def fits_gpu(architecture: Architecture) -> bool:
    """Whether the GPU's kernels can run `architecture`, and the environment allows them."""
    is_small = (
        max(architecture.widths) <= WIDEST
        and max(architecture.k, architecture.graph_features) <= MOST_NEIGHBOURS
    )
    is_usual = architecture.edge_layers == 1 and architecture.aggregation == "max"
    return is_small and is_usual and os.environ.get(PLAIN_GPU) != "1"


def first_graph(clouds: Clouds, k: int) -> Neighbours:
    """The graph of `k` neighbours in the coordinates of `clouds`, by the fastest way on their device."""
    if clouds.pos.is_cuda and k <= MOST_NEIGHBOURS and os.environ.get(PLAIN_GPU) != "1":
        with _or_advice():
            from bdgcnn.nn.backends import gpu

            return Neighbours(gpu.search(clouds.pos, clouds.ptr, k, GRID_TOLERANCE))
    return knn(clouds.pos, clouds.ptr, k, GRID_TOLERANCE, clouds.largest)


@contextmanager
def _or_advice() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton may be missing, or unable to compile for this card
        raise JobError(
            f"The GPU's kernels cannot be used: {str(error).strip()[-300:]}. To use plain torch, which is "
            f"slower, set the environment variable {PLAIN_GPU}=1."
        ) from error


def gpu_trunk(architecture: Architecture, plain: PlainTrunk, clouds: Clouds, weights: Tensor) -> Tensor:
    """The kernels' pooled features of `clouds` under `weights`, once they have agreed with the `plain` trunk.

    Each `architecture` is checked on its first use on a card: with gradients, if that use needs them.
    """
    key = architecture, weights.device, torch.is_grad_enabled() and weights.requires_grad
    if key not in _passed:
        with _or_advice():
            if fault := disagreement(_kernels(architecture), plain, *key):
                raise ArithmeticError(fault)
        _passed.add(key)
    return _kernels(architecture)(clouds, weights)


def _kernels(architecture: Architecture) -> Trunk:
    from bdgcnn.nn.backends import gpu

    return lambda clouds, weights: gpu.trunk(architecture, clouds, weights)


def disagreement(
    trunk: Trunk, plain: PlainTrunk, architecture: Architecture, device: torch.device, with_gradients: bool
) -> str:
    """How a `trunk` of some `architecture` on `device` differs from the `plain` one on the CPU; "" if not.

    The batch has tiny clouds, and ties in its first graph. `with_gradients`, those are compared too.
    """
    random = torch.Generator().manual_seed(0)
    points, k = sum(CLOUD_SIZES), architecture.k
    clouds = Clouds(
        torch.randn(points, architecture.in_features, generator=random),
        torch.randint(9, (points, 2), generator=random).float(),
        torch.tensor(np.cumsum([0, *CLOUD_SIZES])),
        torch.zeros(len(CLOUD_SIZES), 0),
        max(CLOUD_SIZES),
    )
    if architecture.pair_features:
        pairs = torch.randn(points, k, architecture.pair_features, generator=random)
        clouds = replace(clouds, graph=first_graph(clouds, k).table.sort(dim=1).values, pairs=pairs)
    weights = 0.15 * torch.randn(2, architecture.trunk_size, generator=random)
    precise = replace(
        clouds, x=clouds.x.double(), pairs=None if clouds.pairs is None else clouds.pairs.double()
    )
    there = clouds.to(device)
    if architecture.pair_features:
        # The kernels' own search must find the same neighbours, in the same slots once both are sorted.
        there = replace(there, graph=first_graph(there, k).table.sort(dim=1).values)
    results = []
    for function, batch, own in ((trunk, there, weights.to(device)), (plain, precise, weights.double())):
        with torch.set_grad_enabled(with_gradients):
            pooled = function(batch, own.requires_grad_(with_gradients))
            gradients = torch.autograd.grad(pooled.square().sum(), own) if with_gradients else ()
        results.append([part.detach().cpu().double().flatten(0, -2) for part in (pooled, *gradients)])
    values, *gradients_off = (
        (ours - theirs).norm(dim=1) / theirs.norm(dim=1) for ours, theirs in zip(*results, strict=True)
    )
    # Rounding can swap two neighbours in one cloud, or tip a ReLU.
    if not (values.sort().values[-2] < 1e-4 and values.max() < 0.05):
        return f"their values differ from plain torch's by {values.max():.2g}"
    if gradients_off and not (gradients_off[0].min() < 2e-3 and gradients_off[0].max() < 0.05):
        return f"their gradients differ from plain torch's by {gradients_off[0].max():.2g}"
    return ""
