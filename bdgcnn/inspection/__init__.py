"""`inspect`: what a file holds, and a first config for it."""

from bdgcnn.inspection.listing import inspect

__all__ = ["inspect"]
