"""Checks the MACs and parameters of every path against both tables.

python benchmarks/costs.py --data DIR
"""

import argparse
from pathlib import Path

import numpy as np
from tables import table_paths

from raynas import Supernet
from raynas.networks import SPACES

# space, prefix of the table's columns, classes, image side
CASES = [
    ("nasbench201", "cifar10", 10, 32),
    ("nasbench201", "cifar100", 100, 32),
    ("nasbench201", "imagenet16", 120, 16),
    ("nasbench-macro", "cifar10", 10, 32),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data
    wrong = 0
    for name, prefix, classes, side in CASES:
        space = Supernet(SPACES[name](3, classes), (3, side, side)).space
        paths, columns = table_paths(folder, name, space)
        if name == "nasbench201":  # its FLOPs count the classifier's biases too
            macs = np.rint(columns[f"{prefix}_mflops"] * 1e6) - classes
            expected = np.column_stack([macs, columns[f"{prefix}_params"]])
        else:
            expected = np.column_stack([columns["flops"], columns["params"]])
        equal = (space.costs(paths) == expected).all(1)
        print(f"{name}, {prefix}: {equal.sum():,} of {len(equal):,} rows equal")
        wrong += (~equal).sum()
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
