"""A small sample that a network learns in a second, and helpers around it."""

import json

import awkward as ak
import numpy as np
import uproot

import bdgcnn
from bdgcnn.data.reader import Reader
from bdgcnn.data.splits import SPLITS, assign_splits
from bdgcnn.hashing import hash_ids
from bdgcnn.io.opening import open_tree
from bdgcnn.io.sources import Source
from bdgcnn.stats.conformal import CalibrationEvents

CHANNELS = ("narrow", "wide", "hot")
PITCH = 2 * np.pi / 1024


def toy_events(count, seed, sizes=None):
    """Showers on a grid of cells. The classes differ in width and in energy, and they overlap."""
    random = np.random.default_rng(seed)
    label = random.integers(0, 3, count).astype(np.int32)
    sizes = random.integers(1, 25, count) if sizes is None else np.asarray(sizes, np.int64)
    of_point = np.repeat(np.arange(count), sizes)
    width, points = np.array([2.0, 3.5, 2.0])[label][of_point], sizes.sum()
    row, column = (np.round(random.normal(0, width)) for _ in range(2))
    column += random.integers(0, 1024, count)[of_point]
    energy = random.lognormal(np.array([3.0, 3.0, 3.6])[label][of_point], 0.7, points)
    hits = {
        "hit_eta": (row * PITCH).astype(np.float32),
        "hit_phi": ((column % 1024 + 0.5) * PITCH - np.pi).astype(np.float32),
        "hit_e": np.ceil(energy).astype(np.float32),
    }
    return {
        "run": np.full(count, seed, np.uint32),
        "event": (np.arange(count) // 2).astype(np.uint64),
        "label": label,
        "energy": random.uniform(5, 45, count).astype(np.float32),
        "w": random.uniform(0.5, 1.5, count) * (1 + label),
        **{name: ak.unflatten(values, sizes) for name, values in hits.items()},
    }


# How 80 taus are spread over entries, and the settings that read them so.
TAUS = np.array([2, 0, 1, 3, 0] * 13 + [2])
PER_TAU = ["data.objects=tau_*", "data.label=tau_label", "data.observers=[]", "data.cut=tau_label != 1"]


def per_tau_events(events):
    columns = {name: ak.unflatten(events[name], TAUS) for name in ("hit_eta", "hit_phi", "hit_e")}
    return columns | {"event": np.arange(len(TAUS)), "tau_label": ak.unflatten(events["label"], TAUS)}


def toy_config(files, output, **changes):
    """`changes` replace keys, with __ between levels: data__cut="energy > 10"."""
    config = {
        "output": str(output),
        "data": {
            "files": files if isinstance(files, list) else str(files),
            "event_id": ["run", "event"],
            "label": "label",
            "observers": ["energy"],
            "split": {"calibration": 0.25},
        },
        "channels": {name: value for value, name in enumerate(CHANNELS)},
        "points": {
            "define": {"u": "hit_eta - mean(hit_eta)", "v": "delta_phi(hit_phi, circular_mean(hit_phi))"},
            "coordinates": ["u", "v"],
            "features": ["u", "v", "log(hit_e)"],
            "sort_by": "hit_e",
            "max": 20,
        },
        "model": {"widths": [16, 16], "fused_width": 16, "head": [16], "k": 4},
        "posterior": {"members": 2, "draws": 8},
        "training": {"epochs": 6, "batch_size": 64, "device": "cpu"},
    }
    for key, value in changes.items():
        *parents, last = key.split("__")
        section = config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = value
    return config


def write_config(path, config):
    path.write_text(json.dumps(config, indent=1))
    return path


def write_tree(path, columns, name="events", rntuple=False, per_basket=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    count = len(next(iter(columns.values())))
    types = {key: ak.Array(column).type.content for key, column in columns.items()}
    with path.open("w+b") as handle, uproot.recreate(handle, **options) as file:
        tree = (file.mkrntuple if rntuple else file.mktree)(name, types)
        for start in range(0, count, per_basket or max(count, 1)):
            stop = start + (per_basket or count)
            tree.extend({key: ak.to_packed(column[start:stop]) for key, column in columns.items()})
    return path


def take(columns, chosen):
    return {name: column[chosen] for name, column in columns.items()}


def in_split(run, events, name):
    """Whether the id of each event puts it in the run's split of that name."""
    splits = assign_splits(hash_ids([events["run"], events["event"]]), run.config.data.split)
    return splits == SPLITS.index(name)


def with_value(jagged, entry, value):
    """A copy whose first value in that entry is replaced."""
    values, sizes = np.array(ak.flatten(jagged)), np.array(ak.num(jagged))
    values[sizes[:entry].sum()] = value
    return ak.unflatten(values, sizes)


def read_ntuple(path):
    with path.open("rb") as handle, uproot.open(handle) as file:
        return file["bdgcnn"].arrays(how=dict)


def read_metadata(path):
    with path.open("rb") as handle, uproot.open(handle) as file:
        return json.loads(file["bdgcnn_metadata"])


def table(ntuple, kind, channels=CHANNELS):
    return np.stack([np.asarray(ntuple[f"bdgcnn_{kind}_{name}"]) for name in channels], axis=-1)


def predicted(run, columns, folder, name="in", **options):
    """The ntuple for some events."""
    (output,) = bdgcnn.predict(run, write_tree(folder / f"{name}.root", columns), folder / "out", **options)
    return read_ntuple(output)


def assert_same(first, second, ignoring=()):
    assert list(first) == list(second)
    for name in set(first) - set(ignoring):
        assert ak.array_equal(first[name], second[name], equal_nan=True), name


def read_clouds(path, labelled=False, **changes):
    """Preprocess a file. Returns its rows, and each row's points."""
    config = bdgcnn.load_config(toy_config(path, "unused", **changes))
    with open_tree(Source(str(path)), config.data.tree) as tree:
        reader = Reader(tree, config, labelled)
        samples = [chunk.sample for chunk in [reader.empty_chunk, *reader]]
    rows = np.concatenate([sample.rows for sample in samples])
    points = np.concatenate([sample.points for sample in samples])
    return rows, np.split(points, np.cumsum(rows["size"]))[:-1]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def hashes(count, seed=0):
    return np.random.default_rng([seed, count]).integers(2**64, size=count, dtype=np.uint64)


def calibration_of(draws, channels, weights=None, seed=0):
    count = len(channels)
    weights = np.ones(count) if weights is None else weights
    return CalibrationEvents(
        np.float32(draws), channels, weights, np.zeros((count, 0)), hashes(count, seed), np.zeros((0, count))
    )
