"""A finished run, and scoring events with it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.channels import Channels
from bdgcnn.config import Config
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.data.sample import Sample
from bdgcnn.data.splits import FittedEvents
from bdgcnn.errors import InputError
from bdgcnn.progress import log
from bdgcnn.run.classifier import Classifier, batches
from bdgcnn.stats.conformal import Calibration, Conformal
from bdgcnn.stats.predictions import Predictions, softmax


@dataclass(frozen=True)
class Run:
    """What `bdgcnn.train` and `bdgcnn.load` return.

    Attributes:
        class_priors: each channel's share of the training weight, which the probabilities assume.
        sample: how many events each split had, and what became of the others.
        history: one entry for each epoch.
        model_hash: covers everything that decides a prediction.
    """

    folder: Path
    classifier: Classifier
    temperature: float
    calibration: Calibration
    fitted_events: FittedEvents
    class_priors: dict[str, float]
    sample: dict[str, Any]
    history: list[dict[str, Any]]
    model_hash: str

    @property
    def config(self) -> Config:
        return self.classifier.config

    @property
    def channels(self) -> Channels:
        return self.config.channel_order


class Scorer:
    """A run with a chosen number of draws and a chosen alpha. None means the run's own."""

    def __init__(self, run: Run, draws: int | None = None, alpha: float | None = None) -> None:
        self.run = run
        self.draws = run.config.posterior.draws if draws is None else draws
        self.alpha = run.config.conformal.alpha if alpha is None else alpha
        if not 1 <= self.draws <= MAX_DRAWS:
            raise InputError(f"--draws must be from 1 to {MAX_DRAWS}, not {draws}.")
        if not 0 < self.alpha < 1:
            raise InputError(f"--alpha must lie between 0 and 1, not {alpha}. For 95% sets it is 0.05.")
        self.weights = run.classifier.posterior.draws(run.config.seed, self.draws)
        self.conformal = Conformal(run.calibration, len(run.channels), self.draws)
        self.warnings = [
            f"The channel {name} is in every set: it has {count:.0f} effective calibration events, and "
            f"alpha = {self.alpha:g} needs {math.ceil(1 / self.alpha - 1)}."
            for name, count, always in zip(
                run.channels.names,
                self.conformal.counts,
                self.conformal.always_in_set(self.alpha),
                strict=True,
            )
            if always
        ]
        for warning in self.warnings:
            log.warning("%s", warning)

    def score(self, sample: Sample, chosen: np.ndarray) -> Iterator[tuple[Sample, Predictions]]:
        """The chosen rows in order, batch by batch."""
        for batch in batches(sample, chosen, self.draws):
            yield batch, probabilities(self.run.classifier.logits(batch, self.weights), self.run.temperature)


def probabilities(logits: np.ndarray, temperature: float) -> Predictions:
    return Predictions(softmax(logits / temperature).astype(np.float32))
