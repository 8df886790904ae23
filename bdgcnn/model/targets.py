"""The regressed targets of some rows, in the targets' own units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bdgcnn.data.target_scale import TargetScale, wrapped
from bdgcnn.stats.regression import Regressed
from bdgcnn.stats.resolution import RECORD


@dataclass(frozen=True)
class TargetValues:
    """One target in some rows. It is NaN where the row's `ratio_to` is 0 or not finite.

    Attributes:
        columns: [rows], by the suffix of the ntuple's branch.
        draws: [draws, rows], each draw's value.
        scale, truths, references: how it is regressed, and the rows' true values and `ratio_to`.
    """

    columns: dict[str, np.ndarray]
    draws: np.ndarray
    scale: TargetScale
    truths: np.ndarray
    references: np.ndarray

    @property
    def records(self) -> np.ndarray:
        """[rows]: a `RECORD` of each. Only a report needs them."""
        return _records(self.scale, self.columns, self.truths, self.references)


def target_values(
    scales: Sequence[TargetScale], regressed: Regressed, ends: Sequence[np.ndarray], rows: np.ndarray
) -> list[TargetValues]:
    """Each target of those `rows`, from what was `regressed` under its one of the `scales`.

    `ends` are the lower and upper ends [rows, targets] of the conformal intervals; none if there are no sets.
    """
    found = []
    for at, scale in enumerate(scales):
        references, mean = rows["references"][:, at], regressed.mean[:, at].astype(float)
        # An angle comes into its range, and its draws and its interval move with it.
        turns = wrapped(mean - scale.centre, scale.period) - (mean - scale.centre)
        slopes = scale.slopes(mean, references)
        columns = {
            "": scale.untransformed(mean + turns, references),
            "_std": slopes * regressed.total[:, at],
            "_std_epistemic": slopes * regressed.epistemic[:, at],
        }
        if ends:
            first, second = (scale.untransformed(end[:, at] + turns, references) for end in ends)
            columns |= {"_low": np.minimum(first, second), "_high": np.maximum(first, second)}
        with np.errstate(over="ignore"):
            columns = {suffix: values.astype(scale.dtype) for suffix, values in columns.items()}
            draws = scale.untransformed(regressed.means[:, :, at] + turns, references).astype(scale.dtype)
        found.append(TargetValues(columns, draws, scale, rows["targets"][:, at], references))
    return found


def _records(
    scale: TargetScale, columns: dict[str, np.ndarray], truths: np.ndarray, references: np.ndarray
) -> np.ndarray:
    """From the `columns` as they are written, so that the report holds for the ntuple."""
    records = np.zeros(len(truths), RECORD)
    for field, suffix in (("mean", ""), ("low", "_low"), ("high", "_high")):
        records[field] = columns.get(suffix, np.nan)
    transformed = scale.transformed(truths, references)
    truths = np.where(np.isnan(transformed), np.nan, truths)
    # An angle's truth is taken on the turn that is nearest to the prediction.
    misses = truths - records["mean"]
    records["truth"] = truths + (wrapped(misses, scale.period) - misses)
    if scale.knee:
        means = scale.transformed(records["mean"], references)
        misses, errors = means - transformed, columns["_std"] / scale.slopes(means, references)
    else:
        misses, errors = records["mean"] - records["truth"], columns["_std"]
    records["pull"] = misses / errors
    records["is_angle"] = scale.period > 0
    records["baseline"] = scale.untransformed(scale.centre * scale.factors(references), references)
    return records
