"""The figures of `explain`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from bdgcnn.reporting.plots.events import Display, draw_display
from bdgcnn.reporting.plots.style import BLUE, as_text, channel_axis, panels

MOST_INPUTS = 40


def importance_by_channel(
    names: Sequence[str], values: np.ndarray, errors: np.ndarray, titles: list[str]
) -> Figure:
    """The inputs `names`, with `values` and `errors` [inputs, overall and each of the `titles`]."""
    names, values, errors = names[:MOST_INPUTS], values[:MOST_INPUTS], errors[:MOST_INPUTS]
    figure, (overall, table) = panels(2, 2, (max(6.5, 0.55 * len(titles)), 1.6 + 0.32 * len(names)))
    overall.barh(range(len(names)), values[:, 0], xerr=errors[:, 0], color=BLUE)
    overall.set_yticks(range(len(names)), [as_text(name, 42) for name in names], size=10)
    overall.set(xlabel="Rise in NLL without it (nats)", ylim=(len(names) - 0.5, -0.5))
    shades = np.sqrt(np.nan_to_num(values[:, 1:]).clip(min=0))
    table.imshow(shades, cmap="Blues", vmin=0, vmax=1.6 * shades.max() or 1, aspect="auto")
    for (row, column), value in np.ndenumerate(values[:, 1:]):
        if abs(value) > 2 * errors[row, column + 1]:
            table.text(column, row, f"{value:.2f}", ha="center", va="center", size=9)
    channel_axis(table, titles)
    table.set(yticks=[], title="By true channel; blank within two errors of 0")
    return figure


def point_pulls(
    displays: Sequence[Display], pulls: Sequence[np.ndarray], titles: list[str], labels: Sequence[str]
) -> Figure:
    """The `displays`, with each point in the colour of its one of the `pulls`.

    `titles` and `labels` are as for `event_displays`.
    """
    figure, all_axes = panels(len(displays), 4, (3.9, 4.0))
    for axes, display, own in zip(all_axes, displays, pulls, strict=True):
        style = {
            "norm": CenteredNorm(halfrange=max(np.abs(own).max(), 0.1)),
            "cmap": "RdBu_r",
            "edgecolors": "grey",
            "lw": 0.4,
        }
        dots = draw_display(axes, display, own, np.argsort(np.abs(own)), titles, labels, **style)
        figure.colorbar(dots, ax=axes, aspect=30, pad=0.02).ax.tick_params(labelsize=9)
    figure.supxlabel(
        "Colour: a point's pull on the log odds of the likeliest channel. Red speaks for it, and blue "
        "against.",
        size=11,
    )
    return figure
