"""The feasible paths of a space under a prior: drawing them, and the most probable (Eq. 2)."""

import numpy as np
from numpy.typing import ArrayLike

from raynas.space.diagram import END, UNREACHED
from raynas.space.limits import Feasible, Limits
from raynas.space.priors import Prior, dependency_graph, states_on
from raynas.space.space import Space, SpacePath, as_paths

DOUBT = 0.3  # of a prior that only guides another search
_BEAM = 1024
_FLOOR = 1e-12  # so that limits can still be met where the prior rules out every way


class Probable(Feasible):
    """An edge's option follows from its parents' by Eq. 4. A node that keeps only some of its edges
    keeps them in proportion to their weights, which makes DARTS's decoding the most probable path.

    `doubt` is the share of each choice's probability that is spread evenly. Without `zeros`, an
    edge takes its zero option only where the limits force it to.
    """

    def __init__(
        self,
        space: Space,
        prior: Prior,
        limits: Limits | None = None,
        doubt: float = 0,
        zeros: bool = True,
    ) -> None:
        super().__init__(space, limits)
        self._graph = dependency_graph(space)
        prior.check(self._graph)
        self._prior, self._doubt = prior, doubt
        self._choices = {name: choice for choice, name in self._graph.nodes("name")}
        self._barred = {
            c: list(cell.zeros) for cell in space.cells for c in cell.choices if not zeros
        }
        self._kept_edges: dict[int, list[list[int]]] = {}  # by choice of inputs and its option
        for cell in space.cells:
            edges = dict(zip(cell.graph.edges, cell.choices, strict=True))
            nodes = zip(cell.input_choices, cell.graph.input_sets().items(), strict=True)
            for choice, (node, sets) in nodes:
                self._kept_edges[choice] = [[edges[s, node] for s in sources] for sources in sets]

    def best(self, count: int, beam: int = _BEAM) -> list[tuple[SpacePath, float]]:
        """Greedy k-best decoding: after each choice the `beam` most probable beginnings go on.

        The probabilities are the prior's own, whatever the limits rule out.
        """
        diagram, beam = self.space.diagram, max(beam, count)
        paths = np.full((1, len(self.space.choices)), UNREACHED)
        nodes, slack, logs = np.array([diagram.root]), self._slack[None], np.zeros(1)
        found: list[tuple[float, SpacePath]] = []
        while len(paths):
            allowed = np.isfinite(self._log_weights(nodes, slack))
            totals = logs[:, None] + self._log_odds(diagram.choice[nodes], paths)
            order = np.argsort(-totals[allowed], kind="stable")[:beam]
            rows, options = np.argwhere(allowed)[order].T
            at, paths, logs = nodes[rows], paths[rows], totals[rows, options]
            paths[np.arange(len(rows)), diagram.choice[at]] = options
            nodes, slack = diagram.child[at, options], slack[rows] - self._excess[at, options]
            done = nodes == END
            found += zip(-logs[done], as_paths(paths[done]), strict=True)
            paths, nodes, slack, logs = (x[~done] for x in (paths, nodes, slack, logs))
        if not found:  # two limits can leave dead ends, which a beam may fill up with
            return [(path := next(self._enumerate()), np.exp(self.log_probability(path)).item())]
        return [(path, float(np.exp(-cost))) for cost, path in sorted(found)[:count]]

    def log_probability(self, paths: ArrayLike) -> np.ndarray:
        rows = self.space.rows(paths)
        total = np.zeros(len(rows))
        for choice, options in enumerate(rows.T):
            odds = self._odds(choice, rows)[np.arange(len(rows)), options]
            total += np.log(odds) * (options != UNREACHED)
        return total

    def _preferences(self, nodes: np.ndarray, slack: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """The prior, times the chance that random options would finish within the limits."""
        odds = self._log_odds(self.space.diagram.choice[nodes], paths)
        return self._log_weights(nodes, slack) + odds

    def _log_odds(self, choices: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """[paths, options] of each path's next choice."""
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
        return (1 - self._doubt) * odds + self._doubt / odds.shape[1]

    def _weights(self, choice: int, paths: np.ndarray) -> np.ndarray:
        """[paths, options]: Eq. 4, with each parent certain of its option. Absence counts as 0."""
        prior, node = self._prior, self._graph.nodes[choice]
        if parents := prior.transitions.get(name := node["name"]):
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
