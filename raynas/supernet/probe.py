"""One image through every option of a network: builds its cells, checks shapes, counts MACs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from raynas.errors import RaynasError
from raynas.supernet.cell import Cell, flow
from raynas.supernet.choice import Choice
from raynas.supernet.macs import MacCounter, Uncountable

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
    batch: int = 1,
) -> None:
    """Run every option, and raise a `RaynasError` that names the first to fail."""
    with torch_threads(1):  # for so few images, threads only wait
        meter(network, _blank(network, batch, shape).to(memory_format=layout), lambda: 0)


def count_macs(
    network: nn.Module, shape: tuple[int, ...]
) -> tuple[Counter[Scope], Counter[Scope], tuple[int, ...]]:
    """Both of `MacCounter`'s readings within each scope, and the output's shape for one image."""
    images = _blank(network, 1, shape)
    # Outside inference mode, composite operators decompose.
    with torch.inference_mode(False), torch_threads(1), MacCounter(images) as counter:
        spent, output = meter(network, images, counter.read)
    if not isinstance(output, Tensor):
        raise RaynasError(f"the network returns a {type(output).__name__}, not a tensor of logits")
    macs, registered = (Counter({s: int(pair[i]) for s, pair in spent.items()}) for i in (0, 1))
    return macs, registered, tuple(output.shape[1:])


def meter(
    network: nn.Module, images: Tensor, read: Callable[[], Any]
) -> tuple[dict[Scope, Any], Any]:
    """How far a reading, such as a clock's, moves directly within each scope; and the output.

    The network runs in evaluation mode, and each module then returns to its own mode.
    """
    visitor = _Visitor(network, images.shape[1:], read)
    try:
        visitor.intercept(network)
        with torch.no_grad(), visitor.within(()):
            output = network(images)
    finally:
        for module, training in visitor.modes.items():
            module.training = training
            if isinstance(module, Choice | Cell):
                del module.forward
    return visitor.spent, output


def scope_names(network: nn.Module, scopes: Iterable[Scope]) -> dict[Scope, str]:
    """Such as `layer3=k5e6`, or `outer=deep > outer.options.1.0=k3` for a nested choice."""
    places = {module: place for place, module in network.named_modules()}
    return {
        scope: " > ".join(f"{places[choice]}={choice.names[i]}" for choice, i in scope) or FIXED
        for scope in scopes
    }


def _blank(network: nn.Module, batch: int, shape: tuple[int, ...]) -> Tensor:
    device = next(chain(network.parameters(), network.buffers(), [torch.empty(0)])).device
    return torch.zeros(batch, *shape, device=device)


class _Visitor:
    def __init__(self, network: nn.Module, shape: tuple[int, ...], read: Callable[[], Any]) -> None:
        self.network, self.shape, self.read = network, shape, read
        self.spent: dict[Scope, Any] = {}
        self.claimed = 0
        self.modes: dict[nn.Module, bool] = {}  # whether each module was training
        self.edges: set[nn.Module] = set()
        self.scope: Scope = ()

    def intercept(self, root: nn.Module) -> None:
        for module in set(root.modules()) - self.modes.keys():
            self.modes[module] = module.training
            if isinstance(module, Choice | Cell):
                visit = self.visit_choice if isinstance(module, Choice) else self.visit_cell
                module.forward = partial(visit, module)  # type: ignore[method-assign, arg-type]
        root.eval()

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
            if isinstance(error, Uncountable):
                raise RaynasError(f"{culprit} {error}") from None
            size = "x".join(map(str, self.shape))
            raise RaynasError(f"{culprit} fails on a {size} image: {error}") from error
        spent = self.unclaimed() - before
        self.spent[scope] = self.spent.get(scope, 0) + spent
        self.claimed += spent
        self.scope = outer

    def unclaimed(self) -> Any:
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
        cell.training = self.modes[cell]  # the mode that new edges return to
        with _disable_current_modes():  # making weights is not work for an image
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
