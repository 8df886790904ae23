"""One regressed target in ONNX: `Inputs.regressed`, `Regressed`, `Intervals` and `target_values`."""

import numpy as np

from bdgcnn.data.target_scale import LARGEST_LOGARITHM, TargetScale
from bdgcnn.model.scoring import Scorer
from bdgcnn.onnx.graph import Graph
from bdgcnn.onnx.inputs import Cloud
from bdgcnn.stats.regression import LOG_WIDTH_LIMIT


def target_outputs(graph: Graph, outputs: str, cloud: Cloud, scorer: Scorer, at: int) -> dict[str, str]:
    """Add to `graph` the target at position `at`, and return its results as doubles, by each one's suffix.

    `outputs[draws, ·]` are those of the networks of `scorer` for a `cloud`.
    """
    assert cloud.references
    assert scorer.intervals
    config, scale = scorer.config, scorer.model.inputs.target_scales[at]
    first, count = len(config.channels), len(config.targets)
    means, limit = graph.pick(outputs, first + at, 1), graph.constant(LOG_WIDTH_LIMIT)
    if scale.period:
        cosines = graph.pick(outputs, first + 2 * count + config.periodic_targets.index(at), 1)
        means = _around_their_direction(graph, _atan2(graph, means, cosines))
    raw = graph.op("Div", graph.pick(outputs, first + count + at, 1), limit)
    widths = graph.op("Exp", graph.op("Mul", graph.op("Tanh", raw), limit))
    widths = graph.op("Mul", widths, graph.constant(scorer.model.width_factors[at]))
    if scale.period:
        means = graph.op("Sub", means, _whole_turns(graph, graph.mean(means, 0, keep=True)))

    def of_first(draws: int) -> tuple[str, str, str]:
        """The mean, the total error and its part from the spread of the means."""
        some_means, some_widths = (graph.pick(part, range(draws), 0) for part in (means, widths))
        mean = graph.mean(some_means, 0, keep=True)
        steps = graph.op("Sub", some_means, mean)
        between, within = (
            graph.mean(graph.op("Mul", part, part), 0, keep=True) for part in (steps, some_widths)
        )
        return mean, graph.op("Sqrt", graph.op("Add", between, within)), graph.op("Sqrt", between)

    reference = graph.pick(cloud.references, [at], 0)
    for stand_in in scale.missing_references:
        is_missing = graph.op("Equal", graph.cast(reference, np.float32), graph.constant(stand_in))
        reference = graph.op("Where", is_missing, graph.constant(np.nan, np.float64), reference)
    mean, total, epistemic = of_first(scorer.draws)
    value, unit = _unscaled(graph, mean, scale, reference)
    calibrated_mean, calibrated_total, _ = of_first(scorer.intervals.draws)
    reach = graph.op("Mul", calibrated_total, graph.constant(scorer.intervals.reaches(scorer.alpha)[at]))
    lower, upper = (
        _unscaled(graph, graph.op(step, calibrated_mean, reach), scale, reference)[0]
        for step in ("Sub", "Add")
    )
    is_reversed = graph.op("Less", reference, graph.constant(0, np.float64))
    return {
        "": value,
        "_std": graph.op("Mul", unit, graph.cast(total, np.float64)),
        "_std_epistemic": graph.op("Mul", unit, graph.cast(epistemic, np.float64)),
        "_low": graph.op("Where", is_reversed, upper, lower),
        "_high": graph.op("Where", is_reversed, lower, upper),
        "_draws": _unscaled(graph, means, scale, reference)[0],
    }


def _unscaled(graph: Graph, scaled: str, scale: TargetScale, reference: str) -> tuple[str, str]:
    """The network's number in the target's units, and what a step of 1 in it is worth there."""

    def double(value: float) -> str:
        return graph.constant(value, np.float64)

    ratios = graph.op(
        "Add", graph.op("Mul", graph.cast(scaled, np.float64), double(scale.spread)), double(scale.centre)
    )
    unit = graph.op("Mul", graph.op("Abs", reference), double(scale.spread))
    if scale.knee:
        # Runtimes have sinh and cosh for floats only.
        limits = graph.constant(-LARGEST_LOGARITHM), graph.constant(LARGEST_LOGARITHM)
        logarithms = graph.op("Clip", graph.cast(ratios, np.float32), *limits)
        ratios, slope = (
            graph.op("Mul", graph.cast(graph.op(function, logarithms), np.float64), double(scale.knee))
            for function in ("Sinh", "Cosh")
        )
        unit = graph.op("Mul", unit, slope)
    if scale.is_never_negative:
        ratios = graph.op("Where", graph.op("Less", ratios, double(0)), double(0), ratios)
    return graph.op("Mul", ratios, reference), unit


def _atan2(graph: Graph, sines: str, cosines: str) -> str:
    """The angle up to whole turns, since ONNX has only the arctangent of a ratio."""
    is_behind = graph.op("Less", cosines, graph.constant(0))
    half_turns = graph.op("Where", is_behind, graph.constant(np.pi), graph.constant(0))
    return graph.op("Add", graph.op("Atan", graph.op("Div", sines, cosines)), half_turns)


def _whole_turns(graph: Graph, angles: str) -> str:
    """What must be taken from the `angles` to bring them between −π and π."""
    turn = graph.constant(2 * np.pi)
    return graph.op(
        "Mul", turn, graph.op("Floor", graph.op("Add", graph.op("Div", angles, turn), graph.constant(0.5)))
    )


def _around_their_direction(graph: Graph, angles: str) -> str:
    direction = _atan2(graph, *(graph.mean(graph.op(part, angles), 0, keep=True) for part in ("Sin", "Cos")))
    return graph.op("Sub", angles, _whole_turns(graph, graph.op("Sub", angles, direction)))
