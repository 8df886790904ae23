"""Random changes to training events, before scaling. The host draws them, and any device makes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdgcnn.config import Config
from bdgcnn.data.sample import Sample
from bdgcnn.expressions import parity, parse
from bdgcnn.io.jagged import ranges, starts_of
from bdgcnn.nn.clouds import cloud_of_point, send


class Picked(NamedTuple):
    """Some events of a sample, and how their points are to be changed.

    Attributes:
        rows: as they are after the changes.
        positions: [points], in the sample.
        signs: [rows, columns], if any event is mirrored.
        noise: some columns, with [points, 1] to add to them.
    """

    rows: np.ndarray
    positions: np.ndarray
    signs: np.ndarray | None = None
    noise: Sequence[tuple[list[int], np.ndarray]] = ()

    @classmethod
    def of(cls, sample: Sample, chosen: np.ndarray) -> "Picked":
        """The rows of `sample` at the positions `chosen`, unchanged."""
        rows = sample.rows[chosen]
        positions = ranges(rows["start"], rows["size"])
        rows["start"] = starts_of(rows["size"])
        return cls(rows, positions.astype(np.int32) if len(sample.points) < 2**31 else positions)

    def points(self, stored: np.ndarray | Tensor, device: torch.device) -> Tensor:
        """[points, columns] on `device`, from all the sample's points, `stored` there or on the host."""

        def there(array: np.ndarray) -> Tensor:
            return send(torch.from_numpy(array), device)

        if isinstance(stored, Tensor):
            points = stored.index_select(0, there(self.positions))
        else:
            points = there(stored.take(self.positions, axis=0))
        if self.signs is not None:
            ptr = there(np.append(self.rows["start"], len(points)))
            points *= there(self.signs).index_select(0, cloud_of_point(ptr, len(points)))
        for columns, values in self.noise:
            added = there(values)[:, 0]
            for column in columns:
                points[:, column] += added
        return points


def _positions_of(text: str, columns: Sequence[str]) -> list[int]:
    """The columns that hold an expression. A coordinate that is also a feature gets one noise in both."""
    return [at for at, column in enumerate(columns) if parse(column).steps == parse(text).steps]


class Augmenter:
    """Drops points, mirrors events and adds Gaussian noise, as `training.augment` in `config` asks."""

    def __init__(self, config: Config) -> None:
        spec = config.training.augment
        columns = config.points.columns
        inputs = config.input_names
        signs = [[parity(text, name, config.points.define) for text in inputs] for name in spec.flip]
        self.mirrors = np.array(signs, np.float32).reshape(len(signs), len(inputs))
        self.noise = [(_positions_of(text, columns), sigma) for text, sigma in spec.noise.items()]
        self.drop_points = spec.drop_points
        self._columns = len(columns)

    def pick(self, sample: Sample, chosen: np.ndarray, random: np.random.Generator) -> Picked:
        """The rows `chosen` of `sample`, with changes that are drawn from `random`."""
        rows, positions, signs, _ = Picked.of(sample, chosen)
        if self.drop_points:
            keep = random.random(len(positions), np.float32) >= self.drop_points
            keep[rows["start"]] = True  # so that no cloud is left empty
            rows["size"] = np.add.reduceat(keep, rows["start"], dtype=np.int32)
            rows["start"] = starts_of(rows["size"])
            positions = positions[keep]
        if len(self.mirrors):
            flipped = random.random((len(rows), len(self.mirrors), 1)) < 0.5
            of_inputs = np.where(flipped, self.mirrors, np.float32(1)).prod(axis=1)
            signs = of_inputs[:, : self._columns].copy()
            rows["event_features"] *= of_inputs[:, self._columns :]
        noise = [
            (columns, sigma * random.standard_normal((len(positions), 1), np.float32))
            for columns, sigma in self.noise
        ]
        return Picked(rows, positions, signs, noise)

    def take(self, sample: Sample, chosen: np.ndarray, random: np.random.Generator) -> Sample:
        """What `pick` makes of the same `sample`, `chosen` and `random`, with its points on the host."""
        picked = self.pick(sample, chosen, random)
        return Sample(picked.rows, picked.points(sample.points, torch.device("cpu")).numpy())
