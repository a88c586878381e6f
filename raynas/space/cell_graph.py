"""The shape of a cell: which edges it has, and which of them can affect its output."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import networkx as nx
import numpy as np

from raynas.errors import RaynasError

Edge = tuple[int, int]


@dataclass(frozen=True)
class CellGraph:
    """A cell's nodes and edges.

    Nodes are numbered in topological order, inputs first. Edges go by target, then source.
    """

    labels: tuple[str, ...]
    edges: tuple[Edge, ...]
    inputs: int
    outputs: tuple[int, ...]
    keep: int | None

    @classmethod
    def of(
        cls, graph: nx.DiGraph, keep: int | None = None, outputs: Sequence[Hashable] | None = None
    ) -> "CellGraph":
        if not nx.is_directed_acyclic_graph(graph) or graph.is_multigraph():
            raise RaynasError("a Cell's graph must be a networkx.DiGraph without cycles")
        if not graph.edges or any(nx.isolates(graph)):
            raise RaynasError("a Cell's graph needs edges, and every node must be on one")
        if keep is not None and keep < 1:
            raise RaynasError(f"Cell(keep={keep}) would leave nodes without inputs; use 1 or more")

        def inputs_first(node: Hashable) -> tuple[bool, bool, Hashable]:
            return graph.in_degree(node) > 0, isinstance(node, str), node

        nodes = list(nx.lexicographical_topological_sort(graph, key=inputs_first))
        inputs = sum(graph.in_degree(node) == 0 for node in nodes)
        if outputs is None:
            outputs = [node for node in nodes if graph.out_degree(node) == 0]
        if not outputs or not set(outputs) <= set(nodes[inputs:]):
            raise RaynasError(f"Cell(outputs={outputs}) must list some of {nodes[inputs:]}")
        edges = [(nodes.index(source), nodes.index(target)) for source, target in graph.edges]
        return cls(
            labels=tuple(map(str, nodes)),
            edges=tuple(sorted(edges, key=lambda edge: edge[::-1])),
            inputs=inputs,
            outputs=tuple(map(nodes.index, outputs)),
            keep=keep,
        )

    def edge_name(self, edge: Edge) -> str:
        return "->".join(self.labels[node] for node in edge)

    def input_sets(self) -> dict[int, list[tuple[int, ...]]]:
        """Return the sets of sources that each node with over `keep` incoming edges may keep."""
        sets = {}
        for node in range(self.inputs, len(self.labels)):
            sources = [source for source, target in self.edges if target == node]
            if self.keep is not None and len(sources) > self.keep:
                sets[node] = list(combinations(sources, self.keep))
        return sets

    def live(self, present: Iterable[int]) -> list[int]:
        """Return those of the edge indices `present` whose edge has a route to an output."""
        needed = set(self.outputs)
        live = []
        for index in sorted(present, reverse=True):
            source, target = self.edges[index]
            if target in needed:
                needed.add(source)
                live.append(index)
        return live[::-1]

    def useful(self, present: np.ndarray) -> np.ndarray:
        """Return which present edges lie on a route from an input to an output.

        Both `present` and the result are boolean, of shape [paths, edges].
        """
        fed, needed = np.zeros((2, len(self.labels), len(present)), bool)
        fed[: self.inputs] = True
        needed[list(self.outputs)] = True
        for edge, (source, target) in enumerate(self.edges):
            fed[target] |= fed[source] & present[:, edge]
        for edge, (source, target) in reversed(list(enumerate(self.edges))):
            needed[source] |= needed[target] & present[:, edge]
        sources, targets = map(list, zip(*self.edges, strict=True))
        return present & (fed[sources] & needed[targets]).T

    def dependencies(self) -> nx.DiGraph:
        """Return a graph with a node for each edge index, which leads to the edges it feeds."""
        indices = {edge: index for index, edge in enumerate(self.edges)}
        return nx.relabel_nodes(nx.line_graph(nx.DiGraph(self.edges)), indices)

    def edge_adjacency(self) -> np.ndarray:
        """Return an [edges, edges] matrix that is 1 where the row's edge feeds the column's."""
        return nx.to_numpy_array(self.dependencies(), nodelist=range(len(self.edges)))


@dataclass(frozen=True)
class CellChoices:
    """A cell's place in a space."""

    graph: CellGraph
    choices: tuple[int, ...]  # one for each edge
    input_choices: tuple[int, ...]  # one for each node that keeps only some of its edges
    zeros: frozenset[int]  # the options that output zeros

    def live(self, path: Sequence[int]) -> list[int]:
        """Return the indices of the edges that the path's output depends on."""
        options = [path[choice] for choice in self.choices]
        present = [
            edge for edge, option in enumerate(options) if option >= 0 and option not in self.zeros
        ]
        return self.graph.live(present)
