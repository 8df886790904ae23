"""Scoring an array of dask-awkward, partition by partition, when its result is computed."""

from collections.abc import Callable
from typing import Any
from uuid import uuid4

import awkward as ak

from bdgcnn.io.arrays import EventArray

Predict = Callable[[Any], ak.Array]
#: The entry's number in a partition whose start dask does not know.
UNKNOWN = -1


def predict_lazily(events: Any, predict: Predict) -> Any:
    """What `predict` gives for the lazy `events`, as a lazy array with the same partitions.

    The config is checked now, on no entries. That also shows which columns must be read.
    """
    import dask_awkward

    example = EventArray(EventArray(events).empty)
    meta = ak.Array(predict(example).layout.to_typetracer(forget_length=True))
    collections = {path[:length] for path in example.asked_for for length in range(1, len(path))}
    leaves = [path for path in sorted(example.asked_for) if path not in collections]
    needed = dask_awkward.zip({".".join(path): events[path] for path in leaves}, depth_limit=1)
    starts = [0, *(UNKNOWN if start is None else start for start in events.divisions[1:-1])]
    first_entries = dask_awkward.from_map(
        _as_array, starts, meta=ak.Array(_as_array(0).layout.to_typetracer(forget_length=True))
    )
    scores = needed.map_partitions(
        _ForPartition(predict, meta.layout.form), first_entries, meta=meta, token=uuid4().hex
    )
    return dask_awkward.Array(scores.dask, scores.name, meta, events.divisions)


def _as_array(first_entry: int) -> ak.Array:
    return ak.Array([first_entry])


class _ForPartition:
    """Calls `predict`, whose result has that `form`, on one partition."""

    def __init__(self, predict: Predict, form: ak.forms.Form) -> None:
        self._predict, self._form = predict, form

    def __call__(self, events: ak.Array, first_entry: ak.Array) -> ak.Array:
        if ak.backend(events) == "typetracer":  # dask is finding out which columns to read
            ak.typetracer.touch_data(events)
            return ak.typetracer.typetracer_from_form(self._form)
        scores = self._predict(events)
        entries = scores["bdgcnn_entry"]
        scores["bdgcnn_entry"] = (
            entries * 0 + UNKNOWN if first_entry[0] == UNKNOWN else entries + first_entry[0]
        )
        return scores
