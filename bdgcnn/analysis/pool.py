"""Scoring unlabelled events, and keeping the most informative as candidates."""

from collections.abc import Sequence
from dataclasses import dataclass

import awkward as ak
import numpy as np
import torch

from bdgcnn.data.reader import Chunk
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.jagged import flat
from bdgcnn.model.scoring import Scored, Scorer
from bdgcnn.stats.acquisition import Region, choose, regions

Table = dict[str, np.ndarray]


def _joined(parts: Sequence[Table]) -> Table:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _copies(chunk: Chunk) -> Table:
    """The branches that are copied from the input, with one value for each row."""
    return {
        name: _without_nulls(column)
        if column.ndim > 1
        else np.repeat(_without_nulls(column), chunk.rows_per_entry)
        for name, column in chunk.copies.items()
    }


def _without_nulls(column: np.ndarray | ak.Array) -> np.ndarray:
    """A ROOT file cannot hold a null, so a column with one becomes floats with NaN."""
    if isinstance(column, np.ndarray):
        return column
    return flat(ak.fill_none(column, np.nan) if ak.any(ak.is_none(column, axis=-1)) else column)


def check_same_copies(stream: EventStream) -> None:
    """Raise InputError unless the ids, labels and observers of all files of `stream` can share one tree."""
    source_of_layout = {}
    for file in stream.files:
        layout = tuple((name, column.dtype) for name, column in _copies(file.example).items())
        source_of_layout[layout] = file.source
    if len(source_of_layout) > 1:
        first, second, *_ = source_of_layout.values()
        raise InputError(
            f"{first} and {second} differ in their ids, label or observers, or in the types of those, so "
            "they cannot share one output. Choose from them apart, or unset that key with --set."
        )


@dataclass(frozen=True)
class Selection:
    """The chosen events.

    Attributes:
        columns: their branches, best event first.
        events, mean_information: the size of the pool, and its mean mutual information in nats.
        by_channel, by_observer: the pool and the choice, by predicted channel and in bins of each observer.
    """

    columns: Table
    events: int
    mean_information: float
    by_channel: list[Region]
    by_observer: dict[str, list[Region]]

    def __len__(self) -> int:
        return len(self.columns["bdgcnn_rank"])


class Pool:
    """The events of `stream`, scored by `scorer` and ready to be chosen from.

    It keeps a few numbers for each event, and all that is needed of the `size` most informative.
    """

    def __init__(self, scorer: Scorer, stream: EventStream, size: int) -> None:
        self._scorer = scorer
        self._size = size
        self.findings = stream.new_findings()
        everything = []
        candidates = []
        seen = 0
        for events in stream.read("scoring", self.findings):
            copies = _copies(events)
            # Distances need one embedding for all, and these events are new to every fold.
            events.sample.rows["fold"] = 0
            for scored in scorer.score(events.sample, events.chosen):
                table = self._describe(scored)
                table["bdgcnn_place"] = seen + np.arange(len(scored.batch))  # its position in `everything`
                seen += len(scored.batch)
                candidates.append(table | {name: column[scored.positions] for name, column in copies.items()})
                few = {"information": table["bdgcnn_mutual_info"], "predicted": table["bdgcnn_pred"]}
                everything.append(few | {"observers": scored.batch.rows["observers"].copy()})
            if sum(len(part["bdgcnn_place"]) for part in candidates) > 2 * size:
                candidates = [self._best(_joined(candidates))]
        self._everything = _joined(everything)
        self._candidates = self._best(_joined(candidates))

    def choose(self, count: int) -> Selection:
        """At most `count` events that are informative, and unlike each other."""
        reference = self._scorer.model.reference
        candidates = dict(self._candidates)
        assert reference
        embeddings = candidates.pop("bdgcnn_embedding")
        places = candidates.pop("bdgcnn_place")
        del candidates["bdgcnn_content"]
        chosen, gains = choose(candidates["bdgcnn_mutual_info"], embeddings, count, reference.spacing)
        columns = {
            "bdgcnn_rank": np.arange(1, len(chosen) + 1, dtype=np.int32),
            "bdgcnn_gain": gains.astype(np.float32),
            **{name: column[chosen] for name, column in candidates.items()},
        }
        information = self._everything["information"]
        by_channel = regions(self._everything["predicted"], information, places[chosen], discrete=True)
        by_observer = {}
        observers = self._everything["observers"].T
        for name, values in zip(self._scorer.config.data.observers, observers, strict=True):
            if found := regions(values, information, places[chosen]):
                by_observer[name] = found
        return Selection(columns, len(information), float(information.mean()), by_channel, by_observer)

    def _describe(self, scored: Scored) -> Table:
        rows = scored.batch.rows
        reference = self._scorer.model.reference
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
        """The most informative rows. Exact copies go at once, so that they cannot crowd out the others."""
        first = np.sort(np.unique(table["bdgcnn_content"], return_index=True)[1])
        kept = np.sort(first[np.argsort(-table["bdgcnn_mutual_info"][first], kind="stable")[: self._size]])
        return {name: column[kept] for name, column in table.items()}
