"""Each command and interface, on each sample and on large clouds; and each way of saving a large input."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import awkward as ak
import numpy as np
import uproot

from benchmarks.processes import children_on, command, in_new_process
from benchmarks.samples import samples

HITS_MERGED, COPIES, ONNX_EVENTS = 17, 40, 200


def save(path: Path, columns: dict[str, Any]) -> Path:
    with uproot.recreate(path, compression=uproot.ZSTD(1)) as file:
        tree = file.mktree("taus", {name: column.type.content for name, column in columns.items()})
        for start in range(0, len(columns["event"]), 25_000):
            tree.extend(
                {name: ak.to_packed(column[start : start + 25_000]) for name, column in columns.items()}
            )
    return path


def read(path: Path) -> dict[str, Any]:
    with uproot.open(path) as file:
        return file[file.keys()[0]].arrays(how=dict)


def large_clouds(source: Path, target: Path) -> Path:
    """Each event gets the hits of several: about 1,500."""
    columns = read(source)
    count = len(columns["event"]) // HITS_MERGED
    for name, column in columns.items():
        groups = ak.unflatten(column[: count * HITS_MERGED], HITS_MERGED)
        columns[name] = ak.flatten(groups, axis=2) if column.ndim > 1 else groups[:, 0]
    return save(target, columns)


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def from_python(folder: Path, file: Path) -> list[str]:
    """Events a second in memory, and ONNX's time for one."""
    import bdgcnn
    from bdgcnn.io.finding import given_sources
    from bdgcnn.onnx.check import Exported
    from bdgcnn.onnx.events import real_events

    run, events = bdgcnn.load(folder / "run", "cpu"), ak.Array(read(file))
    run.predict(events[:10])
    rate = len(events) / seconds_of(lambda: run.predict(events))
    model, some = (
        Exported((folder / "m.onnx").read_bytes(), cmssw=False),
        real_events(given_sources(file), run.config)[:ONNX_EVENTS],
    )
    each = seconds_of(lambda: [model(event.points, event.event_features) for event in some]) / len(some)
    return [f"{len(events):,}", f"{rate:,.0f}", f"{1000 * each:.2f}"]


def host_microseconds(folder: Path, file: Path) -> float:
    """What `predict` spends on an event outside the two compiled kernels, which a GPU would take over."""
    import bdgcnn
    from bdgcnn.model import reference
    from bdgcnn.nn.kernels import trunk

    in_kernels: list[float] = []

    def timed(kernel: Callable[..., None]) -> Callable[..., None]:
        return lambda *given: in_kernels.append(seconds_of(lambda: kernel(*given)))

    run = bdgcnn.load(folder / "run", "cpu")
    run.predict(ak.Array(read(file))[:10])
    with (
        mock.patch.object(trunk, "forward", timed(trunk.forward)),
        mock.patch.object(reference, "ranked_distances", timed(reference.ranked_distances)),
    ):
        total = seconds_of(lambda: bdgcnn.predict(run, file, folder / "host", score_fitted=True))
    return 1e6 * (total - sum(in_kernels)) / len(read(file)["event"])


def one_sample(
    config: Path, files: Path, test: Path, folder: Path, settings: list[str], skip: str = ""
) -> list[str]:
    run = folder / "run"
    settings = [f"data.files='{files}'", f"output={run}", "training.epochs=1", "systematics=null", *settings]
    lines: list[Sequence[object]] = [
        ["train", "--config", config, *(f"--set={setting}" for setting in settings)],
        ["inspect", test],
        *([name, run, test, "--output", folder / name] for name in ("predict", "evaluate", "fractions")),
        ["explain", run, test, "--events", 400, "--output", folder / "explain"],
        ["select", run, test, "--count", 100, "--output", folder / "best.root"],
        ["export", run, test, "--output", folder / "m.onnx"],
    ]
    cells = ["" if line[0] == skip else f"{command(*line)[0]:.1f}" for line in lines]
    return [*in_new_process(from_python, folder, test), *cells]


def ways_of_saving(source: Path, folder: Path) -> None:
    """`predict` of a million particle-flow events."""
    plain = {name: ak.concatenate([column] * COPIES) for name, column in read(source).items()}
    plain["event"] = ak.Array(np.arange(len(plain["event"])))
    blocks = np.random.default_rng(0).permutation(np.arange(len(plain["event"])).reshape(COPIES, -1)).ravel()
    friend = save(
        folder / "friend.root", {name: plain[name][blocks] for name in ("run", "event", "pf_energy")}
    )
    ak.to_parquet(ak.Array(plain), folder / "a.parquet", row_group_size=25_000)
    main = save(folder / "main.root", {name: column for name, column in plain.items() if name != "pf_energy"})
    ways: dict[str, list[object]] = {
        "a TTree": [save(folder / "plain.root", plain)],
        "a shuffled friend, and a cut with Sum$": [
            main,
            f"--set=data.friends={friend}",
            "--set=data.cut=Sum$(pf_energy) > 0",
        ],
        "Parquet": [folder / "a.parquet"],
    }
    for name, given in ways.items():
        seconds, memory = command("predict", folder / "run", *given, "--output", folder / "large")
        print(
            f"{len(blocks):,} particle-flow events from {name}: {seconds:.0f} s, {memory:.0f} MB", flush=True
        )


def main(arguments: argparse.Namespace) -> None:
    from benchmarks.scale import repeat_file

    columns = [
        "events",
        "`run.predict`, events/s",
        "ONNX, ms",
        "`train`, one epoch",
        *(
            f"`{name}`"
            for name in ("inspect", "predict", "evaluate", "fractions", "explain", "select", "export")
        ),
    ]
    print(f"| | {' | '.join(columns)} |\n" + "| --- " * (len(columns) + 1) + "|")
    with tempfile.TemporaryDirectory() as name:
        folder, known = Path(name), samples(arguments.shared)
        for sample, own in known.items():
            print(
                f"| {sample} | "
                f"{' | '.join(one_sample(own.config, own.files, own.test, folder / sample, []))} |",
                flush=True,
            )
        own = known["calorimeter"]
        train, test = (
            large_clouds(own.test.with_name(f"balanced_{at}.root"), folder / f"{at}.root") for at in (1, 5)
        )
        cells = one_sample(
            own.config,
            train,
            test,
            folder / "large",
            ["points.max=null", "channels={lepton: [0, 1], hadron: [2, 3, 4, 5, 6, 7]}", "report=null"],
            skip="fractions",  # Merged events have no true channel to fit.
        )
        print(f"| 1,500 points | {' | '.join(cells)} |\n")
        few = save(folder / "few.root", {name: column[:100] for name, column in read(own.test).items()})
        print(
            "100 events: "
            f"{command('predict', folder / 'calorimeter' / 'run', few, '--output', folder / 'few')[0]:.1f} s"
        )
        repeat_file(str(own.test), folder / "many.root", 5)
        with children_on(1):
            print(
                "Host time: "
                f"{in_new_process(host_microseconds, folder / 'calorimeter', folder / 'many.root'):.0f} µs "
                "an event"
            )
        ways_of_saving(known["particle-flow"].test, folder / "particle-flow")
