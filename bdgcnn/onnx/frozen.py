"""The weights of a model's first draws, stacked by the architecture of their network."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from bdgcnn.errors import InputError
from bdgcnn.model import Model
from bdgcnn.model.members import draw_places
from bdgcnn.model.model import Draws, MemberDraws
from bdgcnn.nn.architecture import Architecture, Layer

# Protobuf stops at 2³¹ bytes. The difference is room for the graph.
MAX_WEIGHT_BYTES = 2_000_000_000
BYTES_PER_WEIGHT = 4


@dataclass(frozen=True)
class Stack:
    """Networks of one architecture, which the ONNX graph runs side by side.

    Attributes:
        architecture: the layers that they all have.
        weights: for each layer, [networks, inputs + 1, outputs]; below the head, [trunks, ...].
        trunk_of_network: [networks], the position of each one's trunk. Several can share one.
        temperatures: [networks], each one's member's times the model's.
        network_of_draw: the position here of each draw that is in this stack. A point estimate serves
            several.
    """

    architecture: Architecture
    weights: dict[Layer, np.ndarray]
    trunk_of_network: list[int]
    temperatures: np.ndarray
    network_of_draw: dict[int, int]

    def __len__(self) -> int:
        return len(self.temperatures)

    @property
    def trunks(self) -> int:
        """How many different trunks the networks have."""
        return len(self.weights[self.architecture.fuse])


def check_size(model: Model, draws: int) -> None:
    """Raise InputError if that many `draws` of `model` do not fit into an ONNX file. It draws none."""
    size = 0
    for index, places in draw_places(model.members, draws).items():
        member = model.members[index]
        networks = member.config.posterior.distinct_networks(len(places))
        size += networks * member.network.architecture.layout.size * BYTES_PER_WEIGHT
    if size > MAX_WEIGHT_BYTES:
        raise InputError(
            f"{draws} draws of this run take {size / 1e9:.1f} GB, and an ONNX file holds 2 GB. "
            f"Lower --draws to about {draws * MAX_WEIGHT_BYTES // size}."
        )


def freeze(draws: Draws, temperature: float, fold: int) -> list[Stack]:
    """One stack for each architecture among the `draws` in one `fold` of a model with that `temperature`."""
    alike = defaultdict(list)
    for part in draws.parts.values():
        if (part.member.fold or 0) == fold:
            alike[part.member.network.architecture].append(part)
    return [_stack(architecture, parts, temperature) for architecture, parts in alike.items()]


def _stack(architecture: Architecture, parts: list[MemberDraws], temperature: float) -> Stack:
    temperatures: list[float] = []
    trunk_of_network: list[int] = []
    network_of_draw = {}
    for member, places, weights, trunks in parts:
        for number, place in enumerate(places.tolist()):
            network_of_draw[place] = len(temperatures) + number % len(weights)
        temperatures += [member.temperature * temperature] * len(weights)
        first_trunk = max(trunk_of_network, default=-1) + 1
        trunk_of_network += [first_trunk + number % len(trunks) for number in range(len(weights))]
    of_heads = architecture.layout.split(torch.cat([part.weights for part in parts]))
    of_trunks = architecture.layout.split(torch.cat([part.trunks for part in parts]))
    by_layer = {}
    for layer, of_head, of_trunk in zip(architecture.layers, of_heads, of_trunks, strict=True):
        by_layer[layer] = (of_head if layer in architecture.head else of_trunk).numpy()
    return Stack(architecture, by_layer, trunk_of_network, np.array(temperatures), network_of_draw)
