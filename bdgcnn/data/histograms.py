"""Histograms with labelled bins, as uproot writes them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from uproot.writing import identify


def _axis(name: str, title: str, labels: Sequence[str]) -> Any:
    texts = [identify.to_TObjString(label) for label in labels]
    # ROOT finds a label's bin in its unique id.
    for number, text in enumerate(texts, 1):
        text.bases[0]._members["@fUniqueID"] = number
    return identify.to_TAxis(
        name, title, len(labels), 0.0, float(len(labels)), fLabels=identify.to_THashList(texts)
    )


def histogram(
    title: str, values: np.ndarray, variances: np.ndarray, axes: Mapping[str, Sequence[str]]
) -> Any:
    """A TH1D or a TH2D. `axes` gives each axis's title and labels."""
    stored, squares = (np.pad(table, 1).T.astype(">f8").ravel() for table in (values, variances))
    named = [_axis(name, *axis) for name, axis in zip(("xaxis", "yaxis"), axes.items(), strict=False)]
    # With a total weight of zero in its statistics, ROOT works them out from the bins.
    entries = values.sum() ** 2 / variances.sum() if variances.sum() else 0.0
    if values.ndim == 1:
        return identify.to_TH1x(None, title, stored, entries, *[0.0] * 4, squares, *named)
    return identify.to_TH2x(None, title, stored, entries, *[0.0] * 7, squares, *named)
