"""The events that an export is checked on: real ones, and hard cases made from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

from bdgcnn.config import Config
from bdgcnn.config.schema import PointsSection
from bdgcnn.data.ordering import leading_points
from bdgcnn.data.sample import Sample, place_of
from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.io.sources import Source
from bdgcnn.model import Model

REAL_EVENTS = 300
EVENTS_PER_HARD_CASE = 40

#: Each expression's values, under its text.
Values = dict[str, np.ndarray]


@dataclass(frozen=True)
class Event:
    """One tau, both as the exported model takes it and as `predict` does.

    Attributes:
        origin: where it came from, for messages.
        points: each expression's values as a caller has them, [points].
        event_features: each expression's value, [1].
        prepared: the one row that `predict` makes of those.
    """

    origin: str
    points: Values
    event_features: Values
    prepared: Sample

    @property
    def fold(self) -> int:
        """Whose networks score it."""
        return int(self.prepared.rows["fold"][0])


def count_points(points: Values) -> int:
    """The length that all the arrays in `points` share."""
    return len(next(iter(points.values())))


def take_points(points: Values, chosen: np.ndarray | slice) -> Values:
    """The `chosen` ones of `points`, in every expression."""
    return {text: values[chosen] for text, values in points.items()}


def _scored_events(stream: EventStream) -> Iterator[Event]:
    config = stream.config
    point_texts = [text for text in (*config.points.columns, config.points.sort_by) if text]
    for chunk in stream.read("reading"):
        offsets = np.concatenate([[0], np.cumsum(chunk.scope.sizes)])
        points = {text: chunk.scope.per_point(text) for text in point_texts}
        features = {text: chunk.scope.per_row(text, "event_features") for text in config.event_inputs}
        for row in chunk.chosen:
            yield Event(
                place_of(chunk.sample.rows[row], stream.sources),
                take_points(points, np.arange(offsets[row], offsets[row + 1])),
                {text: values[[row]] for text, values in features.items()},
                chunk.sample.take(np.array([row])),
            )


def real_events(sources: Sequence[Source], config: Config) -> list[Event]:
    """The first events of the files `sources` that `predict` would score under `config`."""
    events = list(islice(_scored_events(EventStream(sources, config, labelled=False)), REAL_EVENTS))
    if not events:
        others = " or the other files" if len(sources) > 1 else ""
        raise InputError(
            f"No event of {sources[0]}{others} can be scored, so the model cannot be checked. "
            "Name other files, or change data.cut with --set."
        )
    return events


def hard_events(real: Sequence[Event], model: Model, cmssw: bool) -> Iterator[Event]:
    """Cases that the files may lack, though the framework will meet them, made from the `real` events.

    They are clouds around the size of the k of `model`, clouds on a grid or past the cap, and far outliers.
    With `cmssw`, their points hold only values that a float can hold.
    """
    spec = model.config.points
    random = np.random.default_rng(0)
    ks = {member.config.model.k for member in model.members}
    small_sizes = cycle(sorted({max(size, 1) for k in ks for size in (1, 2, k // 2, k - 1, k, k + 1)}))
    everything = {text: np.concatenate([event.points[text] for event in real]) for text in real[0].points}

    def resized(points: Values, size: int) -> Values:
        """Cut down, or filled up from other events."""
        others = take_points(everything, random.integers(count_points(everything), size=size))
        return {text: np.concatenate([points[text], others[text]])[:size] for text in points}

    for event, feature in islice(zip(cycle(real), cycle(spec.features)), EVENTS_PER_HARD_CASE):
        points = event.points
        small = next(small_sizes)
        with_choices = resized(points, max(count_points(points), 2 * max(ks) + 2))
        outliers = (points[feature] * random.choice([-30, 30])).clip(-1e38, 1e38)
        cases = {
            f"cut to {small} point(s)": resized(points, small),
            "moved onto a grid": _with_ties(with_choices, spec, random),
            f"with {feature} far out of range": points | {feature: outliers},
        }
        if spec.max:
            cases["filled past points.max"] = _with_ties(resized(points, spec.max + 5), spec, random)
        for change, changed in cases.items():
            if cmssw:
                # Or an invented sort_by could tell apart two points that are equal in the model's input.
                changed = {text: values.astype(np.float32).astype(float) for text, values in changed.items()}
            prepared = _prepare(changed, event.prepared, spec)
            yield Event(f"{event.origin}, {change}", changed, event.event_features, prepared)


def _with_ties(points: Values, spec: PointsSection, random: np.random.Generator) -> Values:
    """Equal distances, in half of the events blurred as by rounding, and many equal values of `sort_by`."""
    size = count_points(points)
    points = dict(points)
    if spec.sort_by:
        points[spec.sort_by] = random.choice(random.choice(points[spec.sort_by], 3), size)
    pitch = np.mean([points[text].std() for text in spec.coordinates]) / 2 or 1.0
    blur = random.choice([0, 1e-5])
    for text in spec.coordinates:
        points[text] = (np.round(points[text] / pitch) + random.uniform(-blur, blur, size)) * pitch
    return points


def _prepare(points: Values, original: Sample, spec: PointsSection) -> Sample:
    """The ordering and the cap, as in `Reader`."""
    size = count_points(points)
    columns = np.stack([points[text] for text in spec.columns], axis=1).astype(np.float32)
    priority = points[spec.sort_by] if spec.sort_by else np.zeros(size)
    order = np.empty(min(size, spec.max or size), np.int64)
    leading_points(priority, columns, np.array([size]), np.array([len(order)]), order)
    rows = original.rows.copy()
    rows["size"] = len(order)
    return Sample(rows, columns[order])
