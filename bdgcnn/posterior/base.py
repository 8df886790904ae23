"""What every posterior method provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bdgcnn.config.schema import Posterior as Settings
from bdgcnn.posterior.problem import Problem


@dataclass(frozen=True)
class Fitting:
    """The tensors that an optimiser moves, and the step that gives them gradients.

    `step` returns the weights [draws, ·] for one batch, and the prior's penalty in nats, summed over weights.
    """

    step: Callable[[torch.Generator], tuple[Tensor, Tensor]]
    mean: Tensor
    log_sigmas: list[Tensor] = field(default_factory=list)
    prior_parameters: list[Tensor] = field(default_factory=list)

    @property
    def gradients(self) -> list[Tensor]:
        moved = (self.mean, *self.log_sigmas, *self.prior_parameters)
        return [tensor.grad for tensor in moved if tensor.grad is not None]


class Posterior(nn.Module, ABC):
    """A distribution over the weights of `network`, which is any module made of Bayesian layers.

    Weights are vectors as `bdgcnn.nn.use_weights` takes them. `state_dict` holds all that a draw needs.
    """

    #: What `penalty` is called in the log and the history.
    penalty_name: str

    def __init__(self, network: nn.Module, settings: Settings) -> None:
        super().__init__()
        self.network, self.settings = network, settings

    def check_can_train(self) -> None:
        """Raise InputError now, if `finish` would lack something after the epochs."""

    @abstractmethod
    def start_fitting(self) -> Fitting:
        """Call it once the posterior is on its device."""

    def finish(self, problem: Problem, seed: int) -> dict[str, Any]:
        """Whatever the method does after the epochs. Returns its diagnostics."""
        return {}

    @abstractmethod
    def draw(self, seed: int, index: int) -> Tensor:
        """One network: a function of the seed and the index alone."""

    @torch.no_grad()
    def draws(self, seed: int, count: int) -> Tensor:
        return torch.stack([self.draw(seed, index) for index in range(count)])
