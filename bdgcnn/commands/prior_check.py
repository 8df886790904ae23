"""`prior-check`: what the config's prior predicts before it has seen a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.config.loading import GivenConfig, files_named, load_config
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.model.members import build_network, layer_priors, set_priors
from bdgcnn.outputs import OutputFolder
from bdgcnn.progress import log
from bdgcnn.reporting.page import figure_files, publish
from bdgcnn.reporting.plots.training import prior_predictions
from bdgcnn.stats.predictions import softmax
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.sizing import sized_aloud
from bdgcnn.training.start import default_gain, prior_logits, some_clouds

FILES = ("prior_check.json", *figure_files("prior"))
DRAWS = 200
EVENTS = 200


@dataclass(frozen=True)
class PriorCheck:
    """What networks drawn from the prior predict.

    Attributes:
        gain: a layer's default prior scale is this over the square root of its number of inputs.
        logits: [draws, events, channels]
        layer_priors: the mean and the scale of each layer's prior.
    """

    gain: float
    logits: np.ndarray
    layer_priors: dict[str, dict[str, float]]

    def as_json(self) -> dict[str, Any]:
        """The content of prior_check.json."""
        return {
            "gain": self.gain,
            "logit_variance": float(np.var(self.logits, dtype=float)),
            "mean_largest_probability": float(softmax(self.logits).max(axis=2).mean()),
            "layer_priors": self.layer_priors,
        }


@dataclass(frozen=True)
class PriorCheckPlan:
    """The untrained network, to be tried on training events of `stream`. The results go into `folder`."""

    stream: EventStream
    folder: OutputFolder

    def run(self) -> PriorCheck:
        """Draw the networks, and write what they predict."""
        dataset = Dataset.for_training(self.stream)
        config = sized_aloud(self.stream.config, len(dataset.train))
        inputs = dataset.inputs(config)
        network = build_network(config, config.seed)
        log.info("Drawing networks on cpu")
        gain = default_gain(inputs, dataset)
        set_priors(network, config, gain)
        logits = prior_logits(network, some_clouds(inputs, dataset, EVENTS), DRAWS, seed=1)
        result = PriorCheck(gain, logits[:, :, : len(config.channels)], layer_priors(network))
        content = result.as_json()
        figure = partial(prior_predictions, result.logits, config.titles)
        publish(self.folder, content, {"prior": figure}, config.report.heading)
        log.info(
            "Default scales are %g/sqrt(inputs). The logits' variance is %.3g, and the largest probability "
            "is %.2f on average. See %s",
            gain,
            content["logit_variance"],
            content["mean_largest_probability"],
            self.folder.path / FILES[1],
        )
        return result


def prepare(
    config: GivenConfig, output: str | Path, *, settings: Sequence[str] = (), overwrite: bool = False
) -> PriorCheckPlan:
    """Draw networks from the prior, and write what they predict for some training events.

    Args:
        config: a YAML file, a mapping or a `Config`.
        output: the folder to write to.
        settings: changes to the config, each "key=VALUE" as for `--set`.
        overwrite: replace results in `output`.
    """
    loaded = load_config(config, settings)
    loaded.check_classifies("prior-check")
    if loaded.training.start_from:
        raise InputError("With training.start_from, the prior is that run's posterior: `evaluate` it.")
    build_network(loaded, loaded.seed)  # which checks `model.priors`
    stream = EventStream.of_config(loaded)
    folder = OutputFolder.checked(output, FILES, overwrite, [*files_named(config), *stream.locations])
    return PriorCheckPlan(stream, folder)
