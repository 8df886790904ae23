"""A point estimate: the most probable weights under the same priors."""

import torch
from torch import Tensor

from bdgcnn.nn.weights import mean_weights, prior_vectors
from bdgcnn.posterior.base import Posterior


class Point(Posterior):
    penalty_name = "prior_penalty"

    def training_step(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        weights = mean_weights(self.network)
        # A learned prior stays where it started: around a single point, its scale would collapse to zero.
        with torch.no_grad():
            prior_mean, prior_log_scale = prior_vectors(self.network)
        return weights.unsqueeze(0), 0.5 * ((weights - prior_mean) / prior_log_scale.exp()).square().sum()

    def draw(self, seed: int, index: int) -> Tensor:
        return mean_weights(self.network)
