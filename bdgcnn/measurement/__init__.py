"""Channel fractions of unlabelled files."""

from bdgcnn.measurement.job import fractions

__all__ = ["fractions"]
