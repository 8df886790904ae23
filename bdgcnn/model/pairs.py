"""The features of the first graph's edges. No weight enters them, so all the draws share them."""

from collections.abc import Callable

import torch
from torch import Tensor

from bdgcnn.config.extras import PairsSection
from bdgcnn.data.scaling import Scaling
from bdgcnn.expressions.pairs import run_on_edges
from bdgcnn.expressions.parse import Call
from bdgcnn.nn.graph import Neighbours

#: Scaled features stop here. That of two points in one place, with a logarithm of 0, would be infinite.
PAIR_LIMIT = 8.0
_NAMES = {"+": "add", "-": "sub", "*": "mul", "/": "div", "min": "minimum", "max": "maximum"}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq"}


def _apply(call: Call, *arguments: Tensor) -> Tensor:
    name = "neg" if call == ("-", 1) else (_NAMES | _COMPARISONS).get(call.function, call.function)
    function: Callable[..., Tensor] = getattr(torch, name)
    return function(*arguments).float()


def pair_values(spec: PairsSection, ends: Tensor, graph: Neighbours) -> Tensor:
    """[points, k, features]: those of `spec` on the edges of `graph`, from its columns `ends[points, ·]`."""
    values: dict[str, Tensor] = {}
    for name, column in zip(spec.ends, ends.T.contiguous(), strict=True):
        values |= {f"{name}.i": column.unsqueeze(1), f"{name}.j": graph.gather(column)}
    # Filled on the device, since a copy from the host would make a GPU wait.
    features = [
        run_on_edges(text, values.__getitem__, lambda value: ends.new_full((), value), _apply)
        for text in spec.expressions
    ]
    return torch.stack([feature.expand(graph.table.shape) for feature in features], dim=2)


def joins_two(graph: Neighbours) -> Tensor:
    """[points, k]: whether each slot of `graph` holds a point other than its own."""
    own = torch.arange(len(graph.table), device=graph.table.device).unsqueeze(1)
    return (graph.table >= 0) & (graph.table != own)


def scaled_pairs(values: Tensor, graph: Neighbours, scaling: Scaling) -> Tensor:
    """The `values` of `pair_values` under that `scaling`: 0 for NaN, and where `graph` has no pair."""
    columns = [
        (column - float(centre)) / float(spread)
        for column, centre, spread in zip(values.unbind(2), scaling.centre, scaling.spread, strict=True)
    ]
    scaled = torch.stack(columns, dim=2).clamp(-PAIR_LIMIT, PAIR_LIMIT).nan_to_num(0.0)
    return scaled * joins_two(graph).unsqueeze(2)
