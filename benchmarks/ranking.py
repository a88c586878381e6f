"""How well a CIFAR-10 run's supernet ranks paths, judged by its space's table.

python benchmarks/ranking.py RUN --data DIR
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau
from tables import table_paths

import raynas

ACCURACY = {"nasbench201": "cifar10_test_acc", "nasbench-macro": "test_acc_mean"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--paths", type=int, default=200)
    args = parser.parse_args()
    result = raynas.load(args.run)
    name, space = result.settings.space, result.supernet.space
    paths, columns = table_paths(args.data, name, space)
    truth = dict(zip(paths, columns[ACCURACY[name]], strict=True))

    print("| Supernet accuracy | MACs | Table's accuracy | Options |\n|---|---|---|---|")
    for network in result.front:
        print(
            f"| {network.accuracy:.1%} | {network.macs / 1e6:.1f}M | "
            f"{truth[space.path(network.architecture)]:.2f} | "
            f"{' '.join(network.architecture.values())} |"
        )
    rows = np.random.default_rng(0).choice(len(paths), args.paths, replace=False)
    sample = [paths[row] for row in rows]
    true = [truth[path] for path in sample]
    scores = [score.accuracy for score in result.scorer().score(sample)]
    print(
        f"\nKendall tau over {args.paths} uniform paths: {kendalltau(scores, true)[0]:.2f}; "
        f"of MACs alone: {kendalltau(space.costs(sample)[:, 0], true)[0]:.2f}"
    )


if __name__ == "__main__":
    main()
