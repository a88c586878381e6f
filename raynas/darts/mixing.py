"""The architecture parameters: how much of each option an edge passes on."""

import networkx as nx
import numpy as np
import torch
from torch import Tensor, nn

from raynas.space.priors import Prior, dependency_graph
from raynas.space.space import Space

_NOISE = 1e-3  # of the first logits
_ROOT_SMOOTHING = 0.05  # a root's row rests on all of a prior's networks, a transition's on a few


class Mixing(nn.Module):
    """The architecture parameters of a differentiable search.

    DARTS gives every edge free logits. With `transitions`, as in MAP-DARTS, only the roots of the
    dependency graph have them, and the other edges follow by Eq. 4.

    Logits are offsets from the prior's, so weight decay too draws towards the prior.

    Args:
        smoothing: The share of each of the prior's transitions that is spread evenly at the start.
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
        smoothing: float = 0,
    ) -> None:
        super().__init__()
        graph = dependency_graph(space)
        self.graph = graph
        if prior:
            prior.check(graph)
        if not transitions:
            graph.clear_edges()
        self._order = list(nx.lexicographical_topological_sort(graph))
        # One table holds every distribution as a row. (None, edge) is a root's own.
        self._rows: dict[tuple[int | None, int], slice] = {}
        width = max(len(states) for _, states in graph.nodes("states"))
        target: list[np.ndarray] = []
        offered: list[np.ndarray] = []
        smoothings: list[float] = []
        for edge in self._order:
            for parent in graph.pred[edge] or [None]:
                rows = self._prior_rows(prior, parent, edge)
                self._rows[parent, edge] = slice(len(target), len(target) + len(rows))
                target += list(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
                offered += [np.arange(width) < rows.shape[1]] * len(rows)
                smoothings += [_ROOT_SMOOTHING if parent is None else smoothing] * len(rows)
        even = torch.tensor(np.array(offered)).float()
        self.register_buffer("target", torch.tensor(np.array(target)).float())
        spread = torch.tensor(smoothings)[:, None]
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
        """Return each edge's weight and then its states' weights, as [edges, 1 + states].

        The rows are in the order of `places`.
        """
        weights = self.edge_weights()[:, None]
        return torch.cat([weights, weights * self.probabilities()], 1)

    def table(self) -> Tensor:
        return (self.start + self.logits).softmax(1)

    def probabilities(self) -> Tensor:
        """Return the solution of Eq. 4, [edges, states], by one pass in topological order."""
        table = self.table()
        if self.beta is None:
            return table
        known: dict[int, Tensor] = {}
        for edge in self._order:
            messages = []
            for parent in self.graph.pred[edge]:
                matrix = table[self._rows[parent, edge]]
                messages.append(known[parent][: len(matrix)] @ matrix)
            if messages:
                known[edge] = self.betas(edge) @ torch.stack(messages)
            else:
                known[edge] = table[self._rows[None, edge].start]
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
        """Return the regulariser: the mean of ||T - P||, over the matrices and the roots' rows."""
        gaps = self.table() - self.target
        return torch.stack([gaps[rows].norm() for rows in self._rows.values()]).mean()

    @torch.no_grad()
    def learned(self, about: str = "") -> Prior:
        """Return the learned distribution, to be decoded or to be a later search's prior."""
        table = self.table().cpu()
        nodes = self.graph.nodes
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
        name = self.graph.nodes[edge]["name"]
        states = self.graph.nodes[edge]["states"]
        if prior and parent is not None and name not in prior.marginals:
            return np.array(prior.transitions[name][self.graph.nodes[parent]["name"]])
        row = prior.marginals[name] if prior else np.full(len(states), 1 / len(states))
        count = 1 if parent is None else len(self.graph.nodes[parent]["states"])
        return np.tile(row, (count, 1))
