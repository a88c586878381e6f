"""Keeping the batch axis of a single image where a network calls `x.squeeze()`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from raynas.supernet.inputs import Example
from raynas.supernet.probe import probe

# The axes that a module's squeezes drop, by each one's turn and by its tensor's number of axes.
_Axes = dict[tuple[int, int], tuple[int, ...]]

_SQUEEZES = (torch.squeeze, Tensor.squeeze, Tensor.squeeze_)


def keep_batch_axis(network: nn.Module, example: Example) -> None:
    """From now on, each squeeze without an axis drops the axes that it drops for two images."""
    with ExitStack() as stack:
        watcher = stack.enter_context(_Watcher())
        # The hooks are global because a cell builds its edges during the pass.
        stack.enter_context(register_module_forward_pre_hook(watcher.enter))
        stack.enter_context(register_module_forward_hook(watcher.leave, always_call=True))
        probe(network, example, batch=2)
    for module, axes in watcher.axes.items():
        module.forward = partial(_forward, module.forward, axes)


def _names_no_axis(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    return func in _SQUEEZES and len(args) == 1 and not kwargs


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.axes: dict[nn.Module, _Axes] = {}
        self._running: list[tuple[nn.Module, list[Any]]] = []  # each with its squeezes so far

    def enter(self, module: nn.Module, *_: Any) -> None:
        self._running.append((module, []))

    def leave(self, *_: Any) -> None:
        module, shapes = self._running.pop()
        for turn, shape in enumerate(shapes):
            dropped = tuple(axis for axis, size in enumerate(shape) if size == 1)
            self.axes.setdefault(module, {})[turn, len(shape)] = dropped

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _names_no_axis(func, args, kwargs) and self._running:
            self._running[-1][1].append(args[0].shape)
        return func(*args, **(kwargs or {}))


class _NamedAxes(TorchFunctionMode):
    def __init__(self, axes: _Axes) -> None:
        super().__init__()
        self._axes, self._turn = axes, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _names_no_axis(func, args, kwargs):
            axes = self._axes.get((self._turn, args[0].ndim))
            self._turn += 1
            if axes is not None:
                return func(args[0], axes) if axes else args[0]
        return func(*args, **(kwargs or {}))


def _forward(forward: Callable[..., Any], axes: _Axes, /, *args: Any, **kwargs: Any) -> Any:
    with _NamedAxes(axes):
        return forward(*args, **kwargs)
