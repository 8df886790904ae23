"""Runs side by side on the same events."""

from bdgcnn.comparison.job import compare

__all__ = ["compare"]
