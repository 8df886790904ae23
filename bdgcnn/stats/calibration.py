"""Whether probabilities mean what they say, and the temperature that makes them do so."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar

from bdgcnn.stats.predictions import softmax
from bdgcnn.stats.weighted import effective_count, efficiency, weighted_mean

BINS = 15
# A negative weight rewards a wrong answer without end, so when fitting, such an event's NLL stops here.
NEGATIVE_WEIGHT_NLL_CAP = 7.0
# A prior on log T, which matters only when there are few validation events.
LOG_TEMPERATURE_SPREAD = 0.7


@dataclass(frozen=True)
class Reliability:
    """For each filled bin: the mean stated probability, and the observed frequency with its error."""

    stated: np.ndarray
    observed: np.ndarray
    error: np.ndarray
    ece: float


def reliability(probability: np.ndarray, happened: np.ndarray, weights: np.ndarray) -> Reliability:
    """In 15 equal bins. The ECE is the weighted mean of |observed − stated|."""
    bins = np.minimum((probability * BINS).astype(np.int8), BINS - 1)
    gaps = np.bincount(bins, (happened - probability) * weights, BINS)
    points = [
        (
            weighted_mean(probability[inside], weights[inside]).value,
            *efficiency(happened[inside], weights[inside]),
        )
        for inside in (bins == index for index in range(BINS))
        if weights[inside].sum() > 0
    ]
    stated, observed, error = np.reshape(points, (-1, 3)).T
    return Reliability(stated, observed, error, float(np.abs(gaps).sum() / weights.sum()))


def negative_log(probability: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probability, np.finfo(np.float32).tiny), dtype=np.float64)


def tempered_nll(logits: np.ndarray, channels: np.ndarray, weights: np.ndarray, temperature: float) -> float:
    """The NLL of the mean over draws of softmax(logits[draw, event] / temperature)."""
    nll = negative_log(softmax(logits / temperature).mean(axis=0)[np.arange(len(channels)), channels])
    return weighted_mean(np.where(weights < 0, np.minimum(nll, NEGATIVE_WEIGHT_NLL_CAP), nll), weights).value


def fit_temperature(logits: np.ndarray, channels: np.ndarray, weights: np.ndarray) -> float:
    count = effective_count(weights)

    def cost(log_temperature: float) -> float:
        nll = tempered_nll(logits, channels, weights, float(np.exp(log_temperature)))
        return nll + 0.5 * (log_temperature / LOG_TEMPERATURE_SPREAD) ** 2 / count

    return float(np.exp(minimize_scalar(cost, bounds=(-3, 3), method="bounded", options={"xatol": 1e-3}).x))
