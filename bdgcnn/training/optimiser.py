"""Muon for the hidden layers' matrices, and Adam for the rest."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bdgcnn.nn.architecture import WeightLayout
from bdgcnn.posterior.base import Fitting

WARM_UP_SHARE = 0.1
MOMENTUM = 0.95
# log σ has further to travel than a mean has.
LOG_SIGMA_RATE_FACTOR = 3.0


def rate_factor(step: int, steps: int) -> float:
    """The learning rate at `step` of all the `steps`, over its peak: a linear rise, then half a cosine.

    With s = (step + ½) / steps and w = `WARM_UP_SHARE`, it is s / w while s < w, and then (1 + cos(π (s − w)
    / (1 − w))) / 2.
    """
    share = (step + 0.5) / steps
    if share < WARM_UP_SHARE:
        return share / WARM_UP_SHARE
    return 0.5 * (1 + math.cos(math.pi * (share - WARM_UP_SHARE) / (1 - WARM_UP_SHARE)))


def orthogonalise(matrix: Tensor) -> Tensor:
    """A matrix with the singular vectors of each `matrix[..., rows, columns]`, and singular values near 1.

    X starts as the matrix over its Frobenius norm, and takes five Newton–Schulz steps X ← a X + b (X Xᵀ) X +
    c (X Xᵀ)² X, with Muon's (a, b, c) = (3.4445, −4.775, 2.0315) (Jordan et al., 2024).
    """
    x = matrix.reshape(-1, *matrix.shape[-2:])
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.view_as(matrix)


def _stacked_places(layout: WeightLayout, is_gpu: bool) -> list[Tensor]:
    """Where the hidden layers' weights are, as a few stacks [matrices, rows, columns] of wide matrices.

    They are padded with the place after the last. Zeros from there stay zeros under `orthogonalise`.
    """
    alike = defaultdict(list)
    for places in layout.split(torch.arange(layout.size))[:-1]:
        wide = places.T if places.shape[0] > places.shape[1] else places
        # A GPU pays for each launch, and a CPU for each zero.
        alike[0 if is_gpu else math.ceil(len(wide) / 32)].append(wide)
    stacks = []
    for matrices in alike.values():
        shape = np.max([own.shape for own in matrices], axis=0)
        stacks.append(torch.full([len(matrices), *shape], layout.starts[-1]))
        for own, padded in zip(matrices, stacks[-1], strict=True):
            padded[: own.shape[0], : own.shape[1]] = own
    return stacks


class Optimiser:
    """Moves the tensors of `fitting`. The last layer of the `layout` is the output layer.

    torch.optim.Muon is not used because it works in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, fitting: Fitting, layout: WeightLayout) -> None:
        self.fitting = fitting
        self.hidden = layout.starts[-1]
        mean = fitting.mean.detach()
        self.momentum = mean.new_zeros(self.hidden)
        self.direction = mean.new_zeros(self.hidden + 1)
        self.stacks = [places.to(mean.device) for places in _stacked_places(layout, mean.is_cuda)]
        places = torch.cat([own.flatten() for own in self.stacks] or [torch.zeros(0)])
        self.unstacked = places.argsort(stable=True)[: self.hidden].to(mean.device)
        # These factors give an update the size of a typical Adam step, so that one rate serves both.
        factors = np.repeat([0.2 * math.sqrt(max(shape)) for shape in layout.shapes], layout.sizes)
        self.factors, self.matrices = mean.new_tensor(factors[: self.hidden]), mean[: self.hidden]
        self.output = mean[self.hidden :]
        groups = [
            {"params": [self.output, *fitting.prior_parameters], "factor": 1.0},
            {"params": fitting.log_sigmas, "factor": LOG_SIGMA_RATE_FACTOR},
        ]
        self.adam = torch.optim.Adam(
            [own for own in groups if own["params"]], fused=True, capturable=mean.is_cuda
        )

    def state(self) -> dict[str, Any]:
        """The running averages of the gradients, for a checkpoint. They are not copies."""
        return {"momentum": self.momentum, "adam": self.adam.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        """Take up the running averages of an earlier `state`."""
        self.momentum.copy_(state["momentum"])
        # Adam's settings stay this job's, since one of them says whether a GPU can capture the step.
        self.adam.load_state_dict(state["adam"] | {"param_groups": self.adam.state_dict()["param_groups"]})

    @torch.no_grad()
    def step(self, rate: float | Tensor) -> None:
        """Apply the gradients at the learning `rate`, and clear them."""
        gradient = self.fitting.mean.grad
        self.fitting.mean.grad = None
        assert gradient is not None
        self.momentum.lerp_(gradient[: self.hidden], 1 - MOMENTUM)
        torch.lerp(gradient[: self.hidden], self.momentum, MOMENTUM, out=self.direction[:-1])
        if self.stacks:
            updates = [orthogonalise(self.direction.take(places)).flatten() for places in self.stacks]
            self.matrices.addcmul_(torch.cat(updates).take(self.unstacked), self.factors * rate, value=-1)
        self.output.grad = gradient[self.hidden :]
        for group in self.adam.param_groups:
            group["lr"] = rate * group["factor"]
        self.adam.step()
        self.adam.zero_grad()
