"""From preprocessed rows to logits."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from bdgcnn.config import Config
from bdgcnn.data.sample import Sample
from bdgcnn.data.scaling import RangeCheck, Scaling
from bdgcnn.errors import JobError
from bdgcnn.nn import BayesianDGCNN, Clouds
from bdgcnn.posterior import Posterior
from bdgcnn.run.network import torch_settings

POINTS_PER_BATCH = 131_072
EVENT_DRAWS_PER_BATCH = 16_384


@dataclass(frozen=True)
class Classifier:
    """A network with its posterior and the scaling of its inputs."""

    config: Config
    network: BayesianDGCNN
    posterior: Posterior
    point_scaling: Scaling
    event_scaling: Scaling

    @property
    def device(self) -> torch.device:
        return self.network.fuse.mean.device

    def range_check(self) -> RangeCheck:
        names = (*self.config.points.columns, *self.config.event_features)
        return RangeCheck(names, self.point_scaling, self.event_scaling)

    def clouds(self, batch: Sample) -> Clouds:
        """`batch` comes from `Sample.take`. Coordinates are not scaled, since they define the distance."""
        axes, sizes = len(self.config.points.coordinates), batch.rows["size"]
        arrays = (
            self.point_scaling[axes:].apply(batch.points[:, axes:]),
            batch.points[:, :axes].copy(),
            np.concatenate([[0], np.cumsum(sizes)]),
            self.event_scaling.apply(batch.rows["event_features"]),
        )
        x, pos, ptr, event_x = map(torch.from_numpy, arrays)
        return Clouds(x, pos, ptr, event_x, int(sizes.max()))

    def logits(self, batch: Sample, draws: torch.Tensor) -> np.ndarray:
        """[draws, rows, channels] in float64. Draws that are all one network are computed once."""
        distinct = draws[:1] if torch.equal(draws[0], draws[-1]) and (draws == draws[0]).all() else draws
        with torch.no_grad(), torch_settings(self.network, self.device):
            clouds = self.clouds(batch).to(self.device)
            logits = self.network.logits(clouds, distinct, torch.float64).cpu().numpy()
        if not np.isfinite(logits).all():
            raise JobError("The network's output is not finite: its training diverged.")
        return np.broadcast_to(logits, (len(draws), *logits.shape[1:]))


def batches(sample: Sample, chosen: np.ndarray, draws: int) -> Iterator[Sample]:
    """The chosen rows in order, in batches that take a bounded amount of memory to score."""
    most, at = max(1, EVENT_DRAWS_PER_BATCH // draws), 0
    while at < len(chosen):
        running = np.cumsum(sample.rows["size"][chosen[at : at + most]])
        count = max(1, int(np.searchsorted(running, POINTS_PER_BATCH)))
        yield sample.take(chosen[at : at + count])
        at += count
