"""The fit as a HistFactory model, which pyhf evaluates and other tools can open."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bdgcnn.stats.templates import Binning

NUISANCE_LIMIT = 5.0


@dataclass(frozen=True)
class Histograms:
    """What a workspace is made of. In pyhf's words, a range is a *channel*, and a decay channel a *sample*.

    Attributes:
        binning: the bins and the components.
        channels, nuisances: the names of the fitted channels, and of the nuisances.
        nominal: [bins, components], the events to expect for a factor of 1.
        ups, downs: [nuisances, bins, components], the same at +1 and at −1 of each nuisance.
    """

    binning: Binning
    channels: Sequence[str]
    nuisances: Sequence[str]
    nominal: np.ndarray
    ups: np.ndarray
    downs: np.ndarray

    @property
    def ranges(self) -> dict[str, np.ndarray]:
        """The bins of each range, under its name. Sorted, as pyhf takes them, the names keep their order."""
        count = self.binning.grid.ranges
        names = ["events"] if count == 1 else [f"range-{at:03}" for at in range(count)]
        return {name: np.flatnonzero(self.binning.range_of_bin == at) for at, name in enumerate(names)}

    @property
    def factors(self) -> list[str]:
        """The name of each component's free factor: its channel's, and that of its first range."""
        count = self.binning.grid.ranges
        channels, ranges = np.divmod(np.unique(self.binning.components, return_index=True)[1], count)
        suffixes = [""] if count == 1 else [f"-{name}" for name in self.ranges]
        return [self.channels[channel] + suffixes[at] for channel, at in zip(channels, ranges, strict=True)]

    def model(self, relative_errors: np.ndarray) -> list[dict[str, Any]]:
        """The part `channels` of a workspace, in which the simulation has `relative_errors[bins]`."""
        factors = self.factors
        # pyhf adds the samples' errors in quadrature, and divides by the sum of their nominal counts.
        scale = relative_errors * self.nominal.sum(axis=1) / np.linalg.norm(self.nominal, axis=1)
        errors = np.abs(self.nominal) * scale[:, None]

        def sample(name: str, component: int, bins: np.ndarray, of_range: str) -> dict[str, Any]:
            modifiers: list[dict[str, Any]] = [
                {"name": factors[component], "type": "normfactor", "data": None},
                {
                    "name": f"simulation-{of_range}",
                    "type": "staterror",
                    "data": errors[bins, component].tolist(),
                },
            ]
            for nuisance, up, down in zip(self.nuisances, self.ups, self.downs, strict=True):
                sides = {"hi_data": up[bins, component].tolist(), "lo_data": down[bins, component].tolist()}
                modifiers.append({"name": nuisance, "type": "histosys", "data": sides})
            return {"name": name, "data": self.nominal[bins, component].tolist(), "modifiers": modifiers}

        return [
            {
                "name": name,
                "samples": [sample(*own, bins, name) for own in zip(self.channels, components, strict=True)],
            }
            for (name, bins), components in zip(self.ranges.items(), self.binning.components.T, strict=True)
        ]

    def workspace(
        self, observed: np.ndarray, factors: np.ndarray, relative_errors: np.ndarray, centres: np.ndarray
    ) -> dict[str, Any]:
        """The whole workspace.

        Args:
            observed: [bins], the data.
            factors: [components], where a fit is to start.
            relative_errors, centres: [bins], of the constraints on the simulation's own factors.
        """
        parameters: list[dict[str, Any]] = [
            {"name": name, "inits": [float(value)], "bounds": [[0.0, max(1.0, 10 * float(value))]]}
            for name, value in zip(self.factors, factors, strict=True)
        ]
        for name, bins in self.ranges.items():
            # A bin that the simulation all but misses can be off by a large factor.
            bounds = [[1e-10, 10 * (1 + float(error))] for error in relative_errors[bins]]
            parameters.append(
                {"name": f"simulation-{name}", "auxdata": centres[bins].tolist(), "bounds": bounds}
            )
        return {
            "version": "1.0.0",
            "channels": self.model(relative_errors),
            "observations": [
                {"name": name, "data": observed[bins].tolist()} for name, bins in self.ranges.items()
            ],
            "measurements": [
                {"name": "fractions", "config": {"poi": self.factors[0], "parameters": parameters}}
            ],
        }
