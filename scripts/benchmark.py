"""Measures what docs/performance.md states. `speed` and `match` need the extra `benchmark`."""

import argparse
import importlib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "what",
        nargs="?",
        default="speed",
        choices=["speed", "scale", "commands", "match", "error-bars", "gold-standard", "gpu-check"],
        help="speed against the peers; time and memory against events; every command; quality against "
        "ParticleNet and ParT; the posterior's width against retraining; each method against NUTS; the "
        "CUDA tests and speed",
    )
    parser.add_argument("--config", default=str(REPOSITORY / "configs" / "demo.yaml"))
    parser.add_argument("--set", dest="settings", metavar="KEY=VALUE", action="append", default=[])
    parser.add_argument(
        "--file", default=str(REPOSITORY / "data" / "balanced_1.root"), help="events to score"
    )
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--draws", type=int, help="default: 32 for speed, 4 for scale")
    parser.add_argument(
        "--shared", type=Path, default=REPOSITORY.parent / "shared", help="the public samples"
    )
    parser.add_argument("--samples", nargs="+", help="match and error-bars: only these")
    parser.add_argument("--parts", nargs="+", choices=["peers", "times", "bdgcnn"], help="match: only these")
    parser.add_argument("--jobs", type=int, default=1, help="match: the peers' trainings to run side by side")
    parser.add_argument("--output", type=Path, help="for all but speed and scale (default: in runs/)")
    arguments = parser.parse_args()
    arguments.output = arguments.output or Path("runs", arguments.what)
    # Only now, since the others time processes of their own, which must not start with torch.
    importlib.import_module(f"benchmarks.{arguments.what.replace('-', '_')}").main(arguments)


if __name__ == "__main__":
    main()
