"""How far a run's answers depend on its inputs being as simulated, and on its assumptions."""

from bdgcnn.robustness.job import stress

__all__ = ["stress"]
