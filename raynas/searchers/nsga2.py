"""pymoo's NSGA-II on paths."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.mutation import Mutation
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.ux import UniformCrossover

from raynas.searchers.random_search import RandomSearch
from raynas.space.limits import Feasible
from raynas.space.shrunk import ROUNDS, Shrunk
from raynas.space.space import Path, Space, as_paths


class _Edit(Mutation):
    """Changes one choice in most children, and mends the nested choices that crossover split."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space

    def _do(self, problem: Problem, genes: np.ndarray, *_: Any, **kwargs: Any) -> np.ndarray:
        rng = kwargs["random_state"]
        paths = self.space.complete(genes, rng)
        return np.where(rng.random((len(paths), 1)) < 0.7, self.space.mutate(paths, rng), paths)


class NSGA2Search(RandomSearch):
    """Random until a population has been told, and whenever mating finds nothing new.

    pymoo only removes duplicates of the living population, so repeats and limits are dealt with
    here, and it never sees an infeasible path.
    """

    def __init__(
        self,
        feasible: Feasible,
        rng: np.random.Generator,
        shrunk: Shrunk | None = None,
        *,
        objectives: int,
        population: int,
    ) -> None:
        super().__init__(feasible, rng, shrunk)
        self._algorithm = NSGA2(
            pop_size=population,
            crossover=UniformCrossover(),
            mutation=_Edit(feasible.space),
            eliminate_duplicates=False,
        )
        problem = Problem(n_var=len(feasible.space.choices), n_obj=objectives)
        self._algorithm.setup(problem, termination=NoTermination(), seed=int(rng.integers(2**32)))

    def tell(self, paths: Sequence[Path], objectives: np.ndarray) -> None:
        self._algorithm.tell(
            infills=Population.new(X=self.feasible.space.rows(paths), F=objectives)
        )

    def offspring(self, count: int) -> np.ndarray:
        """At most `count` feasible children of the population, repeats included."""
        algorithm = self._algorithm
        children = algorithm.mating.do(
            algorithm.problem, algorithm.pop, count, algorithm=algorithm, random_state=self.rng
        ).get("X")
        return children[self.feasible.contains(children)]

    def _propose(self, count: int, attempt: int, taken: Container[Path]) -> list[Path]:
        parents = self._algorithm.pop
        if parents is None or len(parents) < self._algorithm.pop_size or attempt >= ROUNDS // 2:
            return super()._propose(count, attempt, taken)
        return [
            path for path in dict.fromkeys(as_paths(self.offspring(count))) if path not in taken
        ]
