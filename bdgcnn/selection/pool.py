"""Scoring unlabelled events, and keeping the most informative as candidates."""

from collections.abc import Sequence

import awkward as ak
import numpy as np
import torch

from bdgcnn.data.layout import flat
from bdgcnn.data.reader import Chunk
from bdgcnn.data.sample import Tally
from bdgcnn.data.sources import Source
from bdgcnn.data.streams import check_files, read_chunks
from bdgcnn.errors import InputError
from bdgcnn.run.scoring import Scored, Scorer

Table = dict[str, np.ndarray]


def _joined(parts: Sequence[Table]) -> Table:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _copies(chunk: Chunk) -> Table:
    """With one value for each row."""
    return {
        name: flat(column) if isinstance(column, ak.Array) else np.repeat(column, chunk.rows_per_entry)
        for name, column in chunk.copies.items()
    }


class Pool:
    """`everything` has a few numbers for each event; `candidates` has all that is needed of the `size` best.

    A candidate's `place` is its position in `everything`.
    """

    def __init__(self, scorer: Scorer, sources: Sequence[Source], size: int) -> None:
        self.scorer, self.size, self.tally, self.left_out = scorer, size, Tally(), 0
        self._check(sources)
        ranges, everything, candidates, seen = scorer.run.inputs.range_check(sources), [], [], 0
        for chunk in read_chunks(sources, scorer.config, "scoring", labelled=False):
            sample, copies = chunk.sample, _copies(chunk)
            known = scorer.run.fitted_events.contains(
                sample.rows, *scorer.run.recognises(chunk.file_uuid, scorer.config, chunk.has_ids)
            )
            self.tally.add(chunk.tally)
            self.left_out += int((known & sample.is_scored).sum())
            ranges.add(sample)
            chosen, at = np.flatnonzero(sample.is_scored & ~known), 0
            for scored in scorer.score(sample, chosen):
                own, table = chosen[at : (at := at + len(scored.batch))], self._describe(scored)
                table["bdgcnn_place"] = np.arange(seen, seen := seen + len(own))
                candidates.append(table | {name: column[own] for name, column in copies.items()})
                few = {"information": table["bdgcnn_mutual_info"], "predicted": table["bdgcnn_pred"]}
                everything.append(few | {"observers": scored.batch.rows["observers"].copy()})
            if sum(len(part["bdgcnn_place"]) for part in candidates) > 2 * size:
                candidates = [self._best(_joined(candidates))]
        if not seen:
            raise InputError(
                f"No event is left to choose from: {self.tally}; the run was fitted on {self.left_out:,}."
            )
        self.everything, self.candidates = _joined(everything), self._best(_joined(candidates))
        self.warnings = ranges.warnings()

    def _check(self, sources: Sequence[Source]) -> None:
        kinds = {
            tuple(
                (name, column.dtype) for name, column in _copies(reader.empty_chunk).items()
            ): reader.tree.source
            for reader in check_files(sources, self.scorer.config, labelled=False)
        }
        if len(kinds) > 1:
            first, second, *_ = kinds.values()
            raise InputError(
                f"{first} and {second} differ in their ids, label or observers, or in the types of those, so "
                "they cannot share one output. Choose from them apart, or unset that key with --set."
            )

    def _describe(self, scored: Scored) -> Table:
        rows, reference = scored.batch.rows, self.scorer.run.reference
        assert reference
        places = torch.cat([reference.scaled(at, own) for at, own in scored.embeddings.items()], dim=1)
        return {
            "bdgcnn_file": rows["source"].copy(),
            "bdgcnn_entry": rows["entry"].copy(),
            "bdgcnn_slot": rows["slot"].copy(),
            "bdgcnn_pred": scored.predictions.mean.argmax(axis=1).astype(np.int32),
            "bdgcnn_mutual_info": scored.predictions.mutual_information,
            "bdgcnn_ood_pvalue": scored.ood_pvalues,
            "bdgcnn_content": rows["content_hash"].copy(),
            "bdgcnn_embedding": (places / len(scored.embeddings) ** 0.5).float().cpu().numpy(),
        }

    def _best(self, table: Table) -> Table:
        """Exact copies go at once, so that they cannot crowd out the others."""
        first = np.sort(np.unique(table["bdgcnn_content"], return_index=True)[1])
        kept = np.sort(first[np.argsort(-table["bdgcnn_mutual_info"][first], kind="stable")[: self.size]])
        return {name: column[kept] for name, column in table.items()}
