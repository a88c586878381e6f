"""One image through every option of a network: builds its cells, checks shapes, counts MACs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from raynas.errors import RaynasError
from raynas.supernet.cell import Cell, flow
from raynas.supernet.choice import Choice

Scope = tuple[tuple[Choice, int], ...]  # the options that enclose a computation, outermost first


FIXED = "fixed"


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def probe(
    network: nn.Module,
    shape: tuple[int, ...],
    layout: torch.memory_format = torch.contiguous_format,
) -> tuple[Counter[Scope], tuple[int, ...]]:
    """The MACs spent directly within each scope, and the shape of the output for one image."""
    device = next(chain(network.parameters(), network.buffers(), [torch.empty(0)])).device
    images = torch.zeros(1, *shape, device=device).to(memory_format=layout)
    # Outside inference mode, composite operators decompose. For one image, threads only wait.
    with torch.inference_mode(False), torch_threads(1), _Flops() as counter:
        macs, output = meter(network, images, lambda: counter.total // 2)
    if not isinstance(output, Tensor):
        raise RaynasError(f"the network returns a {type(output).__name__}, not a tensor of logits")
    return macs, tuple(output.shape[1:])


def meter(
    network: nn.Module, images: Tensor, read: Callable[[], int]
) -> tuple[Counter[Scope], Any]:
    """How far a reading, such as a clock's, moves directly within each scope; and the output."""
    visitor = _Visitor(network, images.shape[1:], read)
    training = network.training
    try:
        visitor.intercept(network.eval())
        with torch.no_grad(), visitor.within(()):
            output = network(images)
    finally:
        for module in visitor.intercepted:
            del module.forward
        network.train(training)
    return visitor.spent, output


def scope_names(network: nn.Module, scopes: Iterable[Scope]) -> dict[Scope, str]:
    """Such as `layer3=k5e6`, or `outer=deep > outer.options.1.0=k3` for a nested choice."""
    places = {module: place for place, module in network.named_modules()}
    return {
        scope: " > ".join(f"{places[choice]}={choice.names[i]}" for choice, i in scope) or FIXED
        for scope in scopes
    }


class _Flops(TorchDispatchMode):
    """torch's formulas without its counter, which tracks every module and imports the compiler."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=output)
        return output


class _Visitor:
    def __init__(self, network: nn.Module, shape: tuple[int, ...], read: Callable[[], int]) -> None:
        self.network, self.shape, self.read = network, shape, read
        self.spent: Counter[Scope] = Counter()
        self.claimed = 0
        self.intercepted: set[nn.Module] = set()
        self.edges: set[nn.Module] = set()
        self.scope: Scope = ()

    def intercept(self, root: nn.Module) -> None:
        for module in set(root.modules()) - self.intercepted:
            if isinstance(module, Choice | Cell):
                visit = self.visit_choice if isinstance(module, Choice) else self.visit_cell
                module.forward = partial(visit, module)  # type: ignore[method-assign, arg-type]
                self.intercepted.add(module)

    @contextmanager
    def within(self, scope: Scope) -> Iterator[None]:
        """Charge `scope` with what the block spends and no inner scope has claimed."""
        outer, self.scope = self.scope, scope
        before = self.unclaimed()
        try:
            yield
        except RaynasError:
            raise
        except Exception as error:
            culprit = self.describe(*scope[-1]) if scope else "the network"
            size = "x".join(map(str, self.shape))
            raise RaynasError(f"{culprit} fails on a {size} image: {error}") from error
        spent = self.unclaimed() - before
        self.spent[scope] += spent
        self.claimed += spent
        self.scope = outer

    def unclaimed(self) -> int:
        return self.read() - self.claimed

    def visit_choice(self, choice: Choice, *args: Any, **kwargs: Any) -> Any:
        outputs, before = [], self.unclaimed()
        for index, option in enumerate(choice.options):
            own_args, own_kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
            with self.within((*self.scope, (choice, index))):
                outputs.append(option(*own_args, **own_kwargs))
            if choice in self.edges and own_args[0]._version:
                raise RaynasError(
                    f"{self.describe(choice, index)} changes its input, which other edges read "
                    "too; pass inplace=False to its first layer"
                )
            if _shapes(outputs[-1]) != _shapes(outputs[0]):
                raise RaynasError(
                    f"{self.describe(choice, index)} gives shape {_shapes(outputs[-1])}, but "
                    f"{choice.names[0]!r} gives {_shapes(outputs[0])}; all options of a choice "
                    "must give one shape"
                )
        self.claimed += self.unclaimed() - before  # the copies and checks here are no scope's
        return outputs[0]

    def visit_cell(self, cell: Cell, *inputs: Tensor) -> Tensor:
        cell.build(inputs)
        self.intercept(cell)
        self.edges.update(cell.edges)
        edges = zip(cell.graph.edges, cell.edges, strict=True)
        return flow(inputs, edges, cell.graph.outputs, cell.zero)

    def describe(self, choice: Choice, option: int) -> str:
        place = next((name for name, m in self.network.named_modules() if m is choice), "")
        return f"option {choice.names[option]!r} of choice {choice.key or place!r}"


def _shapes(output: Any) -> str:
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    return ", ".join("x".join(map(str, tensor.shape[1:])) for tensor in tensors)
