"""All the weights of a model as one vector: drawing it, fixing it, and its KL divergence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from bdgcnn.nn.architecture import WeightLayout
from bdgcnn.nn.linear import BayesianLinear
from bdgcnn.nn.prior import gaussian_kl


def bayesian_layers(model: nn.Module) -> list[BayesianLinear]:
    """The Bayesian layers within `model`, in the order that their weights have in the vector."""
    return [module for module in model.modules() if isinstance(module, BayesianLinear)]


def layout_of(layers: Sequence[BayesianLinear]) -> WeightLayout:
    """Where each of `layers` lies in their weight vector."""
    return WeightLayout([(layer.in_features, layer.out_features) for layer in layers])


def join(parameters: Sequence[Tensor]) -> Tensor:
    """Join `parameters` into one trainable vector, of which they become views.

    An optimiser's step then costs a few operations in all, and not a few for each layer.
    """
    vector = torch.cat([parameter.detach().view(-1) for parameter in parameters])
    for parameter, part in zip(parameters, vector.split([p.numel() for p in parameters]), strict=True):
        parameter.data = part.view_as(parameter)
    return vector.detach().requires_grad_()


def mean_weights(model: nn.Module) -> Tensor:
    """The posterior mean of every weight and bias of `model`, as one vector [weights]."""
    return torch.cat([layer.mean.view(-1) for layer in bayesian_layers(model)])


def log_sigmas(model: nn.Module) -> Tensor:
    """The posterior's ln σ for every weight and bias of `model`, as one vector [weights]."""
    return torch.cat([layer.log_sigma.view(-1) for layer in bayesian_layers(model)])


def prior_vectors(model: nn.Module) -> tuple[Tensor, Tensor]:
    """The prior's mean and log scale for every weight and bias of `model`, each [weights]."""
    layers = bayesian_layers(model)
    return (
        torch.cat([layer.prior_mean.expand_as(layer.mean).flatten() for layer in layers]),
        torch.cat([layer.prior_log_scale.expand(layer.mean.numel()) for layer in layers]),
    )


def kl_divergence(model: nn.Module) -> Tensor:
    """KL(posterior ‖ prior) in nats, summed over every weight and bias of `model`."""
    return gaussian_kl(mean_weights(model), log_sigmas(model), *prior_vectors(model))


def standard_noise(seed: int, index: int, size: int) -> Tensor:
    """`size` float64 numbers from N(0, 1), which depend only on the `seed` and the draw's `index`."""
    # RandomState is the one generator whose stream NumPy promises never to change.
    return torch.from_numpy(np.random.RandomState([seed, index]).standard_normal(size))


def draw_weights(model: nn.Module, seed: int, index: int) -> Tensor:
    """Draw one network from the posterior, as the vector mean + σ ε of shape [weights].

    The same seed and index give the same network on every device and in every job.

    Args:
        model: any module made of Bayesian layers.
        seed: chooses a sequence of draws.
        index: the draw's position in that sequence.
    """
    mean = mean_weights(model)
    return mean + log_sigmas(model).exp() * standard_noise(seed, index, len(mean)).to(mean)


@contextmanager
def use_weights(model: nn.Module, weights: Tensor) -> Iterator[None]:
    """Make a model one fixed network, or several, inside a `with` block.

    Args:
        model: any module made of Bayesian layers.
        weights: [weights], as from `draw_weights`, or [draws, weights]. With several draws, an input's first
            axis must be made of equal parts, one for each. Gradients flow back through them.
    """
    layers = bayesian_layers(model)
    before = [layer.fixed.value for layer in layers]
    for layer, matrices in zip(layers, layout_of(layers).split(torch.atleast_2d(weights)), strict=True):
        layer.fixed.value = matrices
    try:
        yield
    finally:
        for layer, value in zip(layers, before, strict=True):
            layer.fixed.value = value
