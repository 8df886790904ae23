"""From a config to a run folder."""

from bdgcnn.training.job import train
from bdgcnn.training.joining import join

__all__ = ["join", "train"]
