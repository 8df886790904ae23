"""A run's posterior is a mixture of members, each trained on its own. One member is the simplest case."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch

from bdgcnn.config import Config
from bdgcnn.errors import InputError
from bdgcnn.nn import BayesianDGCNN, GaussianPrior
from bdgcnn.posterior import Posterior, make_posterior


def build_network(config: Config, seed: int) -> BayesianDGCNN:
    """The untrained network that `config` describes. Its starting weights depend only on `seed`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = BayesianDGCNN(
            len(config.points.features),
            len(config.channels) + config.target_outputs,
            pair_features=len(config.points.pairs.expressions),
            event_features=len(config.event_features),
            initial_sigma=config.posterior.initial_sigma,
            **config.model.model_dump(exclude={"prior", "priors", "logit_variance"}),
        )
    set_priors(network, config, gain=1.0)
    return network


def set_priors(network: BayesianDGCNN, config: Config, gain: float) -> None:
    """Give each layer of `network` its prior from `config`. Of the patterns that match, the later wins.

    A scale that is "auto", or not given, is `gain`/√inputs.
    """
    layers = network.named_layers
    for pattern in config.model.priors:
        if not any(fnmatchcase(name, pattern) for name in layers):
            raise InputError(f"model.priors: no layer is called {pattern!r}. They are {', '.join(layers)}.")
    for name, layer in layers.items():
        fields: dict[str, Any] = {"scale": "auto"} | config.model.prior.model_dump(exclude_none=True)
        for pattern, prior in config.model.priors.items():
            if fnmatchcase(name, pattern):
                fields |= prior.model_dump(exclude_none=True)
        if fields["scale"] == "auto":
            fields["scale"] = gain * layer.in_features**-0.5
        layer.set_prior(GaussianPrior(**fields))


def layer_priors(network: BayesianDGCNN) -> dict[str, dict[str, float]]:
    """The present mean and scale of the prior of each layer of `network`, by the layer's name."""
    return {
        name: {"mean": layer.prior_mean.mean().item(), "scale": layer.prior_log_scale.exp().item()}
        for name, layer in network.named_layers.items()
    }


@dataclass(frozen=True)
class Member:
    """One independently trained network with its posterior.

    Attributes:
        config: the run's, with the member's own seed, model and posterior.
        network: the layers, which a draw's weights are put through.
        posterior: the distribution over that network's weights.
        fold: the one whose events it has not seen, and scores; None in a run without folds.
        share: of the run's draws, relative to the other members'.
        temperature: divides its logits before the run's does; not 1 only in an average of runs.
        history: one record for each epoch.
        diagnostics: what its method reports, such as R-hat.
        trained_on: the `device` and the `precision` of its training, if the run recorded them.
    """

    config: Config
    network: BayesianDGCNN
    posterior: Posterior
    fold: int | None = None
    share: float = 1.0
    temperature: float = 1.0
    history: list[dict[str, Any]] = field(default_factory=list)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    trained_on: dict[str, str] = field(default_factory=dict)

    @classmethod
    def untrained(cls, config: Config, device: torch.device, fold: int | None = None) -> "Member":
        """The member that `config` describes for a `fold`, on `device`, to be trained or to load weights."""
        network = build_network(config, config.seed)
        for layer in network.named_layers.values() if config.training.start_from else ():
            layer.centre_prior(torch.zeros_like(layer.mean))
        return cls(config, network, make_posterior(network, config.posterior).to(device), fold)

    @property
    def device(self) -> torch.device:
        """Where its network is."""
        return self.network.fuse.mean.device

    @property
    def training_precision(self) -> str:
        """`training.precision` on a GPU. A CPU always trains in float32."""
        return self.config.training.precision if self.device.type == "cuda" else "float32"


def member_seed(seed: int, number: int) -> int:
    """The seed of member `number`, counted from 1, in a run with that `seed`.

    The first member has the run's seed. The others' are unrelated to it, and so to the next run's.
    """
    return seed if number == 1 else int(np.random.SeedSequence([seed, number]).generate_state(1)[0])


def owners(shares: Sequence[float], count: int) -> np.ndarray:
    """The position of the member that gives each of the first `count` draws, for members with `shares`.

    Each draw goes to the member furthest behind its share, so more draws never change earlier ones.
    """
    wanted = np.divide(shares, sum(shares))
    given = np.zeros(len(shares))
    chosen = []
    for draw in range(count):
        chosen.append(int(np.argmax(wanted * (draw + 1) - given)))
        given[chosen[-1]] += 1
    return np.array(chosen)


def by_fold(members: Sequence[Member]) -> dict[int, list[int]]:
    """The positions of the `members` of each fold. A run without folds has the fold 0."""
    positions = defaultdict(list)
    for index, member in enumerate(members):
        positions[member.fold or 0].append(index)
    return dict(positions)


def draw_places(members: Sequence[Member], count: int) -> dict[int, np.ndarray]:
    """Which of the first `count` draws each of `members` has, by its position. One with none is left out.

    Each fold's members share out all the draws among them.
    """
    places: dict[int, np.ndarray] = {}
    for own in by_fold(members).values():
        owner = owners([members[index].share for index in own], count)
        places |= {own[at]: np.flatnonzero(owner == at) for at in np.unique(owner).tolist()}
    return places


def fold_rows(members: Sequence[Member], folds: np.ndarray) -> Iterator[tuple[list[int], np.ndarray]]:
    """For each fold that has rows: the positions of its `members`, and those of its rows in `folds[rows]`.

    If all the members are of one fold, they get every row.
    """
    positions = by_fold(members)
    for fold, own in positions.items():
        rows = np.flatnonzero((folds == fold) | (len(positions) == 1))
        if len(rows):
            yield own, rows
