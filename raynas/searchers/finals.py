"""Choosing the few paths that are trained stand-alone."""

from collections.abc import Iterable, Sequence

import numpy as np

from raynas.searchers.guided import GuidedSearch
from raynas.searchers.opinion import Opinion
from raynas.seeds import stream
from raynas.space.limits import Feasible, Limits
from raynas.space.space import Space, SpacePath
from raynas.store.rows import Role


class Shortlist:
    """Finalists that are settled beforehand, each with the reason for it."""

    def __init__(self, space: Space, limits: Limits, seed: int) -> None:
        self._feasible, self._space, self._seed = Feasible(space, limits), space, seed
        self.largest = self._pruned(self._feasible.largest_path(stream(seed, "largest")))
        self._roles: dict[SpacePath, Role] = {}
        self._asked: list[SpacePath] = []

    def add(self, paths: Iterable[SpacePath], role: Role) -> None:
        for path in paths:
            self._roles.setdefault(self._pruned(path), role)

    def ask(self, count: int) -> list[SpacePath]:
        self._asked += (paths := self._propose(count))
        return paths

    def tell(self, paths: Sequence[SpacePath], objectives: np.ndarray) -> None:
        pass

    def role(self, path: SpacePath) -> Role:
        return self._roles.get(path, "guided")

    def peers(self, winner: SpacePath, count: int) -> list[SpacePath]:
        """Return random paths that were not tried, the nearest to the winner's MACs among many."""
        drawn = self._feasible.sample(64 * count, stream(self._seed, "peers"))
        paths = self._feasible.new_among(self._space.pruned(drawn), self._asked)
        gaps = abs(self._space.live_macs(paths) - self._space.live_macs(winner))
        return [paths[row] for row in np.argsort(gaps, kind="stable")[:count]]

    def _propose(self, count: int) -> list[SpacePath]:
        return list(self._roles)[len(self._asked) :][:count]

    def _pruned(self, path: SpacePath) -> SpacePath:
        """Return the path without idle edges, unless writing their zeros breaks a latency limit."""
        return next(iter(self._feasible.new_among(self._space.pruned(path), ())), path)


class Finals(Shortlist):
    """First the supernet's pick and the largest path. Then the Tune searcher's model chooses, with
    the supernet's opinion and size as inputs whose weights it learns.
    """

    def __init__(self, feasible: Feasible, opinion: Opinion, seed: int) -> None:
        super().__init__(feasible.space, feasible.limits, seed)
        self.pick = self._pruned(opinion.ranking[0])
        self.add([self.pick], "supernet")
        self.add([self.largest], "largest")
        starts = [self.pick, self.largest]
        self._search = GuidedSearch(feasible, 1, seed, self._waste, opinion, starts, opinion.kernel)

    def tell(self, paths: Sequence[SpacePath], objectives: np.ndarray) -> None:
        self._search.tell(paths, objectives)

    def _propose(self, count: int) -> list[SpacePath]:
        return self._search.ask(count)

    def _waste(self, path: SpacePath) -> float:
        """Return 1 for a path with idle edges, which would only repeat the one without them."""
        return float(self._pruned(path) != path)
