"""Figures of events: the most uncertain ones, and the results in bins of the observers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bdgcnn.config import Config
from bdgcnn.data.names import looks_like_energy
from bdgcnn.expressions import needs
from bdgcnn.reporting.plots.style import BLUE, ORANGE, RED, as_text, draw_bins, panels
from bdgcnn.stats.performance import ObserverBin, Performance

# An efficiency from a handful of events is left blank.
LARGEST_ERROR_SHOWN = 0.15


def binned_results(result: Performance, titles: list[str], observers: Sequence[str]) -> Figure:
    """`result` in bins of each of the `observers`, with one row of panels for each.

    A row has accuracy and coverage, set size if there are sets, and the efficiencies of the channels
    `titles`.
    """
    columns = 3 if result.has_sets else 2
    figure, all_axes = panels(columns * len(observers), columns, (4.9, 3.9))
    for row, (name, bins) in enumerate(zip(observers, result.observers, strict=True)):
        in_row = all_axes[columns * row : columns * (row + 1)]
        overall = in_row[0]
        by_channel = in_row[-1]
        draw_bins(overall, bins, [part.accuracy for part in bins], color=BLUE, label="accuracy")
        if result.has_sets:
            overall.axhline(1 - result.alpha, color=RED, ls="--", lw=1)
            draw_bins(
                overall, bins, [part.coverage for part in bins], color=ORANGE, marker="s", label="coverage"
            )
            size = in_row[1]
            draw_bins(size, bins, [part.set_size for part in bins], color=BLUE)
            size.set(xlabel=as_text(name), ylabel="Mean set size")
        overall.margins(y=0.2)
        overall.legend(ncols=2, loc="lower right")
        overall.set(xlabel=as_text(name), ylabel="Share of events")
        _efficiency_table(by_channel, bins, titles)
        by_channel.set(xlabel=f"{as_text(name, 24)}, start of bin", title="Efficiency (%)")
    return figure


def _efficiency_table(axes: Axes, bins: list[ObserverBin], titles: list[str]) -> None:
    if not bins:
        return
    values, errors = np.array([part.efficiencies for part in bins]).T
    shown = np.where(errors <= LARGEST_ERROR_SHOWN, values, np.nan)
    axes.imshow(shown, cmap="Blues", vmin=min(0.5, np.nanmin(shown, initial=1)), vmax=1.3, aspect="auto")
    for (channel, column), share in np.ndenumerate(shown):
        if np.isfinite(share):
            axes.text(column, channel, f"{100 * share:.0f}", ha="center", va="center", size=9)
    axes.set_xticks(np.arange(len(bins)) - 0.5, [f"{part.low:.3g}" for part in bins], rotation=45)
    axes.set_yticks(range(len(titles)), [as_text(title, 16) for title in titles])
    axes.tick_params(length=0, labelsize=10)


def display_columns(config: Config) -> list[int]:
    """The two columns of `config` that place a point in a display, and then that of any energy.

    The energy is `pairs.energy`; or a feature made of the branches of `sort_by`; or one of an energy-like
    name.
    """
    points = config.points
    if points.pairs.energy:
        return [0, 1, points.feature_columns.stop]

    def branches(text: str) -> set[str]:
        return {name for name, _ in needs([text], points.define)[1]}

    features = list(enumerate(map(branches, points.features), points.feature_columns.start))
    found = [at for at, own in features if own and own == branches(points.sort_by or "0")]
    found += [at for at, own in features if own and all(map(looks_like_energy, own))]
    return [0, 1, *found[:1]]


@dataclass(frozen=True)
class Display:
    """One cloud, and what the network made of it.

    Attributes:
        where, channel: its file and entry in words, and its true channel.
        position, energy: [points, 2] and [points], where to draw each point and how large; None for alike.
        mean, std: [channels], its probabilities and their spread over the draws.
        entropy: of the mean probabilities, in nats.
    """

    where: str
    channel: int
    position: np.ndarray
    energy: np.ndarray | None
    mean: np.ndarray
    std: np.ndarray
    entropy: float

    @property
    def sizes(self) -> np.ndarray:
        """[points]: the areas of the dots. They follow the energy's rank, since it may be a logarithm."""
        if self.energy is None:
            return np.full(len(self.position), 30.0)
        return 8 + 100 * ((1 + np.argsort(np.argsort(self.energy))) / len(self.energy)) ** 3


def draw_display(
    axes: Axes,
    display: Display,
    shade: np.ndarray,
    order: np.ndarray,
    titles: list[str],
    labels: Sequence[str],
    **style: Any,
) -> PathCollection:
    """Draw one `display` on `axes`: its points in that `order`, coloured by `shade` in matplotlib's `style`.

    `titles` and `labels` are as for `event_displays`.
    """
    x, y = display.position[order].T
    dots = axes.scatter(x, y, display.sizes[order], shade[order], **style)
    guesses = [
        f"P({as_text(titles[channel], 14)}) = {display.mean[channel]:.2f} ± {display.std[channel]:.2f}"
        for channel in np.argsort(-display.mean)[:2]
    ]
    truth = f"true: {as_text(titles[display.channel], 20)}"
    axes.set_title("\n".join([as_text(display.where, 38), truth, *guesses]), size=10, loc="left")
    axes.set(xlabel=as_text(labels[0], 25), ylabel=as_text(labels[1], 25))
    axes.tick_params(labelsize=10)
    axes.yaxis.label.set(y=0.5, ha="center")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return dots


def event_displays(displays: Sequence[Display], titles: list[str], labels: Sequence[str]) -> Figure:
    """A panel for each of the `displays`, with its true and likeliest channels named by `titles`.

    `labels` are for the two axes and, if the points have one, the energy.
    """
    figure, all_axes = panels(len(displays), 4, (3.5, 4.0))
    shades = [np.zeros(len(own.position)) if own.energy is None else own.energy for own in displays]
    low, high = min(map(np.min, shades)), max(map(np.max, shades))
    scale = LogNorm(low, high) if 0 < 100 * low < high else Normalize(low, high)
    for axes, display, shade in zip(all_axes, displays, shades, strict=True):
        dots = draw_display(
            axes, display, shade, np.argsort(shade), titles, labels, norm=scale, cmap="viridis", lw=0
        )
    if len(labels) > 2:
        figure.colorbar(dots, ax=all_axes, label=as_text(labels[2]), aspect=40, pad=0.015)
    return figure
