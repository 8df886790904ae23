"""Short refits of a trained run under other assumptions, and how far its predictions change."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bdgcnn.config.schema import StressSection
from bdgcnn.data.sample import Sample
from bdgcnn.model.members import Member, member_seed
from bdgcnn.model.model import Draws
from bdgcnn.model.scoring import Scorer
from bdgcnn.nn import GaussianPrior
from bdgcnn.nn.weights import bayesian_layers
from bdgcnn.progress import log
from bdgcnn.stats.reliability import negative_log
from bdgcnn.training.dataset import Dataset
from bdgcnn.training.loop import TrainingLoop

# Of the training's peak rate: enough to respond, without forgetting what was learned.
RATE_FACTOR = 0.3


class Assumption(NamedTuple):
    """What one refit does otherwise than the training did.

    Attributes:
        name: what the report calls it.
        prior_scale: multiplies the width of every layer's prior.
        label_noise: the share of the labels that are taken to be wrong; 0 keeps the run's.
        reshuffled: whether it takes the events in another order, which shows how much chance alone changes.
    """

    name: str
    prior_scale: float = 1.0
    label_noise: float = 0.0
    reshuffled: bool = False


def _assumptions(spec: StressSection) -> Iterator[Assumption]:
    yield Assumption("unchanged")
    yield Assumption("another shuffle", reshuffled=True)
    yield from (Assumption(f"prior scale × {scale:g}", prior_scale=scale) for scale in spec.prior_scales)
    yield from (Assumption(f"label noise {noise:g}", label_noise=noise) for noise in spec.label_noise)


def _refit(scorer: Scorer, dataset: Dataset, assumption: Assumption) -> Draws:
    log.info("Refitting: %s", assumption.name)
    members = {}
    for number, trained in enumerate(scorer.model.members, 1):
        config = trained.config
        changed = config.replace(
            posterior=config.posterior.replace(anneal=0),
            training=config.training.replace(
                epochs=scorer.config.stress.epochs,
                patience=None,
                learning_rate=RATE_FACTOR * config.training.learning_rate,
                label_noise=assumption.label_noise or config.training.label_noise,
            ),
        )
        member = Member.untrained(changed, trained.device, trained.fold)
        member.posterior.load_state_dict(trained.posterior.state_dict())
        for layer in bayesian_layers(member.network):
            scale = assumption.prior_scale * math.exp(layer.prior_log_scale.item())
            means = layer.prior_mean.expand_as(layer.mean)
            layer.set_prior(GaussianPrior(0.0, scale))
            layer.centre_prior(means)
        members[number] = dataclasses.replace(member, share=trained.share, temperature=trained.temperature)
    training = TrainingLoop(members, scorer.model.inputs, dataset)
    if assumption.reshuffled:
        for trainer in training.trainers.values():
            trainer.problem.order_seed = member_seed(trainer.config.seed, 2)
    training.fit()
    # With the run's own seeds, draw s has the same noise in every refit, and that noise cancels.
    pairs = zip(training.finish(), scorer.model.members, strict=True)
    refitted = [dataclasses.replace(member, config=trained.config) for member, trained in pairs]
    return Draws(refitted, scorer.draws)


def refit_study(scorer: Scorer, dataset: Dataset, samples: Iterable[Sample]) -> dict[str, Any]:
    """Refit the members of `scorer` on `dataset` under each assumption, and compare them on `samples`.

    Changes are from the refit that assumes nothing new, so that further training alone does not count.
    Returns the part `refits` of stress.json, with the posterior's own spread to hold the changes against.
    """
    model = scorer.model
    assumptions = list(_assumptions(scorer.config.stress))
    networks = [_refit(scorer, dataset, assumption) for assumption in assumptions]
    # All of these are sums over the events, with their event weights.
    total = variance = 0.0
    own_yields = np.zeros((scorer.draws, len(model.channels)))
    yields = np.zeros((len(networks), len(model.channels)))
    figures = np.zeros((len(networks), 4))
    for sample in samples:
        chosen = np.flatnonzero(sample.is_scored & (sample.rows["channel"] < len(model.channels)))
        batches = [model.predict(sample, chosen, draws) for draws in (scorer.networks, *networks)]
        for results in zip(*batches, strict=True):
            rows = results[0][0].batch.rows
            own, *refits = (predictions.reweighted(scorer.factors) for _, predictions in results)
            total += rows["weight"].sum()
            variance += rows["weight"] @ np.square(own.std).mean(axis=1)
            own_yields += rows["weight"] @ own.draws
            means = [refit.mean for refit in refits]
            for index, mean in enumerate(means):
                figures[index] += _per_event(mean, means[0], rows["channel"]) @ rows["weight"]
                yields[index] += rows["weight"] @ mean

    changes = []
    for assumption, sums, moved in zip(assumptions, figures, (yields - yields[0]) / total, strict=True):
        square, changed, accuracy, nll = sums / total
        change = {
            "probability_shift": _root(square),
            "yield_shift": _root(np.square(moved).mean()),
            "yield_shifts": dict(zip(model.channels.names, moved, strict=True)),
            "changed_predictions": changed,
            "accuracy": accuracy,
            "nll": nll,
        }
        changes.append(assumption._asdict() | change)
    yield_spread = _root(own_yields.var(axis=0).mean()) / total
    return {"probability_spread": _root(variance / total), "yield_spread": yield_spread, "changes": changes}


def _per_event(mean: np.ndarray, unchanged: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """[4, events], from a refit's and the unchanged refit's probabilities, both [events, channels]."""
    square = np.square(mean - unchanged).mean(axis=1)
    predicted = mean.argmax(axis=1)
    nll = negative_log(mean[np.arange(len(channels)), channels])
    return np.stack([square, predicted != unchanged.argmax(axis=1), predicted == channels, nll])


def _root(square: float) -> float:
    """Negative event weights can take a mean square below zero."""
    return math.sqrt(max(square, 0))
