"""The network's own description: its layers, and where each lies in the weight vector. It needs no torch.

Every back end builds on this and works out nothing of it again: the modules and plain torch, the CPU kernels,
and ONNX.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

LAYER_NORM_EPSILON = 1e-5
# In the first graph, squared distances this close are tied. Equal distances between cells differ by up to
# 1e-4 once their float32 angles have been rounded.
GRID_TOLERANCE = 1e-3


class Layer(NamedTuple):
    """A linear layer from `inputs` to `outputs` features, under the `name` that `model.priors` uses."""

    name: str
    inputs: int
    outputs: int


class Block(NamedTuple):
    """One step of the network: x + mix(ReLU(LayerNorm(EdgeConv(x)))).

    Attributes:
        inputs: features of each point on the way in.
        width: features of each point on the way out. The x in the sum is cut, or padded with zeros, to this.
        graph_features: it builds a graph in this many of its input's features; 0 keeps the graph before.
        edge: the layers of the EdgeConv's MLP. The first takes [xᵢ, xⱼ − xᵢ] and the edge's own features.
        mix: the linear layer after the ReLU.
        pair_features: features of each edge.
    """

    inputs: int
    width: int
    graph_features: int
    edge: tuple[Layer, ...]
    mix: Layer
    pair_features: int


class WeightLayout:
    """A network as one vector: layer after layer, each a matrix [inputs + 1, outputs] with the bias last.

    Args:
        shapes: the (inputs, outputs) of each layer.
    """

    def __init__(self, shapes: list[tuple[int, int]]) -> None:
        self.shapes = [(inputs + 1, outputs) for inputs, outputs in shapes]
        self.sizes = [rows * columns for rows, columns in self.shapes]
        self.starts = list(accumulate(self.sizes[:-1], initial=0))
        self.size = sum(self.sizes)

    def split(self, weights: Any) -> list[Any]:
        """Cut the tensor `weights[..., size]` into a view [..., inputs + 1, outputs] for each layer."""
        parts = weights.split(self.sizes, dim=-1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, self.shapes, strict=True)]


@dataclass(frozen=True)
class Architecture:
    """The sizes of a `BayesianDGCNN`, and the layers that follow from them.

    The *trunk* takes points to pooled features: the blocks, then the fusing layer. The *head* takes those to
    logits.

    Attributes:
        in_features: features of each point.
        classes: outputs of each cloud: its logits, and whatever else is predicted.
        event_features: features of the whole cloud, which only the head sees.
        widths: features of each point after each block.
        k: neighbours of each point, itself included.
        graph_features: how many hidden features the later graphs are built in; 0 keeps the first graph.
        edge_layers: layers in each EdgeConv's MLP.
        aggregation: "max" or "mean", over a point's neighbours.
        fused_width: features of each point after the fusing layer, and so of each cloud after pooling.
        head_widths: the widths of the head's hidden layers.
        pair_features: features of each edge of the first graph, which only the first block sees.
    """

    in_features: int
    classes: int
    event_features: int
    widths: tuple[int, ...]
    k: int
    graph_features: int
    edge_layers: int
    aggregation: str
    fused_width: int
    head_widths: tuple[int, ...]
    pair_features: int = 0

    def __post_init__(self) -> None:
        sizes = (self.in_features, self.classes, self.k, self.edge_layers, self.fused_width, *self.widths)
        if not self.widths or min(sizes) < 1:
            raise ValueError("Features, classes, k, edge_layers and all widths must be at least 1.")
        if self.graph_features < 0:
            raise ValueError(f"graph_features must not be negative, but is {self.graph_features}.")

    @cached_property
    def blocks(self) -> list[Block]:
        """One block for each of `widths`. The first takes its graph from the points' coordinates."""
        blocks = []
        for number, (inputs, width) in enumerate(pairwise([self.in_features, *self.widths]), 1):
            pairs = self.pair_features if number == 1 else 0
            first = Layer(f"edge{number}", 2 * inputs + pairs, width)
            later = [Layer(f"edge{number}_{at}", width, width) for at in range(2, self.edge_layers + 1)]
            axes = 0 if number == 1 else min(self.graph_features, inputs)
            blocks.append(
                Block(inputs, width, axes, (first, *later), Layer(f"mix{number}", width, width), pairs)
            )
        return blocks

    @property
    def fuse(self) -> Layer:
        """The fusing layer, which takes all the blocks' outputs side by side."""
        return Layer("fuse", sum(self.widths), self.fused_width)

    @cached_property
    def head(self) -> list[Layer]:
        """The MLP after pooling. It takes the pooled features, log n and the event features."""
        widths = [self.fused_width + 1 + self.event_features, *self.head_widths, self.classes]
        names = [*(f"head{number}" for number in range(1, len(self.head_widths) + 1)), "output"]
        return [Layer(name, *shape) for name, shape in zip(names, pairwise(widths), strict=True)]

    @cached_property
    def layers(self) -> list[Layer]:
        """Every linear layer, in the order of the weight vector."""
        trunk = [layer for block in self.blocks for layer in (*block.edge, block.mix)]
        return [*trunk, self.fuse, *self.head]

    @cached_property
    def layout(self) -> WeightLayout:
        """Where each of `layers` lies in the weight vector."""
        return WeightLayout([(layer.inputs, layer.outputs) for layer in self.layers])

    def start_of(self, layer: Layer) -> int:
        """The position of the first weight of `layer` in the weight vector."""
        return self.layout.starts[self.layers.index(layer)]

    @cached_property
    def table(self) -> tuple[tuple[int, ...], ...]:
        """The trunk in numbers, for compiled kernels: a row for each block, and a last for the fusing layer.

        A row has the widths in and out, where the edge layer and the mixing layer start in the weight vector,
        the block's first column in the fusing layer's input, its `graph_features` and its `pair_features`.
        """
        rows = [
            (
                own.inputs,
                own.width,
                self.start_of(own.edge[0]),
                self.start_of(own.mix),
                column,
                own.graph_features,
                own.pair_features,
            )
            for own, column in zip(self.blocks, accumulate(self.widths, initial=0), strict=False)
        ]
        return (*rows, (self.fuse.inputs, self.fuse.outputs, self.start_of(self.fuse), 0, 0, 0, 0))

    @cached_property
    def trunk_size(self) -> int:
        """How many weights come before the head's."""
        return self.start_of(self.head[0])
