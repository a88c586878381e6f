"""CUDA graphs of one unit of a network. Units replay in any order, so a new path costs nothing."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Tensor], Tensor]


def layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.requires_grad


class Graphs:
    """The memory that one network's graphs share."""

    def __init__(self) -> None:
        self._pools: dict[object, Any] = {}
        self._buffers: dict[Hashable, Tensor] = {}

    def training(self, unit: nn.Module, forward: Forward, x: Tensor, rivals: object) -> Forward:
        """Return the unit's forward and backward passes, captured as graphs.

        Units with the same `rivals` are never on one path, so their activations share memory.
        """
        sample = x.detach().clone().requires_grad_(x.requires_grad)
        with _warm_up(unit, forward, sample):
            return torch.cuda.make_graphed_callables(  # type: ignore[return-value]
                _Wrapper(unit, forward), (sample,), allow_unused_input=True, pool=self._pool(rivals)
            )

    def inference(self, unit: nn.Module, forward: Forward, x: Tensor) -> Forward:
        """Return the unit's forward pass, captured as a graph.

        Nothing outlives a replay, so all of these graphs share their inputs and their memory.
        """
        source = self._buffer("input", x).copy_(x)
        graph = torch.cuda.CUDAGraph()
        with _warm_up(unit, forward, x) as example:
            target = self._buffer("output", example)
            with torch.cuda.graph(graph, self._pool("inference")):
                target.copy_(forward(source))

        def replay(x: Tensor) -> Tensor:
            source.copy_(x)
            graph.replay()
            return target.clone()

        return replay

    def _pool(self, key: object) -> Any:
        return self._pools.setdefault(key, torch.cuda.graph_pool_handle())

    def _buffer(self, role: str, like: Tensor) -> Tensor:
        return self._buffers.setdefault((role, layout(like)), torch.empty_like(like))


class _Wrapper(nn.Module):
    """A module for torch to capture: it replaces its `forward`, and finds the weights in it."""

    def __init__(self, unit: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.unit, self.forward = unit, forward


@contextmanager
def _warm_up(unit: nn.Module, forward: Forward, x: Tensor) -> Iterator[Tensor]:
    """Run the unit and yield its output; on exit, restore its buffers and the random state.

    A capture that fails spoils the CUDA context, so a unit that waits for the GPU must fail here.
    """
    buffers = [(buffer, buffer.clone()) for buffer in unit.buffers()]
    try:
        with torch.random.fork_rng([x.device]):
            forward(x.clone())  # libraries may wait for the GPU as they pick their kernels
            torch.cuda.set_sync_debug_mode("error")
            try:
                example = forward(x.clone()).detach()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            yield example
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
