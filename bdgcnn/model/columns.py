"""The columns of the probability ntuple. docs/output.md says what each holds."""

from collections.abc import Iterator

import awkward as ak
import numpy as np

from bdgcnn.data.streams import Events
from bdgcnn.io.ntuple import Columns
from bdgcnn.model.chunks import ScoredChunk
from bdgcnn.model.scoring import Scored
from bdgcnn.stats.ranks import in_set


def ntuple_columns(chunk: ScoredChunk, save_draws: bool, systematics: bool) -> Columns:
    """The results for a `chunk`. Each column has one value, or one list, for each of its entries.

    A row that is not scored gets NaN, or what stands for it in the column's type.

    Args:
        save_draws: also give each draw's probabilities.
        systematics: also give the probabilities and the status at ±1σ of each systematic.
    """
    scorer, events = chunk.scorer, chunk.events
    sample = events.sample
    columns = {"bdgcnn_status": chunk.status(sample)}
    if scorer.config.training.folds > 1:
        columns["bdgcnn_fold"] = sample.rows["fold"].copy()
    for name, example, unscored in _results(scorer.nothing(sample), save_draws):
        columns[name] = np.full((len(sample), *example.shape[1:]), unscored, example.dtype)
    for scored in chunk.batches:
        for name, values, _ in _results(scored, save_draws):
            columns[name][scored.positions] = values
    if systematics:
        columns |= _under_systematics(chunk)
    if scorer.config.data.objects:
        columns = {name: _one_list_an_entry(column, events) for name, column in columns.items()}
    entries = events.first_entry + np.arange(len(events.rows_per_entry), dtype=np.int64)
    return {"bdgcnn_entry": entries, **columns, **events.copies}


def _under_systematics(chunk: ScoredChunk) -> dict[str, np.ndarray]:
    columns = {}
    for name, shift in chunk.scorer.config.systematics.items():
        for side, nuisance in () if shift.files else (("up", 1), ("down", -1)):
            outcome = chunk.at((name, nuisance))
            columns[f"bdgcnn_status__{name}_{side}"] = outcome.status
            for channel, values in zip(chunk.scorer.model.channels.names, outcome.mean.T, strict=True):
                columns[f"bdgcnn_prob_{channel}__{name}_{side}"] = values.copy()
    return columns


def _results(scored: Scored, save_draws: bool) -> Iterator[tuple[str, np.ndarray, float]]:
    """Each column's name, its values, and what it holds for a row that is not scored."""
    scorer, predictions = scored.scorer, scored.predictions
    by_channel = [("prob", predictions.mean, np.nan), ("std", predictions.std, np.nan)]
    yield "bdgcnn_pred", predictions.mean.argmax(axis=1).astype(np.int32), -1
    yield "bdgcnn_entropy", predictions.entropy, np.nan
    yield "bdgcnn_mutual_info", predictions.mutual_information, np.nan
    if scorer.has_sets:
        sets = in_set(scored.pvalues, scorer.alpha)
        by_channel += [("pvalue", scored.pvalues, np.nan), ("inset", sets, False)]
        yield "bdgcnn_set_size", sets.sum(axis=1, dtype=np.int32), 0
    if scorer.model.reference:
        yield "bdgcnn_ood_score", scored.ood_scores, np.nan
        yield "bdgcnn_ood_pvalue", scored.ood_pvalues, np.nan
    if save_draws:
        by_channel.append(("draws", predictions.draws, np.nan))
    for kind, table, unscored in by_channel:
        for name, values in zip(scorer.model.channels.names, table.T, strict=True):
            yield f"bdgcnn_{kind}_{name}", values, unscored


def _one_list_an_entry(column: np.ndarray, events: Events) -> ak.Array:
    """Each tau's draws follow the last one's, since RDataFrame cannot read a list of arrays."""
    per_row = column.shape[1] if column.ndim == 2 else 1
    return ak.unflatten(column.reshape(-1), events.rows_per_entry * per_row)
