"""Training and prediction speed, beside the peers and the sgemm ceiling."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any

from benchmarks.processes import KEEP_MEMORY, children_on, command, in_new_process, train_briefly
from benchmarks.scale import repeat_file

PEERS = (
    ("ParticleNet-Lite", "ParticleNetLite", False),
    ("ParticleNet-Lite, Bayesian", "ParticleNetLite", True),
    ("our architecture in PyG, Bayesian", "ObviousDGCNN", True),
)
BATCH_SIZES = {"cpu": (8, 16, 32, 64, 128), "cuda": (128, 512, 2048)}
SECONDS_PER_TRIAL = 1.5
#: How many times over the file's events are taken, for training and for prediction.
REPEATS = {"cpu": (1, 15), "cuda": (25, 25)}
# As for the demo's own files, however many events are timed.
USUAL = ("model={widths: [32, 32, 32, 32], fused_width: 64, head: [64]}", "training.batch_size=128")
LAUNCHES = ("cudaLaunchKernel", "cuLaunchKernel", "cudaGraphLaunch", "cudaMemcpy", "cudaMemset")


def calls_per_second(call: Callable[[], object], device: str) -> float:
    import torch

    def finish() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    call(), call()
    started, calls = finish(), 0
    while time.perf_counter() - started < SECONDS_PER_TRIAL:
        call()
        calls += 1
    return calls / (finish() - started)


def scored_events(run: Path, file: str) -> tuple[Any, Any]:
    """The run, and the file's usable events."""
    import bdgcnn
    from bdgcnn.data.cache import cached_sample
    from bdgcnn.data.streams import EventStream

    loaded = bdgcnn.load(run, "cpu")
    return loaded, cached_sample(EventStream.of_config(loaded.config.with_data(files=file))).sample


def time_peer(kind: str, bayesian: bool, run: Path, file: str, device: str) -> list[tuple[float, int]]:
    """The best (events a second, batch size) for training and for bare forward passes."""
    import numpy as np
    import torch

    from benchmarks import peers

    loaded, sample = scored_events(run, file)
    peer = getattr(peers, kind)(loaded.config)
    peer = (peer.made_bayesian() if bayesian else peer).to(device)
    optimiser = torch.optim.Adam(peer.parameters())

    def train(batches: Any) -> None:
        inputs, channels = next(batches)
        optimiser.zero_grad()
        (torch.nn.functional.cross_entropy(peer.train()(*inputs), channels) + 1e-4 * peer.kl()).backward()
        optimiser.step()

    @torch.inference_mode()
    def forward(batches: Any) -> None:
        peer.eval()(*next(batches)[0])

    rates: list[list[tuple[float, int]]] = [[], []]
    for size in BATCH_SIZES[device.partition(":")[0]]:
        prepared = []
        for first in range(0, min(len(sample) - size, 64 * size), size):
            batch = sample.take(np.arange(first, first + size))
            inputs = peer.inputs(loaded.model.inputs.clouds(batch).to(torch.device(device)))
            prepared.append((inputs, torch.tensor(batch.rows["channel"].tolist(), device=device)))
        for found, call in zip(rates, (train, forward), strict=True):
            found.append((size * calls_per_second(partial(call, cycle(prepared)), device), size))
    return [max(found) for found in rates]


def ceiling(run: Path, file: str, device: str) -> tuple[float, float, str]:
    """sgemm's FLOP/s, our matrix products' FLOP for one event and draw, and the hardware."""
    import torch

    loaded, sample = scored_events(run, file)
    network, points = loaded.model.members[0].network, sample.rows["size"].mean()
    head = sum(layer.in_features * layer.out_features for layer in network.head)
    per_point = sum(p[:-1].numel() for name, p in network.named_parameters() if name.endswith(".mean")) - head
    matrix = torch.randn([1536 if device == "cpu" else 8192] * 2, device=device)
    # On the CPU, the better of torch's BLAS and NumPy's.
    squares: list[Any] = [matrix, matrix.numpy()] if device == "cpu" else [matrix]
    rate = max(calls_per_second(partial(square.__matmul__, square), device) for square in squares)
    processor = next(row for row in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in row)
    hardware = processor.partition(": ")[2] if device == "cpu" else torch.cuda.get_device_name(device)
    return 2 * len(matrix) ** 3 * rate, 2 * (per_point * points + head), hardware


def trunk_passes(run: Path, draws: int) -> int:
    """How many trunks an event goes through for that many draws, some of which may share one."""
    import bdgcnn
    from bdgcnn.model.model import Draws

    return sum(
        len(part.trunks) for part in Draws(bdgcnn.load(run, "cpu").model.members, draws).parts.values()
    )


def count_launches(run: Path, file: str) -> dict[str, dict[str, float]]:
    """What the host launches, copies included, and the kernels that run: for a step and a scoring batch."""
    import numpy as np
    import torch

    import bdgcnn
    from bdgcnn.data.streams import EventStream
    from bdgcnn.training.dataset import Dataset
    from bdgcnn.training.trainer import Trainer

    def counted(call: Callable[[], object]) -> dict[str, float]:
        call(), call()
        with torch.profiler.profile() as profile:
            call()
            torch.cuda.synchronize()
        on_card = [event for event in profile.events() if event.device_type.name == "CUDA"]
        launches = sum(event.name.startswith(LAUNCHES) for event in profile.events())
        busy = sum(event.device_time for event in on_card)
        return {"launches": launches, "kernels": len(on_card), "microseconds_on_card": busy}

    loaded = bdgcnn.load(run, "cuda")
    dataset = Dataset.for_training(EventStream.of_config(loaded.config.with_data(files=file)))
    scorer, chosen = loaded.scorer(), np.arange(512)
    scoring = counted(lambda: list(scorer.score(dataset.sample, chosen)))
    trainers = [Trainer(member, loaded.model.inputs, dataset) for member in loaded.model.members]
    batch, generator = next(trainers[0].problem.epoch(0)), torch.Generator("cuda")
    steps = count()
    training = counted(lambda: [trainer.step(batch, generator, next(steps)) for trainer in trainers])
    return {"training step of all members": training, "scoring batch": scoring}


def time_bdgcnn(
    arguments: argparse.Namespace, run: Path, files: list[Path], draws: int
) -> tuple[float, float]:
    """Training events a second over all members, validation included; and the seconds for `predict`."""
    train_briefly(arguments, run, "training.epochs=4", f"data.files={files[0]}", *USUAL)
    events = json.loads((run / "run.json").read_text())["sample"]["splits"]["train"]
    history = json.loads((run / "history.json").read_text())
    options = ["--output", run / "out", "--draws", draws, "--device", arguments.device, "--score-fitted"]
    seconds, _ = command("predict", run, files[1], *options)
    return events * len(history) / max(record["elapsed"] for record in history), seconds


def measure(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    from bdgcnn.cores import granted_cores

    kind, draws, ours = arguments.device.partition(":")[0], arguments.draws or 32, {}
    files = [folder / f"{name}.root" for name in ("train", "predict")]
    counts = [
        in_new_process(repeat_file, arguments.file, *own) for own in zip(files, REPEATS[kind], strict=True)
    ]
    train_briefly(arguments, folder / "warm_up", "posterior.members=1")  # compiles the kernels
    cores = granted_cores()
    for count_of_cores in sorted({1, cores}) if kind == "cpu" else [cores]:
        run = folder / f"on{count_of_cores}"
        with children_on(count_of_cores):
            rate, seconds = time_bdgcnn(arguments, run, files, draws)
        ours[count_of_cores] = {
            "training": rate,
            "prediction": counts[1] * draws / seconds,
            "seconds": seconds,
        }
    with children_on(cores, **KEEP_MEMORY):
        shared = (folder / "warm_up", arguments.file, arguments.device)
        flops, work, hardware = in_new_process(ceiling, *shared)
        theirs = {name: in_new_process(time_peer, peer, bayesian, *shared) for name, peer, bayesian in PEERS}
        launches = in_new_process(count_launches, run, arguments.file) if kind == "cuda" else {}
    return {
        "hardware": hardware,
        "cores": cores,
        "events": counts[1],
        "draws": draws,
        "trunk_passes": in_new_process(trunk_passes, run, draws),
        "sgemm_flops": flops,
        "flop_per_pass": work,
        "bdgcnn": ours,
        "peers": theirs,
        "launches": launches,
    }


def show(found: dict[str, Any]) -> None:
    heading = "{hardware}, {cores} core(s); {events:,} events, {draws} draws from {trunk_passes} trunk passes"
    print(heading.format(**found), end="\n\n")
    print("| | training, events/s | prediction, event-draws/s |\n| --- | --- | --- |")
    for name, best in found["peers"].items():
        print(f"| {name} | " + " | ".join(f"{rate:,.0f} (batch {size})" for rate, size in best) + " |")
    for cores, own in found["bdgcnn"].items():
        print(
            f"| bdgcnn, {cores} core(s) | {own['training']:,.0f} | {own['prediction']:,.0f} "
            f"({own['seconds']:.1f} s) |"
        )
    print()
    for name, ((trains, _), (predicts, _)) in found["peers"].items():
        print(
            f"over {name}: training {own['training'] / trains:.1f}×, prediction "
            f"{own['prediction'] / predicts:.1f}×"
        )
    rate, flops = own["prediction"] * found["trunk_passes"] / found["draws"], found["sgemm_flops"]
    print(
        f"trunk passes a second: {rate:,.0f}, or {rate * found['flop_per_pass'] / flops:.1%} of sgemm's "
        f"{flops / 1e9:,.0f} GFLOP/s"
    )
    for name, counts in found["launches"].items():
        print(
            "{}: {launches} launches, {kernels} kernels, {microseconds_on_card:.0f} µs of kernels".format(
                name, **counts
            )
        )


def main(arguments: argparse.Namespace) -> dict[str, Any]:
    from bdgcnn.config import load_config

    if load_config(arguments.config, arguments.settings).posterior.method == "point":
        raise SystemExit("A point estimate has no draws to time. Choose another posterior.method.")
    with tempfile.TemporaryDirectory() as folder:
        found = measure(arguments, Path(folder))
    show(found)
    return found
