"""One example through every option of a network: builds its cells, checks shapes, counts MACs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.private.torch import outside_dispatch_modes, was_changed_in_place
from raynas.supernet.cell import Cell, flow
from raynas.supernet.choice import Choice
from raynas.supernet.inputs import Example, call
from raynas.supernet.macs import MacCounter, Uncountable
from raynas.supernet.overrides import evaluating, overridden
from raynas.trees import main_output, map_tensors, shapes_of, tensors_in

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
    network: nn.Module, example: Example, channels_last: bool = False, batch: int = 1
) -> None:
    """Run every option, and raise a `RaynasError` that names the first to fail."""
    inputs = blank_for(network, example, batch)
    if channels_last:
        inputs = map_tensors(_with_channels_last, inputs)
    with torch_threads(1):  # for so few examples, threads only wait
        meter(network, inputs, lambda: 0)


def count_macs(
    network: nn.Module, example: Example
) -> tuple[Counter[Scope], Counter[Scope], tuple[int, ...]]:
    """Return both of `MacCounter`'s readings within each scope, and one output's shape."""
    inputs = blank_for(network, example, 1)
    # Outside inference mode, composite operators decompose.
    with torch.inference_mode(False), torch_threads(1), MacCounter(inputs) as counter:
        spent, output = meter(network, inputs, counter.read)
    if not tensors_in(output):
        raise RaynasError(f"the network returns a {type(output).__name__}, with no tensor in it")
    macs, registered = (Counter({s: int(pair[i]) for s, pair in spent.items()}) for i in (0, 1))
    return macs, registered, tuple(main_output(output).shape[1:])


def meter(network: nn.Module, inputs: Any, read: Callable[[], Any]) -> tuple[dict[Scope, Any], Any]:
    """Return how far a reading, such as a clock's, moves directly in each scope, and the output.

    The network runs in evaluation mode, and each module then returns to its own mode.
    """
    with visiting(network, inputs, read) as visitor:
        output = visitor.run()
    return visitor.spent, output


@contextmanager
def visiting(
    network: nn.Module, inputs: Any, read: Callable[[], Any] = lambda: 0
) -> Iterator["Visitor"]:
    with ExitStack() as stack:
        visitor = Visitor(network, inputs, read, stack)
        visitor.intercept(network)
        yield visitor


@contextmanager
def running_modules(
    network: nn.Module,
    entered: Callable[[nn.Module, Any, Any], None] = lambda module, args, kwargs: None,
    left: Callable[[nn.Module, Any], None] = lambda module, output: None,
) -> Iterator[list[nn.Module]]:
    """Yield a list that holds the modules that are running, the outermost first."""
    running: list[nn.Module] = []

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        running.append(module)
        entered(module, args, kwargs)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        left(module, output)
        running.pop()

    with ExitStack() as stack:
        for module in network.modules():
            stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        yield running


def scope_names(network: nn.Module, scopes: Iterable[Scope]) -> dict[Scope, str]:
    """Return names such as `layer3=k5e6`, or `a=deep > a.options.1.0=k3` if nested."""
    places = {module: place for place, module in network.named_modules()}
    return {
        scope: " > ".join(f"{places[choice]}={choice.names[i]}" for choice, i in scope) or FIXED
        for scope in scopes
    }


def blank_for(network: nn.Module, example: Example, batch: int) -> Any:
    device = next(chain(network.parameters(), network.buffers(), [torch.empty(0)])).device
    return example.blank(batch, device)


def _with_channels_last(x: Tensor) -> Tensor:
    return x.to(memory_format=torch.channels_last) if x.ndim == 4 else x


class Visitor:
    """Runs every option of a network. `scope` says within which it is."""

    def __init__(
        self, network: nn.Module, inputs: Any, read: Callable[[], Any], stack: ExitStack
    ) -> None:
        self.network, self.inputs, self.read, self.stack = network, inputs, read, stack
        self.input_shapes = _shapes(inputs)
        self.spent: dict[Scope, Any] = {}
        self.claimed = 0
        self.modes: dict[nn.Module, bool] = {}  # whether each module was training
        self.edges: set[nn.Module] = set()
        self.scope: Scope = ()

    def run(self) -> Any:
        with torch.no_grad(), self.within(()):
            return call(self.network, self.inputs)

    def intercept(self, root: nn.Module) -> None:
        """Until the stack is closed, each choice and cell in `root` runs all of its options."""
        for module in set(root.modules()) - self.modes.keys():
            self.modes[module] = module.training
            if isinstance(module, Choice | Cell):
                visit: Any = self.visit_choice if isinstance(module, Choice) else self.visit_cell
                self.stack.enter_context(overridden({(module, "forward"): partial(visit, module)}))
        self.stack.enter_context(evaluating(root))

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
            message = f"{culprit} fails on an input of {self.input_shapes}: {error}"
            raise RaynasError(message) from error
        spent = self.unclaimed() - before
        self.spent[scope] = self.spent.get(scope, 0) + spent
        self.claimed += spent
        self.scope = outer

    def unclaimed(self) -> Any:
        return self.read() - self.claimed

    def visit_choice(self, choice: Choice, *args: Any, **kwargs: Any) -> Any:
        outputs, before = [], self.unclaimed()
        for index, option in enumerate(choice.options):
            own_args, own_kwargs = map_tensors(torch.clone, (args, kwargs))
            with self.within((*self.scope, (choice, index))):
                outputs.append(option(*own_args, **own_kwargs))
            if choice in self.edges and was_changed_in_place(own_args[0]):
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
        with outside_dispatch_modes():  # making weights is not work for an image
            cell.build(inputs)
        self.intercept(cell)
        self.edges.update(cell.edges)
        edges = zip(cell.graph.edges, cell.edges, strict=True)
        return flow(inputs, edges, cell.graph.outputs, cell.zero)

    def describe(self, choice: Choice, option: int) -> str:
        place = next((name for name, m in self.network.named_modules() if m is choice), "")
        return f"option {choice.names[option]!r} of choice {choice.key or place!r}"


def _shapes(tree: Any) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes_of(tree))
