"""Distinct table queries that each searcher needs, with one objective and with two.

    python benchmarks/search_efficiency.py --data DIR

The peers take about three hours of one core, so their finished studies are kept under --out and an
interrupted command goes on where it stopped. raynas's own studies are run anew every time.
"""

import argparse
import heapq
import json
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
from peer_searchers import PEERS
from ray import tune
from tables import Problem, hypervolume

from raynas.tune import PDNASSearch

SINGLE = {
    "CIFAR-10": ("nasbench201", ["cifar10_valid_acc"]),
    "CIFAR-100": ("nasbench201", ["cifar100_valid_acc"]),
    "ImageNet16-120": ("nasbench201", ["imagenet16_valid_acc"]),
    "Macro": ("nasbench_macro", ["test_acc_mean"]),
}
DOUBLE = {
    "FLOPs": ("nasbench201", ["cifar10_valid_acc", "cifar10_mflops"]),
    "Pixel 3": ("nasbench201", ["cifar10_valid_acc", "latency_ms_pixel3"]),
}
BUDGET, PEER_FRONT_BUDGET, FRONT_BUDGET, IN_FLIGHT = 600, 300, 150, 16
# Repeats are free, but a peer that only repeats itself has to end, and a GP's cost is cubic.
ATTEMPTS = dict.fromkeys(PEERS, 2000) | {"Optuna GP": 330}


def raynas_search(problem, seed, in_flight=1):
    """Through Tune's interface. A trial is a query when it starts, and lasts a random time."""
    metrics = [f"m{i}" for i in range(problem.objectives.shape[1])]
    searcher = PDNASSearch(metric=metrics, mode=["min"] * len(metrics), seed=seed)
    space = {f"x{i}": tune.choice(options) for i, options in enumerate(problem.options)}
    searcher.set_search_properties(None, None, space)
    rng, running, now = np.random.default_rng(seed), [], 0.0
    for trial in map(str, count()):
        values = problem.query(list(searcher.suggest(trial).values()))
        heapq.heappush(running, (now + rng.uniform(0.5, 1.5), trial, values))
        if len(running) == in_flight:
            now, done, values = heapq.heappop(running)
            searcher.on_trial_complete(done, dict(zip(metrics, values, strict=True)))
        yield


def study(searcher, problem, seed, budget, attempts=None):
    """The rows that a searcher queries, in order, until it finds the best or spends the budget."""
    for _ in islice(searcher(problem, seed), attempts):
        if problem.solved or len(problem.queried) == budget:
            break
    return list(problem.queried)


class Studies:
    def __init__(self, args):
        self.args = args
        self.seeds = range(args.first_seed, args.first_seed + args.seeds)

    def problem(self, task, seed):
        return Problem.shuffled(self.args.data, *(SINGLE | DOUBLE)[task], seed)

    def ours(self, task, budget, in_flight=1):
        searcher = partial(raynas_search, in_flight=in_flight)
        return [study(searcher, self.problem(task, seed), seed, budget) for seed in self.seeds]

    def peer(self, task, name, budget):
        for seed in self.seeds:
            file = self.args.out / f"{task} {name} {seed}.json"
            if not file.exists():
                rows = study(PEERS[name], self.problem(task, seed), seed, budget, ATTEMPTS[name])
                file.write_text(json.dumps(rows))
            yield json.loads(file.read_text())[:budget]


def one_objective(studies, task):
    """A peer that is cut short is credited with finding the best at its last query."""
    peers = {name: np.median([*map(len, studies.peer(task, name, BUDGET))]) for name in PEERS}
    lengths = [[*map(len, studies.ours(task, BUDGET + 1, n))] for n in (1, IN_FLIGHT)]
    (ours, parallel), worst = np.median(lengths, axis=1), max(lengths[0])
    checks = {
        "half the best peer's": ours <= min(peers.values()) / 2,
        f"every seed within {BUDGET}": worst <= BUDGET,
        f"{IN_FLIGHT} in flight": parallel <= 1.5 * ours + IN_FLIGHT,
    }
    return [f"{x:g}" for x in (*peers.values(), ours, worst, parallel)], checks


def two_objectives(studies, task):
    objectives = studies.problem(task, 0).objectives

    def median(rows_by_seed):
        return np.median([hypervolume(objectives[rows]) for rows in rows_by_seed])

    peers = [median(studies.peer(task, name, PEER_FRONT_BUDGET)) for name in PEERS]
    ours = studies.ours(task, FRONT_BUDGET)
    curve = [median(rows[:n] for rows in ours) for n in range(1, FRONT_BUDGET + 1)]
    needed = next((n for n, volume in enumerate(curve, 1) if volume >= max(peers)), None)
    cells = [f"{x:.4f}" for x in (*peers, curve[-1], hypervolume(objectives))]
    return [*cells, str(needed)], {f"the best peer's within {FRONT_BUDGET}": needed is not None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/search-efficiency"))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--task", action="append", choices=[*SINGLE, *DOUBLE])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    misses = []
    for tasks, measure, columns in [
        (SINGLE, one_objective, ["raynas", "its worst seed", f"{IN_FLIGHT} in flight"]),
        (DOUBLE, two_objectives, ["raynas", "whole table", "queries to the best peer's"]),
    ]:
        print(f"\n| | {' | '.join([*PEERS, *columns])} |\n|{'---|' * (len(PEERS) + 4)}")
        for task in (task for task in tasks if task in (args.task or tasks)):
            cells, checks = measure(Studies(args), task)
            print(f"| {task} | {' | '.join(cells)} |", flush=True)
            misses += [f"{task}: {target}" for target, met in checks.items() if not met]
    print("\nMissed:", "; ".join(misses) or "nothing")
    raise SystemExit(bool(misses))


if __name__ == "__main__":
    main()
