"""Why the network said so: how much each input matters, and how each point pulls on an event's answer."""

from dataclasses import dataclass

import numpy as np

from bdgcnn.data.sample import Sample
from bdgcnn.data.streams import EventStream, Findings
from bdgcnn.expressions import parse
from bdgcnn.hashing import uniform
from bdgcnn.io.jagged import starts_of
from bdgcnn.model.scoring import Scorer
from bdgcnn.progress import progress_bar
from bdgcnn.stats.reliability import negative_log
from bdgcnn.stats.weighted import Estimate, weighted_mean

SEED_OF_THE_CHOICE = 11
MOST_POINTS_OF_A_DISPLAY = 500


@dataclass(frozen=True)
class Importance:
    """The rise in NLL without one input: `overall`, and in each of the true `channels`."""

    overall: Estimate
    channels: list[Estimate]


def _joined(first: Sample, second: Sample) -> Sample:
    rows = np.concatenate([first.rows, second.rows])
    rows["start"] = starts_of(rows["size"])
    return Sample(rows, np.concatenate([first.points, second.points]))


def some_events(stream: EventStream, count: int, findings: Findings) -> Sample:
    """At most `count` of the chosen rows of `stream`, from all over it: files are often sorted by class.

    `findings` collects what the reading notices.
    """
    kept = stream.files[0].example.sample
    for events in stream.read("reading", findings):
        kept = _joined(kept, events.sample.take(events.chosen))
        kept = kept.take(
            np.argsort(uniform(kept.rows["content_hash"], SEED_OF_THE_CHOICE), kind="stable")[:count]
        )
    return kept


def mean_probabilities(scorer: Scorer, sample: Sample) -> np.ndarray:
    """[rows, channels]: what `scorer` makes of all of `sample`."""
    return np.concatenate(
        [scored.predictions.mean for scored in scorer.score(sample, np.arange(len(sample)))]
    )


def importances(scorer: Scorer, sample: Sample) -> dict[str, Importance]:
    """By expression: how much the NLL of `scorer` on `sample` rises when that input is shuffled.

    A point's input is shuffled among all the points, and an event's among the events (Breiman 2001). It keeps
    its distribution, and says nothing any more. An expression that stands twice is shuffled as one.
    """
    config, rows = scorer.config, sample.rows

    def nll(changed: Sample) -> np.ndarray:
        return negative_log(mean_probabilities(scorer, changed)[np.arange(len(rows)), rows["channel"]])

    as_it_is, random, found = nll(sample), np.random.default_rng(0), {}
    texts = {parse(text).steps: text for text in reversed(config.input_names)}
    with progress_bar(len(texts), "explaining", "input") as bar:
        for steps, text in texts.items():
            changed = Sample(rows.copy(), sample.points.copy())
            for table, names in (
                (changed.points, config.points.columns),
                (changed.rows["event_features"], config.event_features),
            ):
                columns = [at for at, name in enumerate(names) if parse(name).steps == steps]
                table[:, columns] = random.permutation(table[:, columns])
            rise = nll(changed) - as_it_is
            masks = (rows["channel"] == channel for channel in range(len(config.channels)))
            found[text] = Importance(
                weighted_mean(rise, rows["weight"]),
                [weighted_mean(rise[own], rows["weight"][own]) for own in masks],
            )
            bar.update()
    return dict(sorted(found.items(), key=lambda item: -item[1].overall.value))


def pulls(scorer: Scorer, event: Sample) -> np.ndarray:
    """[points]: how far the likeliest channel's log odds fall without each point of `event`, by `scorer`.

    The other points' features, and the event's, stay as they were. A cloud's only point has no pull.
    """
    size = len(event.points)
    if size == 1:
        return np.zeros(1)
    rows = np.repeat(event.rows, size)
    rows["size"], rows["start"] = size - 1, np.arange(size) * (size - 1)
    others = np.nonzero(~np.eye(size, dtype=bool))[1]
    mean = mean_probabilities(scorer, _joined(event, Sample(rows, event.points[others]))).astype(float)
    best = mean[0].argmax()
    log_odds = negative_log(np.delete(mean, best, axis=1).sum(axis=1)) - negative_log(mean[:, best])
    return log_odds[0] - log_odds[1:]
