"""Random changes to a training batch, made before scaling."""

import numpy as np

from bdgcnn.config import Config
from bdgcnn.data.sample import Sample
from bdgcnn.expressions import parity, parse


class Augmenter:
    def __init__(self, config: Config) -> None:
        spec, columns = config.training.augment, config.points.columns
        inputs = config.input_names
        signs = [[parity(text, name, config.points.define) for text in inputs] for name in spec.flip]
        self.mirrors = np.array(signs, np.float32).reshape(len(signs), len(inputs))
        # A coordinate that is also a feature gets the same noise in both places.
        self.noise = [
            ([at for at, column in enumerate(columns) if parse(column).steps == parse(text).steps], sigma)
            for text, sigma in spec.noise.items()
        ]
        self.drop_points = spec.drop_points

    def __call__(self, batch: Sample, random: np.random.Generator) -> Sample:
        """`batch` must come from `Sample.take`, and is changed."""
        rows, points = batch.rows, batch.points
        if self.drop_points:
            keep = random.random(len(points), np.float32) >= self.drop_points
            keep[rows["start"]] = True  # so that no cloud is left empty
            rows["size"] = np.add.reduceat(keep, rows["start"], dtype=np.int32)
            rows["start"] = np.cumsum(rows["size"]) - rows["size"]
            points = points.compress(keep, axis=0)
        if len(self.mirrors):
            flipped = random.random((len(rows), len(self.mirrors), 1)) < 0.5
            signs = np.where(flipped, self.mirrors, np.float32(1)).prod(axis=1)
            points *= np.repeat(signs[:, : points.shape[1]], rows["size"], axis=0)
            rows["event_features"] *= signs[:, points.shape[1] :]
        for columns, sigma in self.noise:
            points[:, columns] += sigma * random.standard_normal((len(points), 1), np.float32)
        return Sample(rows, points)
