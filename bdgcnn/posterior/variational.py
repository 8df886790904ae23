"""Mean-field variational inference: an independent Gaussian for each weight."""

import torch
from torch import Tensor

from bdgcnn.nn.prior import gaussian_kl
from bdgcnn.nn.weights import draw_weights, log_sigmas, mean_weights, prior_vectors
from bdgcnn.posterior.base import Posterior


class Variational(Posterior):
    penalty_name = "kl"

    def training_step(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        mean, log_sigma = mean_weights(self.network), log_sigmas(self.network)
        noise = torch.randn(1, len(mean), generator=generator, device=mean.device)
        kl = gaussian_kl(mean, log_sigma, *prior_vectors(self.network))
        return torch.addcmul(mean, log_sigma.exp(), noise), kl

    def draw(self, seed: int, index: int) -> Tensor:
        return draw_weights(self.network, seed, index)
