"""Running a network's units compiled, as CUDA graphs, or both, wherever that is possible.

A unit is a largest part without a choice in it: an option, the stem, the head.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from raynas.engine.device import Precision
from raynas.engine.graphs import Forward, Graphs, layout
from raynas.engine.kernels import Route, kernel_routes, routed
from raynas.schema import Section
from raynas.supernet.cell import Cell
from raynas.supernet.choice import Choice
from raynas.supernet.probe import probe

# The forward MACs that a unit must have before it: 3 s of an H200, twice its time to compile.
_REPAID_MACS = 2e13


class EngineSettings(Section):
    precision: Precision = "auto"
    """`fp32`, `bf16`, or `auto` for bf16 where it is faster."""
    graphs: bool = False
    """Replay each option as a CUDA graph. Not yet run on a GPU."""
    fuse: bool | Literal["auto"] = False
    """Compile each option; `auto` does so on a GPU if the run repays it. Not yet run on a GPU."""


def fusion_pays(network: nn.Module, macs: float, device_type: str) -> bool:
    """`macs` are all that one actor will spend."""
    return device_type == "cuda" and macs >= _REPAID_MACS * len(list(_units(network)))


def runs_a_part_twice(network: nn.Module, shape: tuple[int, int, int]) -> bool:
    """A second replay would overwrite what the first has kept for the backward pass."""
    calls: Counter[nn.Module] = Counter()
    parts = [m for m in network.modules() if list(m.children()) or m.state_dict()]
    hooks = [part.register_forward_hook(lambda m, *_: calls.update([m])) for part in parts]
    try:
        probe(network, shape)
    finally:
        for hook in hooks:
            hook.remove()
    return max(calls.values(), default=0) > 1


class Accelerator:
    """
    Attributes:
        active: Whether any unit is to be compiled or captured.
        notes: What could not be, and why.
    """

    def __init__(
        self,
        network: nn.Module,
        shape: tuple[int, int, int],
        settings: EngineSettings,
        device: torch.device,
        steady: bool = True,
    ) -> None:
        """`steady` is whether a unit does the same work in every step."""
        self.notes: list[str] = []
        self._fuse, self._graphs = settings.fuse is True, Graphs() if settings.graphs else None
        if self._graphs and device.type != "cuda":
            self.notes.append("CUDA graphs need a GPU, so none is used")
            self._graphs = None
        self.active = bool(self._fuse or self._graphs)
        if self.active and not steady:
            self.notes.append("a mixed or regularised network is not compiled or captured")
            self.active = False
        if self.active and runs_a_part_twice(network, shape):
            self.notes.append("the network runs a layer twice, so it is not compiled or captured")
            self.active = False
        self._routes = kernel_routes(network)
        self._names = {module: name for name, module in network.named_modules()}

    def take_over(self, root: nn.Module, mode: Callable[[], Hashable] = lambda: None) -> None:
        """`mode` tells apart the states in which a unit does different work on like inputs."""
        for unit, rivals in _units(root) if self.active else ():
            route: Route = unit, "forward", partial(self._run, unit, unit.forward, rivals, mode, {})
            self._routes.append(route)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Outside the block the network is as it was, so it can be copied and exported."""
        # Options share their code, which the compiler would otherwise give up on after 8 shapes.
        limits = {"recompile_limit": 10**4, "accumulated_recompile_limit": 10**4}
        patch = torch._dynamo.config.patch(limits) if self._fuse else nullcontext()
        with routed(self._routes), patch:
            yield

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
            self._note(unit, what, (str(error).strip() or repr(error)).splitlines()[0])

    def _note(self, unit: nn.Module, what: str, reason: str) -> None:
        name = self._names.get(unit) or "a fixed part"
        note = f"{name} cannot be {what}, and runs as it is: {reason}"
        if note not in self.notes:
            self.notes.append(note)


def _units(module: nn.Module, rivals: object = None) -> Iterator[tuple[nn.Module, object]]:
    """Each with the choice that it is an option of, or itself. A single layer gains nothing."""
    holder = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if isinstance(module, Choice):
        for option in module.options:
            yield from _units(option, module)
    elif holder or any(isinstance(part, Choice | Cell) for part in module.modules()):
        for child in module.children():
            yield from _units(child)
    elif any(True for _ in module.children()):
        yield module, module if rivals is None else rivals
