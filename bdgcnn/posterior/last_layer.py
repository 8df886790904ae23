"""What the methods share that sample the last layer, over a point estimate of the others."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bdgcnn.config.schema import PosteriorSection
from bdgcnn.nn.weights import bayesian_layers, mean_weights
from bdgcnn.posterior.base import Problem
from bdgcnn.posterior.point import Point


class LastLayerInputs(NamedTuple):
    """Training events as the last layer sees them, on the CPU.

    Attributes:
        features: [events, inputs + 1], in float64. The last column is 1, for the bias.
        targets, event_weights: as in a `Batch`.
    """

    features: Tensor
    targets: Tensor
    event_weights: Tensor


class LastLayerSamples(Point):
    """A point estimate with `stored` samples of its last layer. `network` and `spec` are as for `Posterior`.

    Attributes:
        offsets: [stored, last layer's weights]: the samples, less the point estimate.
    """

    offsets: Tensor

    def __init__(self, network: nn.Module, spec: PosteriorSection, stored: int) -> None:
        super().__init__(network, spec)
        self.register_buffer("offsets", torch.zeros(stored, self.layout.sizes[-1]))

    def last_layer_inputs(self, problem: Problem, most: int) -> LastLayerInputs:
        """Run the layers below the last once, on the events of `problem`, until `most` have been seen."""
        last = bayesian_layers(self.network)[-1]
        weights = mean_weights(self.network).unsqueeze(0)
        seen: list[Tensor] = []
        targets, event_weights = [], []
        hook = last.register_forward_pre_hook(lambda _, x: seen.append(x[0].reshape(-1, last.in_features)))
        with torch.no_grad(), hook:
            for batch in problem.epoch(0, augmented=False):
                problem.outputs(batch.inputs, weights)
                targets.append(batch.targets)
                event_weights.append(batch.event_weights)
                most -= len(batch.targets)
                if most <= 0:
                    break
        features = nn.functional.pad(torch.cat(seen).cpu().double(), (0, 1), value=1)
        return LastLayerInputs(features, torch.cat(targets).cpu(), torch.cat(event_weights).cpu())

    def draw(self, seed: int, index: int) -> Tensor:
        """The network with stored sample number `index`, in an order that `seed` shuffles.

        Past the last sample, the order starts again.
        """
        stored, size = self.offsets.shape
        offset = self.offsets[np.random.RandomState(seed).permutation(stored)[index % stored]]
        weights = mean_weights(self.network)
        return torch.cat([weights[:-size], weights[-size:] + offset])
