"""The observers' spectra: how a working point sculpts them, and how the training flattened them."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from matplotlib.figure import Figure

from bdgcnn.reporting.plots.style import BLUE, ORANGE, PALETTE, as_text, draw_bins, panels
from bdgcnn.stats.taggers import Tagger

# metrics.json has them all.
MOST_PANELS = 24


def sculpting(taggers: Sequence[tuple[str, Tagger]], observers: Sequence[str]) -> Figure:
    """The shares that each of the titled `taggers` passes, against the `observers`."""
    pairs = [(at, *own) for at in range(len(observers)) for own in taggers][:MOST_PANELS]
    figure, all_axes = panels(len(pairs), 4, (3.6, 3.0))
    for axes, (at, title, tagger) in zip(all_axes, pairs, strict=True):
        bins = tagger.sculpting[at]
        draw_bins(axes, bins, [part.signal for part in bins], color=BLUE, label="signal")
        draw_bins(axes, bins, [part.background for part in bins], "s", color=ORANGE, label="background")
        points = tagger.roc.working_points
        point = f" at {points[tagger.sculpting_point].target:.0%}" if points else ""
        axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
        axes.set(
            title=as_text(title, 20) + point,
            xlabel=as_text(observers[at], 25),
            ylabel="Share that passes",
            ylim=(-0.001, 1.3),
        )
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def flattened_spectra(spectra: Mapping[str, Any], titles: Sequence[str]) -> Figure:
    """The `spectra` of the channels `titles` in the training events, before and after they were flattened."""
    figure, all_axes = panels(2 * len(spectra), 2, (5.2, 3.4))
    for axes, (name, when) in zip(all_axes, product(spectra, ("before", "after")), strict=True):
        for at, (title, shares) in enumerate(zip(titles, spectra[name][when], strict=True)):
            axes.stairs(
                shares,
                spectra[name]["edges"],
                color=PALETTE[at % len(PALETTE)],
                lw=1.5,
                label=as_text(title, 16),
            )
        axes.set(title=f"{when.title()} flattening", xlabel=as_text(name), ylabel="Share of the channel")
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside right upper")
    return figure
