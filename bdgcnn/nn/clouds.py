"""Point clouds, packed one after another without padding."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Clouds:
    """A batch of point clouds, laid out as in PyG's `Batch`: cloud c is the points `ptr[c]` to `ptr[c + 1]`.

    Attributes:
        x: [points, features], what the network sees of each point.
        pos: [points, axes], the space in which the first graph is built.
        ptr: [clouds + 1], int64: where each cloud starts, and the last one ends.
        event_x: [clouds, event features]; may have no columns.
        largest: the most points in one cloud. Kept on the host so that a GPU is never waited for.
        graph, pairs: for a network with pair features: the first graph's table [points, k] as `knn` gives it,
            and the features [points, k, pair features] of its edges.
    """

    x: Tensor
    pos: Tensor
    ptr: Tensor
    event_x: Tensor
    largest: int
    graph: Tensor | None = None
    pairs: Tensor | None = None

    @classmethod
    def from_pyg(cls, data: Any) -> "Clouds":
        """Convert `data`, a PyG `Data` or `Batch` with `x`, `pos` and, optionally, `event_x[clouds, ·]`.

        Points are sorted by position and features, so that ties do not depend on how they were stored.
        """
        cloud = data.batch if "batch" in data else data.x.new_zeros(len(data.x), dtype=torch.int64)
        if "ptr" in data:
            ptr = data.ptr
        else:
            ptr = torch.cat([cloud.new_zeros(1), cloud.bincount(minlength=1).cumsum(0)])
        order = torch.arange(len(cloud), device=cloud.device)
        # Stable sorts, from the key that matters least to the one that matters most.
        for key in reversed([cloud, *data.pos.T, *data.x.T]):
            order = order[key[order].argsort(stable=True)]
        event_x = data.event_x if "event_x" in data else data.x.new_zeros(len(ptr) - 1, 0)
        return cls(data.x[order], data.pos[order], ptr, event_x, int(ptr.diff().max()))

    def __len__(self) -> int:
        return len(self.ptr) - 1

    @cached_property
    def sizes(self) -> Tensor:
        """The number of points in each cloud, [clouds]."""
        return self.ptr.diff()

    def to(self, device: torch.device) -> "Clouds":
        """The same clouds on `device`."""
        x, pos, ptr, event_x = (send(part, device) for part in (self.x, self.pos, self.ptr, self.event_x))
        graph, pairs = (None if part is None else send(part, device) for part in (self.graph, self.pairs))
        return Clouds(x, pos, ptr, event_x, self.largest, graph, pairs)

    def split(self, counts: list[int], sizes: np.ndarray) -> Iterator["Clouds"]:
        """Cut the batch into consecutive ones, with `counts[i]` clouds in the i-th.

        `sizes[clouds]` are those of its clouds, on the host.
        """
        offsets, bounds = np.append(0, np.cumsum(sizes)), list(accumulate(counts, initial=0))
        # All the parts' offsets in one copy, since a GPU would need a launch for each.
        own = np.concatenate([offsets[first : stop + 1] - offsets[first] for first, stop in pairwise(bounds)])
        ptrs = send(torch.from_numpy(own), self.ptr.device).split([count + 1 for count in counts])
        points = np.diff(offsets[bounds]).tolist()
        parts = self.x.split(points), self.pos.split(points), ptrs, self.event_x.split(counts)
        for x, pos, ptr, event_x, (first, stop) in zip(*parts, pairwise(bounds), strict=True):
            part = Clouds(x, pos, ptr, event_x, int(sizes[first:stop].max()))
            if self.graph is not None and self.pairs is not None:
                span = slice(int(offsets[first]), int(offsets[stop]))
                part = replace(
                    part, graph=(self.graph[span] - span.start).clamp(min=-1), pairs=self.pairs[span]
                )
            yield part

    def repeat(self, times: int) -> "Clouds":
        """The whole batch that many `times` over, to go through as many draws at once. It has no `graph`."""
        ptr = torch.cat([self.ptr[:1], self.sizes.repeat(times).cumsum(0)])
        x, pos, event_x = (part.repeat(times, 1) for part in (self.x, self.pos, self.event_x))
        pairs = None if self.pairs is None else self.pairs.repeat(times, 1, 1)
        return Clouds(x, pos, ptr, event_x, self.largest, None, pairs)


def cloud_of_point(ptr: Tensor, points: int) -> Tensor:
    """Each point's cloud (PyG's `batch` vector), from the offsets `ptr` and the number of `points`."""
    return torch.repeat_interleave(ptr.diff(), output_size=points)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`; to a GPU through pinned memory, so that the host need not wait."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
