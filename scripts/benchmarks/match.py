"""bdgcnn against ParticleNet and the Particle Transformer, on the same inputs and splits of three samples.

Each result is kept in the output folder, so the parts can run as separate jobs: the peers' trainings on a
GPU, and all the timings on one CPU core.
"""

import argparse
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import KEEP_MEMORY, children_on, in_new_process
from benchmarks.samples import samples

RATES = {"ParticleNet": (1e-3, 3e-3, 1e-2), "ParT": (3e-4, 1e-3, 3e-3), "ParT-small": (1e-3, 3e-3, 1e-2)}
EPOCHS, BATCH = 24, 256
# The CPU time of a peer's training is that of this many steps, scaled up to all of them.
TIMED_STEPS = 2
EFFICIENCY = 0.8


def config_of(arguments: argparse.Namespace, sample: str, *settings: str) -> Any:
    import bdgcnn

    own = samples(arguments.shared)[sample]
    shared = [
        f"data.files='{own.files}'",
        f"output={arguments.output / sample}",
        "systematics=null",
        "targets=null",
    ]
    return bdgcnn.load_config(own.config, [*shared, *settings])


class PeerTraining:
    """A peer with the sample's inputs, splits and augmentation. Every point has the event features too."""

    def __init__(
        self, arguments: argparse.Namespace, sample: str, name: str, rate: float, device: str
    ) -> None:
        import torch

        from bdgcnn.data.streams import EventStream
        from bdgcnn.training.augment import Augmenter
        from bdgcnn.training.dataset import Dataset
        from benchmarks.peers import full_size_peer

        energy = samples(arguments.shared)[sample].energy
        self.config = config_of(arguments, sample, f"points.pairs={{energy: {energy}, direction: [u, v]}}")
        self.dataset = Dataset.for_training(EventStream.of_config(self.config))
        self.inputs, self.augment = self.dataset.inputs(self.config), Augmenter(self.config)
        torch.manual_seed(1)
        self.peer = full_size_peer(name, self.config, self.dataset.sample.rows["size"].mean()).to(device)
        self.device = device
        self.steps = math.ceil(len(self.dataset.train) / BATCH)
        self.optimiser = torch.optim.AdamW(self.peer.parameters(), fused=True)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(
            self.optimiser, rate, total_steps=EPOCHS * self.steps
        )
        self.random = np.random.default_rng(1)

    def _logits(self, batch: Any) -> Any:
        return self.peer(*(part.to(self.device) for part in self.peer.padded(self.inputs, batch)))

    def epoch(self) -> Iterator[None]:
        """One step for each item."""
        import torch

        self.peer.train()
        for chosen in np.array_split(self.random.permutation(self.dataset.train), self.steps):
            batch = self.augment.take(self.dataset.sample, chosen, self.random)
            channels = torch.tensor(batch.rows["channel"].tolist(), device=self.device)
            self.optimiser.zero_grad()
            torch.nn.functional.cross_entropy(self._logits(batch), channels).backward()
            self.optimiser.step()
            self.schedule.step()
            yield

    def score(self, sample: Any, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `fit_temperature` takes them."""
        import torch

        self.peer.eval()
        with torch.no_grad():
            parts = [
                self._logits(sample.take(part)) for part in np.array_split(chosen, 1 + len(chosen) // 512)
            ]
        return torch.cat(parts).cpu().numpy()[None], sample.rows["channel"][chosen], np.ones(len(chosen))


def held_out(arguments: argparse.Namespace, sample: str, config: Any) -> Any:
    from bdgcnn.data.cache import cached_sample
    from bdgcnn.data.streams import EventStream

    return cached_sample(
        EventStream.of_config(config.with_data(files=samples(arguments.shared)[sample].test))
    ).sample


def train_peer(arguments: argparse.Namespace, sample: str, name: str, rate: float) -> dict[str, Any]:
    """The epoch with the best validation NLL is kept, with its temperature."""
    import torch

    from bdgcnn.stats.predictions import softmax
    from bdgcnn.stats.reliability import fit_temperature, tempered_nll

    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high")
    training = PeerTraining(arguments, sample, name, rate, arguments.device)
    best: dict[str, Any] = {"validation_nll": math.inf}
    for epoch in range(1, EPOCHS + 1):
        list(training.epoch())
        scored = training.score(training.dataset.sample, training.dataset.validation)
        temperature = fit_temperature(*scored)
        if (nll := tempered_nll(*scored, temperature).value) < best["validation_nll"]:
            best = {"validation_nll": nll, "epoch": epoch, "temperature": temperature, "rate": rate}
            state = {key: tensor.clone() for key, tensor in training.peer.state_dict().items()}
    training.peer.load_state_dict(state)
    test = held_out(arguments, sample, training.config)
    logits, channels, _ = training.score(test, np.arange(len(test)))
    return best | {"probabilities": softmax(logits[0] / best["temperature"]), "channels": channels}


def time_peer(arguments: argparse.Namespace, sample: str, name: str) -> dict[str, Any]:
    training = PeerTraining(arguments, sample, name, RATES[name][0], "cpu")
    steps = training.epoch()
    next(steps)
    started = time.process_time()
    list(islice(steps, TIMED_STEPS))
    return {"cpu_seconds": (time.process_time() - started) / TIMED_STEPS * EPOCHS * training.steps}


def train_bdgcnn(arguments: argparse.Namespace, sample: str, with_pairs: bool) -> dict[str, Any]:
    """With no `model`, and nothing in `training` but the augmentation. All of `train` is timed."""
    import bdgcnn

    energy = samples(arguments.shared)[sample].energy
    pairs = f"{{energy: {energy}, direction: [u, v]}}" if with_pairs else "null"
    settings = [f"points.pairs={pairs}", "model=null", "training.epochs=auto", "training.device=cpu"]
    run = bdgcnn.train(config_of(arguments, sample, *settings, *arguments.settings), overwrite=True)
    seconds = time.process_time()
    test = held_out(arguments, sample, run.config)
    parts = [predictions.mean for _, predictions in run.model.predict(test, np.arange(len(test)))]
    return {"probabilities": np.concatenate(parts), "channels": test.rows["channel"], "cpu_seconds": seconds}


def keep(path: Path, work: Callable[..., dict[str, Any]], *arguments: Any) -> None:
    if not path.exists():
        np.savez_compressed(path, **work(*arguments))


def figures(probabilities: np.ndarray, channels: np.ndarray, weights: np.ndarray) -> list[float]:
    """The NLL, the accuracy, and the geometric mean over the channels of the background's rejection."""
    from bdgcnn.stats.reliability import negative_log
    from bdgcnn.stats.resolution import quantiles

    rejections = []
    for channel, column in enumerate(probabilities.T):
        own = channels == channel
        (threshold,) = quantiles(column[own], weights[own], np.array([1 - EFFICIENCY]))
        rejections.append(weights[~own].sum() / (weights[~own] @ (column[~own] >= threshold) + 0.5))
    nll = np.average(negative_log(probabilities[np.arange(len(channels)), channels]), weights=weights)
    accuracy = np.average(probabilities.argmax(axis=1) == channels, weights=weights)
    return [nll, accuracy, np.exp(np.log(rejections).mean())]


def table(folder: Path, sample: str) -> Iterator[str]:
    """Each peer at the rate with the best validation NLL. Errors are of the difference from the first row."""
    results = {
        path.stem.split("_")[1]: dict(np.load(path)) for path in sorted(folder.glob(f"{sample}_bdgcnn*.npz"))
    }
    for name in RATES:
        trainings = [dict(np.load(path)) for path in folder.glob(f"{sample}_{name}_rate*.npz")]
        if trainings:
            best = min(trainings, key=lambda own: own["validation_nll"])
            timing = folder / f"{sample}_{name}_time.npz"
            results[f"{name}, rate {best['rate']:g}"] = best | (
                dict(np.load(timing)) if timing.exists() else {}
            )
    if not results:
        return
    first = next(iter(results.values()))
    replicas = np.random.default_rng(0).exponential(size=(100, len(first["channels"])))
    for name, own in results.items():
        assert (own["channels"] == first["channels"]).all()
        values = figures(own["probabilities"], own["channels"], np.ones(replicas.shape[1]))
        differences = [
            np.diff(
                [figures(one["probabilities"], one["channels"], weights) for one in (first, own)], axis=0
            )[0]
            for weights in replicas
        ]
        errors = np.std(differences, axis=0)
        cells = [
            f"{value:.{digits}f}" + (f" ± {error:.{digits}f}" if error else "")
            for value, error, digits in zip(values, errors, (4, 4, 1), strict=True)
        ]
        yield f"| {sample} | {name} | {' | '.join(cells)} | {own.get('cpu_seconds', math.nan) / 60:.1f} |"


def main(arguments: argparse.Namespace) -> None:
    folder = arguments.output
    folder.mkdir(parents=True, exist_ok=True)
    names = arguments.samples or list(samples(arguments.shared))
    parts = arguments.parts or ["peers", "times", "bdgcnn"]
    if "peers" in parts:
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as processes:
            jobs = [
                processes.submit(
                    keep,
                    folder / f"{sample}_{name}_rate{rate:g}.npz",
                    train_peer,
                    arguments,
                    sample,
                    name,
                    rate,
                )
                for sample, name in product(names, RATES)
                for rate in RATES[name]
            ]
            for job in jobs:
                job.result()
    for sample in names:
        for name in RATES if "times" in parts else ():
            with children_on(1, **KEEP_MEMORY):
                in_new_process(keep, folder / f"{sample}_{name}_time.npz", time_peer, arguments, sample, name)
        for name, with_pairs in (("bdgcnn", False), ("bdgcnn with pairs", True)) if "bdgcnn" in parts else ():
            with children_on(1):
                in_new_process(
                    keep, folder / f"{sample}_{name}.npz", train_bdgcnn, arguments, sample, with_pairs
                )
    print(
        f"| sample | | NLL | accuracy | rejection at {EFFICIENCY:.0%} | CPU minutes |\n" + "| --- " * 6 + "|"
    )
    for sample in names:
        print(*table(folder, sample), sep="\n")
