"""Are the error bars true? Train on each file alone, score another, and compare the two spreads.

The ratio is the RMS spread over posterior draws, divided by the RMS spread of the trainings' posterior
means. It is 1 if the posterior knows how much the answer would change with another training sample.
"""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import uproot

import bdgcnn
from bdgcnn.progress import log_to_console
from bdgcnn.stats.predictions import spread_ratio


def draws_of(run: Path, file: str) -> np.ndarray:
    """[draws, scored events, channels]"""
    loaded = bdgcnn.load(run)
    (path,) = bdgcnn.predict(loaded, file, run / "predictions", save_draws=True)
    with path.open("rb") as handle, uproot.open(handle) as ntuple:
        columns = [
            ntuple["bdgcnn"][f"bdgcnn_draws_{name}"].array(library="np") for name in loaded.channels.names
        ]
    draws = np.transpose(columns).astype(float)
    return draws[:, np.isfinite(draws[0, :, 0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", help="independent training samples of one size")
    parser.add_argument("--score", required=True, metavar="FILE", help="other events")
    parser.add_argument("--config", default="configs/demo.yaml")
    parser.add_argument("--set", dest="settings", metavar="KEY=VALUE", action="append", default=[])
    parser.add_argument("--output", type=Path, default=Path("runs/error_bars"))
    arguments = parser.parse_args()
    if len(arguments.files) < 2 or os.path.realpath(arguments.score) in map(
        os.path.realpath, arguments.files
    ):
        parser.error("give two or more training files, and score one that is not among them")
    log_to_console()
    trainings = []
    for seed, file in enumerate(arguments.files, 1):
        config, run = (
            bdgcnn.load_config(arguments.config, arguments.settings),
            arguments.output / f"seed_{seed}",
        )
        bdgcnn.train(config.replace(output=run, seed=seed, data=config.data.replace(files=file)))
        trainings.append(draws_of(run, arguments.score))
    draws = np.array(trainings)
    print(f"posterior spread / retraining spread, per event: {spread_ratio(draws):.2f}")
    ratio, freedom = spread_ratio(draws.sum(axis=2)), (len(draws) - 1) * (draws.shape[-1] - 1)
    print(f"the same for channel yields: {ratio:.2f} ± {ratio / np.sqrt(2 * freedom):.2f} at best")


if __name__ == "__main__":
    try:
        main()
    except bdgcnn.InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
