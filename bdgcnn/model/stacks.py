"""Drawn networks, stacked so that what several of them share is worked out once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bdgcnn.model.devices import torch_settings
from bdgcnn.model.members import Member
from bdgcnn.nn import BayesianDGCNN, Clouds
from bdgcnn.nn.linear import apply_weights


class MemberDraws(NamedTuple):
    """One member's part of some draws.

    Attributes:
        member: whose posterior they come from.
        places: their positions among all the draws.
        weights: [networks, ·]: one network for each place or, of a point estimate, one for all.
        trunks: those of the `weights` that must be run whole: all, or the first if the others differ from it
            only in the last layer.
    """

    member: Member
    places: np.ndarray
    weights: Tensor
    trunks: Tensor

    @classmethod
    def of(cls, member: Member, places: np.ndarray) -> "MemberDraws":
        """Draw the networks of a `member` for those `places`."""
        with torch_settings(member.network, member.device):
            weights = member.posterior.draws(
                member.config.seed, member.config.posterior.distinct_networks(len(places))
            )
        below_last = weights[:, : member.network.architecture.layout.starts[-1]]
        return cls(member, places, weights, weights[:1] if (below_last == below_last[0]).all() else weights)


@dataclass(frozen=True)
class Stack:
    """The draws of some members that have one architecture.

    Attributes:
        network: any of those members'.
        trunks: [trunks, weights], the networks that are run up to their last layer.
        last_layers: [trunks, inputs + 1, slots × outputs]: those that follow each trunk, side by side, in
            float64. The logits are divided by their member's temperature.
        places, trunk_of_draw, slot_of_draw: [draws here]: each one's position among all the draws, and where
            its outputs are found.
        first_trunks: that of each member's first draw, by the member's place within its fold.
    """

    network: BayesianDGCNN
    trunks: Tensor
    last_layers: Tensor
    places: np.ndarray
    trunk_of_draw: np.ndarray
    slot_of_draw: np.ndarray
    first_trunks: dict[int, int]

    @classmethod
    def of(cls, parts: Sequence[tuple[int, MemberDraws]]) -> "Stack":
        """Stack those `parts`, each of which comes with its member's place within its fold."""
        network = parts[0][1].member.network
        slots = max(len(part.weights) // len(part.trunks) for _, part in parts)
        last_layers: list[Tensor] = []
        trunk_of_draw, slot_of_draw, first_trunks = [], [], {}
        for place, (member, places, weights, trunks) in parts:
            first_trunks[place] = len(last_layers)
            trunk, slot = np.divmod(np.arange(len(places)) % len(weights), len(weights) // len(trunks))
            trunk_of_draw.append(first_trunks[place] + trunk)
            slot_of_draw.append(slot)
            own = network.architecture.layout.split(weights)[-1].to(torch.float64, copy=True)
            own[:, :, : len(member.config.channels)] /= member.temperature
            side_by_side = own.unflatten(0, (len(trunks), -1)).transpose(1, 2).flatten(2)
            last_layers += torch.nn.functional.pad(
                side_by_side, (0, slots * own.shape[2] - side_by_side.shape[2])
            )
        return cls(
            network,
            torch.cat([part.trunks for _, part in parts]),
            torch.stack(last_layers),
            np.concatenate([part.places for _, part in parts]),
            np.concatenate(trunk_of_draw),
            np.concatenate(slot_of_draw),
            first_trunks,
        )

    def outputs(self, clouds: Clouds) -> tuple[np.ndarray, dict[int, Tensor]]:
        """The outputs [draws here, clouds, ·] for `clouds`, and each member's embedding of them."""
        network = self.network
        with torch.no_grad(), torch_settings(network, self.trunks.device):
            first, last = network.hidden_layers(
                network.embed(clouds, self.trunks, torch.float64), self.trunks
            )
            outputs = apply_weights(last, self.last_layers[:, :-1], self.last_layers[:, -1:])
            # An embedding ends with the cloud's mean features, since LayerNorm hides how far out those lie.
            means = torch.segment_reduce(clouds.x.double(), "mean", offsets=clouds.ptr, unsafe=True)
            embeddings = torch.cat([first, means.expand(len(first), -1, -1)], dim=2)
        by_slot = outputs.cpu().numpy().reshape(len(outputs), len(clouds), -1, network.architecture.classes)
        of_members = {place: embeddings[trunk] for place, trunk in self.first_trunks.items()}
        return by_slot[self.trunk_of_draw, :, self.slot_of_draw], of_members
