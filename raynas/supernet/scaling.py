"""How each operator's MACs scale with a network's `Dim`s, so that every path's are exact.

A sliced layer's scale with its weight. Anything else, such as attention, is measured with each
`Dim` at its least. Either way, the result is checked against counts at other sizes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from raynas.errors import RaynasError
from raynas.seeds import stream
from raynas.supernet.dim import Dim, Extent, Switch
from raynas.supernet.inputs import Example
from raynas.supernet.macs import MacCounter
from raynas.supernet.probe import Scope, running_modules, torch_threads, visiting
from raynas.supernet.slicing import dims_in, slicing_of, taking
from raynas.trees import shapes_of, tensors_in

Factor = tuple[Dim, tuple[int, ...]]  # a number for each of the Dim's values
Term = tuple[tuple[Factor, ...], float]  # an amount, times all of the factors


class _Counted(NamedTuple):
    scope: Scope
    running: tuple[nn.Module, ...]  # outermost first
    macs: int
    outputs: int


@dataclass
class Operator:
    """One convolution or product, with its `macs` and `outputs` when everything is at its largest.

    Attributes:
        cut: The sliced axes of its layer's weight.
        factors: What else it is proportional to.
    """

    scope: Scope
    layer: nn.Module
    macs: int
    outputs: int
    cut: dict[int, Extent]
    factors: list[Factor] = field(default_factory=list)

    def share(self) -> float:
        """Return the share of its MACs that the Dims' present values leave."""
        shares = [extent.size / len(extent) for extent in self.cut.values()]
        return math.prod(shares + [x[d.values.index(d.value)] / x[-1] for d, x in self.factors])


def terms(amount: float, extents: list[Extent], factors: list[Factor]) -> Iterator[Term]:
    """Yield the terms of a cost that is `amount` at most, and proportional to these sizes."""
    amount /= math.prod([*map(len, extents), *(values[-1] for _, values in factors)])
    for parts in product(*(extent.sizes().items() for extent in extents)):
        fixed = math.prod(values[0] for dim, values in parts if dim is None)
        yield (*factors, *((dim, values) for dim, values in parts if dim)), amount * fixed


def operators(network: nn.Module, example: Example, resize: nn.Module | None) -> list[Operator]:
    """Return the operators of all options. `resize` runs first, if the resolution is searched."""
    dims = dims_in(network)
    widths = [dim for dim in dims if not isinstance(dim, Switch) and len(dim.values) > 1]

    shapes: set[tuple[tuple[int, ...], ...]] = set()

    def count(values: dict[Dim, int]) -> list[_Counted]:
        with taking({dim: dim.values[-1] for dim in dims} | values):
            inputs = example.blank(1)
            try:
                counts, output = _count(network, resize(inputs) if resize else inputs)
            except RaynasError as error:
                raise RaynasError(f"with some Dims below their largest values, {error}") from error
        if set(values) <= set(widths):
            shapes.add(tuple(shapes_of(output)))
        if len(shapes) > 1:
            raise RaynasError("the output's shape changes with a Dim; end with a fixed width")
        return counts

    found = list(map(_operator, count({})))

    def measured(values: dict[Dim, int]) -> list[int]:
        if len(macs := [counted.macs for counted in count(values)]) != len(found):
            raise RaynasError("the network runs other layers as a Dim changes; use a Choice there")
        return macs

    def ratios(values: dict[Dim, int]) -> list[float]:
        """Return each operator's MACs over what is predicted."""
        counts = zip(found, measured(values), strict=True)
        with taking({dim: dim.values[-1] for dim in dims} | values):
            return [macs / (operator.macs * operator.share()) for operator, macs in counts]

    if _mispredicted(found, widths, ratios):
        for dim in widths:
            step = math.log(dim.values[0] / dim.values[-1])
            for operator, ratio in zip(found, ratios({dim: dim.values[0]}), strict=True):
                operator.factors += [(dim, dim.values)] * round(math.log(ratio) / step)
        if layer := _mispredicted(found, widths, ratios):
            place = next(name for name, module in network.named_modules() if module is layer)
            raise RaynasError(
                f"the MACs of {place or 'the network'} are not proportional to its Dims, so they "
                "cannot be tabled; use a Choice there"
            )
    for dim in dims_in(resize) if resize else []:
        least = {width: width.values[0] for width in widths}
        by_size = [measured(least | {dim: value}) for value in dim.values]
        for operator, *macs in zip(found, *by_size, strict=True):
            if len(set(macs)) > 1:
                operator.factors.append((dim, tuple(x // math.gcd(*macs) for x in macs)))
    return found


def _mispredicted(
    found: list[Operator], widths: list[Dim], ratios: Callable[[dict[Dim, int]], list[float]]
) -> nn.Module | None:
    rng = stream(0, "scaling")
    for _ in range(2):
        values = {dim: int(rng.choice(dim.values[:-1])) for dim in widths}
        for operator, ratio in zip(found, ratios(values), strict=True):
            if abs(ratio - 1) > 1e-9:
                return operator.layer
    return None


def _operator(counted: _Counted) -> Operator:
    layer = counted.running[-1]
    slicings = list(filter(None, map(slicing_of, counted.running)))
    switches: list[Factor] = [(x.switch, x.switch.values) for x in slicings if x.switch]
    own = slicing_of(layer)
    cut = own.tensors.get("weight", {}) if own and not list(layer.children()) else {}
    return Operator(counted.scope, layer, counted.macs, counted.outputs, cut, switches)


def _count(network: nn.Module, inputs: Any) -> tuple[list[_Counted], Any]:
    counts: list[_Counted] = []

    class Counter(MacCounter):
        def counted(self, macs: int, output: Any) -> None:
            outputs = tensors_in(output)[0].numel()
            counts.append(_Counted(visitor.scope, tuple(running), macs, outputs))

    with (
        torch.inference_mode(False),
        torch_threads(1),
        running_modules(network) as running,
        visiting(network, inputs) as visitor,
        Counter(inputs),
    ):
        return counts, visitor.run()
