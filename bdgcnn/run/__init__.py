"""A trained model, in memory and as a folder."""

from bdgcnn.run.folder import load
from bdgcnn.run.trained import Run

__all__ = ["Run", "load"]
