"""A Bayesian DGCNN that classifies tau decays by channel, from ROOT ntuples."""

import importlib
from typing import TYPE_CHECKING, Any

from bdgcnn.errors import InputError, JobError
from bdgcnn.version import __version__

if TYPE_CHECKING:
    from bdgcnn import nn
    from bdgcnn.comparison import compare
    from bdgcnn.config import load_config
    from bdgcnn.evaluation import evaluate
    from bdgcnn.prediction import predict
    from bdgcnn.run import load
    from bdgcnn.training import join, train

__all__ = [
    "InputError",
    "JobError",
    "__version__",
    "compare",
    "evaluate",
    "join",
    "load",
    "load_config",
    "nn",
    "predict",
    "train",
]

# Imported on first use, so that `bdgcnn --help` does not wait for torch.
_HOMES = {
    "compare": "comparison",
    "evaluate": "evaluation",
    "join": "training",
    "load": "run",
    "load_config": "config",
    "predict": "prediction",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("bdgcnn.nn")
    if name in _HOMES:
        return getattr(importlib.import_module(f"bdgcnn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'bdgcnn' has no attribute {name!r}")
