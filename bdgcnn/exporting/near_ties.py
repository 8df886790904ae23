"""Whether rounding could have chosen a neighbour in one of a draw's later graphs."""

import numpy as np
import torch

from bdgcnn.nn import Clouds
from bdgcnn.nn.dgcnn import GRID_TOLERANCE
from bdgcnn.nn.graph import knn
from bdgcnn.nn.weights import use_weights
from bdgcnn.run import Run
from bdgcnn.run.members import owners


@torch.no_grad()
def narrowest_choice(run: Run, draw: int, cloud: Clouds) -> float:
    """The least gap between a point's k-th and next distance, over the size of its hidden features.

    It is infinite where there is no choice: with no later graphs, or in a cloud of at most k points.
    """
    owner = owners([member.share for member in run.members], draw + 1)
    member = run.members[owner[-1]]
    network, narrowest = member.network, np.inf
    if not network.graph_features or len(cloud.x) <= network.k:
        return narrowest
    x, graph = cloud.x, knn(cloud.pos, cloud.ptr, network.k, GRID_TOLERANCE)
    with use_weights(network, member.posterior.draw(member.config.seed, int((owner == owner[-1]).sum()) - 1)):
        for block in network.blocks[:-1]:
            x = block(x, graph)
            hidden = x[:, : network.graph_features]
            graph = knn(hidden, cloud.ptr, network.k)
            candidates = knn(hidden, cloud.ptr, network.k + 1).gather(hidden)
            distances = (candidates - hidden.unsqueeze(1)).norm(dim=2).sort(dim=1).values
            gaps = (distances[:, -1] - distances[:, -2]) / hidden.norm(dim=1).clamp(min=1)
            narrowest = min(narrowest, gaps.min().item())
    return narrowest
