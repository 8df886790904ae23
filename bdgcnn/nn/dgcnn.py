"""The Bayesian dynamic graph CNN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bdgcnn.nn.architecture import Architecture
from bdgcnn.nn.backends.checked import fits_gpu, gpu_trunk
from bdgcnn.nn.backends.cpu import CompiledTrunk
from bdgcnn.nn.backends.plain import EdgeBlock, PlainTrunk, normalise
from bdgcnn.nn.clouds import Clouds
from bdgcnn.nn.graph import has_kernels
from bdgcnn.nn.linear import BayesianLinear
from bdgcnn.nn.mlp import BayesianMLP
from bdgcnn.nn.prior import GaussianPrior
from bdgcnn.nn.weights import bayesian_layers, use_weights


class BayesianDGCNN(nn.Module):
    """Class logits for each cloud: EdgeConv blocks, a layer that fuses their outputs, pooling and an MLP.

    It follows the dynamic graph CNN of Wang et al. (2018, arXiv:1801.07829). The first graph is built in
    `pos`; each later block builds its own in its input's first features. Pooling over a cloud's n points is
    Σ/√n followed by LayerNorm. The MLP after it, the head, also sees log n and the event features.

    Args:
        in_features: features of each point.
        classes: logits of each cloud.
        event_features: features of the whole cloud, in `event_x`.
        pair_features: features of each edge of the first graph, in the `pairs` of `Clouds`.
        widths: features of each point after each block.
        k: neighbours of each point, itself included.
        graph_features: how many hidden features the later graphs are built in; 0 keeps the first graph.
        edge_layers: layers in each EdgeConv's MLP.
        aggregation: "max" or "mean", over a point's neighbours.
        fused_width: features of each point after the fusing layer, and so of each cloud after pooling.
        head: the widths of the head's hidden layers.
        prior: each layer gets its own copy; N(0, 1/inputs) by default.
        initial_sigma: the posterior's starting σ in each layer, in units of 1/√inputs.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        *,
        event_features: int = 0,
        pair_features: int = 0,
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
        self.architecture = architecture = Architecture(
            in_features, classes, event_features, tuple(widths), k, graph_features, edge_layers, aggregation,
            fused_width, tuple(head), pair_features,
        )  # fmt: skip
        self.blocks = nn.ModuleList(
            EdgeBlock(block, aggregation, prior, initial_sigma) for block in architecture.blocks
        )
        self.fuse = BayesianLinear(architecture.fuse.inputs, architecture.fuse.outputs, prior, initial_sigma)
        head_widths = [*(layer.inputs for layer in architecture.head), classes]
        self.head = BayesianMLP(head_widths, prior, initial_sigma)
        self.plain_trunk = PlainTrunk(architecture, self.blocks, self.fuse)
        self.compiled_trunk = CompiledTrunk(architecture) if CompiledTrunk.fits(architecture) else None

    @property
    def named_layers(self) -> dict[str, BayesianLinear]:
        """The layers under the names that `model.priors` uses, in the order of the weight vector."""
        names = [layer.name for layer in self.architecture.layers]
        return dict(zip(names, bayesian_layers(self), strict=True))

    def has_gpu_kernels(self, tensor: Tensor) -> bool:
        """Whether Triton's kernels run its trunk, for inputs that are like `tensor` in type and device."""
        return tensor.is_cuda and tensor.dtype == torch.float32 and fits_gpu(self.architecture)

    def forward(self, data: Clouds | Any) -> Tensor:
        """Logits [clouds, classes] under one draw. `data` is `Clouds`, or a PyG `Data` or `Batch`."""
        clouds = data if isinstance(data, Clouds) else Clouds.from_pyg(data)
        weights = torch.cat([layer.weights().flatten(1) for layer in bayesian_layers(self)], dim=1)
        return self.logits(clouds, weights).squeeze(0)

    def logits(self, clouds: Clouds, weights: Tensor, head_dtype: torch.dtype | None = None) -> Tensor:
        """Logits [draws, clouds, classes] under several given networks.

        Args:
            clouds: the batch, which every network sees whole.
            weights: [draws, weights], each row as `draw_weights` lays it out.
            head_dtype: what the head works in; by default the weights' type. Float64 keeps the batch's size
                from changing how the head's products are rounded.
        """
        return self.classify(self.embed(clouds, weights, head_dtype), weights)

    def embed(self, clouds: Clouds, weights: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """What the head sees of `clouds` under `weights[draws, weights]`, in `dtype` or else theirs.

        Returns [draws, clouds, fused_width + 1 + event_features]: the pooled features, log n and the event
        features.
        """
        if weights.shape[1] != self.architecture.layout.size:
            raise ValueError(f"These {weights.shape[1]} weights are not this network's.")
        expected = (len(clouds.x), self.architecture.k, self.architecture.pair_features)
        if expected[2] and (
            clouds.pairs is None
            or clouds.graph is None
            or clouds.pairs.shape != expected
            or clouds.graph.shape != expected[:2]
        ):
            raise ValueError(
                f"This network needs clouds with a graph, and with pairs of shape {list(expected)}."
            )
        trunk_weights = weights[:, : self.architecture.trunk_size]
        if self.compiled_trunk and has_kernels(clouds.x) and not clouds.x.requires_grad:
            pooled = self.compiled_trunk(clouds, trunk_weights.float().cpu())
        elif self.has_gpu_kernels(clouds.x) and not clouds.x.requires_grad:
            pooled = gpu_trunk(self.architecture, self.plain_trunk, clouds, trunk_weights.float())
        else:
            pooled = self.plain_trunk(clouds, trunk_weights)
        dtype = dtype or weights.dtype
        log_size = clouds.sizes.clamp(min=1).to(dtype).log().unsqueeze(1)
        extras = torch.cat([log_size, clouds.event_x.to(dtype)], dim=1).expand(len(weights), -1, -1)
        return torch.cat([normalise(pooled.to(dtype)), extras], dim=2)

    def classify(self, embedding: Tensor, weights: Tensor) -> Tensor:
        """Logits [draws, clouds, classes], from the `embedding` that `embed` gave for the same `weights`."""
        with use_weights(self.head, weights[:, self.architecture.trunk_size :].to(embedding.dtype)):
            return self.head(embedding)

    def hidden_layers(self, embedding: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The output of the head's first layer before its ReLU, and the input of its last.

        The first is the space in which unknown events stand out best. Both are [draws, clouds, ·].
        `embedding` and `weights` are as for `classify`.
        """
        first, *later = self.head.layers
        with use_weights(self.head, weights[:, self.architecture.trunk_size :].to(embedding.dtype)):
            x = start = first(embedding)
            for layer in later[:-1]:
                x = layer(x.relu())
        return start, x.relu() if later else embedding
