"""From preprocessed rows to what a network takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.data.sample import Sample
from bdgcnn.data.scaling import LINEAR_RANGE, NO_SCALING, Scaling
from bdgcnn.data.target_scale import TargetScale, wrapped
from bdgcnn.model.pairs import joins_two, pair_values, scaled_pairs
from bdgcnn.nn.architecture import GRID_TOLERANCE
from bdgcnn.nn.backends.checked import first_graph
from bdgcnn.nn.clouds import Clouds, send
from bdgcnn.nn.graph import knn
from bdgcnn.stats.regression import LOG_WIDTH_LIMIT, Regressed

CPU = torch.device("cpu")
POINTS_PER_BATCH = 131_072
EVENT_DRAWS_PER_BATCH = 65_536


@dataclass(frozen=True)
class Inputs:
    """What a model's inputs are, and how they are scaled.

    Attributes:
        config: names the coordinates, the point features and the event features.
        point_scaling: of the points' columns: the coordinates, then the features.
        event_scaling, pair_scaling: of the event features, and of the edges' features.
        target_scales: one for each target.
    """

    config: Config
    point_scaling: Scaling
    event_scaling: Scaling
    pair_scaling: Scaling = NO_SCALING
    target_scales: tuple[TargetScale, ...] = ()

    def clouds(self, batch: Sample, device: torch.device = CPU) -> Clouds:
        """The scaled clouds of a `batch` from `Sample.take`, on `device`."""
        return self.clouds_of(batch.rows, send(torch.from_numpy(batch.points), device))

    def clouds_of(self, rows: np.ndarray, points: Tensor) -> Clouds:
        """The scaled clouds of those `rows`, on the device of their `points`.

        Coordinates are not scaled, since they define the distance.
        """
        spec = self.config.points
        features = spec.feature_columns
        ptr, event_x = np.append(0, np.cumsum(rows["size"])), self.event_scaling.apply(rows["event_features"])
        clouds = Clouds(
            x=scaled(points[:, features], self.point_scaling[features]),
            pos=points[:, : features.start].contiguous(),
            ptr=send(torch.from_numpy(ptr), points.device),
            event_x=send(torch.from_numpy(event_x), points.device),
            largest=int(rows["size"].max()),
        )
        return self.with_pairs(clouds, points[:, features.stop :]) if spec.pairs.expressions else clouds

    def with_pairs(self, clouds: Clouds, ends: Tensor) -> Clouds:
        """The `clouds` with their first graph and its edges' features, from the pairs' columns `ends`."""
        graph = first_graph(clouds, self.config.model.k)
        values = pair_values(self.config.points.pairs, ends, graph)
        return replace(clouds, graph=graph.table, pairs=scaled_pairs(values, graph, self.pair_scaling))

    def pair_values(self, batch: Sample) -> np.ndarray:
        """[edges, pair features]: those of the first graph of a `batch`, before any scaling."""
        features = self.config.points.feature_columns
        points, ptr = (
            torch.from_numpy(batch.points),
            torch.from_numpy(np.append(batch.rows["start"], len(batch.points))),
        )
        graph = knn(points[:, : features.start], ptr, self.config.model.k, GRID_TOLERANCE)
        return pair_values(self.config.points.pairs, points[:, features.stop :], graph)[
            joins_two(graph)
        ].numpy()

    def true_targets(self, rows: np.ndarray) -> np.ndarray:
        """[rows, targets]: the truths of those `rows` as `Regressed` takes them; NaN if not known."""
        truths = np.empty(rows["targets"].shape)
        for at, scale in enumerate(self.target_scales):
            truths[:, at] = scale.transformed(rows["targets"][:, at], rows["references"][:, at])
        return truths

    def _of_targets(self, name: str) -> np.ndarray:
        return np.array([getattr(scale, name) for scale in self.target_scales], float)

    @property
    def periods(self) -> np.ndarray:
        """[targets]: the period of each angle, and 0 for the others."""
        return self._of_targets("period")

    def _factors(self, rows: np.ndarray) -> np.ndarray:
        factors = np.empty(rows["references"].shape)
        for at, scale in enumerate(self.target_scales):
            factors[:, at] = scale.factors(rows["references"][:, at])
        return factors

    def scaled_targets(self, rows: np.ndarray) -> np.ndarray:
        """[rows, targets]: what the network is to predict for those `rows`; NaN where it is not known."""
        centred = self.true_targets(rows) / self._factors(rows) - self._of_targets("centre")
        return (centred / self._of_targets("spread")).clip(-1e30, 1e30)

    def regressed(self, outputs: np.ndarray, rows: np.ndarray) -> Regressed:
        """What the `outputs[draws, rows, ·]` after the logits say of the targets of those `rows`."""
        count, is_periodic = len(self.target_scales), self.periods > 0
        means, raw, cosines = np.split(outputs.copy(), [count, 2 * count], axis=2)
        angles = np.arctan2(means[:, :, is_periodic], cosines)
        direction = np.arctan2(np.sin(angles).mean(axis=0), np.cos(angles).mean(axis=0))
        # Around their common direction, the draws can be averaged like any numbers.
        means[:, :, is_periodic] = direction + wrapped(angles - direction)
        means = (means * self._of_targets("spread") + self._of_targets("centre")) * self._factors(rows)
        widths = np.exp(LOG_WIDTH_LIMIT * np.tanh(raw / LOG_WIDTH_LIMIT)) * self.target_units(rows)
        dtype = np.result_type(np.float32, *(scale.dtype for scale in self.target_scales))
        return Regressed(means.astype(dtype), widths.astype(np.float32), self.periods)

    def target_units(self, rows: np.ndarray) -> np.ndarray:
        """[rows, targets]: what a step of 1 in a scaled target is worth to `Regressed` in those `rows`."""
        return (self._of_targets("spread") * np.abs(self._factors(rows))).astype(np.float32)


def scaled(values: Tensor, scaling: Scaling) -> Tensor:
    """`Scaling.apply` for a tensor of `values` on any device, under that `scaling`."""
    if values.is_cpu:
        return torch.from_numpy(scaling.apply(values.numpy()))
    centre, spread = send(torch.from_numpy(np.stack([scaling.centre, scaling.spread])), values.device)
    z = (values - centre) / spread
    linear = z.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    return linear + (z - linear).clamp(-1e30, 1e30).asinh()


def batches(sample: Sample, chosen: np.ndarray, draws: int) -> Iterator[np.ndarray]:
    """The positions `chosen` in `sample`, in order, in batches of bounded memory for that many `draws`."""
    most = max(1, EVENT_DRAWS_PER_BATCH // draws)
    at = 0
    while at < len(chosen):
        running = np.cumsum(sample.rows["size"][chosen[at : at + most]])
        count = max(1, int(np.searchsorted(running, POINTS_PER_BATCH)))
        yield chosen[at : at + count]
        at += count
