"""The model's inputs, and what `predict` does to them: ordering, the cap and scaling.

Each expression is an input of its own, under its own text. A caller who has another list of features, or
another order, then gets an error from onnxruntime where one matrix would have given wrong numbers.
"""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
from onnx import ValueInfoProto

from bdgcnn.config import Config
from bdgcnn.config.schema import MAX_CLOUD_POINTS
from bdgcnn.data.scaling import LINEAR_RANGE, Scaling
from bdgcnn.model.inputs import Inputs
from bdgcnn.onnx.graph import Graph, declare

POINT_PREFIX, EVENT_PREFIX = "point:", "event:"
#: The input that a run with folds has too.
FOLD = "fold"


def point_inputs(config: Config) -> list[str]:
    """The input's name for each of the points' columns and then `sort_by` of `config`. A name can repeat."""
    return [POINT_PREFIX + text for text in (*config.points.columns, config.points.sort_by) if text]


def event_inputs(config: Config) -> list[str]:
    """The input's name for each of the `event_inputs` of `config`."""
    return [EVENT_PREFIX + text for text in config.event_inputs]


def declare_inputs(graph: Graph, config: Config, cmssw: bool) -> tuple[list[ValueInfoProto], dict[str, str]]:
    """The inputs that `config` needs, and by each one's name the tensor of doubles that `graph` works on.

    Those tensors are [points] or [1]. So are the inputs, but with `cmssw` they are floats with a batch axis.
    """
    lengths: dict[str, int | str] = dict.fromkeys(point_inputs(config), "points")
    lengths |= dict.fromkeys(event_inputs(config), 1)
    if config.training.folds > 1:
        lengths[FOLD] = 1
    declared = []
    doubles = {}
    for name, length in lengths.items():
        if cmssw:
            # The batch axis is fixed at 1, so that onnxruntime itself refuses several taus in one call.
            declared.append(declare(name, np.float32, [1, length]))
            doubles[name] = graph.cast(graph.op("Squeeze", name, graph.integers(0)), np.float64)
        else:
            declared.append(declare(name, np.float64, [length]))
            doubles[name] = name
    return declared, doubles


@dataclass(frozen=True)
class Cloud:
    """One tau's n points as the networks take them. Each field is the name of a tensor.

    Attributes:
        coordinates: [n, axes], not scaled.
        features: [n, features], scaled.
        event_features: [event features], scaled; None if the run has none.
        pair_ends: [n, ·], the columns that pair features are made of.
        references: [targets], doubles: what each is a ratio to, or NaN. None if the run has no target.
        size: [1], holding n.
        is_scored: [1]. If it is false, the cloud is one stand-in point, and its results are discarded.
    """

    coordinates: str
    features: str
    event_features: str | None
    pair_ends: str
    references: str | None
    size: str
    is_scored: str


def prepare_cloud(graph: Graph, inputs: Inputs, doubles: dict[str, str]) -> Cloud:
    """Add to `graph` the ordering, the cap and the scaling of one tau, as the run's `inputs` have them.

    `doubles` is from `declare_inputs`.
    """
    spec = inputs.config.points
    axes = len(spec.coordinates)
    zero, one = graph.integers(0), graph.integers(1)

    # A spare first point stands in for a cloud that is not scored, so nothing sorts NaN or an empty list.
    spare = graph.constant([0], np.float64)
    per_point = [doubles[name] for name in point_inputs(inputs.config)]
    padded = [graph.with_axis(graph.op("Concat", spare, values, axis=0), 1) for values in per_point]
    table = graph.op("Concat", *padded, axis=1)
    columns = graph.cast(graph.pick(table, range(len(spec.columns)), 1), np.float32)
    priority = graph.pick(table, len(spec.columns), 1) if spec.sort_by else None
    given = graph.op("Sub", graph.pick(graph.op("Shape", table), [0], 0), one)

    conditions = [graph.op("Greater", given, zero), _all_finite(graph, columns)]
    if priority:
        conditions.append(_all_finite(graph, priority))
    if not spec.max:
        conditions.append(graph.op("Less", given, graph.integers(MAX_CLOUD_POINTS + 1)))
    event_features = None
    if inputs.config.event_features:
        per_event = [doubles[EVENT_PREFIX + text] for text in inputs.config.event_features]
        event_features = graph.cast(graph.op("Concat", *per_event, axis=0), np.float32)
        conditions.append(_all_finite(graph, event_features))
        event_features = _scale(graph, event_features, inputs.event_scaling)
    references = None
    if inputs.config.targets:
        unit = graph.constant([1], np.float64)
        given_as = [
            doubles[EVENT_PREFIX + own.ratio_to] if own.ratio_to else unit
            for own in inputs.config.targets.values()
        ]
        references = graph.op("Concat", *given_as, axis=0)
        # Over itself, a reference that is 0 or not finite gives NaN, and any other 1.
        rounded = graph.cast(references, np.float32)
        usable = graph.op("Div", rounded, rounded)
        references = graph.op("Mul", references, graph.cast(usable, np.float64))
        if inputs.config.needs_references:
            conditions.append(_all_finite(graph, usable))
    if FOLD in doubles:
        is_fold = graph.op(
            "Equal",
            graph.cast(doubles[FOLD], np.float32),
            graph.constant(range(inputs.config.training.folds)),
        )
        conditions.append(graph.cast(graph.sum(graph.cast(is_fold, np.float32), 0, keep=True), bool))
    is_scored = reduce(partial(graph.op, "And"), conditions)

    # A scored cloud is the points after the spare one. Any other is the spare point alone.
    first = graph.cast(is_scored, np.int64)
    size = graph.op("Where", is_scored, given, one)
    stop = graph.op("Add", first, size)
    order = graph.op("Range", graph.pick(first, 0, 0), graph.pick(stop, 0, 0), graph.constant(1, np.int64))
    # Stable sorts, from the key that matters least to the one that matters most.
    for column in reversed(range(len(spec.columns))):
        order = _sort(graph, order, graph.pick(columns, column, 1), size, falling=False)
    if priority:
        order = _sort(graph, order, priority, size, falling=True)
    if spec.max:
        order = graph.part(order, zero, graph.integers(spec.max), 0)
    kept = graph.op("Gather", columns, order)
    features = graph.pick(kept, range(axes, spec.feature_columns.stop), 1)
    return Cloud(
        coordinates=graph.pick(kept, range(axes), 1),
        features=_scale(graph, features, inputs.point_scaling[spec.feature_columns]),
        event_features=event_features,
        pair_ends=graph.pick(kept, range(spec.feature_columns.stop, len(spec.columns)), 1),
        references=references,
        size=graph.op("Shape", order),
        is_scored=is_scored,
    )


def _all_finite(graph: Graph, x: str) -> str:
    # x − x is 0 or NaN. Old runtimes have IsNaN for floats only.
    total = graph.op("ReduceSum", graph.cast(graph.op("Sub", x, x), np.float32), keepdims=0)
    return graph.op("Not", graph.op("IsNaN", total))


def _sort(graph: Graph, order: str, key: str, size: str, falling: bool) -> str:
    """The `size` positions in `order`, sorted stably by their `key`."""
    return graph.op("Gather", order, graph.top(graph.op("Gather", key, order), size, largest=falling)[1])


def _scale(graph: Graph, values: str, scaling: Scaling) -> str:
    """`Scaling.apply` in ONNX: (x − centre) / spread, growing only as asinh beyond the linear range."""

    def clip(x: str, limit: float) -> str:
        return graph.op("Clip", x, graph.constant(-limit), graph.constant(limit))

    centred = graph.op("Sub", values, graph.constant(scaling.centre))
    scaled = graph.op("Div", centred, graph.constant(scaling.spread))
    linear = clip(scaled, LINEAR_RANGE)
    return graph.op("Add", linear, graph.op("Asinh", clip(graph.op("Sub", scaled, linear), 1e30)))
