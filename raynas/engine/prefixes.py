"""Running a path from the middle, where an earlier path has the same first layers.

A network is cut into stages, each of which begins at a layer with new choices. The state after
some stages is all that the rest needs of them.
"""

import math
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from raynas.engine.calibration import is_plain_sequence
from raynas.engine.wiring import Step, Wiring
from raynas.private.torch import BatchNorm
from raynas.supernet.cell import Cell
from raynas.supernet.choice import Choice
from raynas.supernet.inputs import call
from raynas.supernet.overrides import Overrides, overridden
from raynas.supernet.slicing import slicing_of
from raynas.supernet.supernet import Supernet
from raynas.trees import map_tensors

_LISTS = nn.Sequential | nn.ModuleList | nn.ModuleDict
_copied = partial(map_tensors, torch.clone)  # of cached tensors, since a layer may work in place


class Stages(Protocol):
    choices: list[list[int]]  # those that each stage is the first to depend on

    def run(
        self, inputs: Callable[[], Any], depth: int, state: Any, kept: Container[int]
    ) -> tuple[Any, dict[int, Any]]:
        """Go on from the state after `depth` stages. Return the output, and the `kept` states."""


class Chain:
    """The stages of an `nn.Sequential`, which are run one by one."""

    def __init__(self, supernet: Supernet) -> None:
        layers: list[nn.Module] = []
        for part in supernet.parts().values():
            is_split = supernet.normalize or is_plain_sequence(part)
            layers += _flatten(part) if is_split else [_Calling(part)]
        norms = [m for layer in layers for m in layer.modules() if isinstance(m, BatchNorm)]
        if len(set(norms)) < len(norms):  # a later layer would change a cached one's statistics
            self.stages = nn.ModuleList([nn.Sequential(*layers)])
            self.choices = [supernet.choices_in(supernet)]
            return
        groups, self.choices = _grouped(supernet, layers, [])
        self.stages = nn.ModuleList(nn.Sequential(*group) for group in groups)

    def run(
        self, inputs: Callable[[], Any], depth: int, state: Any, kept: Container[int]
    ) -> tuple[Any, dict[int, Any]]:
        x, states = _copied(state) if depth else inputs(), {}
        for done, stage in enumerate(self.stages):
            if done >= depth:
                x = stage(x)
                if done + 1 in kept:
                    states[done + 1] = _copied(x)
        return x, states


class Replay:
    """The stages of any network. Its own `forward` runs, and the early blocks answer from memory.

    A state holds those blocks' outputs. One that only other such blocks read is kept as a shape.
    """

    def __init__(self, supernet: Supernet, wiring: Wiring) -> None:
        self._supernet = supernet
        blocks = set(filter(wiring.runs_once, _blocks(supernet, supernet)))
        self._blocks = [module for module in wiring.outputs if module in blocks]
        places = {block: place for place, block in enumerate(self._blocks)}

        def place_of(step: Step) -> float:
            return next((places[m] for m in step.running if m in places), math.inf)

        last_read = {v: max(map(place_of, v.readers), default=-1) for v in wiring.values}
        self._last_reads = [
            [last_read[value] if value else math.inf for value in wiring.outputs[block][0]]
            for block in self._blocks
        ]
        # A block cannot be skipped if it hands something on by other means than its output.
        returned = {value for block in self._blocks for value in wiring.outputs[block][0]}
        leaks = [
            place_of(value.writer)
            for value in wiring.values
            if value not in returned and last_read[value] > place_of(value.writer)
        ]
        leaks += [
            -1 for m in wiring.outputs if isinstance(m, BatchNorm) and not wiring.runs_once(m)
        ]
        self._blocks = self._blocks[: max(int(min([*leaks, len(blocks)])), 0)]
        inner = {module for block in self._blocks for module in block.modules()}
        outer = [module for module in supernet.modules() if module not in inner]
        groups, self.choices = _grouped(supernet, self._blocks, supernet.choices_of(outer))
        self._ends = [0, *(sum(map(len, groups[: n + 1])) for n in range(len(groups)))]

    def run(
        self, inputs: Callable[[], Any], depth: int, state: Any, kept: Container[int]
    ) -> tuple[Any, dict[int, Any]]:
        outputs = list(state or [])
        ends = {n: end for n, end in enumerate(self._ends) if n > depth and n in kept}
        overrides: Overrides = {
            (block, "forward"): partial(_recalled, output)
            for block, output in zip(self._blocks, outputs, strict=False)
        }

        def noting(place: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output, first = forward(*args, **kwargs), min(x for x in ends.values() if x > place)
            outputs.append(self._needed(output, place, first, torch.clone))
            return output

        for place in range(len(outputs), max(ends.values(), default=0)):
            block = self._blocks[place]
            overrides[block, "forward"] = partial(noting, place, block.forward)
        with overridden(overrides):
            output = self._supernet(inputs())
        return output, {
            n: [self._needed(x, place, end, lambda x: x) for place, x in enumerate(outputs[:end])]
            for n, end in ends.items()
        }

    def _needed(self, output: Any, place: int, end: int, keep: Callable[[Tensor], Tensor]) -> Any:
        """Return a block's output, with only the tensors that are read from the place `end` on."""
        reads = iter(self._last_reads[place])
        return map_tensors(lambda x: keep(x) if next(reads, end) >= end else _shape_of(x), output)


def _shape_of(x: Tensor) -> Tensor:
    """Return a tensor that takes no memory. It is NaN, so that a use of it would not go unseen."""
    return x.new_full((), math.nan if x.is_floating_point() else 0).expand(x.shape)


def _recalled(output: Any, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(lambda x: x.clone() if any(x.stride()) else x, output)


def _blocks(supernet: Supernet, module: nn.Module) -> Iterator[nn.Module]:
    """Yield the parts that remain when every list of layers with choices is opened."""
    for child in module.children():
        slicing = slicing_of(child)
        is_unit = isinstance(child, Choice | Cell) or (slicing and slicing.switch)
        has_list = any(isinstance(part, _LISTS) for part in child.modules())
        if not is_unit and has_list and supernet.choices_in(child):
            yield from _blocks(supernet, child)
        else:
            yield child


def _grouped(
    supernet: Supernet, layers: list[nn.Module], first: list[int]
) -> tuple[list[list[nn.Module]], list[list[int]]]:
    """Return the layers cut before each one with new choices, and each stage's new choices."""
    stages: list[list[nn.Module]] = [[]]
    choices, met = [first], set(first)
    for layer in layers:
        if new := [choice for choice in supernet.choices_in(layer) if choice not in met]:
            stages.append([])
            choices.append(new)
            met.update(new)
        stages[-1].append(layer)
    return stages, choices


class _Calling(nn.Module):
    """Lets a network with several arguments stand in an `nn.Sequential`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Any) -> Any:
        return call(self.network, inputs)


def _flatten(module: nn.Module) -> list[nn.Module]:
    if not is_plain_sequence(module):
        return [module]
    return [layer for child in module for layer in _flatten(child)]
