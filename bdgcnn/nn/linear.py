"""The Bayesian linear layer, which holds every weight of the other layers."""

import math
import threading

import torch
from torch import Tensor, nn

from bdgcnn.nn.prior import GaussianPrior


class BayesianLinear(nn.Module):
    """y = x W + b, with an independent Gaussian posterior N(mean, σ²) on each element of W and b.

    `mean` and `log_sigma` have shape [in_features + 1, out_features]: W, with b as the last row. Each call
    draws new weights as mean + σ ε with ε ~ N(0, 1), so that gradients reach both (Blundell et al. 2015,
    arXiv:1505.05424). It does so in `train()` and `eval()` alike, unless `use_weights` has fixed them.

    Args:
        in_features: the length of the last axis of x.
        out_features: the length of the last axis of y.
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
        self.in_features = in_features
        self.out_features = out_features
        self.initial_sigma = initial_sigma
        self.mean = nn.Parameter(torch.empty(in_features + 1, out_features))
        self.log_sigma = nn.Parameter(torch.empty(in_features + 1, out_features))
        self.fixed = _FixedWeights()
        self.set_prior(prior or GaussianPrior())
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start the posterior afresh: means uniform within ±1/√in_features, and σ at its starting value."""
        bound = self.in_features**-0.5
        nn.init.uniform_(self.mean, -bound, bound)
        nn.init.constant_(self.log_sigma, math.log(self.initial_sigma * bound))

    def set_prior(self, prior: GaussianPrior) -> None:
        """Replace the layer's prior with `prior`.

        Call it before making an optimiser, since a learned prior adds parameters.
        """
        self.prior = prior
        mean = 0.0 if isinstance(prior.mean, str) else prior.mean
        scale = self.in_features**-0.5 if isinstance(prior.scale, str) else prior.scale
        self._register("prior_mean", mean, is_learned=prior.mean == "learned")
        self._register("prior_log_scale", math.log(scale), is_learned=prior.scale == "learned")

    def centre_prior(self, means: Tensor) -> None:
        """Give each weight its own prior mean, from `means[in_features + 1, out_features]`."""
        del self.prior_mean
        self.register_buffer("prior_mean", means.detach().to(self.mean, copy=True))

    def _register(self, name: str, start: float, is_learned: bool) -> None:
        if hasattr(self, name):
            delattr(self, name)
        if is_learned:
            self.register_parameter(name, nn.Parameter(self.mean.new_tensor(start)))
        else:
            self.register_buffer(name, self.mean.new_tensor(start))

    def weights(self) -> Tensor:
        """The fixed weights, or else a new draw, with shape [draws, inputs + 1, outputs]."""
        if self.fixed.value is not None:
            return self.fixed.value
        return (self.mean + self.log_sigma.exp() * torch.randn_like(self.mean)).unsqueeze(0)

    def forward(self, x: Tensor) -> Tensor:
        """Map `x[..., in_features]` to [..., out_features], under the fixed weights or a new draw."""
        weights = self.weights()
        return apply_weights(x, weights[:, :-1], weights[:, -1:])

    def extra_repr(self) -> str:
        """The sizes and the prior, for printing the module."""
        return f"{self.in_features}, {self.out_features}, prior={self.prior}"


class _FixedWeights(threading.local):
    """A plain holder, since setting a tensor on a Module is slow enough to show in a training step.

    Each thread has its own value, so that several can score with one model at once.
    """

    value: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()


def apply_weights(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ matrix + bias for several draws at once. Returns [..., outputs].

    Args:
        x: [..., inputs]. Its first axis is made of equal parts, one for each draw.
        matrix: [draws, inputs, outputs]
        bias: [draws, 1, outputs], if there is one.
    """
    parts = x.reshape(len(matrix), -1, x.shape[-1])
    y = torch.bmm(parts, matrix) if bias is None else torch.baddbmm(bias, parts, matrix)
    return y.view(*x.shape[:-1], matrix.shape[-1])
