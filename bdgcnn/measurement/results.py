"""What `fractions` writes: the numbers as JSON, and the fit's inputs as ROOT histograms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import uproot

from bdgcnn.data.histograms import histogram
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.templates import CONFIDENCES, TIERS, first_cells


def numbers(fit: FractionFit, names: Sequence[str]) -> dict[str, Any]:
    """A channel that was left out of the fit is exactly zero."""
    spread = np.eye(len(names))[:, fit.fitted]
    parts = {name: spread @ part @ spread.T for name, part in fit.parts.items()}
    efficiencies, variances = fit.simulation.efficiencies()
    columns = {
        "fraction": spread @ fit.fractions,
        "error": spread @ fit.errors,
        **{f"error_{name}": np.sqrt(np.diag(part)) for name, part in parts.items()},
        "at_zero": spread @ fit.fractions == 0,
        "upper_limit": spread @ fit.upper_limits,
        "selected_fraction": spread @ fit.yields / fit.yields.sum(),
        "yield": spread @ fit.yields,
        "efficiency": efficiencies,
        "efficiency_error": np.sqrt(variances),
        "counted_fraction": fit.counted,
        "simulated_events": np.bincount(fit.simulation.channels, minlength=len(names)),
    }
    return {
        "channels": {
            name: {key: table[at] for key, table in columns.items()} for at, name in enumerate(names)
        },
        "covariance": spread @ fit.covariance @ spread.T,
        "covariance_parts": parts,
    }


def bin_labels(fit: FractionFit, names: Sequence[str]) -> list[str]:
    """The predicted channel and the bin's lowest probability. Its first bin also has the unusual events."""
    channels, tiers = np.divmod(first_cells(fit.bin_of_cell), TIERS)
    return [
        f"{names[channel]} >= {CONFIDENCES[tier - 1]:g}" if tier else f"{names[channel]} lowest"
        for channel, tier in zip(channels, tiers, strict=True)
    ]


def write_histograms(path: Path, fit: FractionFit, names: Sequence[str]) -> None:
    """Each template is scaled so that its normalisation factor in a fit is its channel's fraction."""
    templates, data = fit.likelihood.templates, fit.data[0].merged(fit.bin_of_cell)
    bins, scales = {"bin": bin_labels(fit, names)}, fit.produced.sum() * fit.efficiencies
    # Merging the bins of each predicted channel gives the migration.
    predicted = np.eye(len(names))[first_cells(fit.bin_of_cell) // TIERS]
    shares, squares = templates.shares.T @ predicted, templates.seen_variances.T @ predicted
    variances = squares * np.square(1 - shares) + (squares.sum(axis=1, keepdims=True) - squares) * np.square(
        shares
    )
    true = [names[channel] for channel in fit.fitted]
    with path.open("w+b") as handle, uproot.recreate(handle) as file:
        file["data_obs"] = histogram("data", data.sums, data.squares, bins)
        for name, scale, share, variance in zip(
            true, scales, templates.shares.T, templates.seen_variances.T, strict=True
        ):
            file[f"templates/{name}"] = histogram(name, scale * share, scale**2 * variance, bins)
        axes = {"true channel": true, "predicted channel": names}
        file["migration"] = histogram("P(predicted | true, scored)", shares, variances, axes)
        efficiency_variances = fit.simulation.efficiencies()[1][fit.fitted]
        file["efficiency"] = histogram(
            "P(scored | true)", fit.efficiencies, efficiency_variances, {"true channel": true}
        )
