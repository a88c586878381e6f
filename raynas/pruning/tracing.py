"""One forward pass of a model, which finds its coupled channels and its residual blocks."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from raynas.private.torch import DispatchMode, named_arguments, operator_name, tree_leaves
from raynas.pruning.channels import Channels
from raynas.pruning.rules import follow, mixes_channels
from raynas.supernet.inputs import call
from raynas.supernet.probe import running_modules
from raynas.trees import tensors_in


@dataclass
class Block:
    """A call that adds something to its input, so that the input can stand in for its output."""

    outputs: int  # the length of the tuple that it returns, or 0 for a tensor
    stand_in: bool  # whether it takes one tensor, and returns one


@dataclass
class Trace:
    """What a pass found. `sizes` has the attributes that the code used as the length of an axis."""

    channels: Channels
    sizes: dict[tuple[nn.Module, str], np.ndarray] = field(default_factory=dict)
    blocks: dict[nn.Module, Block] = field(default_factory=dict)


def trace(network: nn.Module, inputs: Any) -> Trace:
    found, residuals = Trace(Channels(network)), _Residuals()
    places = {module: place for place, module in network.named_modules()}
    sizes = _Sizes(found)

    class Operators(DispatchMode):
        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            output = op(*args, **(kwargs or {}))
            name = operator_name(op).removeprefix("aten::")
            given = named_arguments(op, args, kwargs or {})
            found.channels.place = places[running[-1]]
            follow(found.channels, name, given, output, sizes.open_axes)
            residuals.operator(name, tensors_in(given), tensors_in(output))
            return output

    with (
        torch.no_grad(),
        _marked_attributes(network),
        running_modules(network, residuals.entered, residuals.left) as running,
        sizes,
        Operators(),
    ):
        output = call(network, inputs)
    found.channels.place = ""
    found.channels.pin_all(output, "returns them")
    found.blocks = {m: block for m, block in residuals.blocks.items() if residuals.calls[m] == 1}
    return found


class _Marked(int):
    """An attribute's value, which can be recognised when the code hands it to torch."""

    source: tuple[nn.Module, str]


@contextmanager
def _marked_attributes(network: nn.Module) -> Iterator[None]:
    marked = []
    for module in network.modules():
        if not type(module).__module__.startswith("torch.nn."):
            for name, value in vars(module).items():
                if type(value) is int and value > 1:
                    marked.append(_Marked(value))
                    marked[-1].source = module, name
    for value in marked:
        vars(value.source[0])[value.source[1]] = value
    try:
        yield
    finally:
        for value in marked:
            vars(value.source[0])[value.source[1]] = int(value)


class _Sizes(TorchFunctionMode):
    """Sees the numbers that the model's code passes, which operators only get as plain values."""

    def __init__(self, found: Trace) -> None:
        super().__init__()
        self._found = found
        self.open_axes: list[bool] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = tree_leaves([list(x) if isinstance(x, torch.Size) else x for x in args])
        numbers = [x for x in [*leaves, *(kwargs or {}).values()] if isinstance(x, int)]
        self.open_axes = [isinstance(x, _Marked) or x == -1 for x in numbers]
        output = func(*args, **(kwargs or {}))
        for tensor in tensors_in(output)[:1]:
            labels = self._found.channels[tensor]
            is_shape = len(numbers) == len(labels) and all(
                x in (-1, size) for x, size in zip(numbers, tensor.shape, strict=True)
            )
            for axis, number in enumerate(numbers):
                for label in [labels[axis]] if is_shape else labels:
                    if isinstance(number, _Marked) and label is not None and len(label) == number:
                        known = self._found.sizes.setdefault(number.source, label)
                        self._found.channels.couple(known, label)
        return output


class _Residuals:
    """Notes for each tensor the running modules from whose input it comes without any mixing."""

    def __init__(self) -> None:
        self.calls: Counter[nn.Module] = Counter()
        self.blocks: dict[nn.Module, Block] = {}
        self._from: dict[Tensor, set[nn.Module]] = defaultdict(set)
        self._inputs: dict[nn.Module, tuple[torch.Size, bool]] = {}
        self._adding: set[nn.Module] = set()

    def entered(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.calls[module] += 1
        for x in tensors_in((args, kwargs))[:1]:
            self._from[x].add(module)
            self._inputs[module] = x.shape, len(args) == 1 and args[0] is x and not kwargs

    def operator(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        sources = [self._from[x] for x in inputs]
        if name in ("add", "add_") and len(inputs) == 2 and inputs[0].shape == inputs[1].shape:
            self._adding |= sources[0] ^ sources[1]
        for output in outputs:
            reached = set().union(*sources) & self._inputs.keys()
            self._from[output] = set() if mixes_channels(name) else reached

    def left(self, module: nn.Module, output: Any) -> None:
        shape, takes_one = self._inputs.pop(module, (None, False))
        first, *rest = output if type(output) is tuple and output else [output]
        is_like_input = isinstance(first, Tensor) and first.shape == shape and not tensors_in(rest)
        if is_like_input and module in self._adding and module in self._from[first]:
            count = len(output) if isinstance(output, tuple) else 0
            self.blocks[module] = Block(count, takes_one and not count)
