"""Which module reads which tensor, for networks whose `forward` is not an `nn.Sequential`'s."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raynas.engine.frozen import ACTIVATIONS, can_fold
from raynas.private.torch import DispatchMode, has_forward_hooks, operator_name
from raynas.supernet.inputs import Example
from raynas.supernet.probe import blank_for, running_modules, torch_threads, visiting
from raynas.trees import tensors_in


class Step(NamedTuple):
    """One operator."""

    number: int
    name: str
    running: tuple[nn.Module, ...]  # outermost first


@dataclass(eq=False)
class Value:
    """A tensor from one write to the next."""

    writer: Step
    readers: list[Step] = field(default_factory=list)


class Fold(NamedTuple):
    """A convolution whose output only a batch norm reads, and likewise any activation after it."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d
    activation: nn.Module | None


class Wiring:
    """One pass through every option of a network, in evaluation mode.

    Attributes:
        outputs: Those of each call of each module, in the order in which the calls ended.
    """

    def __init__(self, network: nn.Module, example: Example) -> None:
        self.outputs: dict[nn.Module, list[list[Value | None]]] = defaultdict(list)
        self.values: list[Value] = []
        self._results: dict[int, Value] = {}  # each step's first
        current: dict[Tensor, Value] = {}

        def note(name: str, inputs: Any, outputs: Any) -> None:
            step = Step(len(self._results), name, tuple(running))
            for value in filter(None, map(current.get, tensors_in(inputs))):
                value.readers.append(step)
            written = {tensor: Value(step) for tensor in tensors_in(outputs)}
            self._results[step.number] = next(iter(written.values()), Value(step))
            self.values += written.values()
            current.update(written)

        class Operators(DispatchMode):
            def __torch_dispatch__(
                self, op: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                output = op(*args, **(kwargs or {}))
                note(operator_name(op), (args, kwargs), output)
                return output

        def left(module: nn.Module, output: Any) -> None:
            self.outputs[module].append(list(map(current.get, tensors_in(output))))

        with (
            torch.inference_mode(False),
            torch_threads(1),
            running_modules(network, left=left) as running,
            visiting(network, blank_for(network, example, 2)) as visitor,
            Operators(),
        ):
            note("return", visitor.run(), None)

    def runs_once(self, module: nn.Module) -> bool:
        return len(self.outputs.get(module, ())) == 1

    def folds(self) -> list[Fold]:
        folds = []
        for conv in filter(can_fold, filter(self.runs_once, list(self.outputs))):
            [[output]] = self.outputs[conv]
            step = _only_reader(output)
            if not step or "batch_norm" not in step.name:
                continue
            norm = step.running[-1]
            if isinstance(norm, nn.BatchNorm2d) and self.runs_once(norm):
                after = _only_reader(self._results[step.number])
                folds.append(Fold(conv, norm, after and _activation(step, after)))
        return folds


def _activation(norm: Step, after: Step) -> nn.Module | None:
    """Return the activation that runs at once after a norm, within it or beside it."""
    is_near = after.running[:-1] in (norm.running, norm.running[:-1])
    is_next = is_near and after.number == norm.number + 1
    return after.running[-1] if is_next and type(after.running[-1]) in ACTIVATIONS else None


def _only_reader(value: Value | None) -> Step | None:
    """Return the one step that reads a value, unless a hook may look at it too."""
    if value and len(value.readers) == 1:
        [step] = value.readers
        if step.running and not has_forward_hooks(step.running[-1]):
            return step
    return None
