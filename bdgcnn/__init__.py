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
    from bdgcnn.exporting import export
    from bdgcnn.measurement import fractions
    from bdgcnn.prediction import predict
    from bdgcnn.robustness import stress
    from bdgcnn.run import load
    from bdgcnn.selection import select
    from bdgcnn.training import join, recalibrate, train

__all__ = [
    "InputError",
    "JobError",
    "__version__",
    "compare",
    "evaluate",
    "export",
    "fractions",
    "join",
    "load",
    "load_config",
    "nn",
    "predict",
    "recalibrate",
    "select",
    "stress",
    "train",
]

# Imported on first use, so that `bdgcnn --help` does not wait for torch.
_HOMES = {
    "compare": "comparison",
    "evaluate": "evaluation",
    "export": "exporting",
    "fractions": "measurement",
    "join": "training",
    "load": "run",
    "load_config": "config",
    "predict": "prediction",
    "recalibrate": "training",
    "select": "selection",
    "stress": "robustness",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("bdgcnn.nn")
    if name in _HOMES:
        return getattr(importlib.import_module(f"bdgcnn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'bdgcnn' has no attribute {name!r}")
