"""An exported model, run in onnxruntime, against what `predict` computes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch

from bdgcnn.config import Config
from bdgcnn.data.target_scale import wrapped
from bdgcnn.errors import JobError
from bdgcnn.model.model import Draws
from bdgcnn.model.scoring import Scored, Scorer
from bdgcnn.nn import Clouds
from bdgcnn.nn.graph import knn
from bdgcnn.nn.weights import use_weights
from bdgcnn.onnx.events import Event, Values, count_points, take_points
from bdgcnn.onnx.inputs import EVENT_PREFIX, FOLD, POINT_PREFIX
from bdgcnn.progress import progress_bar
from bdgcnn.stats.predictions import Predictions

# Rounding alone moves a draw's probability by about 1e-6.
TOLERANCE = 1e-4
# It swaps neighbours whose distances are up to about 1e-6 apart, and a swap can move a draw by any amount.
NEAR_TIE = 1e-5
# Swaps must also be too rare to matter. They usually come to 1e-6.
MAX_AVERAGE_DIFFERENCE = 1e-3


@dataclass(frozen=True)
class Agreement:
    """How closely an exported model agreed with `predict`.

    Attributes:
        events: how many were compared.
        swapped_draws: how many draws differed by more than rounding, where neighbours were nearly tied.
        largest_difference: in any event's mean probability of any channel.
    """

    events: int
    swapped_draws: int
    largest_difference: float


class Exported:
    """A serialised `model`, called as a framework would: one tau at a time, on one thread.

    `cmssw` says in which form it was built.
    """

    def __init__(self, model: bytes, cmssw: bool) -> None:
        self._cmssw = cmssw
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._has_folds = any(own.name == FOLD for own in self._session.get_inputs())

    def __call__(self, points: Values, event_features: Values, fold: int = 0) -> Values:
        feed = {POINT_PREFIX + text: values for text, values in points.items()}
        feed |= {EVENT_PREFIX + text: values for text, values in event_features.items()}
        if self._has_folds:
            feed[FOLD] = np.array([fold], float)
        if self._cmssw:
            batch = {name: values.astype(np.float32)[np.newaxis] for name, values in feed.items()}
            results = [values[0] for values in self._session.run(None, batch)]
        else:
            results = self._session.run(None, feed)
        return dict(zip(self._outputs, results, strict=True))


def check_model(model: bytes, scorer: Scorer, events: Sequence[Event], cmssw: bool) -> Agreement:
    """Raise JobError unless the serialised `model` agrees with `scorer` on `events`.

    `cmssw` says in which form the model was built.
    """
    exported = Exported(model, cmssw)
    random = np.random.default_rng(0)
    differences = []
    swapped = 0
    with progress_bar(len(events), "checking", "event") as bar:
        for event in events:
            shuffled = take_points(event.points, random.permutation(count_points(event.points)))
            outputs = exported(shuffled, event.event_features, event.fold)
            scored = next(scorer.score(event.prepared, np.arange(1)))
            swaps = _count_swaps(_misses(outputs, scored), scorer, event, cmssw)
            swapped += swaps
            if not swaps:
                _check_targets(outputs, scored, event)
            if scorer.config.classifies:
                _check_summaries(outputs, scorer, event)
            differences.append(np.abs(outputs.get("prob", 1) - scored.predictions.mean[0]).max())
            bar.update(1)
    average = np.mean(differences)
    if average > MAX_AVERAGE_DIFFERENCE:
        raise _refusal(f"so many neighbours are tied that probabilities differ by {average:.2g} on average")
    _check_unscored(exported, max(events, key=lambda event: count_points(event.points)), scorer.config)
    return Agreement(len(events), swapped, float(max(differences)))


def _misses(outputs: Values, scored: Scored) -> np.ndarray:
    """[draws]: how far the `outputs` are from predict's. A target counts as in `_target_misses`."""
    misses = [np.abs(outputs.get("draws", 1) - scored.predictions.draws[:, 0]).max(axis=1)]
    for at, (name, target) in enumerate(zip(scored.scorer.config.targets, scored.targets, strict=True)):
        misses.append(_target_misses(outputs[f"target_{name}_draws"], target.draws[:, 0], scored, at))
    return np.max(misses, axis=0)


def _target_misses(exported: np.ndarray, predicted: np.ndarray, scored: Scored, at: int) -> np.ndarray:
    """How far two results for one event's target are apart, in units that round as a probability does."""
    target, scale = scored.targets[at], scored.scorer.model.inputs.target_scales[at]
    with np.errstate(invalid="ignore"):
        differences = wrapped(exported.astype(float) - predicted, scale.period)
    rows = scored.batch.rows
    slope = scale.slopes(scored.regressed.mean[:, at].astype(float), rows["references"][:, at])
    size = scored.scorer.model.inputs.target_units(rows)[:, at] * slope + target.columns["_std"]
    size = size + (0 if scale.needs_doubles else np.abs(predicted) / 10)
    are_equal = (exported == predicted) | (np.isnan(exported) & np.isnan(predicted))
    return np.where(are_equal, 0, np.abs(differences) / size)


def _check_targets(outputs: Values, scored: Scored, event: Event) -> None:
    for at, (name, target) in enumerate(zip(scored.scorer.config.targets, scored.targets, strict=True)):
        for suffix, values in target.columns.items():
            if not _target_misses(outputs[f"target_{name}{suffix}"], values, scored, at) <= 10 * TOLERANCE:
                raise _refusal(f"its output 'target_{name}{suffix}' differs for {event.origin}")


def _count_swaps(differences: np.ndarray, scorer: Scorer, event: Event, cmssw: bool) -> int:
    """How many of an event's draws differ. Each may only if its own network has a near-tie there."""
    differing = np.flatnonzero(~(differences <= TOLERANCE)).tolist()
    for draw in differing:
        gap = narrowest_choice(scorer.networks, draw, scorer.model.inputs.clouds(event.prepared), event.fold)
        if gap > NEAR_TIE or np.isnan(differences[draw]):
            reason = f"draw {draw} differs by {differences[draw]:.2g} for {event.origin}"
            sort_by = scorer.config.points.sort_by
            if cmssw and sort_by and _merge_as_floats(event.points[sort_by]):
                reason += (
                    f", where values of points.sort_by ({sort_by}) differ by less than a float can hold. "
                    "Export without --cmssw, or train with a sort_by that is a float branch"
                )
            raise _refusal(reason)
    return len(differing)


def _merge_as_floats(values: np.ndarray) -> bool:
    return len(np.unique(values.astype(np.float32))) < len(np.unique(values))


def _check_summaries(outputs: Values, scorer: Scorer, event: Event) -> None:
    """Check the other outputs against the model's own draws, so that a swap excuses nothing here."""
    own = Predictions(outputs["draws"][:, None])
    summaries = [
        ("prob", own.mean),
        ("std", own.std),
        ("pred", own.mean.argmax(axis=1)),
        ("entropy", own.entropy),
        ("mutual_info", own.mutual_information),
    ]
    if scorer.config.conformal.cuts_on_probability:
        pvalues = scorer.conformal.pvalues(own, event.prepared.rows["content_hash"])
        summaries.append(("inset", scorer.conformal.sets(pvalues, scorer.alpha)))
    for name, expected in summaries:
        if not np.allclose(outputs[name], expected, rtol=0, atol=TOLERANCE):
            raise _refusal(f"its output {name!r} differs for {event.origin}")


def _check_unscored(exported: Exported, event: Event, config: Config) -> None:
    """Check that the model refuses to score `event` once its points are gone or a value is not finite."""
    for fault, points, event_features in _faulty_inputs(event, config):
        outputs = exported(points, event_features)
        pred = outputs.pop("pred", np.int32(-1))
        inset = outputs.pop("inset", np.False_)
        if pred != -1 or inset.any() or not all(np.isnan(values).all() for values in outputs.values()):
            raise _refusal(f"it scores an event with {fault}")


def _faulty_inputs(event: Event, config: Config) -> Iterator[tuple[str, Values, Values]]:
    points, features = event.points, event.event_features
    yield "no points", take_points(points, slice(0)), features
    for value in (np.nan, np.inf, -np.inf):
        for text, values in points.items():
            yield f"{value} in {text}", points | {text: np.append(values[:-1], value)}, features
        for text in features if config.needs_references else config.event_features:
            yield f"{value} in {text}", points, features | {text: np.array([value])}


def _refusal(reason: str) -> JobError:
    return JobError(
        f"In onnxruntime {onnxruntime.__version__}, the exported model disagrees with predict: {reason}. "
        "Nothing was written."
    )


@torch.no_grad()
def narrowest_choice(draws: Draws, draw: int, cloud: Clouds, fold: int = 0) -> float:
    """How close network `draw` of `draws` comes to a tie between neighbours in one `cloud` of a `fold`.

    It is the least gap between a point's k-th and next distance, over the size of its hidden features. It is
    infinite where there is no choice: with no later graphs, or in a cloud of at most k points.
    """
    member, places, weights, _ = next(
        part for part in draws.parts.values() if draw in part.places and (part.member.fold or 0) == fold
    )
    architecture = member.network.architecture
    trunk = member.network.plain_trunk
    if not architecture.graph_features or len(cloud.x) <= architecture.k:
        return np.inf
    with use_weights(member.network, weights[places.tolist().index(draw) % len(weights)]):
        outputs = list(trunk.block_outputs(cloud, trunk.first_graph(cloud)))
    narrowest = np.inf
    for x, block in zip(outputs[:-1], architecture.blocks[1:], strict=True):
        hidden = x[:, : block.graph_features]
        candidates = knn(hidden, cloud.ptr, architecture.k + 1).gather(hidden)
        distances = (candidates - hidden.unsqueeze(1)).norm(dim=2).sort(dim=1).values
        gaps = (distances[:, -1] - distances[:, -2]) / hidden.norm(dim=1).clamp(min=1)
        narrowest = min(narrowest, gaps.min().item())
    return narrowest
