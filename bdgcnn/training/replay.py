"""A training step as a CUDA graph, which costs the host one launch where the step has a hundred kernels."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from bdgcnn.posterior.base import Batch

#: Takes a batch, a generator, and the step's numbers: floats, or tensors on the device.
Update = Callable[..., Tensor]
SPARE_ROOM = 1.25
OF_POINTS = ("x", "pos", "graph", "pairs")


def _tensors(batch: Batch) -> list[Tensor]:
    """Those with a row for each point come last."""
    clouds = batch.inputs
    of_points = [own for name in OF_POINTS if (own := getattr(clouds, name)) is not None]
    return [batch.targets, batch.event_weights, clouds.ptr, clouds.event_x, *of_points]


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier training's graph would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Captured:
    """`update` for batches with as many events as `like`, and somewhat more points or any fewer."""

    def __init__(self, update: Update, like: Batch, generator: torch.Generator, numbers: Tensor) -> None:
        clouds = like.inputs
        self.room = int(SPARE_ROOM * len(clouds.x))
        roomy = {
            name: own.new_empty(self.room, *own.shape[1:])
            for name in OF_POINTS
            if (own := getattr(clouds, name)) is not None
        }
        clouds = replace(clouds, ptr=clouds.ptr.clone(), event_x=clouds.event_x.clone(), **roomy)
        batch = Batch(clouds, like.targets.clone(), like.event_weights.clone())
        self.inputs = _tensors(batch)
        self.graph = torch.cuda.CUDAGraph()
        self.graph.register_generator_state(generator)
        stream = torch.cuda.current_stream()
        # The default stream cannot be captured. Other threads may use the card meanwhile.
        stream = torch.cuda.Stream() if stream == torch.cuda.default_stream() else stream
        with torch.cuda.stream(stream), _no_collection():
            self.graph.capture_begin(capture_error_mode="thread_local")
            try:
                self.result = update(batch, generator, *numbers)
            finally:
                self.graph.capture_end()

    def __call__(self, batch: Batch) -> Tensor:
        given, places = _tensors(batch), []
        for own, new in zip(self.inputs, given, strict=True):
            places.append(own if own.shape == new.shape else own[: new.shape[0]])
        # The floats go in one launch.
        for are_floats in (True, False):
            pairs = [
                pair for pair in zip(places, given, strict=True) if pair[0].is_floating_point() == are_floats
            ]
            torch._foreach_copy_([own for own, _ in pairs], [new for _, new in pairs])
        self.graph.replay()
        return self.result


class Replay:
    """Calls `update` on the GPU `device`: itself for the first batch of each size, and then its graph.

    Both give the same bits. A result lasts until the next call.
    """

    def __init__(self, update: Update, device: torch.device) -> None:
        self._update = update
        self._numbers = torch.zeros(2, device=device)
        self._each_number = list(self._numbers)
        self._last = [0.0, 0.0]
        self._captured: dict[tuple[int, int], _Captured] = {}

    def __call__(self, batch: Batch, generator: torch.Generator, *numbers: float) -> Tensor:
        for own, now, before in zip(self._each_number, numbers, self._last, strict=True):
            if now != before:
                own.fill_(now)
        self._last = list(numbers)
        key = batch.targets.shape[0], id(generator)
        if key in self._captured and batch.inputs.x.shape[0] <= self._captured[key].room:
            return self._captured[key](batch)
        result = self._update(batch, generator, *self._each_number)
        if key in self._captured:
            torch.cuda.current_stream().synchronize()  # the graph that is replaced may still be running
        self._captured[key] = _Captured(self._update, batch, generator, self._numbers)
        return result
