"""The Bayesian EdgeConv."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing

from bdgcnn.nn.convolution import convolve
from bdgcnn.nn.graph import Neighbours
from bdgcnn.nn.mlp import BayesianMLP
from bdgcnn.nn.prior import GaussianPrior


class BayesianEdgeConv(MessagePassing):
    """A convolution on a graph: yᵢ = max or mean, over the neighbours j of i, of MLP([xᵢ, xⱼ − xᵢ]).

    This is the EdgeConv of Wang et al. (2018, arXiv:1801.07829), with a posterior on the MLP's weights.

    Given `Neighbours`, the first layer is split as (W₁ − W₂) xᵢ + W₂ xⱼ, which costs two products per point
    instead of one per edge. Given a PyG `edge_index`, it passes messages in the usual way.

    Args:
        in_features: features of each point xᵢ.
        widths: the width of each layer of the MLP.
        aggr: "max" or "mean".
        prior: each layer gets its own copy; N(0, 1/inputs) by default.
        initial_sigma: the posterior's starting σ in each layer, in units of 1/√inputs.
        edge_features: features eᵢⱼ of each edge. The MLP then takes [xᵢ, xⱼ − xᵢ, eᵢⱼ].
    """

    def __init__(
        self,
        in_features: int,
        widths: Sequence[int],
        aggr: str = "max",
        prior: GaussianPrior | None = None,
        initial_sigma: float = 0.03,
        edge_features: int = 0,
    ) -> None:
        if aggr not in ("max", "mean"):
            raise ValueError(f"aggr is 'max' or 'mean', not {aggr!r}.")
        super().__init__(aggr=aggr)
        self.mlp = BayesianMLP([2 * in_features + edge_features, *widths], prior, initial_sigma)

    def reset_parameters(self) -> None:
        """Start the posterior of every layer afresh."""
        super().reset_parameters()
        for layer in self.mlp.layers:
            layer.reset_parameters()

    def forward(self, x: Tensor, graph: Neighbours | Tensor, edge_attr: Tensor | None = None) -> Tensor:
        """Convolve `x[points, in_features]` into [points, widths[-1]].

        The `graph` is what `knn` returns, or a PyG `edge_index[2, edges]`. With `edge_features`, `edge_attr`
        is then [points, k, edge_features], or [edges, edge_features].
        """
        if not isinstance(graph, Neighbours):
            return self.propagate(graph, x=x, edge_attr=edge_attr)
        return convolve(self.mlp, self.aggr, x, graph, edge_attr)

    def message(self, x_i: Tensor, x_j: Tensor, edge_attr: Any) -> Tensor:
        """PyG's hook: the MLP on each edge, from centres `x_i`, neighbours `x_j` and any `edge_attr`."""
        return self.mlp(torch.cat([x_i, x_j - x_i] + ([] if edge_attr is None else [edge_attr]), dim=-1))
