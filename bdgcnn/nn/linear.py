"""The Bayesian linear layer, which holds every weight of the other layers."""

import math

import torch
from torch import Tensor, nn

from bdgcnn.nn.prior import GaussianPrior


class BayesianLinear(nn.Module):
    """y = x W + b, with an independent Gaussian posterior N(mean, σ²) on each element of W and b.

    `mean` and `log_sigma` have shape [in_features + 1, out_features]: W, with b as the last row. Each call
    draws new weights, in `train()` and `eval()` alike, unless `use_weights` has fixed them.

    Args:
        prior: the layer's prior; N(0, 1/in_features) by default.
        initial_sigma: the posterior's starting σ, in units of 1/√in_features.
    """

    prior_mean: Tensor
    prior_log_scale: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        prior: GaussianPrior | None = None,
        initial_sigma: float = 0.03,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.initial_sigma = in_features, out_features, initial_sigma
        self.mean = nn.Parameter(torch.empty(in_features + 1, out_features))
        self.log_sigma = nn.Parameter(torch.empty(in_features + 1, out_features))
        self.fixed = _FixedWeights()
        self.set_prior(prior or GaussianPrior())
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.in_features**-0.5
        nn.init.uniform_(self.mean, -bound, bound)
        nn.init.constant_(self.log_sigma, math.log(self.initial_sigma * bound))

    def set_prior(self, prior: GaussianPrior) -> None:
        """Replace the prior. Call it before making an optimiser, since a learned prior adds parameters."""
        self.prior = prior
        mean = 0.0 if isinstance(prior.mean, str) else prior.mean
        scale = self.in_features**-0.5 if isinstance(prior.scale, str) else prior.scale
        for name, start, setting in (
            ("prior_mean", mean, prior.mean),
            ("prior_log_scale", math.log(scale), prior.scale),
        ):
            if hasattr(self, name):
                delattr(self, name)
            value = self.mean.new_tensor(start)
            if setting == "learned":
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)

    def weights(self) -> Tensor:
        """The fixed weights, or else a new draw, with shape [draws, inputs + 1, outputs]."""
        if self.fixed.value is not None:
            return self.fixed.value
        return (self.mean + self.log_sigma.exp() * torch.randn_like(self.mean)).unsqueeze(0)

    def forward(self, x: Tensor) -> Tensor:
        """[..., in_features] → [..., out_features]"""
        weights = self.weights()
        return apply_weights(x, weights[:, :-1], weights[:, -1:])

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, prior={self.prior}"


class _FixedWeights:
    """A plain holder, since setting a tensor on a Module is slow enough to show in a training step."""

    value: Tensor | None = None


def apply_weights(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ matrix + bias for S draws at once: the first axis of x is S equal parts, one for each draw."""
    parts = x.reshape(len(matrix), -1, x.shape[-1])
    y = torch.bmm(parts, matrix) if bias is None else torch.baddbmm(bias, parts, matrix)
    return y.view(*x.shape[:-1], matrix.shape[-1])
