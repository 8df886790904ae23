"""Event displays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bdgcnn.plots.style import as_text, panels


@dataclass(frozen=True)
class Display:
    """One cloud: `position[points, 2]`, a `shade` for each point, and what the network made of it."""

    where: str
    channel: int
    position: np.ndarray
    shade: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    entropy: float


def event_displays(displays: Sequence[Display], titles: list[str], labels: Sequence[str]) -> Figure:
    """`labels` are for the two axes and the colour."""
    figure, all_axes = panels(len(displays), 4, (3.5, 4.0))
    shades = np.concatenate([display.shade for display in displays])
    scale = Normalize(shades.min(), shades.max())
    for axes, display in zip(all_axes, displays, strict=True):
        order = np.argsort(display.shade)
        x, y, shade = *display.position[order].T, display.shade[order]
        dots = axes.scatter(x, y, 12 + 50 * scale(shade) ** 2, shade, norm=scale, cmap="viridis", lw=0)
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
    figure.colorbar(dots, ax=all_axes, label=as_text(labels[2]), aspect=40, pad=0.015)
    return figure
