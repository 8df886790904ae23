"""What every posterior method provides."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from bdgcnn.config.schema import Posterior as Settings


class Posterior(nn.Module, ABC):
    """A distribution over the weights of `network`, which is any module made of Bayesian layers.

    Weights are vectors as `bdgcnn.nn.use_weights` takes them. `state_dict` holds all that a draw needs.
    """

    #: What `penalty` is called in the log and the history.
    penalty_name: str

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.network, self.settings = network, settings

    @abstractmethod
    def training_step(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Weights [1, ·] for one step, and the prior's penalty in nats, summed over all weights."""

    @abstractmethod
    def draw(self, seed: int, index: int) -> Tensor:
        """One network: a function of the seed and the index alone."""

    @torch.no_grad()
    def draws(self, seed: int, count: int) -> Tensor:
        return torch.stack([self.draw(seed, index) for index in range(count)])
