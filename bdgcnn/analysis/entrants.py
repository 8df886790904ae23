"""Finding the events that several runs have in common, and scoring each run on them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from bdgcnn.data.streams import EventStream
from bdgcnn.errors import InputError
from bdgcnn.model import Run
from bdgcnn.model.scoring import Scorer
from bdgcnn.nn import kl_divergence
from bdgcnn.reporting.comparison import Standing
from bdgcnn.stats.predictions import entropy

_PLACE = np.dtype([("source", np.int32), ("entry", np.int64), ("slot", np.int32)])
_TRUTH = np.dtype(
    [("channel", np.int32), ("weight", np.float64), ("weight_factor", np.float64), ("split_hash", np.uint64)]
)


def _fields(rows: np.ndarray, kind: np.dtype) -> np.ndarray:
    return rows[list(kind.names or ())].astype(kind)


@dataclass(frozen=True)
class CommonEvents:
    """The rows that all the runs score and none was fitted on.

    It has their sorted `places`, their `event_hashes`, and the `weights` that every run gives them.
    """

    places: np.ndarray
    event_hashes: np.ndarray
    weights: np.ndarray

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        """The event weights of `rows`, which it must hold."""
        return self.weights[np.searchsorted(self.places, _fields(rows, _PLACE))]

    def holds(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of `rows` is one of them."""
        places = _fields(rows, _PLACE)
        return np.searchsorted(self.places, places, side="right") > np.searchsorted(self.places, places)


@dataclass(frozen=True)
class Entrant:
    """A `run` in a comparison, with its `scorer` and the `stream` of labelled events it was not fitted on."""

    run: Run
    scorer: Scorer
    stream: EventStream

    def chosen_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Where its events are stored, and their labels, weights and ids."""
        places = [np.zeros(0, _PLACE)]
        truths = [np.zeros(0, _TRUTH)]
        for events in self.stream.read("checking", self.stream.new_findings()):
            rows = events.sample.rows[events.chosen]
            places.append(_fields(rows, _PLACE))
            truths.append(_fields(rows, _TRUTH))
        return np.concatenate(places), np.concatenate(truths)

    def standing(self, common: CommonEvents) -> Standing:
        """Score the `common` events."""
        scorer = self.scorer
        run = self.run
        board = scorer.scoreboard()
        findings = self.stream.new_findings()
        seconds = 0.0
        for events in self.stream.read("comparing", findings):
            chosen = events.chosen[common.holds(events.sample.rows[events.chosen])]
            events.sample.rows["weight"][chosen] = common.weights_of(events.sample.rows[chosen])
            started = time.perf_counter()
            batches = list(scorer.score(events.sample, chosen))
            seconds += time.perf_counter() - started
            for scored in batches:
                scored.add_to(board)
        findings.log(run.folder)
        facts = {
            "posterior": run.model.description,
            "weights": sum(member.network.architecture.layout.size for member in run.model.members),
            "training_seconds": sum(record["seconds"] for record in run.history),
            "milliseconds_per_event": 1000 * seconds / len(common.places),
            "events_read": str(findings),
            "counts": findings.tally.as_dict(),
            "warnings": scorer.warnings + findings.warnings,
            **scorer.facts,
        }
        performance = board.performance(scorer.config.report.efficiencies)
        return Standing(board, performance, facts | _information(run))


def common_events(entrants: Sequence[Entrant]) -> CommonEvents:
    """The events that all the `entrants` have. It reads them, without scoring.

    Raises InputError if there are none, or if the entrants disagree on their labels or event weights.
    """
    chosen = [entrant.chosen_rows() for entrant in entrants]
    common = reduce(np.intersect1d, [places for places, _ in chosen])
    truths = [truth[np.isin(places, common)] for places, truth in chosen]
    # A run that has seen a sample holds out only a part of it, which then stands for the whole in every run.
    factors = np.max([truth["weight_factor"] for truth in truths], axis=0)
    weights = [truth["weight"] * (factors / truth["weight_factor"]) for truth in truths]
    for entrant, truth, own in zip(entrants, truths, weights, strict=True):
        if not (
            np.array_equal(truth["channel"], truths[0]["channel"]) and np.allclose(own, weights[0], 1e-12, 0)
        ):
            raise InputError(
                f"{entrant.scorer.name} and {entrants[0].scorer.name} give these events "
                "different labels or weights. Choose for all with --set data.label=... or --set "
                "data.weight=..."
            )
    if not truths[0]["weight"].sum() > 0:
        raise InputError("No event is left that all the runs score and none was fitted on. Give --files.")
    return CommonEvents(common, truths[0]["split_hash"], weights[0])


def _information(run: Run) -> dict[str, Any]:
    """What a variational run's weights have learned, in nats, as means over its members; else nothing.

    The description length is N · NLL + KL, for N effective training events (Hinton and van Camp, 1993).
    """
    members = run.model.members
    for member in members:
        if member.config.posterior.method != "variational" or member.config.model != members[0].config.model:
            return {}
    layers = [member.network.named_layers for member in members]
    gained = {name: float(np.mean([kl_divergence(own[name]).item() for own in layers])) for name in layers[0]}
    nll = np.mean([record["nll"] for record in run.history if record["kept"]])
    events = run.provenance.effective_training_events
    kl = sum(gained.values())
    beta = np.mean([member.config.posterior.beta for member in members])
    return {
        "information_gained": gained,
        "training_nll": events * nll,
        "kl": kl,
        "description_length": events * nll + kl,
        "tempered_description_length": events * nll + beta * kl,
        "description_length_without_model": events * entropy(np.array([*run.class_priors.values()])),
    }
