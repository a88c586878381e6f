"""Every command and Python entry point, on a small input and on one ten times as large.

    python benchmarks/commands.py --data DIR [--only export report]

The input is Fashion-MNIST as mixed files, the number of paths scored, and a table's rows. The
networks are small and briefly trained, so that what surrounds the engine shows. Commands start
their own Ray; Python calls share one, in a process that has its imports behind it.
"""

import argparse
import shlex
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from photos import write_photos
from ray import tune
from workloads import print_table

import raynas

SIZES = 400, 4000


def cases(data, photos, table, size):
    """Each command, and the Python call that does the same. Later ones use the run of the first."""
    plan = {
        "scale.width": 4,
        "data.size": 16,
        "training.epochs": 2,
        "shrinking.stages": 2,
        "shrinking.paths": size // 40,
        "search.evaluations": size // 20,
        "confirm.trainings": 2,
        "confirm.random": 0,
    }
    options = f"--data {photos} " + " ".join(f"--set {name}={x}" for name, x in plan.items())
    quiet, macro = {"progress": False}, "nasbench-macro"
    column, run = "cifar10_valid_acc_12ep", data / "python"

    def study(trainable):
        searcher = raynas.tune.PDNASSearch(trainable.space, "accuracy", "max")
        config = tune.TuneConfig(
            search_alg=searcher, num_samples=size // 100, reuse_actors=True, max_concurrent_trials=1
        )
        where = tune.RunConfig(storage_path=str(data), verbose=0)
        assert not tune.Tuner(trainable, tune_config=config, run_config=where).fit().errors

    return {
        "search": (
            f"search {options} --out run",
            lambda: raynas.search(macro, photos, out=run, **quiet, **plan),
        ),
        "search --dry-run": (
            f"search {options} --dry-run",
            lambda: raynas.dry_run(macro, photos, **quiet, **plan),
        ),
        "search --from": (
            "search --from run --limit macs=1M --out again",
            lambda: raynas.search_from(run, limits={"macs": 1e6}, out=data / "anew", **quiet),
        ),
        "resume, or load": ("resume run", lambda: raynas.load(run)),
        "status": ("status run", None),
        "report": ("report run", lambda: raynas.write_report(run)),
        **{
            f"export, {form}": (
                f"export run --format {form}",
                lambda form=form: raynas.export(run, format=form),
            )
            for form in ("pt2", "onnx", "safetensors")
        },
        "load_network": (None, lambda: raynas.load_network(run / "exports/network-0.safetensors")),
        "retrain": ("retrain run", lambda: raynas.retrain(run, **quiet)),
        "latency": (
            f"latency --shape 3x{size // 25}x16 --set scale.width=4 --out table.json",
            None,
        ),
        "priors --table": (
            f"priors --table {table} --column {column} --probes {3 * size} --out a.json",
            lambda: raynas.make_prior(data / "b.json", table=table, column=column, probes=3 * size),
        ),
        "priors --from": (
            "priors --from run --out c.json",
            lambda: raynas.make_prior(data / "d.json", run=run),
        ),
        "evaluate": (
            f"evaluate --data {photos} --layout halves --model compcode --out study",
            lambda: raynas.evaluate(
                photos, "compcode", layout="halves", out=data / "rows", **quiet
            ),
        ),
        "zoo, or zoo.create": ("zoo", lambda: raynas.zoo.create("proxylessnas")),
        "Tune, score_paths": (None, lambda: study(raynas.tune.score_paths(run))),
        "Tune, train_paths": (None, lambda: study(raynas.tune.train_paths(macro, photos, **plan))),
        "--help": ("--help", None),
    }


def seconds(work, folder):
    if work is None:
        return ""
    began = time.perf_counter()
    if callable(work):
        work()
    else:
        command = [sys.executable, "-m", "raynas", *shlex.split(work)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert not done.returncode, done.stderr
    return f"{time.perf_counter() - began:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--fashion", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--only", nargs="+", default=[""])
    args, rows = parser.parse_args(), {}
    for name in raynas.__all__:
        getattr(raynas, name)
    for size in SIZES:
        with TemporaryDirectory() as scratch, raynas.connect():
            photos = write_photos(Path(scratch, "photos"), size, args.fashion)
            table = (args.data / "nasbench201.parquet").absolute()
            for name, ways in cases(Path(scratch), photos, table, size).items():
                if name == "search" or name.startswith(tuple(args.only)):
                    for way, work in zip(("Command", "Python"), ways, strict=True):
                        rows.setdefault(name, {"Seconds": name})[f"{way}, {size:,}"] = seconds(
                            work, scratch
                        )
                    print(rows[name], file=sys.stderr)
    print_table(list(rows.values()))


if __name__ == "__main__":
    main()
