"""A space's continuous relaxation: every edge runs all of its options, and sums them by weight."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynas.darts.mixing import Mixing
from raynas.engine.calibration import is_plain_sequence
from raynas.errors import RaynasError
from raynas.networks.blocks import without_affine
from raynas.private.torch import children_by_name
from raynas.space.space import Space
from raynas.supernet.cell import Cell, Zero
from raynas.supernet.choice import Choice
from raynas.supernet.derived_weights import derive_weights_on_access
from raynas.supernet.inputs import call
from raynas.supernet.probe import torch_threads
from raynas.supernet.supernet import Supernet
from raynas.trees import tensors_in

# An option made of these alone gives the same on every edge that leaves a node.
_WEIGHTLESS = (nn.Identity, nn.ReLU, nn.AvgPool2d, nn.MaxPool2d, nn.BatchNorm2d, nn.Sequential)


class MixedCell(nn.Module):
    """With `partial` above 1, as in PC-DARTS, only the first 1 / `partial` of the channels go
    through the options. The others pass by, and each node's channels are shuffled.

    Attributes:
        weights: For each edge, its own weight and then those of its options.
    """

    def __init__(self, cell: Cell, places: Sequence[int], partial: int) -> None:
        super().__init__()
        if cell.edges and partial > 1:
            raise RaynasError(
                "partial channels need cells that have not run yet; give the space as a function"
            )
        self.graph, self.places, self.partial = cell.graph, places, partial
        self.stride = cell.zero.stride
        self.edges = nn.ModuleList()
        self.weights: list[Sequence[Tensor]] = []
        self._unbuilt = [cell]

    def forward(self, *inputs: Tensor) -> Tensor:
        self._build(inputs)
        graph, nodes = self.graph, list(inputs)
        mixed: dict[int, Tensor] = {}
        passed: dict[int, Tensor] = {}
        for source in range(len(graph.labels)):
            if source >= graph.inputs:
                nodes.append(self._join(mixed.get(source), passed.get(source), inputs[0]))
            leaving = [(edge, t) for edge, (s, t) in enumerate(graph.edges) if s == source]
            x, rest = self._split(nodes[source], source) if leaving else (None, None)
            shared: dict[object, Tensor] = {}
            for edge, target in leaving:
                own, *weights = self.weights[edge]
                if rest is not None:
                    _add(passed, target, rest, own)
                for index, option in enumerate(self.edges[edge].children()):
                    if type(option) is not Zero:
                        _add(mixed, target, *_run(option, index, x, weights[index], shared))
        outputs = [nodes[node] for node in graph.outputs]
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _build(self, inputs: Sequence[Tensor]) -> None:
        for cell in self._unbuilt:
            if (width := inputs[0].shape[1]) % self.partial:
                raise RaynasError(
                    f"darts.partial={self.partial} does not divide a cell's {width} channels; "
                    "change it, or the width"
                )
            cell.train(self.training).build([x[:, : width // self.partial] for x in inputs])
            self.edges.extend(without_affine(edge.get_submodule("options")) for edge in cell.edges)
        self._unbuilt = []

    def _split(self, x: Tensor, node: int) -> tuple[Tensor, Tensor | None]:
        if self.partial == 1:
            return x, None
        width = x.shape[1] // self.partial
        # Along the last axis, so that the gradient stays channels-last.
        part, rest = x.movedim(1, -1).split([width, x.shape[1] - width], -1)
        rest = rest.movedim(-1, 1)
        if node < self.graph.inputs and self.stride > 1:
            rest = functional.max_pool2d(rest, self.stride, ceil_mode=True)
        return part.movedim(-1, 1), rest

    def _join(self, mixed: Tensor | None, passed: Tensor | None, like: Tensor) -> Tensor:
        if mixed is None:
            mixed = Zero(self.stride)(like[:, : like.shape[1] // self.partial])
        if passed is None:
            return mixed
        groups = [mixed.movedim(1, -1), *passed.movedim(1, -1).chunk(self.partial - 1, -1)]
        return torch.stack(groups, -1).flatten(-2).movedim(-1, 1)


def _run(
    option: nn.Module, index: int, x: Tensor | None, weight: Tensor, shared: dict[object, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Return the option's output, and the weight if that is still to be applied.

    What the options on a node's edges have in common is kept in `shared`. A last batch norm takes
    the weight as its scale, which saves a pass and a stored map.
    """
    assert x is not None
    if all(type(part) in _WEIGHTLESS for part in option.modules()):
        if index not in shared:
            shared[index] = option(x)
        return shared[index], weight
    layers = list(option) if is_plain_sequence(option) else [option]
    if type(layers[0]) is nn.ReLU:
        if nn.ReLU not in shared:
            shared[nn.ReLU] = x.relu()
        x, layers = shared[nn.ReLU], layers[1:]
    for layer in layers[:-1]:
        x = layer(x)
    if type(norm := layers[-1]) is not nn.BatchNorm2d:
        return norm(x), weight
    scale = weight.expand(norm.num_features).contiguous()
    statistics = norm.running_mean, norm.running_var
    training = norm.training or norm.running_mean is None
    return functional.batch_norm(x, *statistics, scale, None, training, eps=norm.eps), None


def _add(totals: dict[int, Tensor], node: int, x: Tensor, weight: Tensor | None) -> None:
    if node not in totals:
        totals[node] = x if weight is None else x * weight
    elif weight is None:
        totals[node].add_(x)
    else:
        totals[node].addcmul_(x, weight)


class Relaxation(nn.Module):
    """The network that a differentiable search trains.

    Args:
        supernet: The space as every other method sees it.
        network: A second copy of its network, which has not run yet. It is changed in place.
    """

    def __init__(
        self, supernet: Supernet, network: nn.Module, mixing: Mixing, partial: int = 1
    ) -> None:
        super().__init__()
        _check(supernet.space, network)
        self.normalize, self.network, self.mixing = supernet.normalize, network, mixing
        self.rescale = supernet.rescale
        choices = {name: choice for choice, name in mixing.graph.nodes("name")}
        self._cells: list[MixedCell] = []
        for place, cell in list(network.named_modules()):
            if isinstance(cell, Cell):
                names = (f"{cell.key or place}.{cell.graph.edge_name(e)}" for e in cell.graph.edges)
                places = [mixing.places[choices[name]] for name in names]
                self._cells.append(MixedCell(cell, places, partial))
                for parent, name in list(_holders(network, cell)):
                    parent.add_module(name, self._cells[-1])
        with torch.no_grad(), torch_threads(1):
            self.weights = mixing()
            try:
                self.eval()(supernet.example.blank(2))
            except RaynasError:
                raise
            except Exception as error:
                raise RaynasError(
                    f"the space fails with darts.partial={partial}: {error}"
                ) from error
        derive_weights_on_access(network)
        self.train()

    def forward(self, inputs: Any, /) -> Any:
        """Return the output with `self.weights`, which the trainer takes from `self.mixing`."""
        weights = self.weights.to(tensors_in(inputs)[0].device)
        scalars, width = weights.flatten().unbind(), weights.shape[1]
        for cell in self._cells:
            cell.weights = [scalars[place * width :][:width] for place in cell.places]
        for part in (self.normalize, self.network, self.rescale):
            inputs = inputs if part is None else call(part, inputs)
        return inputs


def _check(space: Space, network: nn.Module) -> None:
    in_cells = {c for cell in space.cells for c in (*cell.choices, *cell.input_choices)}
    outside = [c.name for index, c in enumerate(space.choices) if index not in in_cells]
    edges = {edge for m in network.modules() if isinstance(m, Cell) for edge in m.edges}
    if outside or any(isinstance(m, Choice) and m not in edges for m in network.modules()):
        raise RaynasError(
            f"a differentiable search needs a space made of Cells, but {(outside or ['one'])[0]!r} "
            "is a plain Choice; use --space darts or nasbench201, or --method pdnas"
        )


def _holders(network: nn.Module, module: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for parent in network.modules():
        yield from ((parent, name) for name, child in children_by_name(parent) if child is module)
