"""The searcher on problems unlike the tables: ranges, idle parameters, names that mean nothing.

    python benchmarks/search_generality.py

Prints the median of the lowest loss after 80 trials. Every problem's optimum is 0.
"""

import argparse

import numpy as np
import optuna
from ray import tune

from raynas.tune import PDNASSearch

TRIALS = 80


def mixed(rng):
    """A bowl in 3 ranges and 2 choices, beside 4 parameters that do nothing."""
    centre, worth = rng.uniform(0.1, 0.9, 3), rng.permutation(4) / 8
    sizes = [None, None, None, 4, 4, None, None, 3, 3]
    return sizes, lambda x: 4 * np.square(x[:3] - centre).sum() + worth[x[3]] + worth[3 - x[4]]


def wavy(rng):
    """Four ranges with local minima."""
    centre = rng.uniform(0.1, 0.9, 4)
    return [None] * 4, lambda x: np.sum(
        4 * (x - centre) ** 2 + 0.1 - 0.1 * np.cos(20 * (x - centre))
    )


def chain(rng):
    """12 choices of 5 options whose neighbours interact, and whose names say nothing."""
    own, pairs = rng.random((12, 5)), rng.random((11, 5, 5)) / 2
    least = own[0]
    for i in range(11):
        least = (least[:, None] + pairs[i]).min(0) + own[i + 1]
    return [
        5
    ] * 12, lambda x: own[range(12), x].sum() + pairs[range(11), x[:-1], x[1:]].sum() - least.min()


def ours(sizes, loss, seed):
    space = {"x": [tune.choice(range(size)) if size else tune.uniform(0, 1) for size in sizes]}
    searcher = PDNASSearch(space, "loss", "min", seed=seed)
    for trial in map(str, range(TRIALS)):
        yield (value := loss(searcher.suggest(trial)["x"]))
        searcher.on_trial_complete(trial, {"loss": value})


def peer(sampler):
    def run(sizes, loss, seed):
        study = optuna.create_study(sampler=sampler(seed=seed))
        for trial in (study.ask() for _ in range(TRIALS)):
            x = [
                trial.suggest_categorical(str(i), range(n))
                if n
                else trial.suggest_float(str(i), 0, 1)
                for i, n in enumerate(sizes)
            ]
            yield study.tell(trial, loss(x)).value

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    seeds = range(parser.parse_args().seeds)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    searchers = [peer(optuna.samplers.RandomSampler), peer(optuna.samplers.TPESampler), ours]
    print("| | random | Optuna TPE | raynas |\n|---|---|---|---|")
    for problem in (mixed, wavy, chain):
        medians = [
            np.median([min(searcher(*problem(np.random.default_rng(s)), s)) for s in seeds])
            for searcher in searchers
        ]
        print(f"| {problem.__name__} | {' | '.join(f'{x:.3f}' for x in medians)} |")


if __name__ == "__main__":
    main()
