"""The feasible paths of a space under a prior: drawing them, and the most probable (Eq. 2)."""

import numpy as np
from numpy.typing import ArrayLike

from raynas.space.diagram import END, UNREACHED
from raynas.space.limits import Feasible, Limits
from raynas.space.priors import Prior, dependency_graph, states_on
from raynas.space.space import Space, SpacePath, as_paths

PRIOR_SMOOTHING = 0.3  # the `smoothing` of a prior that only guides another search
_BEAM = 1024
_FLOOR = 1e-12  # so that limits can still be met where the prior rules out every way


class Probable(Feasible):
    """The feasible paths of a space, distributed by a prior.

    An edge's option follows from its parents' by Eq. 4. A node that keeps only some of its edges
    keeps them in proportion to their weights, which makes DARTS's decoding the most probable path.

    `smoothing` is the share of each choice's probability that is spread evenly. Without `zeros`, an
    edge takes its zero option only where the limits force it to.
    """

    def __init__(
        self,
        space: Space,
        prior: Prior,
        limits: Limits | None = None,
        smoothing: float = 0,
        zeros: bool = True,
    ) -> None:
        super().__init__(space, limits)
        self._graph = dependency_graph(space)
        prior.check(self._graph)
        self._prior, self._smoothing = prior, smoothing
        self._choices = {name: choice for choice, name in self._graph.nodes("name")}
        self._barred: dict[int, list[int]] = {}  # the options that each choice avoids
        if not zeros:
            self._barred = {c: list(cell.zeros) for cell in space.cells for c in cell.choices}
        self._kept_edges: dict[int, list[list[int]]] = {}  # by choice of inputs and its option
        for cell in space.cells:
            edges = dict(zip(cell.graph.edges, cell.choices, strict=True))
            nodes = zip(cell.input_choices, cell.graph.input_sets().items(), strict=True)
            for choice, (node, sets) in nodes:
                self._kept_edges[choice] = [[edges[s, node] for s in sources] for sources in sets]

    def best(self, count: int, beam: int = _BEAM) -> list[tuple[SpacePath, float]]:
        """Return the `count` most probable paths of a beam search, each with its probability.

        This is greedy k-best decoding: after each choice the `beam` most probable prefixes go on.
        The probabilities are the prior's own, whatever the limits rule out.
        """
        diagram = self.space.diagram
        beam = max(beam, count)
        paths = np.full((1, len(self.space.choices)), UNREACHED)
        nodes = np.array([diagram.root])
        slack = self._slack[None]
        logs = np.zeros(1)
        found: list[tuple[float, SpacePath]] = []
        while len(paths):
            allowed = np.isfinite(self._log_weights(nodes, slack))
            totals = logs[:, None] + self._log_odds(diagram.choice[nodes], paths)
            order = np.argsort(-totals[allowed], kind="stable")[:beam]
            rows, options = np.argwhere(allowed)[order].T
            at, paths = nodes[rows], paths[rows]
            logs = totals[rows, options]
            paths[np.arange(len(rows)), diagram.choice[at]] = options
            nodes = diagram.child[at, options]
            slack = slack[rows] - self._excess[at, options]
            done = nodes == END
            found += zip(-logs[done], as_paths(paths[done]), strict=True)
            paths, nodes, slack, logs = (x[~done] for x in (paths, nodes, slack, logs))
        if not found:  # two limits can leave dead ends, which a beam may fill up with
            path = next(self._enumerate())
            return [(path, np.exp(self.log_probability(path)).item())]
        return [(path, float(np.exp(-cost))) for cost, path in sorted(found)[:count]]

    def log_probability(self, paths: ArrayLike) -> np.ndarray:
        rows = self.space.rows(paths)
        total = np.zeros(len(rows))
        for choice, options in enumerate(rows.T):
            odds = self._odds(choice, rows)[np.arange(len(rows)), options]
            total += np.where(options == UNREACHED, 0, np.log(odds))
        return total

    def _preferences(self, nodes: np.ndarray, slack: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """Return the log of the prior times the chance that random options finish within limits."""
        odds = self._log_odds(self.space.diagram.choice[nodes], paths)
        return self._log_weights(nodes, slack) + odds

    def _log_odds(self, choices: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """Return the log probabilities of each path's next choice, as [paths, options]."""
        logs = np.full((len(paths), self.space.sizes.max()), -np.inf)
        for choice in np.unique(choices).tolist():
            rows = choices == choice
            logs[rows, : self.space.sizes[choice]] = np.log(self._odds(choice, paths[rows]))
        return logs

    def _odds(self, choice: int, paths: np.ndarray) -> np.ndarray:
        if sets := self._kept_edges.get(choice):
            kept = {edge: self._weights(edge, paths).sum(1) for edge in set().union(*sets)}
            odds = np.column_stack([np.prod([kept[e] for e in edges], 0) for edges in sets])
        else:
            odds = self._weights(choice, paths)
        odds = odds / odds.sum(1, keepdims=True)
        return (1 - self._smoothing) * odds + self._smoothing / odds.shape[1]

    def _weights(self, choice: int, paths: np.ndarray) -> np.ndarray:
        """Return the weights of Eq. 4, [paths, options], with each parent certain of its option.

        The state `absent` gets a weight of 0.
        """
        prior = self._prior
        node = self._graph.nodes[choice]
        name = node["name"]
        if parents := prior.transitions.get(name):
            messages = [
                np.array(matrix)[states_on(self._graph, self._choices[parent], paths)]
                for parent, matrix in parents.items()
            ]
            weights = np.average(messages, 0, prior.beta.get(name))
        else:
            weights = np.tile(prior.marginals[name], (len(paths), 1))
        weights = weights * prior.edge_weights.get(name, 1.0)
        weights[:, self._barred.get(choice, [])] = 0
        if node["absent"] is not None:
            weights[:, node["absent"]] = 0
        return weights[:, : self.space.sizes[choice]] + _FLOOR
