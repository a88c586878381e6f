"""What every searcher must do, then what is particular to each."""

import numpy as np
import pytest
from toys import Tangle, additive_space, supernet_of

from raynas.searchers.guided import GuidedSearch
from raynas.searchers.nsga2 import NSGA2Search
from raynas.searchers.protocol import SearchProblem
from raynas.searchers.random_search import RandomSearch
from raynas.space.front import non_dominated
from raynas.space.limits import Feasible, Limits
from raynas.space.shrunk import Shrunk


def nsga2(*problem, **options):
    return NSGA2Search(SearchProblem(*problem, **options, objectives=2, population=10))


def at_random(*problem, **options):
    return RandomSearch(SearchProblem(*problem, **options))


def guided(feasible, rng):
    return GuidedSearch(feasible, 2, int(rng.integers(100)))


each_searcher = pytest.mark.parametrize("make", [at_random, nsga2, guided])


def ladder(choices, options):
    return additive_space([[(1 + option, 1) for option in range(options)]] * choices)


def objectives_of(space, paths):
    error = -space.rows(paths) @ np.arange(1, len(space.choices) + 1)
    return np.column_stack([error, space.costs(paths)[:, 0]]).astype(float)


def run(make, feasible, budget, seed=0, **options):
    searcher, paths = make(feasible, np.random.default_rng(seed), **options), []
    while batch := searcher.ask(min(10, budget - len(paths))):
        searcher.tell(batch, objectives_of(feasible.space, batch))
        paths += batch
    return paths


@each_searcher
def test_a_budget_of_100_on_27_paths_makes_27_evaluations(make):
    paths = run(make, Feasible(ladder(3, 3)), 100)
    assert len(paths) == len(set(paths)) == 27


@each_searcher
def test_paths_are_distinct_feasible_and_follow_from_the_seed(make):
    space = supernet_of(Tangle).space
    feasible = Feasible(space, Limits(macs=30_000))
    paths = run(make, feasible, 80)
    assert len(set(paths)) == 80
    assert all(space.path(space.architecture(path)) == path for path in paths)
    assert space.costs(paths)[:, 0].max() <= 30_000 < feasible.largest[0]
    assert run(make, feasible, 80) == paths != run(make, feasible, 80, seed=1)


@each_searcher
def test_a_limit_that_one_path_in_a_billion_meets_is_searched_to_its_end(make):
    assert len(set(run(make, Feasible(ladder(12, 10), Limits(macs=14)), 200))) == 91


@pytest.mark.parametrize("make", [at_random, nsga2])
def test_eq12_the_search_stays_in_the_shrunk_space_but_for_epsilon(make):
    def scores(paths):  # rejects what the objectives favour
        return 1.5 - np.array(paths)[:, -1]

    def strays(epsilon):
        paths = run(make, Feasible(ladder(8, 4)), 400, shrunk=Shrunk(scores, epsilon))
        return (scores(paths) < 0).mean()

    assert strays(0) == 0 < strays(0.2) < 0.2


@each_searcher
def test_eq2_an_exhaustive_search_finds_the_front_by_hand(make):
    space = ladder(2, 3)
    paths = run(make, Feasible(space), 9)
    front = [paths[i] for i in non_dominated(objectives_of(space, paths))]
    assert front == [(2, 2), (1, 2), (0, 2), (0, 1), (0, 0)]


def test_nsga2_dominates_random_search():
    space, wins = ladder(12, 4), []
    for seed in range(5):  # numpy breaks ties by the processor, so one seed proves little
        paths = [x for make in (at_random, nsga2) for x in run(make, Feasible(space), 300, seed)]
        wins += list(non_dominated(objectives_of(space, paths)) >= 300)
    assert np.mean(wins) > 0.8
