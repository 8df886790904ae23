"""From a config to a run folder."""

from bdgcnn.training.job import train
from bdgcnn.training.joining import join
from bdgcnn.training.recalibration import recalibrate

__all__ = ["join", "recalibrate", "train"]
