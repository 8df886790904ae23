"""`fractions`: fit the channels' fractions, and the nuisances, to unlabelled files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bdgcnn.analysis.fit_inputs import FitInputs, fit_config, fitted_channels
from bdgcnn.analysis.samples import ScoredSimulation, Surveyed, free_channels, score_data, variation_of
from bdgcnn.config import with_settings
from bdgcnn.config.channels import UNCLAIMED_NAME
from bdgcnn.config.loading import files_named
from bdgcnn.config.mix import ChannelMix, GivenMix, read_mix
from bdgcnn.errors import InputError
from bdgcnn.io.fit_tree import Knot
from bdgcnn.io.sources import Files
from bdgcnn.model import GivenRun, as_run
from bdgcnn.model.scoring import Scorer
from bdgcnn.outputs import OutputFolder
from bdgcnn.progress import log
from bdgcnn.reporting.fractions import FILES, Fractions, write_fractions
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.likelihood import GoodnessOfFit
from bdgcnn.stats.templates import Counts, Simulation

# The templates are known to ±2σ.
FARTHEST_TRUSTED_NUISANCE = 2.5


@dataclass(frozen=True)
class Expected:
    """That many scored `events` of a `mix` of channels; with None, of the simulation's."""

    events: float
    mix: ChannelMix | None

    def yields(self, simulation: Simulation, fitted: np.ndarray) -> np.ndarray:
        """[channels of the `simulation`]: they add up to `events` over those `fitted`."""
        shares = simulation.totals
        if self.mix:
            claimed = len(self.mix.shares)
            as_simulated = shares[claimed:] / shares[:claimed].sum()
            unclaimed = (
                as_simulated if self.mix.unclaimed is None else np.full(len(as_simulated), self.mix.unclaimed)
            )
            shares = np.append([*self.mix.shares.values()], unclaimed)
        if not shares[fitted].sum() > 0:
            raise InputError("--priors gives no share to any channel that is fitted.")
        return self.events * shares / shares[fitted].sum()


@dataclass(frozen=True)
class FractionsPlan:
    """A fit of the templates from `simulated` to `data`, both of which `scorer` scores.

    Attributes:
        others: the simulations that systematics name, by their knots.
        fitted: the positions of the channels that are not held at zero.
        edges: of the first observer's ranges, if its spectrum is wanted.
        folder: where the results go.
    """

    scorer: Scorer
    simulated: Surveyed
    others: dict[Knot, Surveyed]
    data: Surveyed | Expected
    fitted: np.ndarray
    edges: Sequence[float]
    folder: OutputFolder

    def run(self) -> Fractions:
        """Score the samples, fit, and write the results."""
        scorer, data = self.scorer, self.data
        fit, data_warnings = self._fit()
        if not fit.can_tell_channels_apart:
            raise InputError(
                f"{scorer.name} cannot tell all the channels apart in this simulation, so their "
                "fractions are not determined. Train longer, merge channels, or leave some out with "
                f"--without.{' Or give fewer --edges.' if self.edges else ''}"
            )
        goodness = None if isinstance(data, Expected) else fit.goodness_of_fit()
        warnings = [*self.simulated.warnings, *data_warnings, *self._warnings(fit, goodness)]
        of_data: dict[str, object] = (
            {"events": data.events}
            if isinstance(data, Expected)
            else {
                "events": data.findings.chosen,
                "data_weight": data.stream.files[0].weight,
                "counts": data.findings.tally.as_dict(),
                "files": [*map(str, data.stream.sources)],
            }
        )
        facts = {
            "expected": isinstance(data, Expected),
            "cut": scorer.config.data.cut,
            "priors_cut": scorer.model.config.data.cut,
            "constrained_by": scorer.config.data.observers[bool(self.edges) :],
            "simulation_counts": self.simulated.findings.tally.as_dict(),
            "simulation_files": [*map(str, self.simulated.stream.sources)],
            **of_data,
            **scorer.facts,
        }
        result = Fractions(
            fit, goodness, scorer.config, self.edges, self._mix(fit), scorer.warnings + warnings, facts
        )
        write_fractions(result, self.folder)
        for warning in warnings:
            log.warning("%s", warning)
        return result

    def _fit(self) -> tuple[FractionFit, list[str]]:
        """The fit, which is not yet made, and warnings about the data."""
        scorer = self.scorer
        systematics = scorer.config.systematics
        scored = ScoredSimulation.of(scorer, self.simulated, systematics)
        others = {knot: ScoredSimulation.of(scorer, other, {}) for knot, other in self.others.items()}
        regions = scored.regions(self.edges)
        simulation = scored.simulation(regions)
        variations = {
            name: variation_of(name, shift, scored, others, regions) for name, shift in systematics.items()
        }
        if isinstance(self.data, Surveyed):
            counts, warnings = score_data(scorer, self.data, scored, regions)
            return FractionFit(simulation, counts, self.fitted, variations), warnings
        yields = self.data.yields(simulation, self.fitted)
        # Only to show what counting would give; the fit takes the model's own expectation.
        factors = (
            np.isin(simulation.channels, self.fitted)
            * (yields / np.maximum(simulation.totals, 1e-300))[simulation.channels]
        )
        sums = Counts.of(simulation.cells[:1], factors * simulation.weights, regions.grid.size).sums
        return FractionFit(simulation, Counts(sums, sums), self.fitted, variations, expected_for=yields), []

    def _mix(self, fit: FractionFit) -> np.ndarray | None:
        """The fitted mix under the run's own cut, which is what `--priors` takes."""
        try:
            kept = self.simulated.stream.shares_kept_by_cut(self.scorer.model.config.data.cut)[fit.fitted]
        except InputError:  # the simulation lacks the branches of the run's own cut
            return None
        # A channel that only the looser cut lets in has no events under the run's.
        yields = np.nan_to_num(fit.yields.values / kept)
        return yields / yields.sum()

    def _warnings(self, fit: FractionFit, goodness: GoodnessOfFit | None) -> Iterator[str]:
        names = [*self.scorer.model.channels.names, UNCLAIMED_NAME]
        has_unclaimed = fit.simulation.has_unclaimed
        if goodness and not goodness.passed:
            yield (
                f"The fit fails ({goodness}). The files hold decays that no template has, or differ from the "
                "simulation in a way that no systematic declares, so the fractions are biased and their "
                "errors do not cover that."
            )
        for name, value in zip(fit.variations, fit.nuisances.values, strict=True):
            if abs(value) > FARTHEST_TRUSTED_NUISANCE:
                yield (
                    f"The nuisance {name} is fitted to {value:.1f}σ, far beyond the last template. Correct "
                    "the simulation for it, or declare a larger sigma."
                )
        if not has_unclaimed and isinstance(self.data, Surveyed) and self.data.chosen.squares[-1] > 0:
            yield (
                "The data have labels that no channel claims, and the simulation has none, so those events "
                "are counted as the channels that they resemble. Give --simulation that holds them."
            )
        if not has_unclaimed and self.simulated.dropped_unclaimed:
            yield (
                f"All the {self.simulated.dropped_unclaimed:,} simulated events that are in no channel are "
                "cut or lost, so the fractions are among the named channels alone."
            )
        efficiencies = fit.simulation.efficiencies()[0]
        for channel in fit.all_but_removed:
            yield (
                f"The cut keeps only {efficiencies[channel]:.1%} of {names[channel]}. Dividing by that makes "
                "every `fraction` uncertain, so use `selected_fraction` or `yield`."
            )


def prepare(
    run: GivenRun,
    files: Files | None = None,
    *,
    output: str | Path,
    simulation: Files | None = None,
    without: Sequence[str] = (),
    constrain: Sequence[str] = (),
    by: str | None = None,
    edges: Sequence[float] = (),
    expected: float | None = None,
    priors: GivenMix | None = None,
    draws: int | None = None,
    device: str | None = None,
    settings: Sequence[str] = (),
    overwrite: bool = False,
) -> FractionsPlan:
    """Fit the channels' fractions and the systematics' nuisances, and return the content of fractions.json.

    Args:
        run: a trained run, or its folder.
        files: the data, or the ntuples that `predict` wrote of them. They need no labels.
        output: the folder to write to.
        simulation: labelled files for the templates, or their ntuples; by default the run's own files. Labels
            that no channel claims get the template `unclaimed`.
        without: channels to hold at zero.
        constrain: up to three expressions, such as the total energy, whose bins measure the nuisances.
        by: an expression, in whose bins the yields are then fitted.
        edges: of those bins.
        expected: read no data, and give the errors to expect from this many scored events.
        priors: the mix of those events: "pdg", a mapping, or a file; by default the simulation's.
        draws: how many networks to draw from the posterior; by default the run's number.
        device: "auto", "cpu", "cuda" or "cuda:N"; by default a loaded run stays where it is.
        settings: changes to the run's config, each "key=VALUE" as for `--set`.
            They apply to both kinds of file.
        overwrite: replace results in `output`.
    """
    if expected is None and (files is None or priors is not None):
        raise InputError("Give the files to fit, or else --expected N. --priors goes only with --expected.")
    if expected is not None and not 1 <= expected <= 1e12:
        raise InputError(f"--expected must be a number of events from 1 to 1e12, not {expected!r}.")
    run = as_run(run, device)
    run.config.check_classifies("fractions")
    edges = [float(edge) for edge in edges]
    config = fit_config(with_settings(run.config, settings), by, edges, constrain)
    free = free_channels(run.channels.names, without)
    inputs = FitInputs(run, run.scorer(config, draws, sets=False))
    streams = {"simulation": inputs.simulation(simulation)}
    if files is not None and expected is None:
        streams["data"] = inputs.data(files)
    other_streams = inputs.other_simulations()
    reads = [name for stream in (*streams.values(), *other_streams.values()) for name in stream.locations]
    folder = OutputFolder.checked(output, FILES, overwrite, [*run.reads, *reads, *files_named(priors)])
    simulated = Surveyed.of(streams["simulation"], "simulation")
    fitted = fitted_channels(simulated, free)
    others = {knot: Surveyed.of(stream, f"simulation of {knot[0]}") for knot, stream in other_streams.items()}
    if expected is not None:
        log.info("The errors are those to expect from %s events. No data are read.", f"{expected:,.0f}")
        mix = None if priors is None else read_mix(priors, run.channels.names, run.config.data, config.data)
        return FractionsPlan(inputs.scorer, simulated, others, Expected(expected, mix), fitted, edges, folder)
    data = Surveyed.of(streams["data"], "data")
    if not data.chosen.sums.sum() > 0:
        raise InputError(f"No event with a positive total weight is left to fit: {data.findings}.")
    return FractionsPlan(inputs.scorer, simulated, others, data, fitted, edges, folder)
