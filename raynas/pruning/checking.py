"""Trying each suggested cut, since a model's code may assume more than a trace shows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raynas.errors import first_line
from raynas.private.torch import BatchNorm
from raynas.seeds import stream
from raynas.supernet.dim import Dim, Switch
from raynas.supernet.extraction import copier
from raynas.supernet.inputs import call
from raynas.supernet.probe import running_modules
from raynas.supernet.slicing import cuts_in, taking
from raynas.supernet.sorting import reorder, units_in
from raynas.trees import map_tensors, shapes_of, tensors_in

_TOLERANCE = 1e-3  # of the largest output


class Trial:
    """`network` is sliced, and its weights are replaced, so that no verdict depends on them."""

    def __init__(self, network: nn.Module, inputs: Any) -> None:
        self._network, self._inputs = network.eval(), inputs
        self._units = {
            dim: len(entries)
            for cut in cuts_in(network).values()
            for extent in cut.values()
            for dim, entries in units_in(extent)
        }
        self._make_up_weights()
        self._output, self._shapes = self._run_watched()
        self._trains = not _failure(self._train)  # two examples may be too few for the model itself

    def faults(self, dims: list[Dim], sound: list[Dim] | None = None) -> dict[Dim, str]:
        """Return those that cannot be cut together with the `sound` ones, each with the reason."""
        sound = sound or []
        if not dims or not (fault := _failure(lambda: self._check(sound + dims))):
            return {}
        if len(dims) == 1:
            return {dims[0]: fault}
        first, second = dims[: len(dims) // 2], dims[len(dims) // 2 :]
        faults = self.faults(first, sound)
        return faults | self.faults(second, sound + [dim for dim in first if dim not in faults])

    def _check(self, dims: list[Dim]) -> None:
        widths = [dim for dim in dims if not isinstance(dim, Switch)]
        rng = stream(0, "cuts")
        with taking({dim: int(rng.choice(dim.values[:-1])) for dim in widths}):
            output, shapes = self._run_watched()
            for own, full in zip(shapes, self._shapes, strict=True):
                if len(own) != len(full) or np.sum(np.not_equal(own, full)) > 1:
                    raise _Unsound("the model's code reshapes them by a fixed number")
            self._compare_shapes(output)
            if self._trains:
                self._train()
        with taking({dim: dim.values[0] for dim in dims}):
            self._compare_shapes(output := self._run(self._network))
            plain = copier(self._network, {m: m for m in self._network.modules()})(self._network)
            _compare(self._run(plain), output, "the model's code depends on its position")
        orders = {dim: _derangement(self._units[dim], rng) for dim in widths}
        reorder(self._network, orders)
        try:
            _compare(self._run(self._network), self._output, "the model depends on their order")
        finally:
            reorder(self._network, {dim: order.argsort() for dim, order in orders.items()})

    def _compare_shapes(self, output: Any) -> None:
        if shapes_of(output) != shapes_of(self._output):
            raise _Unsound("the shape of the model's output depends on it")

    def _run(self, network: nn.Module) -> Any:
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.manual_seed(0)
            return call(network, map_tensors(torch.clone, self._inputs))

    def _run_watched(self) -> tuple[Any, list[torch.Size]]:
        """Return the output, and the shape of what each layer with weights gives."""
        shapes = []

        def left(module: nn.Module, output: Any) -> None:
            if isinstance(output, Tensor) and next(module.parameters(False), None) is not None:
                shapes.append(output.shape)

        with running_modules(self._network, left=left):
            return self._run(self._network), shapes

    def _train(self) -> None:
        """Run the layers that only training uses, such as an auxiliary head."""
        for module in self._network.train().modules():
            module.training = not isinstance(module, BatchNorm)
        try:
            self._run(self._network)
        finally:
            self._network.eval()

    @torch.no_grad()
    def _make_up_weights(self) -> None:
        """Fresh models hold zeros, which would hide a fault. No layer may lose the signal."""
        generator = torch.Generator().manual_seed(0)
        for name, tensor in self._network.state_dict(keep_vars=True).items():
            if isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var")):
                noise = torch.rand(tensor.shape, generator=generator) - 0.5
                is_gain = tensor.ndim < 2 and not name.endswith(("bias", "mean"))
                tensor.copy_(1 + noise if is_gain else noise)

        def rescale(layer: Any, args: Any, output: Any) -> Any:
            if not isinstance(output, Tensor) or not (spread := output.std()) > 0:
                return output
            for weight in layer.parameters(False):
                weight /= spread
            return output / spread

        layers = [m for m in self._network.modules() if not list(m.children())]
        layers = [m for m in layers if any(weight.ndim > 1 for weight in m.parameters(False))]
        hooks = [layer.register_forward_hook(rescale) for layer in layers]
        self._run(self._network)
        for hook in hooks:
            hook.remove()


class _Unsound(Exception):
    pass


def _derangement(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return an order in which nothing keeps its place."""
    cycle = rng.permutation(count)
    return np.roll(cycle, 1)[cycle.argsort()]


def _failure(attempt: Callable[[], None]) -> str:
    try:
        attempt()
    except _Unsound as error:
        return str(error)
    except Exception as error:  # it is the model's own code, and may raise anything
        return f"the model fails without all of it: {first_line(error)}"
    return ""


def _compare(output: Any, expected: Any, reason: str) -> None:
    for own, other in zip(tensors_in(output), tensors_in(expected), strict=True):
        gap = (own.double() - other.double()).abs().max()
        if not gap <= _TOLERANCE * other.double().abs().max():
            raise _Unsound(reason)
