"""The posterior's width against retraining on each sample, and on a toy whose truth is known."""

import argparse
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from scipy.special import softmax

from benchmarks.samples import samples

#: Each has its sample, the files of that, the number of parts, and the most training events in a part.
SAMPLES = {
    "pf-small": ("particle-flow", "pf_*.root", 8, 2100),
    "pf-large": ("particle-flow", "pf_*.root", 8, None),
    "calorimeter": ("calorimeter", "balanced_*.root", 4, None),
    "b-jets": ("b-jets", "*.root", 4, None),
}
TOY_EVENTS, TOY_PARTS = 24_000, 8
# Of each toy channel: the width of its cloud, and the mean of its points' log energy, whose width is 1.
TOY_WIDTHS, TOY_MEANS = np.array([1.0, 1.3, 1.0]), np.array([0.0, 0.0, 0.6])


def write_toy(path: Path) -> None:
    """Clouds of independent Gaussian points. Bayes' rule gives each cloud's true probabilities."""
    random = np.random.default_rng(0)
    label, sizes = random.integers(0, 3, TOY_EVENTS), random.integers(2, 10, TOY_EVENTS)
    own = np.repeat(label, sizes)
    x, y = random.normal(0, TOY_WIDTHS[own], (2, len(own)))
    energy = random.normal(TOY_MEANS[own])
    radial = -0.5 * (x**2 + y**2)[:, None] / TOY_WIDTHS**2 - 2 * np.log(TOY_WIDTHS)
    log_density = radial - 0.5 * np.square(energy[:, None] - TOY_MEANS)
    truth = softmax(np.add.reduceat(log_density, np.cumsum(sizes) - sizes), axis=1)
    columns = {name: ak.unflatten(values, sizes) for name, values in (("x", x), ("y", y), ("e", energy))}
    columns |= {"label": ak.Array(label), **{f"p{at}": ak.Array(truth[:, at].copy()) for at in range(3)}}
    with uproot.recreate(path) as file:
        file.mktree("toy", {name: column.type.content for name, column in columns.items()}).extend(columns)


def toy_config(folder: Path) -> dict:
    """Default settings for the toy, whose file is written into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_toy(folder / "toy.root")
    return {
        "output": folder,
        "data": {"files": folder / "toy.root", "label": "label", "observers": ["p0", "p1", "p2"]},
        "channels": {"narrow": 0, "wide": 1, "hot": 2},
        "points": {"coordinates": ["x", "y"], "features": ["x", "y", "e"]},
    }


def main(arguments: argparse.Namespace) -> None:
    from bdgcnn.commands import error_bars
    from bdgcnn.reporting.plots.style import with_error

    print("| sample | trainings × events | events | fifths | yields | efficiencies | correlation | NLL |")
    print("| --- " * 8 + "|")
    for name in arguments.samples or [*SAMPLES, "toy"]:
        folder = arguments.output / name
        settings = [f"output={folder}", f"training.device={arguments.device}", *arguments.settings]
        if name == "toy":
            plan = error_bars.prepare(
                toy_config(folder), folder, parts=TOY_PARTS, settings=settings, overwrite=True
            )
        else:
            sample, files, parts, events = SAMPLES[name]
            config, _, test, _ = samples(arguments.shared)[sample]
            settings.append(f"data.files={test.parent / files}")
            plan = error_bars.prepare(
                config, folder, parts=parts, events=events, settings=settings, overwrite=True
            )
        result = plan.run()
        found, fifths = result.widths, [ratio.value for ratio in result.widths.by_spread]
        cells = [
            name,
            f"{len(result.draws)} × {np.mean(result.training_events):,.0f}",
            with_error(*found.events),
            f"{np.nanmin(fifths):.2f} to {np.nanmax(fifths):.2f}",
            with_error(*found.yields),
            with_error(*found.efficiencies),
            f"{found.correlation.value:.2f}",
            f"{np.mean(result.as_json()['nll']):.3f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        if name == "toy":
            held = np.array([coverage(draws, result.rows["observers"]) for draws in result.draws])
            errors = held.std(axis=0, ddof=1) / np.sqrt(len(held))
            shares = " and ".join(map(with_error, held.mean(axis=0), errors))
            print(f"\nThe toy's 68% and 95% intervals hold its true probabilities in {shares} of the cases.")


def coverage(draws: np.ndarray, truth: np.ndarray) -> list[float]:
    """How often the mean of `draws[draws, events, channels]` is within 1, and 1.96, spreads of `truth`."""
    distances, spreads = np.abs(draws.mean(axis=0) - truth), draws.std(axis=0)
    return [float((distances < reach * spreads).mean()) for reach in (1.0, 1.96)]
