"""The fitted fractions, their errors, the nuisances, and the fit behind them."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bdgcnn.config.channels import UNCLAIMED_NAME
from bdgcnn.reporting.plots.style import BLUE, GREY, ORANGE, PALETTE, RED, as_text, channel_axis, panels
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.likelihood import GoodnessOfFit
from bdgcnn.stats.templates import first_cells

SHADES = {"data": BLUE, "simulation": ORANGE, "posterior": GREY, "systematic": RED}


def _fitted_titles(fit: FractionFit, all_titles: list[str]) -> list[str]:
    return [[*all_titles, UNCLAIMED_NAME][channel] for channel in fit.fitted]


def fitted_fractions(fit: FractionFit, goodness: GoodnessOfFit | None, all_titles: list[str]) -> Figure:
    """The fractions of `fit`, their errors and correlations, and its bins with their pulls and `goodness`.

    `all_titles` are those of all the run's channels. If a cut all but removes one, it shows selected
    fractions.
    """
    titles = _fitted_titles(fit, all_titles)
    selected = len(fit.all_but_removed) > 0
    label = "Selected fraction" if selected else "Fraction"
    shown = fit.yields.as_shares() if selected else fit.fractions
    figure = Figure(figsize=(max(16, 1.0 * len(all_titles)), 10), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=[4.4, 5])
    above, below = (figure.add_subfigure(grid[row]) for row in (0, 1))
    result, errors, correlations = above.subplots(1, 3)
    counts, pulls = below.subplots(2, 1, height_ratios=[3, 1])
    places = np.arange(len(titles))
    result.errorbar(places, shown.values, shown.errors(), fmt="o", color=BLUE, label="fit")
    counted = fit.counted.sum(axis=1) / fit.counted.sum()
    result.plot(places + 0.2, counted[fit.fitted], "x", color=RED, label="counting bdgcnn_pred")
    result.set(ylabel=label, ylim=(0, 1.35 * (shown.values + shown.errors()).max()))
    sources = ("data", "simulation", "systematic" if fit.variations else "posterior")
    for source, offset in zip(sources, (-0.25, 0, 0.25), strict=True):
        errors.bar(places + offset, shown.errors(source), 0.25, color=SHADES[source], label=source)
    errors.set(ylabel=f"Error of the {label.lower()}", ylim=(0, 1.25 * shown.errors().max()))
    for axes in (result, errors):
        channel_axis(axes, titles)
        axes.legend(ncols=3, loc="upper center", columnspacing=1, handletextpad=0.4)
    _signed_table(
        correlations, 100 * shown.covariance / np.outer(shown.errors(), shown.errors()), titles, titles, 100
    )
    correlations.set_title("Correlation (%)")
    _bins(counts, pulls, fit, titles, all_titles)
    if goodness:
        verdict = "" if goodness.passed else ": the simulation does not describe these events"
        counts.set_title(
            f"Goodness of fit: {goodness}{verdict}", loc="left", color="black" if goodness.passed else RED
        )
    else:
        counts.set_title("Expected: the points are what the simulation predicts, and no data", loc="left")
    return figure


def _signed_table(
    axes: Axes, table: np.ndarray, rows: Sequence[str], columns: list[str], reach: float
) -> None:
    axes.imshow(table, cmap="RdBu_r", vmin=-1.5 * reach, vmax=1.5 * reach, aspect="auto")
    for (row, column), value in np.ndenumerate(table):
        axes.text(column, row, f"{round(value):d}".replace("-", "−"), ha="center", va="center", size=10)
    channel_axis(axes, columns)
    axes.set_yticks(range(len(rows)), [as_text(name, 24) for name in rows])
    axes.tick_params(length=0)


def _bins(counts: Axes, pulls: Axes, fit: FractionFit, titles: list[str], all_titles: list[str]) -> None:
    """The data over the stacked templates, and the pulls, after and before fitting the nuisances."""
    likelihood, best, binning = fit.likelihood, fit.best, fit.binning
    parts = np.take_along_axis(best.shares * best.yields, binning.in_bins, axis=1)
    observed, weight = likelihood.observed, fit.typical_weight
    places = np.arange(len(observed))
    below = np.zeros(len(observed))
    handles: list[Any] = []
    for index, (part, shade) in enumerate(zip(weight * parts.clip(min=0).T, cycle(PALETTE))):
        hatch = "////" if index >= len(PALETTE) else None
        handles.append(
            counts.bar(places, part, 1.0, below, color=shade, hatch=hatch, edgecolor="white", lw=0)
        )
        below = below + part
    style: dict[str, Any] = {
        "fmt": "o",
        "color": "black",
        "ms": 3.5 if len(places) < 150 else 2,
        "elinewidth": 1,
    }
    handles.append(counts.errorbar(places, weight * observed, weight * np.sqrt(observed), **style))
    labels = [*(as_text(title, 20) for title in titles), "data"]
    errors = np.sqrt(best.expected + likelihood.simulation_variances(best))
    residuals = (observed - best.expected) / errors
    pulls.bar(places, residuals, 0.8, color=GREY)
    if fit.variations:
        before = likelihood.at(best.yields, 0 * best.nuisances).expected
        sides = np.arange(len(places) + 1) - 0.5
        handles.append(counts.stairs(weight * before, sides, color="black", lw=1, baseline=None))
        labels.append("nuisances before the fit")
        pulls.stairs((observed - before) / errors, sides, color="black", lw=1, baseline=None)
        residuals = np.append(residuals, (observed - before) / errors)
    counts.set(yscale="log", ylabel="Events", ylim=(0.4 * weight, None))
    counts.legend(
        handles, labels, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(labels) // 13
    ).set_in_layout(True)
    reach = max(3, 1.1 * np.abs(residuals).max())
    pulls.set(ylabel="Pull", ylim=(-reach, reach))
    ranges, predicted, *_ = binning.grid.locate(first_cells(binning.bin_of_cell))
    groups, names = predicted, [as_text(title, 12) for title in all_titles]
    in_slices = "the slices of the constraining observers, each " if binning.grid.slices > 1 else ""
    pulls.set(xlabel=f"Predicted channel; within it, {in_slices}from unusual to confident")
    if binning.grid.ranges > 1:
        groups, names = ranges, [*map(str, range(binning.grid.ranges - 1)), "outside"]
        pulls.set(xlabel="Range of the observer; within it, the predicted channels")
    edges = np.searchsorted(groups, np.arange(len(names) + 1)) - 0.5
    for axes in (counts, pulls):
        axes.set_xlim(edges[0], edges[-1])
        axes.set_xticks((edges[1:] + edges[:-1]) / 2, names if axes is pulls else [""] * len(names))
        axes.tick_params(axis="x", length=0)
        for edge in edges[1:-1]:
            axes.axvline(edge, color="black", lw=0.7)


def pulls_and_impacts(fit: FractionFit, all_titles: list[str]) -> Figure:
    """Each nuisance of `fit` beside its prior, and its impact on the channels, which `all_titles` name."""
    names, titles = list(fit.variations), _fitted_titles(fit, all_titles)
    figure, (pulls, impacts) = panels(2, 2, (max(6.5, 0.55 * len(titles)), 1.9 + 0.45 * len(names)))
    rows = np.arange(len(names))
    centres, widths = fit.priors.T
    pulls.barh(rows, 2 * widths, 0.5, centres - widths, color=GREY, alpha=0.4, label="prior")
    pulls.errorbar(fit.nuisances.values, rows, xerr=fit.nuisances.errors(), fmt="o", color=BLUE, label="fit")
    reach = max(2.5, 1.1 * (np.abs(fit.nuisances.values) + fit.nuisances.errors()).max())
    pulls.set(xlabel="Nuisance (σ)", xlim=(-reach, reach), ylim=(len(names) - 0.5, -0.5))
    pulls.set_yticks(rows, [as_text(name, 24) for name in names])
    pulls.legend(ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    _signed_table(impacts, 100 * fit.impacts / fit.fractions.errors(), [""] * len(names), titles, 100)
    impacts.set_title("Impact on each fraction (% of its total error)")
    return figure


def spectra(fit: FractionFit, all_titles: list[str], observer: str, edges: Sequence[float]) -> Figure:
    """The yields of `fit` between the `edges` of the `observer`, for the channels that `all_titles` name."""
    titles = _fitted_titles(fit, all_titles)
    figure, all_axes = panels(len(titles), 3 if len(titles) in (5, 6, 9) else 4, (3.9, 3.2))
    values, errors = (
        own.reshape(len(titles), -1)[:, :-1] for own in (fit.spectrum.values, fit.spectrum.errors())
    )
    middles, reaches = np.add(edges[1:], edges[:-1]) / 2, np.diff(edges) / 2
    for at, axes in enumerate(all_axes):
        axes.stairs(fit.counted[fit.fitted[at], :-1], edges, color=RED, lw=1.2, label="counting bdgcnn_pred")
        for wanted, face, label in ((False, BLUE, "fit"), (True, "white", "fit, tied to a neighbour")):
            own = fit.is_tied[at, :-1] == wanted
            axes.errorbar(
                middles[own],
                values[at, own],
                errors[at, own],
                reaches[own],
                "o",
                color=BLUE,
                mfc=face,
                elinewidth=1,
                label=label,
            )
        axes.set(title=as_text(titles[at], 24), xlabel=as_text(observer, 30), ylabel="Events", ylim=(0, None))
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
