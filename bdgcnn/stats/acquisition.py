"""Choosing informative events that do not repeat each other, and finding where they lie."""

import heapq
from dataclasses import dataclass

import numpy as np

from bdgcnn.stats.performance import bin_starts
from bdgcnn.stats.weighted import Estimate, weighted_mean


def choose(
    information: np.ndarray, embeddings: np.ndarray, count: int, length: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions in the order chosen, and each one's gain when it was.

    A gain is the event's information times 1 − exp(−d²/length²), for the nearest event chosen before it.
    Gains only fall, so just the leader's is brought up to date.
    """
    queue = [(-gain, index, 0) for index, gain in enumerate(information.tolist())]
    heapq.heapify(queue)
    chosen, gains = list[int](), list[float]()
    places = np.empty((min(count, len(queue)), embeddings.shape[1]), embeddings.dtype)
    while len(chosen) < len(places):
        loss, index, seen = heapq.heappop(queue)
        if seen == len(chosen):
            places[seen] = embeddings[index]
            chosen.append(index)
            gains.append(-loss)
        else:
            nearest = np.square(places[seen : len(chosen)] - embeddings[index]).sum(axis=1).min()
            gain = float(information[index] * -np.expm1(-nearest / length**2))
            heapq.heappush(queue, (max(loss, -gain), index, len(chosen)))
    return np.array(chosen, int), np.array(gains)


@dataclass(frozen=True)
class Region:
    """A range of an observer: its events, their mean information gain, and how many of them were chosen."""

    low: float
    high: float
    events: int
    information: Estimate
    chosen: int


def regions(
    values: np.ndarray, information: np.ndarray, chosen: np.ndarray, discrete: bool = False
) -> list[Region]:
    lows, found = np.unique(values) if discrete else bin_starts(values), []
    for low, above in zip(lows, [*lows[1:], np.inf], strict=False):
        inside = (values >= low) & (values < above)
        mean = weighted_mean(information[inside], np.ones(inside.sum()))
        found.append(
            Region(
                float(low), float(values[inside].max()), int(inside.sum()), mean, int(inside[chosen].sum())
            )
        )
    return found
