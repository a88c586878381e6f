"""Distinct table queries that each searcher needs, with one objective and with two.

    python benchmarks/search_efficiency.py --data DIR

The peers take about two hours of one core, so their finished studies are kept under --out and an
interrupted command goes on where it stopped. raynas's own studies are run anew every time.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

from peer_searchers import PEERS
from tables import Problem

TASKS = {
    "CIFAR-10": ("nasbench201", ["cifar10_valid_acc"]),
    "CIFAR-100": ("nasbench201", ["cifar100_valid_acc"]),
    "ImageNet16-120": ("nasbench201", ["imagenet16_valid_acc"]),
    "Macro": ("nasbench_macro", ["test_acc_mean"]),
    "FLOPs": ("nasbench201", ["cifar10_valid_acc", "cifar10_mflops"]),
    "Pixel 3": ("nasbench201", ["cifar10_valid_acc", "latency_ms_pixel3"]),
}
BUDGETS = {1: 600, 2: 300}  # distinct queries, by the number of objectives
ATTEMPTS = 3000  # repeats are free, but a searcher that only repeats itself has to end


def study(searcher, problem, seed, attempts=ATTEMPTS):
    """The rows that a searcher queries, in order, until it finds the best or spends the budget."""
    budget = BUDGETS[problem.objectives.shape[1]]
    for _ in islice(searcher(problem, seed), attempts):
        if problem.solved or len(problem.queried) == budget:
            break
    return list(problem.queried)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/search-efficiency"))
    parser.add_argument("--seeds", type=int, default=30)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for task, (table, columns) in TASKS.items():
        for seed in range(args.seeds):
            for name, peer in PEERS.items():
                file = args.out / f"{task} {name} {seed}.json"
                if not file.exists():
                    problem = Problem.shuffled(args.data, table, columns, seed)
                    file.write_text(
                        json.dumps(study(peer, problem, seed, 330 if name == "Optuna GP" else 2000))
                    )


if __name__ == "__main__":
    main()
