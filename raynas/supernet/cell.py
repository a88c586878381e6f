"""`Cell`: a choice on every edge of a graph."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import networkx as nx
import torch
from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.space.cell_graph import CellGraph, Edge
from raynas.supernet.choice import Choice

Factory = Callable[[int, int], nn.Module]


class Zero(nn.Module):
    """The option that removes an edge. A `Cell` skips it, and whatever only fed it."""

    def __init__(self, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x[:, :, :: self.stride, :: self.stride])


class Cell(nn.Module):
    """A directed acyclic graph whose nodes sum their incoming edges, each edge a `Choice`.

    Args:
        graph: Its nodes without incoming edges receive the cell's inputs, in sorted order.
        options: For each name, a factory `(channels, stride) -> Module` that keeps the number of
            channels. The edges are built when the cell first runs, with its input's channels.
        key: Cells with one key take the same options, each with its own weights.
        keep: A node with more incoming edges than this keeps only so many; which is a choice.
        stride: The stride of the edges that leave the inputs.
        outputs: The nodes whose channels are concatenated; by default, those that feed no edge.
    """

    def __init__(
        self,
        graph: nx.DiGraph,
        options: Mapping[str, Factory],
        key: str | None = None,
        keep: int | None = None,
        stride: int = 1,
        outputs: Sequence[Hashable] | None = None,
    ) -> None:
        super().__init__()
        for name, factory in options.items():
            if isinstance(factory, nn.Module) or not callable(factory):
                raise RaynasError(
                    f"option {name!r} of a Cell must be a factory, so that each edge gets its own "
                    "weights: lambda channels, stride: ..."
                )
        self.graph = CellGraph.of(graph, keep, outputs)
        self.factories = dict(options)
        self.key = key
        self.zero = Zero(stride)
        self.edges = nn.ModuleList()
        self.running = list(range(len(self.graph.edges)))

    def build(self, inputs: Sequence[Tensor]) -> None:
        if len(inputs) != self.graph.inputs:
            raise RaynasError(
                f"a Cell was called with {len(inputs)} inputs, but its graph has "
                f"{self.graph.inputs} nodes without incoming edges"
            )
        for source, _ in self.graph.edges[len(self.edges) :]:
            stride = self.zero.stride if source < self.graph.inputs else 1
            made = {name: make(inputs[0].shape[1], stride) for name, make in self.factories.items()}
            edge = Choice(made).to(inputs[0].device)
            self.edges.append(edge if self.training else edge.eval())
        self.factories.clear()  # closures, which would have to travel with every copy

    def forward(self, *inputs: Tensor) -> Tensor:
        self.build(inputs)
        edges = ((self.graph.edges[i], self.edges[i]) for i in self.running)
        return flow(inputs, edges, self.graph.outputs, self.zero)


class FixedCell(nn.Module):
    """A cell of a stand-alone network: one module on each edge, all of which run."""

    def __init__(
        self, edges: Sequence[tuple[Edge, nn.Module]], outputs: Sequence[int], stride: int
    ) -> None:
        super().__init__()
        self.wiring = [edge for edge, _ in edges]
        self.edges = nn.ModuleList(module for _, module in edges)
        self.outputs = outputs
        self.zero = Zero(stride)

    def forward(self, *inputs: Tensor) -> Tensor:
        return flow(inputs, zip(self.wiring, self.edges, strict=True), self.outputs, self.zero)


def flow(
    inputs: Sequence[Tensor],
    edges: Iterable[tuple[Edge, Callable[[Tensor], Tensor]]],
    outputs: Sequence[int],
    zero: Zero,
) -> Tensor:
    """Run edges in topological order, and return the outputs. A node that none feeds is zero."""
    nodes = dict(enumerate(inputs))

    def value(node: int) -> Tensor:
        return nodes[node] if node in nodes else zero(inputs[0])

    for (source, target), operation in edges:
        result = operation(value(source))
        nodes[target] = nodes[target] + result if target in nodes else result
    if len(outputs) == 1:
        return value(outputs[0])
    return torch.cat([value(node) for node in outputs], 1)
