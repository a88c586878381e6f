"""The architecture parameters: how much of each option an edge passes on."""

import networkx as nx
import numpy as np
import torch
from torch import Tensor, nn

from raynas.space.priors import Prior, dependency_graph
from raynas.space.space import Space

_NOISE = 1e-3  # of the first logits
_ROOT_DOUBT = 0.05  # a root's row rests on all of a prior's networks, a transition's on a few


class Mixing(nn.Module):
    """DARTS gives every edge free logits. With `transitions`, as in MAP-DARTS, only the roots of
    the dependency graph have them, and the other edges follow by Eq. 4.

    Logits are offsets from the prior's, so weight decay too draws towards the prior.

    Args:
        doubt: The share of each of the prior's transitions that is spread evenly at the start.
        edge_weights: PC-DARTS's edge normalisation.
    """

    start: Tensor
    target: Tensor

    def __init__(
        self,
        space: Space,
        *,
        transitions: bool = False,
        edge_weights: bool = False,
        prior: Prior | None = None,
        doubt: float = 0,
    ) -> None:
        super().__init__()
        self.graph = graph = dependency_graph(space)
        if prior:
            prior.check(graph)
        if not transitions:
            graph.clear_edges()
        self._order = list(nx.lexicographical_topological_sort(graph))
        # One table holds every distribution as a row. (None, edge) is a root's own.
        self._rows: dict[tuple[int | None, int], slice] = {}
        width = max(len(states) for _, states in graph.nodes("states"))
        target, offered, doubts = list[np.ndarray](), list[np.ndarray](), list[float]()
        for edge in self._order:
            for parent in graph.pred[edge] or [None]:
                rows = self._prior_rows(prior, parent, edge)
                self._rows[parent, edge] = slice(len(target), len(target) + len(rows))
                target += list(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
                offered += [np.arange(width) < rows.shape[1]] * len(rows)
                doubts += [_ROOT_DOUBT if parent is None else doubt] * len(rows)
        even = torch.tensor(np.array(offered)).float()
        self.register_buffer("target", torch.tensor(np.array(target)).float())
        spread = torch.tensor(doubts)[:, None]
        start = (1 - spread) * self.target + spread * even / even.sum(1, keepdim=True)
        self.register_buffer("start", start.clamp(min=1e-30).log() - 1e4 * (1 - even))
        self.logits = nn.Parameter(_NOISE * torch.randn_like(self.start))

        # Eq. 4's beta, for each pair of edges, and a weight for each edge among those of its node.
        self.beta = nn.Parameter(torch.zeros(len(self._rows))) if transitions else None
        self._places = {pair: place for place, pair in enumerate(self._rows)}
        count = len(space.choices)
        self.edges = nn.Parameter(_NOISE * torch.randn(count)) if edge_weights else None
        self._siblings = [
            [c for c, edge in zip(cell.choices, cell.graph.edges, strict=True) if edge[1] == node]
            for cell in space.cells
            for node in range(cell.graph.inputs, len(cell.graph.labels))
        ]
        self.places = {edge: place for place, edge in enumerate(self._order)}

    def forward(self) -> Tensor:
        """[edges, 1 + states], in the order of `places`: the edge's weight, then each state's."""
        weights = self.edge_weights()[:, None]
        return torch.cat([weights, weights * self.probabilities()], 1)

    def table(self) -> Tensor:
        return (self.start + self.logits).softmax(1)

    def probabilities(self) -> Tensor:
        """[edges, states]: Eq. 4, which one pass in topological order solves."""
        table, known = self.table(), dict[int, Tensor]()
        if self.beta is None:
            return table
        for edge in self._order:
            messages = [
                known[parent][: len(matrix)] @ matrix
                for parent in self.graph.pred[edge]
                for matrix in [table[self._rows[parent, edge]]]
            ]
            known[edge] = (
                self.betas(edge) @ torch.stack(messages)
                if messages
                else table[self._rows[None, edge].start]
            )
        return torch.stack(list(known.values()))

    def betas(self, edge: int) -> Tensor:
        assert self.beta is not None
        return self.beta[[self._places[p, edge] for p in self.graph.pred[edge]]].softmax(0)

    def edge_weights(self) -> Tensor:
        if self.edges is None:
            return self.start.new_ones(len(self._order))
        weights = {
            edge: weight
            for siblings in self._siblings
            for edge, weight in zip(siblings, self.edges[siblings].softmax(0), strict=True)
        }
        return torch.stack([weights[edge] for edge in self._order])

    def distance(self) -> Tensor:
        """The regulariser: the mean of ||T - P||, over the matrices and the roots' rows."""
        gaps = self.table() - self.target
        return torch.stack([gaps[rows].norm() for rows in self._rows.values()]).mean()

    @torch.no_grad()
    def learned(self, about: str = "") -> Prior:
        """What is to be decoded, which can also be a later search's prior."""
        table, nodes = self.table().cpu(), self.graph.nodes
        options = {node["name"]: list(node["states"]) for node in nodes.values()}
        prior = Prior.model_construct(about=about, options=options, marginals={})
        for (parent, edge), rows in self._rows.items():
            name = nodes[edge]["name"]
            matrix = table[rows, : len(options[name])].tolist()
            if parent is None:
                [prior.marginals[name]] = matrix
            else:
                prior.transitions.setdefault(name, {})[nodes[parent]["name"]] = matrix
                prior.beta[name] = self.betas(edge).tolist()
        if self.edges is not None:
            names = (nodes[edge]["name"] for edge in self._order)
            prior.edge_weights = dict(zip(names, self.edge_weights().tolist(), strict=True))
        return prior

    def _prior_rows(self, prior: Prior | None, parent: int | None, edge: int) -> np.ndarray:
        name, states = (self.graph.nodes[edge][key] for key in ("name", "states"))
        if prior and parent is not None and name not in prior.marginals:
            return np.array(prior.transitions[name][self.graph.nodes[parent]["name"]])
        row = prior.marginals[name] if prior else np.full(len(states), 1 / len(states))
        return np.tile(row, (1 if parent is None else len(self.graph.nodes[parent]["states"]), 1))
