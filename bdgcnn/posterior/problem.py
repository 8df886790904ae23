"""The training data as a posterior method sees it, so that a method knows nothing of taus or clouds."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Batch(NamedTuple):
    """`weights` are event weights with a mean of 1 over the training set."""

    inputs: Any
    targets: Tensor
    weights: Tensor


class Problem(Protocol):
    events: int
    #: (Σw)²/Σw²: how many unweighted events hold as much information. The prior is weighed against this.
    effective_events: float

    def epoch(self, index: int, augmented: bool = True) -> Iterator[Batch]:
        """Every event once, in an order that depends on `index`."""

    def resumable(self, epochs: range, tensors: list[Tensor]) -> Iterator[tuple[int, Batch]]:
        """The batches of those epochs, each with the number of events before it.

        The job may be saved between any two, with the posterior and `tensors`, which the steps change in
        place. When it goes on, `tensors` are restored and the batches that were done are skipped.
        """

    def outputs(self, inputs: Any, weights: Tensor) -> Tensor:
        """[draws, events, ·] under the networks `weights[draws, ·]`."""

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """[events]: minus the log of the likelihood averaged over the draws."""

    def simulate(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        """Targets drawn from what the first network predicts."""

    def total(self, nll: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum."""
