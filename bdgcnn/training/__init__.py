"""From a config to a run folder."""

from bdgcnn.training.job import train

__all__ = ["train"]
