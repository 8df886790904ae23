"""The columns of the probability ntuple. docs/output.md says what each holds."""

from collections.abc import Iterator

import awkward as ak
import numpy as np

from bdgcnn.data.streams import Events
from bdgcnn.io.ntuple import Columns
from bdgcnn.model.chunks import ScoredChunk
from bdgcnn.model.scoring import Scored
from bdgcnn.stats.taggers import discriminant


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
    columns["bdgcnn_weight_factor"] = (events.restoring * events.held_out).astype(np.float32)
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
    config = chunk.scorer.config
    columns = {}
    for name, shift in config.systematics.items():
        for side, nuisance in () if shift.files else (("up", 1), ("down", -1)):
            outcome = chunk.at((name, nuisance))
            columns[f"bdgcnn_status__{name}_{side}"] = outcome.status
            for kind, names, table in (
                ("prob", config.channels if config.classifies else (), outcome.mean.T),
                ("target", config.targets, outcome.targets),
            ):
                columns |= {
                    f"bdgcnn_{kind}_{own}__{name}_{side}": table[at].copy() for at, own in enumerate(names)
                }
    return columns


def _results(scored: Scored, save_draws: bool) -> Iterator[tuple[str, np.ndarray, float]]:
    """Each column's name, its values, and what it holds for a row that is not scored."""
    scorer = scored.scorer
    if scorer.config.classifies:
        yield from _of_channels(scored, save_draws)
    if scorer.model.reference:
        yield "bdgcnn_ood_score", scored.ood_scores, np.nan
        yield "bdgcnn_ood_pvalue", scored.ood_pvalues, np.nan
    for name, target in zip(scorer.config.targets, scored.targets, strict=True):
        for suffix, values in target.columns.items():
            yield f"bdgcnn_target_{name}{suffix}", values, np.nan
        if save_draws:
            yield f"bdgcnn_draws_target__{name}", target.draws.T, np.nan


def _of_channels(scored: Scored, save_draws: bool) -> Iterator[tuple[str, np.ndarray, float]]:
    scorer, predictions = scored.scorer, scored.predictions
    by_channel = [("prob", predictions.mean, np.nan), ("std", predictions.std, np.nan)]
    yield "bdgcnn_pred", predictions.mean.argmax(axis=1).astype(np.int32), -1
    yield "bdgcnn_entropy", predictions.entropy, np.nan
    yield "bdgcnn_mutual_info", predictions.mutual_information, np.nan
    if scorer.has_sets:
        sets = scorer.conformal.sets(scored.pvalues, scorer.alpha)
        by_channel += [("pvalue", scored.pvalues, np.nan), ("inset", sets, False)]
        yield "bdgcnn_set_size", sets.sum(axis=1, dtype=np.int32), 0
    if save_draws:
        by_channel.append(("draws", predictions.draws, np.nan))
    for kind, table, unscored in by_channel:
        for name, values in zip(scorer.model.channels.names, table.T, strict=True):
            yield f"bdgcnn_{kind}_{name}", values, unscored
    for name, masks in scorer.config.groups.items():
        yield f"bdgcnn_discriminant_{name}", discriminant(predictions.mean, *masks), np.nan


def _one_list_an_entry(column: np.ndarray, events: Events) -> ak.Array:
    """Each tau's draws follow the last one's, since RDataFrame cannot read a list of arrays."""
    per_row = column.shape[1] if column.ndim == 2 else 1
    return ak.unflatten(column.reshape(-1), events.rows_per_entry * per_row)
