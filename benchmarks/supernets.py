"""Real supernets on CIFAR-10, trained by `raynas.search` and kept under --out."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from tables import table_paths

import raynas
from raynas.discriminator.shrinker import Shrinker
from raynas.engine.latency import LatencyTable
from raynas.inputs.spaces import build_supernet
from raynas.results.record import read_scores
from raynas.scores import Score
from raynas.space.limits import Feasible
from raynas.space.space import Space

NB201, MACRO = "nasbench201", "nasbench-macro"
NARROW = {
    NB201: {"scale": {"depth": 1}, "side": 16, "epochs": 12},
    MACRO: {"scale": {"width": 8}, "side": 16, "epochs": 10},
}
FULL = {name: {"scale": {}, "side": 32, "epochs": 250} for name in NARROW}


@dataclass(frozen=True)
class Table:
    """`valid` may steer a search, and `test` only judges it."""

    space: Space
    paths: list
    valid: np.ndarray
    test: np.ndarray
    mflops: np.ndarray
    images: int  # behind `valid`

    @cached_property
    def rows(self):
        return {path: row for row, path in enumerate(self.paths)}


@cache
def table_of(data, name):
    space = build_supernet(name, {}, (3, 32, 32), 10, 0).space
    paths, columns = table_paths(data, name, space)
    if name == NB201:
        valid, test, images = columns["cifar10_valid_acc"], columns["cifar10_test_acc"], 25_000
    else:
        valid, images = columns["test_acc_run1"], 10_000
        test = (columns["test_acc_run2"] + columns["test_acc_run3"]) / 2
    return Table(space, paths, valid, test, space.costs(paths)[:, 0] / 1e6, images)


class Trained:
    """One run. A limit is on the full network's MFLOPs, which it is given as latencies."""

    def __init__(self, args, name, label, seed, limit=None, share=1, origin=None, **changes):
        self.table, self.limit, self.seed = table_of(args.data, name), limit, seed
        plan = (FULL if args.full else NARROW)[name]
        self.folder = Path(args.out, "full" * args.full, f"{name} {label} {limit or 'free'} {seed}")
        settings = {"progress": False, "cluster": {"threads": args.threads, "evaluators": 0}}
        if limit:
            settings |= {"limits": {"latency": limit}, "latency.table": self._prices(name, plan)}
        if (self.folder / "manifests").exists():
            self.result = raynas.resume(self.folder, progress=False)
        elif origin:
            self.result = raynas.search_from(origin.folder, out=self.folder, **settings)
        else:
            settings |= {
                "scale": plan["scale"],
                "objectives": ["accuracy"],
                "training": {"epochs": max(round(share * plan["epochs"]), 1), "flip": True},
                "scoring.calibration_images": 500 if args.full else 200,
                "cluster.trainers": 1,
                "confirm.trainings": 0,
            }
            data = {"source": str(args.data / "cifar10_train.parquet"), "size": plan["side"]}
            self.result = raynas.search(
                name, data, out=self.folder, seed=seed, **settings | changes
            )
        self.space, self.device = self.result.supernet.space, self.result.settings.cluster.device
        self.feasible = Feasible(self.space, self.result.settings.limits)
        self.stages = read_scores(self.result.run, self.space)
        self.final = self.stages.pop(self.result.run.manifest.step)

    @cached_property
    def shrinker(self):
        shrinker = Shrinker(self.space, self.result.settings.rule)
        for step in sorted(self.stages):
            shrinker.shrink(step, self.stages[step])
        return shrinker

    def scores(self, rows):
        """The final supernet's, of these rows of the table."""
        file = self.folder.with_name(f"{self.folder.name}.json")
        known = json.loads(file.read_text()) if file.exists() else {}
        if new := [row for row in map(int, rows) if str(row) not in known]:
            scores = self.result.scorer(self.device).score([self.table.paths[row] for row in new])
            file.write_text(
                json.dumps(known := known | dict(zip(map(str, new), scores, strict=True)))
            )
        return [Score(*known[str(row)]) for row in rows]

    def _prices(self, name, plan):
        supernet = build_supernet(name, plan["scale"], (3, plan["side"], plan["side"]), 10, 0)
        unpaid = dict(self.table.space.charges)
        prices = {scope: unpaid.pop(when, [0])[0] / 1e6 for scope, when in supernet.scopes.items()}
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        table = LatencyTable(space_fingerprint=supernet.fingerprint(), milliseconds=prices)
        (file := self.folder.with_name(f"{name} prices.json")).write_bytes(table.as_bytes())
        return str(file)
