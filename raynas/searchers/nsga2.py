"""pymoo's NSGA-II on paths."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.core.mutation import Mutation
from pymoo.core.population import Population
from pymoo.core.problem import Problem
from pymoo.core.termination import NoTermination
from pymoo.operators.crossover.ux import UniformCrossover

from raynas.searchers.protocol import SearchProblem
from raynas.searchers.random_search import RandomSearch
from raynas.space.shrunk import ROUNDS
from raynas.space.space import Space, SpacePath


class _Edit(Mutation):
    """Changes one choice in most children, and mends the nested choices that crossover split."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space

    def _do(self, problem: Problem, genes: np.ndarray, *_: Any, **kwargs: Any) -> np.ndarray:
        rng = kwargs["random_state"]
        paths = self.space.complete(genes, rng)
        return np.where(rng.random((len(paths), 1)) < 0.7, self.space.mutate(paths, rng), paths)


class Evolution:
    """pymoo's selection, mating and survival.

    pymoo only removes duplicates of the living population, so repeats and limits are left to the
    caller, and it is told only of feasible paths.
    """

    def __init__(
        self, space: Space, objectives: int, population: int, rng: np.random.Generator
    ) -> None:
        self._space = space
        self._algorithm = NSGA2(
            pop_size=population,
            crossover=UniformCrossover(),
            mutation=_Edit(space),
            eliminate_duplicates=False,
        )
        problem = Problem(n_var=len(space.choices), n_obj=objectives)
        self._algorithm.setup(problem, termination=NoTermination(), seed=int(rng.integers(2**32)))

    def tell(self, paths: ArrayLike, objectives: np.ndarray) -> None:
        self._algorithm.tell(infills=Population.new(X=self._space.rows(paths), F=objectives))

    def offspring(self, count: int) -> np.ndarray:
        algorithm = self._algorithm
        return algorithm.mating.do(
            algorithm.problem,
            algorithm.pop,
            count,
            algorithm=algorithm,
            random_state=algorithm.random_state,
        ).get("X")


class NSGA2Search(RandomSearch):
    """Draws at random until a population has been told, and whenever mating finds nothing new."""

    def __init__(self, problem: SearchProblem) -> None:
        super().__init__(problem)
        self._evolution = Evolution(problem.space, problem.objectives, problem.population, self.rng)
        self._untold = problem.population

    def tell(self, paths: Sequence[SpacePath], objectives: np.ndarray) -> None:
        super().tell(paths, objectives)
        self._evolution.tell(paths, objectives)
        self._untold -= len(paths)

    def _propose(self, count: int, attempt: int, taken: Container[SpacePath]) -> list[SpacePath]:
        if self._untold > 0 or attempt >= ROUNDS // 2:
            return super()._propose(count, attempt, taken)
        return self.feasible.new_among(self._evolution.offspring(count), taken)
