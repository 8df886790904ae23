"""Bayesian layers for point clouds. They work alone, and on PyG batches."""

from typing import TYPE_CHECKING, Any

from bdgcnn.nn.clouds import Clouds
from bdgcnn.nn.dgcnn import BayesianDGCNN
from bdgcnn.nn.graph import Neighbours, knn
from bdgcnn.nn.linear import BayesianLinear
from bdgcnn.nn.mlp import BayesianMLP
from bdgcnn.nn.prior import GaussianPrior
from bdgcnn.nn.weights import draw_weights, kl_divergence, mean_weights, use_weights

if TYPE_CHECKING:
    from bdgcnn.nn.edgeconv import BayesianEdgeConv

__all__ = [
    "BayesianDGCNN",
    "BayesianEdgeConv",
    "BayesianLinear",
    "BayesianMLP",
    "Clouds",
    "GaussianPrior",
    "Neighbours",
    "draw_weights",
    "kl_divergence",
    "knn",
    "mean_weights",
    "use_weights",
]


def __getattr__(name: str) -> Any:
    if name != "BayesianEdgeConv":
        raise AttributeError(f"module 'bdgcnn.nn' has no attribute {name!r}")
    # Only now, since importing PyG takes seconds and no command needs it.
    from bdgcnn.nn.edgeconv import BayesianEdgeConv

    return BayesianEdgeConv
