"""Figures with a panel, a row or a column for each channel."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bdgcnn.reporting.plots.style import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    as_text,
    channel_axis,
    panels,
    share_errors,
    with_error,
)
from bdgcnn.stats.performance import KEPT_SHARES, Performance
from bdgcnn.stats.roc import EFFICIENCIES


def roc_frame(axes: Axes, title: str, background_events: int) -> float:
    """Set up `axes` for the ROC curves of the channel `title`. Returns a rate to draw in place of zero.

    The frame ends a little below the rate of one of the `background_events`.
    """
    floor = 0.3 / max(background_events, 10)
    axes.set(title=f"{as_text(title, 20)} against the rest", yscale="log", xlim=(0, 1.02), ylim=(floor, 1))
    axes.set(xlabel="Signal efficiency", ylabel="Background efficiency")
    return floor / 10


def roc_curves(result: Performance, titles: list[str]) -> Figure:
    """Each channel's ROC curve against the rest in `result`, in panels under the channels' `titles`."""
    figure, all_axes = panels(len(titles), 4, (3.5, 3.2))
    for axes, title, channel in zip(all_axes, titles, result.channels, strict=True):
        lowest = roc_frame(axes, title, result.events - channel.events)
        low, high, rate = np.maximum([channel.roc.low, channel.roc.high, channel.roc.background_rate], lowest)
        axes.plot(EFFICIENCIES, rate, color=BLUE, lw=1.4, label="posterior mean")
        label = "its statistical error (68%)"
        axes.fill_between(EFFICIENCIES, low, high, color=BLUE, alpha=0.3, lw=0, label=label)
        points = [(p.efficiency.value, p.background_rate.value) for p in channel.roc.working_points]
        axes.plot(*np.reshape(points, (-1, 2)).T, "o", color=RED, label="working points")
        auc = f"AUC {with_error(*channel.roc.auc)}"
        axes.text(0.05, 0.94, auc, transform=axes.transAxes, va="top", size=11)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def reliability_diagrams(result: Performance, titles: list[str]) -> Figure:
    """How often a stated probability comes true in `result`: for each of the `titles`, and the likeliest."""
    curves = [*(channel.reliability for channel in result.channels), result.reliability]
    figure, all_axes = panels(len(curves), 3 if len(curves) in (5, 6, 9) else 4, (3.9, 3.2))
    for axes, title, curve in zip(all_axes, [*titles, "Most probable"], curves, strict=True):
        axes.plot([0, 1], [0, 1], color=GREY, ls="--", lw=1)
        errors = share_errors(curve.observed, curve.error)
        axes.errorbar(curve.stated, curve.observed, errors, fmt="o", color=BLUE, elinewidth=1.2)
        axes.set(title=f"{as_text(title, 22)}: ECE {curve.ece:.4f}", xlim=(-0.03, 1.03), ylim=(-0.05, 1.05))
        axes.set(xlabel="Stated probability", ylabel="Observed frequency")
    return figure


def confusion_matrices(result: Performance, titles: list[str]) -> Figure:
    """True against predicted channel in `result`, as efficiencies and as purities, labelled by `titles`."""
    side = max(5.0, 2.2 + 0.55 * len(titles))
    figure, all_axes = panels(2, 2, (side, side - 0.5))
    matrices = {"Efficiency (%): rows add to 100": result.efficiency_matrix}
    matrices["Purity (%): columns add to 100"] = result.purity_matrix
    for axes, (title, matrix) in zip(all_axes, matrices.items(), strict=True):
        axes.imshow(np.sqrt(matrix.clip(0, 1)), cmap="Blues", vmin=0, vmax=1)
        for (row, column), share in np.ndenumerate(matrix):
            if abs(share) > 0:
                shade = "white" if share > 0.4 else "black"
                axes.text(column, row, f"{100 * share:.1f}", ha="center", va="center", color=shade, size=11)
        channel_axis(axes, titles)
        axes.set_yticks(range(len(titles)), map(as_text, titles))
        axes.tick_params(length=0)
        axes.set(title=title, xlabel="Predicted channel", ylabel="True channel")
    return figure


def conformal_sets(result: Performance, titles: list[str]) -> Figure:
    """Coverage and set size for each of the `titles`, and each size's share. `result` must have sets."""
    figure, (coverage, size, shares) = panels(3, 3, (max(4.6, 0.3 * len(titles)), 3.9))
    targets = [1 - channel.alpha for channel in result.channels]
    coverage.stairs(
        targets, np.arange(len(titles) + 1) - 0.5, baseline=None, color=RED, ls="--", lw=1.2, label="target"
    )
    for axes, label, estimates in (
        (coverage, "Coverage", [channel.coverage for channel in result.channels]),
        (size, "Mean set size", [channel.set_size for channel in result.channels]),
    ):
        values, errors = np.transpose(estimates)
        axes.errorbar(range(len(titles)), values, errors, fmt="o", color=BLUE, elinewidth=1.2)
        channel_axis(axes, titles)
        axes.set(xlabel="True channel", ylabel=label)
        axes.margins(y=0.2)
    coverage.legend(loc="lower left")
    sizes = range(max(3, int(np.flatnonzero(result.set_sizes).max()) + 1))
    shares.bar_label(shares.bar(sizes, result.set_sizes[sizes], color=BLUE), fmt="{:.1%}", size=10)
    shares.set(xlabel="Channels in the set", ylabel="Share of events", xticks=sizes, ylim=(0, 1.08))
    return figure


def uncertainty_parts(result: Performance, titles: list[str]) -> Figure:
    """The aleatoric and epistemic entropy in `result` for each of the `titles`, and how well they rank.

    The second panel shows the accuracy as the least certain events are dropped.
    """
    figure, (parts, kept) = panels(2, 2, (max(6.5, 0.3 * len(titles)), 4.1))
    aleatoric = [channel.aleatoric.value for channel in result.channels]
    epistemic = [channel.epistemic.value for channel in result.channels]
    parts.bar(range(len(titles)), aleatoric, color=BLUE, label="aleatoric")
    parts.bar(range(len(titles)), epistemic, bottom=aleatoric, color=ORANGE, label="epistemic")
    channel_axis(parts, titles)
    parts.set(xlabel="True channel", ylabel="Mean entropy (nats)")
    parts.use_sticky_edges = False
    parts.margins(y=0.2)
    parts.set_ylim(bottom=0)
    parts.legend(loc="upper left", ncols=2)
    kept.plot(KEPT_SHARES, result.accuracy_by_entropy, color=BLUE, label="ranked by total entropy")
    accuracies = result.accuracy_by_mutual_information
    kept.plot(KEPT_SHARES, accuracies, "--", color=ORANGE, label="by its epistemic part")
    kept.set(xlabel="Share of events kept, most certain first", ylabel="Accuracy", xlim=KEPT_SHARES[[0, -1]])
    kept.legend(loc="lower left")
    return figure
