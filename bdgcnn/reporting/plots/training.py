"""Figures of a training: what the prior predicts before it, and the loss during it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bdgcnn.reporting.plots.style import BLUE, ORANGE, RED, channel_axis, panels
from bdgcnn.stats.predictions import softmax
from bdgcnn.stats.widths import EFFICIENCY_CUT, Widths


def training_curves(histories: Sequence[Sequence[Mapping[str, Any]]], classifies: bool = True) -> Figure:
    """The parts of the loss by epoch, with a line for each member's of the `histories`.

    A dot marks the epoch that was kept. Unless the run `classifies`, there is no NLL of labels or accuracy.
    """
    first = histories[0][0]
    is_kl = all("kl" in history[0] for history in histories)
    # By each panel's label: what is drawn for the training split, and for the validation split.
    shown: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
    if classifies or "target_loss" not in first:
        shown["NLL"] = ("nll",), ("validation_nll",)
    if "target_loss" in first:
        shown["Targets' loss"] = ("target_loss",), ("validation_target_loss",)
    penalty = "KL(posterior ‖ prior)" if is_kl else "Prior's penalty"
    shown[f"{penalty} (nats)"] = ("kl", "prior_penalty"), ()
    if classifies:
        shown["Validation accuracy"] = (), ("validation_accuracy",)
    figure, all_axes = panels(len(shown), len(shown), (4.6, 3.6))
    for axes, (label, of_splits) in zip(all_axes, shown.items(), strict=True):
        for history in histories:
            epochs, kept = ([record[key] for record in history] for key in ("epoch", "kept"))
            for columns, shade in zip(of_splits, (BLUE, ORANGE), strict=True):
                for column in history[0].keys() & columns:
                    values = [record[column] for record in history]
                    axes.plot(epochs, values, "-o", color=shade, lw=1.2, markevery=kept)
        axes.set(xlabel="Epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    all_axes[0].legend(all_axes[0].lines[:2], ["training", "validation"])
    return figure


def prior_predictions(logits: np.ndarray, titles: list[str]) -> Figure:
    """What networks drawn from the prior predict: their logits, how sure they are, and their mix.

    `logits` is [draws, events, channels], and `titles` name the channels.
    """
    figure, (spread, largest, shares) = panels(3, 3, (max(4.6, 0.3 * len(titles)), 3.9))
    probabilities = softmax(logits)
    even = 1 / len(titles)
    spread.hist(logits.ravel(), 60, density=True, color=BLUE)
    spread.set(xlabel="Logit", ylabel="Density", title=f"Variance {logits.var(dtype=float):.3g}")
    largest.hist(probabilities.max(axis=2).ravel(), 50, range=(0, 1), density=True, color=BLUE)
    largest.axvline(even, color=RED, ls="--", lw=1.2, label="no preference")
    largest.set(xlabel="Largest probability", ylabel="Density", xlim=(0, 1), title="How sure one network is")
    largest.legend(loc="upper right")
    mixes = probabilities.mean(axis=1)
    shares.boxplot(mixes, positions=range(len(titles)), whis=(2.5, 97.5), showfliers=False)
    shares.axhline(even, color=RED, ls="--", lw=1.2)
    channel_axis(shares, titles)
    shares.set(ylabel="Share of the events", title="Yields over networks (50%, 95%)")
    return figure


def posterior_widths(found: Widths, titles: list[str]) -> Figure:
    """The ratios that were `found`, and both spreads for each channel, under its name in `titles`."""
    figure, (ratios, yields, efficiencies) = panels(3, 3, (max(5.0, 0.3 * len(titles)), 4.4))
    fifths = {f"fifth {number}": ratio for number, ratio in enumerate(found.by_spread, 1)}
    shown = {"events": found.events, **fifths, "yields": found.yields, "efficiencies": found.efficiencies}
    values, errors = np.transpose(list(shown.values()))
    ratios.axhline(1, color=RED, ls="--", lw=1.2)
    ratios.errorbar(range(len(shown)), values, np.nan_to_num(errors), fmt="o", color=BLUE, elinewidth=1.2)
    channel_axis(ratios, list(shown))
    ratios.set(
        ylabel="Posterior / retraining spread", ylim=(0, None), title="Fifths: by an event's predicted spread"
    )
    for axes, spreads, title in (
        (yields, found.of_yields, "Share of the summed probabilities"),
        (efficiencies, found.of_efficiencies, f"Efficiency of probability > {EFFICIENCY_CUT:g}"),
    ):
        places = np.arange(len(titles))
        axes.bar(places - 0.2, np.sqrt(spreads.posterior), 0.4, color=BLUE, label="posterior")
        axes.bar(places + 0.2, np.sqrt(spreads.retraining), 0.4, color=ORANGE, label="retraining")
        channel_axis(axes, titles)
        axes.set(ylabel="Standard deviation", title=title)
    figure.legend(*yields.get_legend_handles_labels(), loc="outside lower right", ncols=2)
    return figure
