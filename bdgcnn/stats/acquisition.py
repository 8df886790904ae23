"""Choosing informative events that do not repeat each other, and finding where they lie."""

import heapq
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bdgcnn.stats.weighted import Estimate, bin_starts, weighted_mean


def choose(
    information: np.ndarray, embeddings: np.ndarray, count: int, length: float
) -> tuple[np.ndarray, np.ndarray]:
    """Pick events one by one, each time the one with the most to add to those already picked.

    An event's gain is its information times 1 − exp(−d²/length²), where d is its distance to the nearest
    event chosen before it. Gains only fall, so just the leader's is brought up to date.

    Args:
        information: [events], what each would teach on its own.
        embeddings: [events, dimensions], in which distances are measured.
        count: how many to pick, if there are that many.
        length: the distance within which two events teach much the same.

    Returns:
        The positions in the order chosen, and each one's gain when it was.
    """
    # Each item: minus the gain, the event, and how many had been chosen when that gain was worked out.
    queue = [(-gain, index, 0) for index, gain in enumerate(information.tolist())]
    heapq.heapify(queue)
    chosen: list[int] = []
    gains: list[float] = []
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
    """A range of an observer, and how informative its events are.

    Attributes:
        low, high: the least and the greatest value in it.
        events, chosen: how many events it has, and how many of those were chosen.
        information: their mean information gain.
    """

    low: float
    high: float
    events: int
    information: Estimate
    chosen: int


def regions(
    values: np.ndarray, information: np.ndarray, chosen: np.ndarray, discrete: bool = False
) -> list[Region]:
    """Bin events in an observer, to show where the informative ones lie.

    Args:
        values, information: [events], the observer and the information gain.
        chosen: the positions of the chosen events.
        discrete: give every distinct value a region, however many there are.
    """
    lows = np.unique(values) if discrete else bin_starts(values)
    found = []
    for low, above in pairwise([*lows, np.inf]):
        inside = (values >= low) & (values < above)
        count = int(inside.sum())
        mean = weighted_mean(information[inside], np.ones(count))
        found.append(Region(float(low), float(values[inside].max()), count, mean, int(inside[chosen].sum())))
    return found
