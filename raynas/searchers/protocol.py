"""What a searcher is, so that a user can write another."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from raynas.space.limits import Feasible
from raynas.space.shrunk import Shrunk
from raynas.space.space import Space, SpacePath


@dataclass(frozen=True)
class SearchProblem:
    """What a searcher is built from.

    Attributes:
        feasible: The paths that meet the limits, with `sample`, `unseen` and `new_among`.
        rng: The searcher's only source of chance, so that a resumed run asks for the same paths.
        shrunk: The discriminator's view, whose `pick` screens candidates.
        objectives: How many there are.
        population: The most paths that are asked for at a time.
    """

    feasible: Feasible
    rng: np.random.Generator
    shrunk: Shrunk = field(default_factory=Shrunk)
    objectives: int = 1
    population: int = 50

    @property
    def space(self) -> Space:
        return self.feasible.space


class Searcher(Protocol):
    """Proposes paths and learns from their results. Its class is called with a `SearchProblem`."""

    def ask(self, count: int) -> Sequence[SpacePath]:
        """Return at most `count` feasible paths, or none to end the search."""

    def tell(self, paths: Sequence[SpacePath], objectives: np.ndarray) -> None:
        """Learn from [paths, objectives], all minimised. The first is the task's metric."""
