"""The trunk in plain torch: for any architecture, on any device, and to any order of derivative."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from bdgcnn.nn.architecture import GRID_TOLERANCE, LAYER_NORM_EPSILON, Architecture, Block
from bdgcnn.nn.clouds import Clouds, cloud_of_point
from bdgcnn.nn.convolution import Convolution
from bdgcnn.nn.graph import Neighbours, knn
from bdgcnn.nn.linear import BayesianLinear
from bdgcnn.nn.mlp import BayesianMLP
from bdgcnn.nn.prior import GaussianPrior
from bdgcnn.nn.weights import use_weights

# Draws go through together until a tensor has about this many edges.
EDGES_AT_ONCE = 2**21


def normalise(x: Tensor) -> Tensor:
    """LayerNorm over the last axis of `x`: (x − mean) / √(variance + ε) (Ba et al. 2016, arXiv:1607.06450).

    It has no gain or offset: the next layer's weights take their place.
    """
    return functional.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPSILON)


class EdgeBlock(nn.Module):
    """One block of the network as a module: x + mix(ReLU(LayerNorm(EdgeConv(x)))).

    Args:
        block: its sizes.
        aggregation: "max" or "mean", over a point's neighbours.
        prior, initial_sigma: as for `BayesianLinear`, in each of its layers.
    """

    def __init__(
        self, block: Block, aggregation: str, prior: GaussianPrior | None, initial_sigma: float
    ) -> None:
        super().__init__()
        widths = [block.edge[0].inputs, *(layer.outputs for layer in block.edge)]
        self.conv = Convolution(BayesianMLP(widths, prior, initial_sigma), aggregation)
        self.mix = BayesianLinear(block.mix.inputs, block.mix.outputs, prior, initial_sigma)

    def forward(self, x: Tensor, graph: Neighbours, pairs: Tensor | None = None) -> Tensor:
        """Map `x[points, inputs]` to [points, width], over the neighbours in `graph` and any `pairs`."""
        update = self.mix(normalise(self.conv(x, graph, pairs)).relu())
        return update + functional.pad(x, (0, update.shape[1] - x.shape[1]))


class PlainTrunk:
    """Runs the modules `blocks` and `fuse` of a network that has this `architecture`."""

    def __init__(self, architecture: Architecture, blocks: nn.ModuleList, fuse: BayesianLinear) -> None:
        self._architecture = architecture
        self._blocks = blocks
        self._fuse = fuse
        self.layers = nn.ModuleList([blocks, fuse])

    def first_graph(self, clouds: Clouds) -> Neighbours:
        """The graph of `clouds` in the points' coordinates, which all draws share."""
        if clouds.graph is not None:
            return Neighbours(clouds.graph)
        return knn(clouds.pos, clouds.ptr, self._architecture.k, GRID_TOLERANCE, clouds.largest)

    def block_outputs(self, clouds: Clouds, graph: Neighbours) -> Iterator[Tensor]:
        """Each block's output [points, width] under the weights in use, from `clouds` and a first `graph`."""
        x = clouds.x
        k = self._architecture.k
        for block, module in zip(self._architecture.blocks, self._blocks, strict=True):
            if block.graph_features:
                graph = knn(x[:, : block.graph_features], clouds.ptr, k, largest=clouds.largest)
            x = module(x, graph, clouds.pairs if block.pair_features else None)
            yield x

    def __call__(self, clouds: Clouds, weights: Tensor) -> Tensor:
        """Pooled features [draws, clouds, fused_width] from the trunk's weights [draws, trunk_size]."""
        first_graph = self.first_graph(clouds)
        edges = max(1, len(clouds.x) * self._architecture.k)
        pooled = []
        for draws in weights.split(max(1, EDGES_AT_ONCE // edges)):
            copies = clouds.repeat(len(draws))
            with use_weights(self.layers, draws):
                hidden = torch.cat(list(self.block_outputs(copies, first_graph.repeat(len(draws)))), dim=1)
                fused = self._fuse(hidden).relu().to(hidden.dtype)
            sums = fused.new_zeros(len(copies), fused.shape[1])
            sums = sums.index_add(0, cloud_of_point(copies.ptr, len(fused)), fused)
            scale = copies.sizes.clamp(min=1).to(fused.dtype).rsqrt().unsqueeze(1)
            pooled.append((sums * scale).unflatten(0, (len(draws), len(clouds))))
        return torch.cat(pooled)
