"""Results in bins of the observers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bdgcnn.plots.style import BLUE, MARKERS, ORANGE, RED, as_text, colour, panels
from bdgcnn.stats.performance import ObserverBin, Performance
from bdgcnn.stats.weighted import Estimate


def binned_results(result: Performance, titles: list[str], observers: Sequence[str]) -> Figure:
    figure, all_axes = panels(3 * len(observers), 3, (4.6, 3.9))
    for row, (name, bins) in enumerate(zip(observers, result.observers, strict=True)):
        overall, by_channel, size = all_axes[3 * row : 3 * row + 3]
        overall.axhline(1 - result.alpha, color=RED, ls="--", lw=1)
        _draw(overall, bins, [part.accuracy for part in bins], color=BLUE, label="accuracy")
        _draw(overall, bins, [part.coverage for part in bins], color=ORANGE, marker="s", label="coverage")
        overall.margins(y=0.2)
        overall.legend(ncols=2, loc="lower right")
        for channel in range(len(titles)):
            style = {"color": colour(channel), "marker": MARKERS[channel % len(MARKERS)]}
            # Side by side within the bin, so that error bars do not hide each other.
            place = 0.2 + 0.6 * channel / (len(titles) - 1)
            _draw(by_channel, bins, [part.efficiencies[channel] for part in bins], place, **style)
        _draw(size, bins, [part.set_size for part in bins], color=BLUE)
        for axes, label in (
            (overall, "Share of events"),
            (by_channel, "Efficiency"),
            (size, "Mean set size"),
        ):
            axes.set(xlabel=as_text(name), ylabel=label)
    figure.legend(all_axes[1].containers, map(as_text, titles), loc="outside lower center", ncols=8)
    return figure


def _draw(
    axes: Axes, bins: list[ObserverBin], estimates: list[Estimate], place: float | None = None, **style: Any
) -> None:
    low, high = np.reshape([(part.low, part.high) for part in bins], (-1, 2)).T
    values, errors = np.reshape(estimates, (-1, 2)).T
    look = {"marker": "o", "elinewidth": 1, "ls": "none"} | style
    if place is None:
        axes.errorbar((low + high) / 2, values, errors, (high - low) / 2, **look)
    else:
        axes.errorbar(low + place * (high - low), values, errors, **look | {"ls": "-", "lw": 0.8, "ms": 4})
