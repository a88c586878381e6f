"""Running a network's units compiled, as CUDA graphs, or both, wherever that is possible.

A unit is a largest part without a choice in it: an option, the stem, the head.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raynas.engine.graphs import Forward, Graphs, layout
from raynas.errors import first_line
from raynas.supernet.cell import Cell
from raynas.supernet.choice import Choice
from raynas.supernet.inputs import Example
from raynas.supernet.overrides import Overrides
from raynas.supernet.probe import probe

# The forward MACs that a unit must have before it: 3 s of an H200, twice its time to compile.
_REPAID_MACS = 2e13


def fusion_pays(network: nn.Module, macs: float, device_type: str) -> bool:
    """Return whether compiling repays its time, if one actor will spend so many `macs`."""
    return device_type == "cuda" and macs >= _REPAID_MACS * len(list(_units(network)))


def runs_a_part_twice(network: nn.Module, example: Example) -> bool:
    """Return whether it does, in which case a second replay would spoil the backward pass."""
    calls: Counter[nn.Module] = Counter()
    parts = [m for m in network.modules() if list(m.children()) or m.state_dict()]
    hooks = [part.register_forward_hook(lambda m, *_: calls.update([m])) for part in parts]
    try:
        probe(network, example)
    finally:
        for hook in hooks:
            hook.remove()
    return max(calls.values(), default=0) > 1


class Accelerator:
    """Compiles each unit of a network if `fuse`, and captures it if `graphs`.

    Attributes:
        notes: What could not be, and why.
    """

    def __init__(self, network: nn.Module, fuse: bool, graphs: bool) -> None:
        self.notes: list[str] = []
        self._fuse, self._graphs = fuse, Graphs() if graphs else None
        self._names = {module: name for name, module in network.named_modules()}

    def overrides(
        self, root: nn.Module, inner: Overrides, mode: Callable[[], Hashable]
    ) -> Overrides:
        """Return what is to stand in for each unit, around any `inner` override of it.

        `mode` tells apart the states in which a unit does different work on like inputs.
        """
        overrides: Overrides = {}
        for unit, rivals in _units(root):
            eager = inner.get((unit, "forward"), unit.forward)
            overrides[unit, "forward"] = partial(self._run, unit, eager, rivals, mode, {})
        return overrides

    def _run(
        self,
        unit: nn.Module,
        eager: Forward,
        rivals: object,
        mode: Callable[[], Hashable],
        made: dict[Hashable, Forward],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            self._note(unit, "sped up", "it does not take one tensor")
            return eager(*args, **kwargs)
        if (key := (layout(args[0]), mode())) not in made:
            made[key] = self._make(unit, eager, args[0], rivals)
        return made[key](args[0])

    def _make(self, unit: nn.Module, forward: Forward, x: Tensor, rivals: object) -> Forward:
        if self._fuse:
            forward = self._compiled(unit, forward)
        if self._graphs:
            with self._attempt(unit, "captured"):
                if torch.is_grad_enabled():
                    return self._graphs.training(unit, forward, x, rivals)
                return self._graphs.inference(unit, forward, x)
        return forward

    def _compiled(self, unit: nn.Module, eager: Forward) -> Forward:
        compiled: Forward | None = torch.compile(eager, fullgraph=True, dynamic=False)

        def forward(x: Tensor) -> Tensor:
            nonlocal compiled
            if compiled:
                with self._attempt(unit, "compiled"):
                    return compiled(x)
                compiled = None
            return eager(x)

        return forward

    @contextmanager
    def _attempt(self, unit: nn.Module, what: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a fault of the unit's own is raised again when it runs eagerly
            self._note(unit, what, first_line(error))

    def _note(self, unit: nn.Module, what: str, reason: str) -> None:
        name = self._names.get(unit) or "a fixed part"
        note = f"{name} cannot be {what}, and runs as it is: {reason}"
        if note not in self.notes:
            self.notes.append(note)


def _units(module: nn.Module, rivals: object = None) -> Iterator[tuple[nn.Module, object]]:
    """Yield each unit of several layers, with the choice that it is an option of, or itself."""
    holder = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if isinstance(module, Choice):
        for option in module.options:
            yield from _units(option, module)
    elif holder or any(isinstance(part, Choice | Cell) for part in module.modules()):
        for child in module.children():
            yield from _units(child)
    elif any(True for _ in module.children()):
        yield module, module if rivals is None else rivals
