"""How well `--dry-run` predicts a search's time, and how well `--time` keeps to a budget.

    python benchmarks/estimates.py --data DIR [--only digits]

Each case is a command in a new process, on a machine that should be quiet.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from photos import write_photos
from workloads import print_table

CELLS = "--data {photos} --set data.size=16 --space nasbench201 --set scale.depth=1"
CASES = {
    "digits": "--data digits --space nasbench-macro",
    "photos": "--data {photos} --set data.size=16 --set scale.width=16 --epochs 15",
    "cells": f"{CELLS} --epochs 15",
    "darts": f"{CELLS} --epochs 10 --method pc-darts --confirm 4",
    "budget": "--data {cifar} --set data.size=16 --set scale.width=8 --time 4m",
    "long": "--data {cifar} --space nasbench-macro --limit macs=50M --time 20m",
}


def raynas(*arguments):
    began = time.perf_counter()
    command = [sys.executable, "-m", "raynas", "search", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert not done.returncode, done.stdout
    return done.stdout, time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--out", type=Path, help="keeps the runs")
    args, extra = parser.parse_known_args()  # the others go to every command
    rows, met = [], True
    with TemporaryDirectory() as scratch:
        photos = write_photos(Path(scratch, "photos"), 3000, args.fashion)
        for name in args.only:
            options = CASES[name].format(photos=photos, cifar=args.data / "cifar10_train.parquet")
            options = [*options.split(), *extra]
            said = "" if "--time" in options else raynas(*options, "--dry-run")[0]
            output, seconds = raynas(*options, "--out", f"{args.out or scratch}/{name} run")
            line = re.search(r"Time: about ([\d.]+) (s|min).*", said or output)
            expected = float(line[1]) * (60 if line[2] == "min" else 1)
            print(name, line[0], f"took {seconds:.0f} s", file=sys.stderr)
            rows.append(
                {
                    "Case": name,
                    "Estimate, s": f"{expected:.0f}",
                    "Taken, s": f"{seconds:.0f}",
                    "Error": f"{expected / seconds - 1:+.0%}",
                }
            )
            met &= abs(expected / seconds - 1) <= 0.3
    print_table(rows)
    raise SystemExit(not met)


if __name__ == "__main__":
    main()
