"""`prior-check`: what the config's prior predicts before it has seen a label."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config import Config
from bdgcnn.data.sources import find_sources
from bdgcnn.outputs import check_free, check_writable, local_path, staged_folder, to_json
from bdgcnn.plots.priors import prior_predictions
from bdgcnn.progress import log
from bdgcnn.report.page import figure_files, save_figures
from bdgcnn.run.inputs import Inputs
from bdgcnn.run.network import build_network, layer_priors, set_priors
from bdgcnn.stats.predictions import softmax
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.priors import default_gain, prior_logits, some_clouds

FILES = ("prior_check.json", *figure_files("prior"))
DRAWS, EVENTS = 200, 200


def prior_check(config: Config, output: str | Path, overwrite: bool = False) -> dict[str, Any]:
    folder, network = local_path(output), build_network(config, config.seed)
    check_writable(folder)
    check_free([folder / name for name in FILES], overwrite)
    dataset = Dataset.prepare(config, find_sources(config.data.files))
    inputs = Inputs(config, *dataset.scalings())
    set_priors(network, config, gain := default_gain(inputs, dataset))
    logits = prior_logits(network, some_clouds(inputs, dataset, EVENTS), DRAWS, seed=1)
    result = {
        "gain": gain,
        "logit_variance": float(np.var(logits, dtype=float)),
        "mean_largest_probability": float(softmax(logits).max(axis=2).mean()),
        "layer_priors": layer_priors(network, config),
    }
    with staged_folder(folder, FILES, overwrite) as stage:
        (stage / FILES[0]).write_text(to_json(result))
        save_figures(
            stage, {"prior": partial(prior_predictions, logits, config.titles)}, config.report.heading
        )
    log.info(
        "Default scales are %g/sqrt(inputs). The logits' variance is %.3g, and the largest probability "
        "is %.2f on average. See %s",
        *(gain, result["logit_variance"], result["mean_largest_probability"], folder / FILES[1]),
    )
    return result
