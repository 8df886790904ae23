"""Are the fitted fractions unbiased, and their errors true? Pseudo-experiments from labelled files.

Each experiment draws both its data and its simulation anew from the files' events, with replacement. If the
run declares systematics, the data are first shifted to random values of them all, and scored there.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

import bdgcnn
from bdgcnn.analysis.fit_inputs import FitInputs, fit_config
from bdgcnn.analysis.samples import ScoredSimulation, Surveyed, variation_of
from bdgcnn.config import with_settings
from bdgcnn.config.mix import read_mix
from bdgcnn.data.shifts import Shifted, Shifts
from bdgcnn.data.streams import EventStream
from bdgcnn.io.fit_tree import FitRows, Seen
from bdgcnn.model.chunks import ScoredChunk
from bdgcnn.model.scoring import Scorer
from bdgcnn.stats.fractions import FractionFit
from bdgcnn.stats.templates import Counts

# The goodness of fit takes far longer than the fit, so only this many experiments have it.
TESTED = 100


def draw_nuisances(systematics: Shifts, count: int) -> np.ndarray:
    """[count, systematics]: a Latin hypercube, so that a few points have the priors' mean and width."""
    shares = qmc.LatinHypercube(len(systematics), scramble=False, seed=0).random(count)
    is_one_sided = [shift.is_one_sided for shift in systematics.values()]
    return ndtri(np.where(is_one_sided, (1 + shares) / 2, shares))


def score_at(scorer: Scorer, stream: EventStream, points: np.ndarray) -> list[Seen]:
    """The held-out rows of `stream` at each of the `points` in the nuisances, in the order of the pool."""
    parts: list[list[Seen]] = [[] for _ in points]
    for events in stream.read("shifting"):
        for own, nuisances in zip(parts, points, strict=True):
            pairs = zip(scorer.config.systematics.items(), nuisances, strict=True)
            shifts = [Shifted(name, shift, shift.strength(value)) for (name, shift), value in pairs]
            own.append(ScoredChunk(scorer, events).under(shifts).seen.take(events.held_out))
    return [Seen.joined(own) for own in parts]


@dataclass(frozen=True)
class Study:
    """The `pool` of events under some `systematics`, and the same `shifted` to the true `points`."""

    pool: ScoredSimulation
    systematics: Shifts
    points: np.ndarray
    shifted: list[Seen]
    random: np.random.Generator

    def _pick(self, counts: np.ndarray) -> np.ndarray:
        """The positions of that many events of each channel. Weights become frequencies."""
        picks = []
        for channel, count in enumerate(counts):
            own = np.flatnonzero(self.pool.channels == channel)
            weights = self.pool.fit.nominal.weights[own]
            picks.append(self.random.choice(own, count, p=weights / weights.sum()))
        return np.concatenate(picks)

    def _simulation(self, counts: np.ndarray) -> ScoredSimulation:
        chosen = self._pick(counts)
        unweighted = {
            knot: seen.take(chosen)._replace(weights=np.ones(len(chosen)))
            for knot, seen in self.pool.fit.everything
        }
        fit = FitRows(unweighted[None], {knot: seen for knot, seen in unweighted.items() if knot})
        channels = self.pool.channels[chosen]
        bins = (fit.nominal.cells[0] >= 0) * len(counts) + channels
        fates = Counts.of(bins, fit.nominal.weights, 2 * len(counts)).reshaped(2, -1)
        return ScoredSimulation(
            channels, self.pool.content_hashes[chosen], fit, fates, self.pool.has_unclaimed
        )

    def fit(self, point: int, expected: np.ndarray, simulated: int) -> FractionFit:
        """One experiment at that `point`, with `expected[channels]` data and that many `simulated`."""
        scored = self._simulation(np.full(len(expected), simulated // len(expected)))
        regions = scored.regions(())
        data = self.shifted[point].take(self._pick(self.random.poisson(expected)))
        data = data.take(data.cells[0] >= 0)
        counts = Counts.of(
            regions.refine(data.cells, data.observers), np.ones(len(data.weights)), regions.grid.size
        )
        variations = {
            name: variation_of(name, shift, scored, {}, regions) for name, shift in self.systematics.items()
        }
        return FractionFit(scored.simulation(regions), counts, np.arange(len(expected)), variations)

    def run(self, truth: dict[str, float], events: int, simulated: int, experiments: int) -> None:
        shares = np.array([*truth.values()])
        rows, of_nuisances = [], []
        failed = 0
        for number in range(experiments):
            fit = self.fit(number % len(self.points), events * shares, simulated)
            residuals, errors = fit.fractions.values - shares, fit.fractions.errors()
            counted = fit.counted[:, 0] / fit.counted.sum()
            rows.append([residuals / errors, errors, residuals, counted - shares, fit.upper_limits >= shares])
            off = fit.nuisances.values - self.points[number % len(self.points)]
            of_nuisances.append([off / fit.nuisances.errors(), fit.nuisances.errors()])
            failed += number < TESTED and not fit.goodness_of_fit().passed
        pulls, errors, residuals, counted, covered = np.swapaxes(rows, 0, 1)
        print(
            f"\n{events:,} data and {simulated:,} simulated events; {failed} of the first "
            f"{min(TESTED, experiments)} fits fail\n"
        )
        print("| | " + " | ".join(truth) + " |\n" + "| --- " * (1 + len(truth)) + "|")
        for name, values, style in (
            ("true fraction", shares, ".4f"),
            ("pull mean", pulls.mean(axis=0), "+.2f"),
            ("pull width", pulls.std(axis=0), ".2f"),
            ("mean error", errors.mean(axis=0), ".4f"),
            ("bias of the fit", residuals.mean(axis=0), "+.4f"),
            ("bias of counting", counted.mean(axis=0), "+.4f"),
            ("below the upper limit", covered.mean(axis=0), ".3f"),
        ):
            print(f"| {name} | " + " | ".join(format(value, style) for value in values) + " |")
        for name, (own_pulls, own_errors) in zip(self.systematics, np.transpose(of_nuisances), strict=True):
            print(
                f"{name}: pull {own_pulls.mean():+.2f}, width {own_pulls.std():.2f}, error "
                f"{own_errors.mean():.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_argument("files", metavar="FILE", nargs="+", help="labelled events, with no negative weights")
    parser.add_argument("--priors", default="pdg", help="the true fractions")
    parser.add_argument(
        "--events", type=int, nargs="+", default=[4000], help="of the data; one study for each"
    )
    parser.add_argument("--simulated", type=int, nargs="+", default=[3200], help="likewise, in equal shares")
    parser.add_argument("--unclaimed", type=float, default=0.057, help="their share, if the files have any")
    parser.add_argument("--experiments", type=int, default=1000)
    parser.add_argument("--points", type=int, default=20, help="true values of the nuisances, taken in turn")
    parser.add_argument("--constrain", nargs="+", default=[], help="as for fractions")
    parser.add_argument("--set", dest="settings", metavar="KEY=VALUE", action="append", default=[])
    arguments = parser.parse_args()
    try:
        run = bdgcnn.load(arguments.run)
        config = fit_config(with_settings(run.config, arguments.settings), None, (), arguments.constrain)
        if any(shift.kind != "inputs" for shift in config.systematics.values()):
            parser.exit(2, "error: only systematics with set or keep can be drawn.\n")
        truth = read_mix(arguments.priors, run.channels.names, run.config.data, config.data)
        scorer = run.scorer(config, sets=False)
        stream = FitInputs(run, scorer).simulation(arguments.files)
        pool = ScoredSimulation.of(scorer, Surveyed.of(stream, "simulation"), config.systematics)
    except bdgcnn.InputError as error:
        parser.exit(2, f"error: {error}\n")
    if (
        (pool.fit.nominal.weights < 0).any()
        or not (pool.fates.sums[1] > 0).all()
        or not isinstance(stream, EventStream)
    ):
        parser.exit(
            2, "error: the files must hold every channel and no negative weights, and be no ntuples.\n"
        )
    shares = truth.shares
    if pool.has_unclaimed:
        shares = {name: share * (1 - arguments.unclaimed) for name, share in shares.items()}
        shares["unclaimed"] = arguments.unclaimed
    points, shifted = np.zeros((1, 0)), [pool.fit.nominal]
    if config.systematics:
        points = draw_nuisances(config.systematics, arguments.points)
        shifted = score_at(scorer, stream, points)
    study = Study(pool, config.systematics, points, shifted, np.random.default_rng(0))
    for events in arguments.events:
        for simulated in arguments.simulated:
            study.run(shares, events, simulated, arguments.experiments)


if __name__ == "__main__":
    main()
