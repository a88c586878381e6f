"""Milliseconds for one suggestion on a 13^21 space, beside Optuna's TPE.

    python benchmarks/suggestion_time.py

Each timing includes taking in the previous result. The longest includes learning the kernel anew.
"""

import time

import numpy as np
import optuna
from ray import tune

from raynas.tune import PDNASSearch

NAMES, OPTIONS = [f"layer{i}" for i in range(21)], [f"op{i}" for i in range(13)]
TARGETS = {1000: 50, 10_000: 250}
REPEATS = 30


def ours(history, measure, objectives):
    metrics = [f"m{i}" for i in range(objectives)]
    space = {name: tune.choice(OPTIONS) for name in NAMES}
    searcher = PDNASSearch(space, metrics, ["min"] * objectives, seed=0)
    for config in history:
        searcher.add_evaluated_point(config, measure(config))
    yield searcher.get_state()  # takes the history in
    for trial in map(str, range(REPEATS)):
        values = measure(searcher.suggest(trial))
        yield searcher.on_trial_complete(trial, dict(zip(metrics, values, strict=True)))


def tpe(history, measure, objectives):
    space = dict.fromkeys(NAMES, optuna.distributions.CategoricalDistribution(OPTIONS))
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=0), directions=["minimize"] * objectives
    )
    study.add_trials(
        optuna.create_trial(params=c, distributions=space, values=measure(c)) for c in history
    )
    yield
    for _ in range(REPEATS):
        trial = study.ask(space)
        yield study.tell(trial, measure(trial.params))


def main():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rng, met = np.random.default_rng(0), True
    print("| Results | Objectives | raynas: median | longest | Optuna TPE: median | longest |")
    print("|---|---|---|---|---|---|")
    for results, target in TARGETS.items():
        for objectives in (1, 2):
            worth = {
                n: dict(zip(OPTIONS, rng.random((13, objectives)), strict=True)) for n in NAMES
            }

            def measure(config, worth=worth):
                return sum(worth[name][option] for name, option in config.items()).tolist()

            history = [
                dict(zip(NAMES, rng.choice(OPTIONS, 21).tolist(), strict=True))
                for _ in range(results)
            ]
            cells = []
            for searcher in (ours, tpe):
                steps = searcher(history, measure, objectives)
                next(steps)  # loading the history is not a suggestion
                times = np.diff([time.perf_counter(), *(time.perf_counter() for _ in steps)]) * 1e3
                cells += [np.median(times), times.max()]
            print(f"| {results:,} | {objectives} | {' | '.join(f'{x:.0f}' for x in cells)} |")
            met &= cells[1] < target
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
