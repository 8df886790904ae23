"""Figures of the regressed targets."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy.special import ndtr

from bdgcnn.config.extras import TargetSection
from bdgcnn.reporting.plots.style import BLUE, GREY, ORANGE, RED, as_text, draw_bins, panels
from bdgcnn.stats.performance import Performance
from bdgcnn.stats.resolution import PULL_EDGES

# metrics.json has them all.
MOST_ROWS = 8
# On a linear axis, a first bin that is this many times narrower than the range could not be read.
LOGARITHMIC_SPAN = 20


def target_results(
    result: Performance, specs: Mapping[str, TargetSection], observers: Sequence[str]
) -> Figure:
    """The targets of `result`, with those `specs`, against their predicted values and the `observers`.

    A row has response, resolution and coverage; and then the pulls, or their width.
    """
    targets = list(zip(specs, result.targets, strict=True))
    rows = [(name, own, f"predicted {name}", own.thirds) for name, own in targets]
    rows += [
        (name, own, *binned) for name, own in targets for binned in zip(observers, own.observers, strict=True)
    ]
    rows = rows[: max(MOST_ROWS, len(targets))]
    figure, all_axes = panels(4 * len(rows), 4, (3.6, 3.0))
    legend = None
    for row, (name, target, against, bins) in enumerate(rows):
        what = "predicted / true" if target.is_ratio else "predicted − true"
        shown = {
            "response": (f"Median of {what}", float(target.is_ratio)),
            "resolution": ("Half its central 68%", 0),
            "coverage": ("Coverage", 1 - result.alpha),
            "pull_width": ("Width of the pulls", 1),
        }
        for axes, (field, (label, ideal)) in zip(all_axes[4 * row :], shown.items(), strict=False):
            axes.set_title(as_text(name, 24))
            if field == "pull_width" and row < len(targets):
                axes.stairs(target.pulls, PULL_EDGES, color=BLUE, lw=1.6)
                axes.stairs(np.diff(ndtr(PULL_EDGES)), PULL_EDGES, color=GREY, ls="--", label="N(0, 1)")
                axes.set(xlabel="Pull", ylabel="Share of events")
                axes.legend(loc="upper right", handlelength=1)
                continue
            axes.axhline(ideal, color=RED, ls="--", lw=1)
            draw_bins(
                axes, bins, [getattr(part.quality, field) for part in bins], color=BLUE, label="network"
            )
            if specs[name].ratio_to and field in ("response", "resolution"):
                baselines = [getattr(part.quality, f"baseline_{field}") for part in bins]
                draw_bins(axes, bins, baselines, "s", color=ORANGE, label="ratio_to alone")
                legend = axes.get_legend_handles_labels()
            axes.set(xlabel=as_text(against, 28), ylabel=label)
            if bins and bins[0].low > 0 and bins[-1].high > LOGARITHMIC_SPAN * bins[0].high:
                axes.set_xscale("log")
    if legend:
        figure.legend(*legend, loc="outside lower center", ncols=2)
    return figure
