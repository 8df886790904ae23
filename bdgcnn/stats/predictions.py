"""Class probabilities under each posterior draw, and what follows from them for each event."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


def entropy(probabilities: np.ndarray) -> np.ndarray:
    """In nats, over the last axis."""
    logs = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
    return 0 - (probabilities * logs).sum(axis=-1, dtype=np.float64)


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def mean_over_draws(draws: np.ndarray) -> np.ndarray:
    return draws.mean(axis=0, dtype=np.float64).astype(np.float32)


@dataclass(frozen=True)
class Predictions:
    """`draws[draw, event, channel]`, in float32. Draw s is the same network for every event."""

    draws: np.ndarray

    def first(self, draws: int) -> "Predictions":
        return self if draws >= len(self.draws) else Predictions(self.draws[:draws])

    def reweighted(self, factors: np.ndarray | None) -> "Predictions":
        """Bayes' rule in each draw, for priors that are `factors` times those assumed so far."""
        if factors is None:
            return self
        # The floor keeps a row defined when the only channel that it allows is ruled out.
        odds = np.maximum(self.draws, np.finfo(np.float32).tiny) * factors.astype(np.float64)
        return Predictions((odds / odds.sum(axis=-1, keepdims=True)).astype(np.float32))

    @cached_property
    def mean(self) -> np.ndarray:
        return mean_over_draws(self.draws)

    @property
    def std(self) -> np.ndarray:
        return self.draws.std(axis=0, dtype=np.float64).astype(np.float32)

    @cached_property
    def entropy(self) -> np.ndarray:
        """The total uncertainty."""
        return entropy(self.mean).astype(np.float32)

    @cached_property
    def mutual_information(self) -> np.ndarray:
        """The epistemic part of the uncertainty: the total less the draws' mean entropy."""
        return np.maximum(entropy(self.mean) - entropy(self.draws).mean(axis=0), 0).astype(np.float32)


def probabilities(logits: np.ndarray, temperature: float) -> Predictions:
    return Predictions(softmax(logits / temperature).astype(np.float32))


def spread_ratio(values: np.ndarray) -> float:
    """For `values[training, draw, ...]`: the RMS spread over draws, over that of the trainings' means."""
    return float(np.sqrt(values.var(axis=1).mean() / values.mean(axis=1).var(axis=0, ddof=1).mean()))
