"""What networks drawn from the prior predict."""

import numpy as np
from matplotlib.figure import Figure

from bdgcnn.plots.style import BLUE, RED, channel_axis, panels
from bdgcnn.stats.predictions import softmax


def prior_predictions(logits: np.ndarray, titles: list[str]) -> Figure:
    """`logits[draw, event, channel]`"""
    figure, (spread, largest, shares) = panels(3, 3, (max(4.6, 0.3 * len(titles)), 3.9))
    probabilities, even = softmax(logits), 1 / len(titles)
    spread.hist(logits.ravel(), 60, density=True, color=BLUE)
    spread.set(xlabel="Logit", ylabel="Density", title=f"Variance {logits.var(dtype=float):.3g}")
    largest.hist(probabilities.max(axis=2).ravel(), 50, range=(0, 1), density=True, color=BLUE)
    largest.axvline(even, color=RED, ls="--", lw=1.2, label="no preference")
    largest.set(xlabel="Largest probability", ylabel="Density", xlim=(0, 1), title="How sure one network is")
    largest.legend(loc="upper right")
    shares.boxplot(
        probabilities.mean(axis=1), positions=range(len(titles)), whis=(2.5, 97.5), showfliers=False
    )
    shares.axhline(even, color=RED, ls="--", lw=1.2)
    channel_axis(shares, titles)
    shares.set(ylabel="Share of the events", title="Yields over networks (50%, 95%)")
    return figure
