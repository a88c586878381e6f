"""Random search, which NSGA-II also starts with."""

from collections import ChainMap
from collections.abc import Container, Iterator, Sequence

import numpy as np

from raynas.searchers.protocol import SearchProblem
from raynas.space.shrunk import ROUNDS
from raynas.space.space import SpacePath


class RandomSearch:
    """Draws distinct paths from the shrunk space (PDNAS, Eq. 12)."""

    def __init__(self, problem: SearchProblem) -> None:
        self.feasible, self.rng, self.shrunk = problem.feasible, problem.rng, problem.shrunk
        self.asked: dict[SpacePath, None] = {}

    def ask(self, count: int) -> list[SpacePath]:
        """Return `count` new feasible paths; fewer only when the space has no more."""
        paths = self.shrunk.pick(self._batches(count), count, self.rng)
        self.asked |= dict.fromkeys(paths)
        return paths

    def tell(self, paths: Sequence[SpacePath], objectives: np.ndarray) -> None:
        self.asked |= dict.fromkeys(paths)

    def _batches(self, count: int) -> Iterator[list[SpacePath]]:
        offered: dict[SpacePath, None] = {}
        for attempt in range(ROUNDS):
            batch = self._propose(count, attempt, ChainMap(offered, self.asked))
            offered |= dict.fromkeys(batch)
            yield batch

    def _propose(self, count: int, attempt: int, taken: Container[SpacePath]) -> list[SpacePath]:
        return self.feasible.unseen(count, self.rng, taken)
