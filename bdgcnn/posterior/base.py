"""What every posterior method provides, and what it is given. A method knows nothing of taus or clouds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from bdgcnn.config.schema import PosteriorSection
from bdgcnn.nn.weights import bayesian_layers, layout_of


class Batch(NamedTuple):
    """The events of one step.

    Attributes:
        inputs: whatever `Problem.outputs` takes.
        targets: [events, ·], what the network should predict.
        event_weights: [events], with a mean of 1 over the training set.
    """

    inputs: Any
    targets: Tensor
    event_weights: Tensor


class Problem(Protocol):
    """The training set and the likelihood, as a posterior method sees them.

    Attributes:
        events: how many there are in an epoch.
        effective_events: (Σw)²/Σw² of the event weights: how many unweighted events hold as much information.
            The prior is weighed against this.
    """

    events: int
    effective_events: float

    def epoch(self, index: int, augmented: bool = True) -> Iterator[Batch]:
        """Every event once, in an order that depends on `index`; if `augmented`, randomly changed."""

    def resumable(self, epochs: range, tensors: list[Tensor]) -> Iterator[tuple[int, Batch]]:
        """The batches of those `epochs`, each with the number of events before it.

        The job may be saved between any two, with the posterior and `tensors`, which the steps change in
        place. When it goes on, `tensors` are restored and the batches that were done are skipped.
        """

    def outputs(self, inputs: Any, weights: Tensor) -> Tensor:
        """The outputs [draws, events, ·] for a batch's `inputs`, under the networks `weights[draws, ·]`."""

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each event's negative log-likelihood, −ln(mean over the draws of p(target)), as [events].

        `outputs` is [draws, events, ·], and `targets` is as in a `Batch`.
        """

    def simulate(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """Targets drawn with `generator` from what the first network's `outputs` predict."""

    def total(self, nll: Tensor, event_weights: Tensor) -> Tensor:
        """The sum of `nll[events]`, weighted by `event_weights[events]`."""


@dataclass(frozen=True)
class Fitting:
    """The tensors that an optimiser moves, and the step that gives them gradients.

    Attributes:
        step: given a random generator, it returns the weights [draws, ·] for one batch, and the prior's
            penalty in nats, summed over weights.
        mean: [weights], the posterior's centre.
        log_sigmas: ln σ of each weight, if the method trains it.
        prior_parameters: the means and log scales of the priors that are learned.
    """

    step: Callable[[torch.Generator], tuple[Tensor, Tensor]]
    mean: Tensor
    log_sigmas: list[Tensor] = field(default_factory=list)
    prior_parameters: list[Tensor] = field(default_factory=list)

    @property
    def gradients(self) -> list[Tensor]:
        """The gradient of each of those tensors that has one."""
        moved = (self.mean, *self.log_sigmas, *self.prior_parameters)
        return [tensor.grad for tensor in moved if tensor.grad is not None]


class Posterior(nn.Module, ABC):
    """A distribution over a network's weights.

    Weights are vectors as `bdgcnn.nn.use_weights` takes them. `state_dict` holds all that a draw needs.

    Args:
        network: any module made of Bayesian layers.
        spec: the config's section `posterior`.
    """

    #: What `penalty` is called in the log and the history.
    penalty_name: str
    #: Whether the epochs weigh the events by a bootstrap, whatever `posterior.bootstrap` says.
    trains_on_a_bootstrap = False

    def __init__(self, network: nn.Module, spec: PosteriorSection) -> None:
        super().__init__()
        self.network = network
        self.spec = spec
        self.layout = layout_of(bayesian_layers(network))

    def check_can_train(self) -> None:
        """Raise InputError now, if `finish` would lack something after the epochs."""

    @abstractmethod
    def start_fitting(self) -> Fitting:
        """Set up what the optimiser needs for the epochs. Call it once the posterior is on its device."""

    def finish(self, problem: Problem, seed: int) -> dict[str, Any]:
        """Do what the method does after the epochs, on `problem` and with `seed`. Returns diagnostics."""
        return {}

    @abstractmethod
    def draw(self, seed: int, index: int) -> Tensor:
        """One network's weights, [weights]: a function of the `seed` and the draw's `index` alone."""

    @torch.no_grad()
    def draws(self, seed: int, count: int) -> Tensor:
        """The first `count` networks for that `seed`, as [count, weights] without gradients."""
        return torch.stack([self.draw(seed, index) for index in range(count)])
