"""A finished run, and scoring events with it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bdgcnn.channels import Channels
from bdgcnn.config import Config
from bdgcnn.config.schema import MAX_DRAWS
from bdgcnn.data.reader import Chunk
from bdgcnn.data.sample import Sample
from bdgcnn.data.splits import FittedEvents
from bdgcnn.errors import InputError
from bdgcnn.progress import log
from bdgcnn.run.inputs import Inputs, batches
from bdgcnn.run.members import Draws, Member
from bdgcnn.stats.conformal import Calibration, Conformal
from bdgcnn.stats.predictions import Predictions, softmax


@dataclass(frozen=True)
class Run:
    """What `bdgcnn.train` and `bdgcnn.load` return.

    Attributes:
        class_priors: each channel's share of the training weight, which the probabilities assume.
        sample: how many events each split had, and what became of the others.
        model_hash: covers everything that decides a prediction.
    """

    folder: Path
    inputs: Inputs
    members: tuple[Member, ...]
    temperature: float
    calibration: Calibration
    fitted_events: FittedEvents
    class_priors: dict[str, float]
    sample: dict[str, Any]
    model_hash: str

    @property
    def config(self) -> Config:
        return self.inputs.config

    @property
    def channels(self) -> Channels:
        return self.config.channel_order

    @property
    def history(self) -> list[dict[str, Any]]:
        """One entry for each epoch of each member."""
        return [
            {"member": n, **record} for n, member in enumerate(self.members, 1) for record in member.history
        ]

    @property
    def description(self) -> str:
        """The posterior in a few words."""
        specs = [member.config.posterior for member in self.members]
        kinds = Counter((spec.method, spec.hmc.beta if spec.method == "hmc" else spec.beta) for spec in specs)
        return " + ".join(
            f"{count} × {method} (β = {beta:g}{', tempered' * (beta < 1 and method != 'point')})"
            for (method, beta), count in kinds.items()
        )

    def was_fitted_on(self, chunk: Chunk, read_with: Config) -> np.ndarray:
        ids, own_file = (
            self.config.data.event_id,
            any(f["uuid"] == chunk.file_uuid for f in self.sample["files"]),
        )
        same_ids = read_with.data.event_id == ids and (bool(ids) or own_file)
        return self.fitted_events.contains(chunk.sample.rows, same_ids, own_file)


class Scorer:
    """A run with a chosen number of draws and a chosen alpha. None means the run's own."""

    def __init__(self, run: Run, draws: int | None = None, alpha: float | None = None) -> None:
        self.run = run
        self.draws = run.config.posterior.draws if draws is None else draws
        self.alpha = run.config.conformal.alpha if alpha is None else alpha
        if self.draws not in range(1, MAX_DRAWS + 1):
            raise InputError(f"--draws must be a whole number from 1 to {MAX_DRAWS}, not {draws!r}.")
        self.draws = int(self.draws)
        if not 0 < self.alpha < 1:
            raise InputError(f"--alpha must lie between 0 and 1, not {alpha}. For 95% sets it is 0.05.")
        self.networks = Draws(run.members, self.draws)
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
        if unused := len(run.members) - self.networks.members_used:
            self.warnings.append(
                f"With {self.draws} draw(s), {unused} of the run's {len(run.members)} members go unused, so "
                "the spread over draws is too small. Raise --draws."
            )
        for warning in self.warnings:
            log.warning("%s", warning)

    def score(self, sample: Sample, chosen: np.ndarray) -> Iterator[tuple[Sample, Predictions]]:
        """The chosen rows in order, batch by batch."""
        for batch in batches(sample, chosen, self.draws):
            yield (
                batch,
                probabilities(self.networks.logits(self.run.inputs.clouds(batch)), self.run.temperature),
            )


def probabilities(logits: np.ndarray, temperature: float) -> Predictions:
    return Predictions(softmax(logits / temperature).astype(np.float32))
