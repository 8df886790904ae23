"""EdgeConv on a table of neighbours. It needs no PyG, whose import takes seconds."""

from torch import Tensor, nn

from bdgcnn.nn.graph import Neighbours
from bdgcnn.nn.linear import apply_weights
from bdgcnn.nn.mlp import BayesianMLP


def convolve(
    mlp: BayesianMLP, aggregation: str, x: Tensor, graph: Neighbours, pairs: Tensor | None
) -> Tensor:
    """[points, width]: the `aggregation`, over each point's neighbours in `graph`, of `mlp` on the edges.

    The MLP takes [xᵢ, xⱼ − xᵢ, eᵢⱼ], from `x[points, features]` and any `pairs[points, k, ·]`. Its first
    layer is split as (W₁ − W₂) xᵢ + W₂ xⱼ + W₃ eᵢⱼ.
    """
    sizes = [x.shape[1], x.shape[1], 0 if pairs is None else pairs.shape[2], 1]
    for_centre, for_difference, for_pairs, bias = mlp.layers[0].weights().split(sizes, dim=1)
    own = apply_weights(x, for_centre - for_difference, bias)
    sent = apply_weights(x, for_difference)
    if len(mlp) == 1 and aggregation == "max" and pairs is None:
        return own + graph.gather_max(sent)
    edges = graph.gather(sent) if pairs is None else graph.gather(sent) + apply_weights(pairs, for_pairs)
    return graph.reduce(mlp.after_first(own.unsqueeze(1) + edges), aggregation)


class Convolution(nn.Module):
    """`convolve` with that `mlp` and `aggregation`, as a module."""

    def __init__(self, mlp: BayesianMLP, aggregation: str) -> None:
        super().__init__()
        self.mlp = mlp
        self.aggregation = aggregation

    def forward(self, x: Tensor, graph: Neighbours, pairs: Tensor | None) -> Tensor:
        """`x`, `graph` and `pairs` are as for `convolve`."""
        return convolve(self.mlp, self.aggregation, x, graph, pairs)
