"""The three shared samples: each one's config, and a file that no setting was tuned on."""

from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[2]


class Benchmark(NamedTuple):
    """A `config` with its `files`, the `test` file, and the `energy` of a point for its pair features."""

    config: Path
    files: Path
    test: Path
    energy: str


def samples(shared: Path) -> dict[str, Benchmark]:
    """By name, with the public files in the folder `shared`."""
    flow, jets = shared / "pf-sample", shared / "b-jets"
    return {
        "calorimeter": Benchmark(
            REPOSITORY / "configs" / "demo.yaml",
            REPOSITORY / "data" / "balanced_[12].root",
            shared / "tau-sample" / "balanced_5.root",
            "hit_s",
        ),
        "particle-flow": Benchmark(flow / "pf.yaml", flow / "pf_1.root", flow / "pf_8.root", "pf_energy"),
        "b-jets": Benchmark(jets / "b_jets.yaml", jets / "train.root", jets / "validation.root", "trk_pt"),
    }
