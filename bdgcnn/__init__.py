"""A Bayesian DGCNN that classifies tau decays by channel, from ROOT ntuples."""

import importlib
from typing import TYPE_CHECKING, Any

from bdgcnn.errors import InputError, JobError
from bdgcnn.version import __version__

if TYPE_CHECKING:
    from bdgcnn import nn
    from bdgcnn.api import (
        compare,
        error_bars,
        evaluate,
        explain,
        export,
        fractions,
        join,
        predict,
        recalibrate,
        select,
        stress,
        train,
    )
    from bdgcnn.config import load_config
    from bdgcnn.io.ntuple import read_metadata
    from bdgcnn.model import load

__all__ = [
    "InputError",
    "JobError",
    "__version__",
    "compare",
    "error_bars",
    "evaluate",
    "explain",
    "export",
    "fractions",
    "join",
    "load",
    "load_config",
    "nn",
    "predict",
    "read_metadata",
    "recalibrate",
    "select",
    "stress",
    "train",
]

# Imported on first use, so that `bdgcnn --help` does not wait for torch. The other names are in `api`.
_HOMES = {"load": "model", "load_config": "config", "read_metadata": "io.ntuple"}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("bdgcnn.nn")
    if name in __all__:
        return getattr(importlib.import_module(f"bdgcnn.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'bdgcnn' has no attribute {name!r}")
