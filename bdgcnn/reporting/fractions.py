"""What `fractions` finds and writes: the numbers as JSON, a figure, and the fit's inputs as histograms."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import uproot

from bdgcnn.config import Config
from bdgcnn.config.channels import UNCLAIMED_NAME
from bdgcnn.io.ntuple import histogram
from bdgcnn.outputs import OutputFolder, plain_json, to_json
from bdgcnn.progress import log
from bdgcnn.reporting.page import figure_files, publish
from bdgcnn.reporting.plots.fractions import fitted_fractions, pulls_and_impacts, spectra
from bdgcnn.reporting.plots.style import with_error
from bdgcnn.stats.fractions import SOURCES, FractionFit
from bdgcnn.stats.likelihood import GoodnessOfFit
from bdgcnn.stats.templates import CONFIDENCES, first_cells

FILES = (
    "fractions.json",
    "templates.root",
    "workspace.json",
    *figure_files("fractions", "nuisances", "spectrum"),
)
STATISTICAL = ("data", "simulation", "posterior")


@dataclass(frozen=True)
class Fractions:
    """A finished `fit` of the channels' fractions.

    Attributes:
        goodness: how well it describes the data; None if it is only expected.
        config: as the events were read.
        edges: of the ranges of its first observer, if a spectrum was fitted.
        priors: [fitted channels], their mix under the run's own cut; None if the simulation cannot tell it.
        warnings: what the user should know before trusting it.
        facts: what was fitted and how, as fractions.json has it.
    """

    fit: FractionFit
    goodness: GoodnessOfFit | None
    config: Config
    edges: Sequence[float]
    priors: np.ndarray | None
    warnings: list[str]
    facts: dict[str, Any]

    @property
    def names(self) -> list[str]:
        """The run's channels and, if the simulation has such events, `unclaimed`."""
        return [*self.config.channels, UNCLAIMED_NAME][: self.fit.simulation.channel_count]

    @property
    def _spread(self) -> np.ndarray:
        """[channels, fitted channels]: it puts the fitted channels in their places among all."""
        return np.eye(len(self.names))[:, self.fit.fitted]

    def as_json(self) -> dict[str, Any]:
        """The content of fractions.json. A channel that was held at zero is exactly zero."""
        fit, names, spread = self.fit, self.names, self._spread
        fractions, selected, yields = (
            own.mapped(spread @ own.values, spread)
            for own in (fit.fractions, fit.yields.as_shares(), fit.yields)
        )
        efficiencies, variances = fit.simulation.efficiencies()
        columns = {
            "fraction": fractions.values,
            "error": fractions.errors(),
            "error_statistical": fractions.errors(*STATISTICAL),
            **{f"error_{source}": fractions.errors(source) for source in SOURCES},
            "at_zero": fractions.values == 0,
            "upper_limit": spread @ fit.upper_limits,
            "selected_fraction": selected.values,
            "selected_fraction_error": selected.errors(),
            "yield": yields.values,
            "yield_error": yields.errors(),
            "prior": [None] * len(names) if self.priors is None else spread @ self.priors,
            "efficiency": efficiencies,
            "efficiency_error": np.sqrt(variances),
            "counted_fraction": fit.counted.sum(axis=1) / fit.counted.sum(),
            "simulated_events": np.bincount(fit.simulation.channels, minlength=len(names)),
        }
        content = {
            "channels": _by_name(names, columns),
            "covariance": fractions.covariance,
            "covariance_parts": fractions.parts,
            "selected_covariance": selected.covariance,
            "yield_covariance": yields.covariance,
            "nuisances": self._nuisances(),
            "nuisance_covariance": fit.nuisances.covariance,
            "spectrum": self._spectrum() if self.edges else None,
            "goodness_of_fit": asdict(self.goodness) | {"passed": self.goodness.passed}
            if self.goodness
            else None,
            "bins": bin_labels(fit, names),
            "without": [name for at, name in enumerate(names) if at not in fit.fitted],
            "all_but_removed": [names[channel] for channel in fit.all_but_removed],
            "warnings": self.warnings,
        }
        return plain_json(content | self.facts)

    def _nuisances(self) -> dict[str, Any]:
        fit = self.fit
        columns = {
            "value": fit.nuisances.values,
            "error": fit.nuisances.errors(),
            "prior_value": fit.priors[:, 0],
            "prior_error": fit.priors[:, 1],
            "impacts": [dict(zip(self.names, self._spread @ own, strict=True)) for own in fit.impacts],
        }
        return _by_name(list(fit.variations), columns)

    def _spectrum(self) -> dict[str, Any]:
        """Each list has the ranges between the edges. The events outside them are given apart."""
        count = len(self.edges)
        spread = np.kron(self._spread, np.eye(count))
        spectrum = self.fit.spectrum.mapped(spread @ self.fit.spectrum.values, spread)
        tables = {
            "yield": spectrum.values.reshape(-1, count),
            "error": spectrum.errors().reshape(-1, count),
            "error_systematic": spectrum.errors("systematic").reshape(-1, count),
            "tied": self._spread @ self.fit.is_tied > 0,
        }
        columns = {key: table[:, :-1] for key, table in tables.items()}
        columns |= {"outside_yield": tables["yield"][:, -1], "outside_error": tables["error"][:, -1]}
        inside = np.arange(len(spectrum.values)) % count < count - 1
        return {
            "observer": self.config.data.observers[0],
            "edges": self.edges,
            "channels": _by_name(self.names, columns),
            "covariance": spectrum.covariance[np.ix_(inside, inside)],
        }


def _by_name(names: Sequence[str], columns: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: {key: column[at] for key, column in columns.items()} for at, name in enumerate(names)}


def write_fractions(result: Fractions, folder: OutputFolder) -> None:
    """Write the `FILES` of `result` into `folder`, and log the numbers."""
    content = result.as_json()
    fit, titles = result.fit, result.config.titles
    fitted = [result.names[at] for at in fit.fitted]
    figures = {"fractions": partial(fitted_fractions, fit, result.goodness, titles)}
    if fit.variations:
        figures["nuisances"] = partial(pulls_and_impacts, fit, titles)
    if result.edges:
        figures["spectrum"] = partial(spectra, fit, titles, result.config.data.observers[0], result.edges)

    def for_other_tools(stage: Path) -> None:
        write_histograms(stage / FILES[1], fit, result.names)
        (stage / FILES[2]).write_text(to_json(fit.workspace(fitted)))

    publish(folder, content, figures, result.config.report.heading, write_more=for_other_tools)
    for line in _table({name: content["channels"][name] for name in fitted}, fit):
        log.info("%s", line)
    for name, own in content["nuisances"].items():
        log.info("Nuisance %s: %s σ", name, with_error(own["value"], own["error"]))
    if result.goodness:
        log.info("Goodness of fit: %s.", result.goodness)
    log.info("Results: %s", folder.path / FILES[0])


def _table(channels: dict[str, dict[str, Any]], fit: FractionFit) -> list[str]:
    """If the cut all but removes a channel, the numbers that no efficiency enters come first."""
    rows = [["", "fraction ± stat. ± syst." if fit.variations else "fraction", "selected fraction", "yield"]]
    for name, own in channels.items():
        errors = [own["error_statistical"], own["error_systematic"]] if fit.variations else [own["error"]]
        fraction = with_error(own["fraction"], *errors)
        if own["at_zero"]:
            fraction = f"0, below {own['upper_limit']:.2g} at 95% confidence"
        selected = with_error(own["selected_fraction"], own["selected_fraction_error"])
        rows.append([name, fraction, selected, with_error(own["yield"], own["yield_error"])])
    order = (0, 2, 3, 1) if len(fit.all_but_removed) else (0, 1, 2, 3)
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return ["   ".join(row[column].ljust(widths[column]) for column in order).rstrip() for row in rows]


def bin_labels(fit: FractionFit, names: Sequence[str]) -> list[str]:
    """A label for each bin of `fit`: its predicted channel, one of `names`, and its lowest probability.

    A channel's first bin also has the unusual events. Ranges and slices are named if there are several.
    """
    grid = fit.binning.grid
    labels = []
    for in_range, channel, in_slice, tier in zip(
        *grid.locate(first_cells(fit.binning.bin_of_cell)), strict=True
    ):
        words = [f"{names[channel]} >= {CONFIDENCES[tier - 1]:g}" if tier else f"{names[channel]} lowest"]
        words += [f"slice {in_slice}"] * (grid.slices > 1) + [f"range {in_range}"] * (grid.ranges > 1)
        labels.append(", ".join(words))
    return labels


def write_histograms(path: Path, fit: FractionFit, names: Sequence[str]) -> None:
    """Write the data, templates, migration and efficiencies of `fit` to the ROOT file `path`.

    `names` are the channels'. Each template is scaled so that its normalisation factor in a fit is its
    channel's fraction.
    """
    binning, simulation = fit.binning, fit.simulation
    data = fit.data[0].merged(binning.bin_of_cell)
    bins = {"bin": bin_labels(fit, names)}
    scales = fit.produced.values.sum() * fit.efficiencies
    shapes = simulation.shares_in(binning.bin_of_cell[simulation.cells[0]], binning.shape[0])[fit.fitted]
    predicted_names = names[: binning.grid.predicted]
    migration = simulation.shares_in(binning.grid.locate(simulation.cells[0])[1], len(predicted_names))[
        fit.fitted
    ]
    shares, squares = migration.sums, migration.squares
    # A share s = a / (a + b) has the variance var(a) (1 − s)² + var(b) s², where a + b = 1.
    other_squares = squares.sum(axis=1, keepdims=True) - squares
    variances = squares * np.square(1 - shares) + other_squares * np.square(shares)
    true = [names[channel] for channel in fit.fitted]
    with path.open("w+b") as handle, uproot.recreate(handle) as file:
        file["data_obs"] = histogram("data", data.sums, data.squares, bins)
        for at, (name, scale) in enumerate(zip(true, scales, strict=True)):
            file[f"templates/{name}"] = histogram(
                name, scale * shapes.sums[at], scale**2 * shapes.squares[at], bins
            )
        axes = {"true channel": true, "predicted channel": predicted_names}
        file["migration"] = histogram("P(predicted | true, scored)", shares, variances, axes)
        variance = fit.simulation.efficiencies()[1][fit.fitted]
        file["efficiency"] = histogram("P(scored | true)", fit.efficiencies, variance, {"true channel": true})
