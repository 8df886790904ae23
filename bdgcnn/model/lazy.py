"""Scoring an array of dask-awkward, partition by partition, when its result is computed."""

from collections.abc import Callable
from typing import Any

import awkward as ak

from bdgcnn.io.arrays import EventArray

Predict = Callable[[Any], ak.Array]


def predict_lazily(events: Any, predict: Predict) -> Any:
    """What `predict` gives for the lazy `events`, as a lazy array with the same partitions.

    The config is checked now, on no entries. That also shows which columns must be read.
    """
    import dask
    import dask_awkward

    example = EventArray(EventArray(events).empty)
    result = predict(example)
    collections = {path[:length] for path in example.asked_for for length in range(1, len(path))}
    leaves = [path for path in sorted(example.asked_for) if path not in collections]
    needed = dask_awkward.zip({".".join(path): events[path] for path in leaves}, depth_limit=1)
    # One task holds the run, so that a cluster sends it to each worker once.
    shared = dask.delayed(predict, traverse=False)
    parts, first_entry = [], 0
    for at, partition in enumerate(needed.to_delayed()):
        first_entry = events.divisions[at] if events.known_divisions else first_entry
        parts.append(dask.delayed(_predict_partition)(shared, partition, first_entry))
        first_entry = first_entry + dask.delayed(len)(partition)
    meta = ak.Array(result.layout.to_typetracer(forget_length=True))
    return dask_awkward.from_delayed(parts, meta=meta, divisions=events.divisions)


def _predict_partition(predict: Predict, events: ak.Array, first_entry: int) -> ak.Array:
    result = predict(EventArray(events))
    result["bdgcnn_entry"] = result["bdgcnn_entry"] + first_entry
    return result
