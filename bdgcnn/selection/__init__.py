"""The unlabelled events whose labels would teach a run most."""

from bdgcnn.selection.job import select

__all__ = ["select"]
