"""Step 3: turn the cell energies from showers.cc into photoelectron counts in a ROOT TTree."""

import argparse
import math
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import uproot
from output import new_file

PHI_CELLS = 1024  # must equal kPhiCells in showers.cc
PITCH = 2 * np.pi / PHI_CELLS
S_PE_PER_MEV, C_PE_PER_MEV = 0.4, 0.1
SAMPLING_MEV = 8.0  # variance / mean of the sampled energy: 9% / sqrt(E / GeV)
THRESHOLD_PE = 10
TIME_JITTER_NS = 0.1
TICKS_PER_NS = 8
HEADER_FLOATS, CELL_FLOATS = 6, 4
BASKET_ENTRIES = 1000
HIT_TYPES = {"theta": np.float32, "phi": np.float32, "s": np.uint16, "c": np.uint16, "time": np.float32}

Record = tuple[np.ndarray, np.ndarray]  # header, cells
Hits = dict[str, np.ndarray]


def read_records(path: Path) -> list[Record]:
    raw = path.read_bytes()
    if not raw or len(raw) % np.float32().itemsize:
        raise ValueError(f"{path} is empty or truncated")
    values = np.frombuffer(raw, np.float32)
    records: list[Record] = []
    start = 0
    while start < len(values):
        header = values[start : start + HEADER_FLOATS]
        if len(header) < HEADER_FLOATS:
            raise ValueError(f"{path} is truncated in record {len(records) + 1}")
        cell_count = float(header[-1])
        if cell_count < 0 or not cell_count.is_integer():
            raise ValueError(f"{path} has a bad cell count in record {len(records) + 1}")
        end = start + HEADER_FLOATS + CELL_FLOATS * int(cell_count)
        if end > len(values):
            raise ValueError(f"{path} is truncated in record {len(records) + 1}")
        records.append((header, values[start + HEADER_FLOATS : end].reshape(-1, CELL_FLOATS)))
        start = end
    return records


def digitise(cells: np.ndarray, rng: np.random.Generator, light: float, noise: float) -> Hits:
    # Cells arrive in hash-table order; sorting keeps the draws independent of the C++ library.
    cell_id, s_mev, c_mev, time = cells[np.argsort(cells[:, 0])].T.astype(np.float64)
    dark = rng.poisson(noise * SAMPLING_MEV, len(cell_id)) if noise else 0

    def photoelectrons(mev: np.ndarray, pe_per_mev: float) -> np.ndarray:
        sampled_mev = rng.gamma(mev / SAMPLING_MEV, SAMPLING_MEV)
        return rng.poisson(light * pe_per_mev * sampled_mev)

    s = photoelectrons(s_mev, S_PE_PER_MEV) + dark
    c = photoelectrons(c_mev, C_PE_PER_MEV)
    if max(s.max(initial=0), c.max(initial=0)) > np.iinfo(np.uint16).max:
        raise ValueError("a photoelectron count overflows uint16; lower --light or --noise")
    time = np.round((time + rng.normal(0, TIME_JITTER_NS, len(time))) * TICKS_PER_NS) / TICKS_PER_NS
    keep = s >= THRESHOLD_PE
    row, column = np.divmod(cell_id[keep], PHI_CELLS)
    return {
        "theta": (row + 0.5) * PITCH,
        "phi": (column + 0.5) * PITCH - np.pi,
        "s": s[keep],
        "c": c[keep],
        "time": time[keep],
    }


def write_tree(path: Path, run: int, headers: np.ndarray, clouds: list[Hits]) -> None:
    sizes = [len(cloud["s"]) for cloud in clouds]
    hits = {
        name: ak.unflatten(np.concatenate([cloud[name] for cloud in clouds]).astype(dtype), sizes)
        for name, dtype in HIT_TYPES.items()
    }
    columns = {
        "run": np.full(len(headers), run, np.uint32),
        "event": headers[:, 0].astype(np.uint64),
        "hemisphere": headers[:, 1].astype(np.uint8),
        "channel": headers[:, 2].astype(np.int32),
        "true_energy": headers[:, 3],
        "true_cos_theta": headers[:, 4],
        "hit": ak.zip(hits),  # zipped so that the hit_* branches share one counter, nhit
    }
    types = {name: column.type.content if name == "hit" else column.dtype for name, column in columns.items()}
    with uproot.recreate(path, compression=uproot.LZMA(6)) as file:
        tree = file.mktree("taus", types)
        for start in range(0, len(headers), BASKET_ENTRIES):
            tree.extend({name: column[start : start + BASKET_ENTRIES] for name, column in columns.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("showers", type=Path, help="output of step 2")
    parser.add_argument("run", type=int, help="value of the run branch; with --first, also the seed")
    parser.add_argument("out", type=Path, help="ROOT file to create")
    parser.add_argument("--first", type=int, default=0, help="records to skip")
    parser.add_argument("--count", type=int, help="records to take (default: the rest)")
    parser.add_argument("--light", type=float, default=1.0, help="factor on both light yields")
    parser.add_argument(
        "--noise", type=float, default=0.0, help="dark counts in struck cells, in units of 8 photoelectrons"
    )
    args = parser.parse_args()
    if not 0 <= args.run <= np.iinfo(np.uint32).max:
        parser.error("run must fit in uint32")
    if args.first < 0 or (args.count is not None and args.count < 1):
        parser.error("--first must be at least 0 and --count at least 1")
    if not (0 < args.light < math.inf and 0 <= args.noise < math.inf):
        parser.error("--light must be positive and --noise at least 0, both finite")
    try:
        with new_file(args.out) as partial:
            records = read_records(args.showers)
            needed = args.first + (args.count or 1)
            if len(records) < needed:
                raise ValueError(f"{args.showers} holds {len(records)} records, but {needed} are needed")
            chosen = records[args.first :][: args.count]
            rng = np.random.default_rng([args.run, args.first])
            clouds = [digitise(cells, rng, args.light, args.noise) for _, cells in chosen]
            write_tree(partial, args.run, np.array([header for header, _ in chosen]), clouds)
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
