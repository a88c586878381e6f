"""The searchers that raynas is compared with, at their defaults. Each step makes one query."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np
from tables import Problem


def random_search(problem: Problem, seed: int) -> Iterator[object]:
    rng = np.random.default_rng(seed)
    while True:
        yield problem.query([rng.choice(options) for options in problem.options])


def regularised_evolution(problem: Problem, seed: int) -> Iterator[object]:
    """Population 20, tournaments of 5. With two objectives, each tournament draws their weights."""
    rng = np.random.default_rng(seed)
    population = deque(maxlen=20)
    while True:
        if len(population) < population.maxlen:
            child = [rng.choice(options) for options in problem.options]
        else:
            weights = rng.dirichlet(np.ones(problem.objectives.shape[1]))
            rivals = [population[i] for i in rng.choice(len(population), 5, replace=False)]
            child = list(min(rivals, key=lambda rival: weights @ rival[1])[0])
            gene = rng.integers(len(child))
            child[gene] = rng.choice([o for o in problem.options[gene] if o != child[gene]])
        population.append((child, problem.query(child)))
        yield


def pymoo_nsga2(problem: Problem, seed: int) -> Iterator[object]:
    """pymoo's NSGA-II with its own operators for `Choice` variables, population 20."""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core import mixed
    from pymoo.core.problem import Problem as PymooProblem
    from pymoo.core.termination import NoTermination
    from pymoo.core.variable import Choice

    variables = {f"x{i}": Choice(options=options) for i, options in enumerate(problem.options)}
    duplicates = mixed.MixedVariableDuplicateElimination()
    algorithm = NSGA2(
        pop_size=20,
        sampling=mixed.MixedVariableSampling(),
        mating=mixed.MixedVariableMating(eliminate_duplicates=duplicates),
        eliminate_duplicates=duplicates,
    )
    definition = PymooProblem(vars=variables, n_obj=problem.objectives.shape[1])
    algorithm.setup(definition, termination=NoTermination(), seed=seed)
    while (offspring := algorithm.ask()) is not None:
        for child in offspring:
            child.set("F", np.array(problem.query([child.X[name] for name in variables])))
            yield
        algorithm.tell(infills=offspring)


def optuna_sampler(name: str, problem: Problem, seed: int) -> Iterator[object]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        sampler=getattr(optuna.samplers, name)(seed=seed),
        directions=["minimize"] * problem.objectives.shape[1],
    )
    while True:
        trial = study.ask()
        options = [trial.suggest_categorical(f"x{i}", o) for i, o in enumerate(problem.options)]
        yield study.tell(trial, problem.query(options))


PEERS = {
    "random": random_search,
    "regularised evolution": regularised_evolution,
    "pymoo NSGA-II": pymoo_nsga2,
    "Optuna NSGA-II": partial(optuna_sampler, "NSGAIISampler"),
    "Optuna TPE": partial(optuna_sampler, "TPESampler"),
    "Optuna GP": partial(optuna_sampler, "GPSampler"),
}
