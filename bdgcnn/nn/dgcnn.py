"""The Bayesian dynamic graph CNN."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bdgcnn.nn.clouds import Clouds, cloud_of_point
from bdgcnn.nn.edgeconv import BayesianEdgeConv
from bdgcnn.nn.fused import FusedTrunk
from bdgcnn.nn.graph import Neighbours, has_kernels, knn
from bdgcnn.nn.linear import BayesianLinear
from bdgcnn.nn.mlp import BayesianMLP
from bdgcnn.nn.prior import GaussianPrior
from bdgcnn.nn.weights import bayesian_layers, use_weights

# Equal distances between cells differ by up to 1e-4 once their float32 angles have been rounded.
GRID_TOLERANCE = 1e-3
# Off the compiled path, draws go through together until a tensor has about this many edges.
EDGES_AT_ONCE = 2**21


def _normalise(x: Tensor) -> Tensor:
    # No gain or offset: the next layer's Bayesian weights take their place.
    return functional.layer_norm(x, x.shape[-1:])


class EdgeBlock(nn.Module):
    """x + Linear(ReLU(LayerNorm(EdgeConv(x)))), with x cut or padded with zeros to the block's width."""

    def __init__(self, conv: BayesianEdgeConv, mix: BayesianLinear) -> None:
        super().__init__()
        self.conv, self.mix = conv, mix

    def forward(self, x: Tensor, graph: Neighbours | Tensor) -> Tensor:
        update = self.mix(_normalise(self.conv(x, graph)).relu())
        return update + functional.pad(x, (0, update.shape[1] - x.shape[1]))


class BayesianDGCNN(nn.Module):
    """Class logits for each cloud: EdgeConv blocks, a layer that fuses their outputs, pooling and an MLP.

    The first graph is built in `pos`; each later block builds its own in its input's first features.
    Pooling is Σ/√n followed by LayerNorm. The head also sees log n and the event features.

    Args:
        widths: one per block.
        graph_features: how many hidden features the later graphs are built in; 0 keeps the first graph.
        edge_layers: layers in each EdgeConv's MLP.
        head: the head's hidden widths.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        *,
        event_features: int = 0,
        widths: Sequence[int] = (32, 32, 32, 32),
        k: int = 8,
        graph_features: int = 8,
        edge_layers: int = 1,
        aggregation: str = "max",
        fused_width: int = 64,
        head: Sequence[int] = (64,),
        prior: GaussianPrior | None = None,
        initial_sigma: float = 0.03,
    ) -> None:
        super().__init__()
        if min(in_features, classes, k, edge_layers, fused_width, len(widths), *widths) < 1:
            raise ValueError("Features, classes, k, edge_layers and all widths must be at least 1.")
        if graph_features < 0:
            raise ValueError(f"graph_features must not be negative, but is {graph_features}.")
        self.k, self.graph_features = k, graph_features
        self.blocks = nn.ModuleList(
            EdgeBlock(
                BayesianEdgeConv(inputs, [width] * edge_layers, aggregation, prior, initial_sigma),
                BayesianLinear(width, width, prior, initial_sigma),
            )
            for inputs, width in pairwise([in_features, *widths])
        )
        self.fuse = BayesianLinear(sum(widths), fused_width, prior, initial_sigma)
        self.head = BayesianMLP([fused_width + 1 + event_features, *head, classes], prior, initial_sigma)
        self._head_size = sum(layer.mean.numel() for layer in self.head.layers)
        self.fused_trunk: FusedTrunk | None = None
        if edge_layers == 1 and aggregation == "max" and FusedTrunk.fits([*widths, fused_width]):
            self.fused_trunk = FusedTrunk(in_features, widths, fused_width, k, graph_features, GRID_TOLERANCE)

    def forward(self, data: Clouds | Any) -> Tensor:
        """Logits [clouds, classes] under one draw, from `Clouds` or a PyG `Data` or `Batch`."""
        clouds = data if isinstance(data, Clouds) else Clouds.from_pyg(data)
        weights = torch.cat([layer.weights().flatten(1) for layer in bayesian_layers(self)], dim=1)
        return self.logits(clouds, weights).squeeze(0)

    def logits(self, clouds: Clouds, weights: Tensor, head_dtype: torch.dtype | None = None) -> Tensor:
        """Logits [draws, clouds, classes] under each row of `weights`, which `draw_weights` lays out.

        A float64 `head_dtype` keeps the batch's size from changing how the head's products are rounded.
        """
        return self.classify(self.embed(clouds, weights, head_dtype), weights)

    def embed(self, clouds: Clouds, weights: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """What the head sees, [draws, clouds, ·]: the pooled features, log n and the event features."""
        if self.fused_trunk and has_kernels(clouds.x) and not clouds.x.requires_grad:
            if weights.shape[1] != self.fused_trunk.weight_count + self._head_size:
                raise ValueError(f"These {weights.shape[1]} weights are not this network's.")
            pooled = self.fused_trunk(clouds, weights[:, : -self._head_size].float().cpu())
        else:
            pooled = self._pool_by_layers(clouds, weights)
        dtype = dtype or weights.dtype
        log_size = clouds.sizes.clamp(min=1).to(dtype).log().unsqueeze(1)
        extras = torch.cat([log_size, clouds.event_x.to(dtype)], dim=1).expand(len(weights), -1, -1)
        return torch.cat([_normalise(pooled.to(dtype)), extras], dim=2)

    def classify(self, embedding: Tensor, weights: Tensor) -> Tensor:
        """The logits from what `embed` gave for the same `weights`."""
        with use_weights(self.head, weights[:, -self._head_size :].to(embedding.dtype)):
            return self.head(embedding)

    def first_head_layer(self, embedding: Tensor, weights: Tensor) -> Tensor:
        """Its output before the ReLU: the space in which unknown events stand out best."""
        with use_weights(self.head, weights[:, -self._head_size :].to(embedding.dtype)):
            return self.head.layers[0](embedding)

    def _pool_by_layers(self, clouds: Clouds, weights: Tensor) -> Tensor:
        first_graph = knn(clouds.pos, clouds.ptr, self.k, GRID_TOLERANCE, clouds.largest)
        pooled = []
        for draws in weights.split(max(1, EDGES_AT_ONCE // max(1, len(clouds.x) * self.k))):
            copies, graph = clouds.repeat(len(draws)), first_graph.repeat(len(draws))
            x, outputs = copies.x, list[Tensor]()
            with use_weights(self, draws):
                for block in self.blocks:
                    if outputs and self.graph_features:
                        graph = knn(x[:, : self.graph_features], copies.ptr, self.k, largest=copies.largest)
                    x = block(x, graph)
                    outputs.append(x)
                fused = self.fuse(torch.cat(outputs, dim=1)).relu().to(x.dtype)
            sums = fused.new_zeros(len(copies), fused.shape[1])
            sums = sums.index_add(0, cloud_of_point(copies.ptr, len(x)), fused)
            scale = copies.sizes.clamp(min=1).to(x.dtype).rsqrt().unsqueeze(1)
            pooled.append((sums * scale).unflatten(0, (len(draws), len(clouds))))
        return torch.cat(pooled)
