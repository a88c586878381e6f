"""Searches on a several-node Ray cluster on this machine, under seeded schedules of faults.

    python benchmarks/chaos.py

Each run has two trainers, and must end with the undisturbed run's evaluations, each recorded once.
To save time, Ray declares a silent node dead after about 10 s, not its usual minute.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow.parquet as pq

from raynas.cluster.local import local_cluster
from raynas.errors import RaynasError
from raynas.store.run import Run

SETTINGS = {
    "training.epochs": 3,
    "shrinking.warmup": 0.33,
    "shrinking.stages": 2,
    "shrinking.paths": 30,
    "search.evaluations": 60,
    "search.population": 20,
    "confirm.trainings": 0,
    "checkpoint_seconds": 0.1,
    "cluster.threads": 1,
    "cluster.trainers": 2,
    "cluster.evaluators": 2,
    "cluster.min_evaluators": 1,
}
# The (training steps, evaluations) that a run has saved once it is inside each stage.
STAGES = {
    "warm-up": (1, 0),
    "labels 1": (19, 1),
    "training 1": (20, 30),
    "labels 2": (38, 31),
    "training 2": (39, 60),
    "search": (57, 61),
}
SCORING_ENDS = {"labels 1": 30, "labels 2": 60, "search": 120}
ACTORS = {"evaluator": "Evaluation", "trainer": "Supernet", "discriminator": "Discriminator"}
FAULTS = [*ACTORS, "node", "driver", "frozen node", "new node"]
HEALTH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 4,
}
NODES, MOST_SECONDS = 3, 300


def schedule(seed):
    """Two faults. Over 42 seeds, the first is every kind in every stage."""
    rng, stages = np.random.default_rng(seed), list(STAGES)
    first = stages[seed % len(stages)], FAULTS[seed % len(FAULTS)]
    second = (
        str(rng.choice([stage for stage in stages if stage != first[0]])),
        str(rng.choice(FAULTS)),
    )
    return dict([first, second])


def processes_of(node):
    with suppress(psutil.Error):
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]
    return []


def signal_all(processes, action):
    for process in processes:
        with suppress(psutil.Error):
            action(process)


class Search:
    """One run through the command line, watched through its folder."""

    def __init__(self, cluster, folder, changes=None):
        self.cluster, self.folder = cluster, folder
        self.frozen, self.struck, self._rows = [], [], {}
        space = f"{Path(__file__).with_name('chaos_space.py')}:network"
        options = [f"--set={name}={value}" for name, value in (SETTINGS | (changes or {})).items()]
        self.start("search", "--data=digits", f"--space={space}", *options, "--out")

    def start(self, *arguments):
        command = [sys.executable, "-m", "raynas", *arguments, self.folder]
        with open(f"{self.folder}.log", "a") as log:
            self.driver = subprocess.Popen(
                [*command, "--address", self.cluster.address], stdout=log, stderr=log
            )

    def log(self):
        return Path(f"{self.folder}.log").read_text()

    def saved(self):
        """The run's training steps and its rows of evaluations."""
        try:
            manifest = Run.open(self.folder).manifest
        except RaynasError:
            return 0, []
        for name in set(manifest.evaluations) - set(self._rows):
            self._rows[name] = pq.read_table(self.folder / name).to_pylist()
        return manifest.step, [repr(r) for n in manifest.evaluations for r in self._rows[n]]

    def strike(self, fault, rng):
        """Whether there was anything to strike."""
        nodes = [node for node in self.cluster.list_all_nodes() if node not in self.frozen]
        kinds = [ACTORS[fault]] if fault in ACTORS else ["Evaluation", "Supernet"]
        targets = []
        for node in nodes:
            for process in processes_of(node):
                with suppress(psutil.Error, IndexError):
                    if any(process.cmdline()[0].startswith(f"ray::{kind}") for kind in kinds):
                        targets.append((node, process))
        if not targets:
            return False
        node, process = targets[rng.integers(len(targets))]
        if fault in ACTORS:
            signal_all([process], psutil.Process.kill)
        elif fault == "driver":
            self.driver.kill()
            self.driver.wait()
            self.start("resume")
        elif fault == "node":
            self.remove(node)
        elif fault == "frozen node":
            signal_all(processes_of(node), psutil.Process.suspend)
            self.frozen.append(node)
        if "node" in fault:
            self.cluster.add_node(wait=False)
        return True

    def remove(self, node):
        signal_all(processes_of(node), psutil.Process.kill)
        self.cluster.remove_node(node, allow_graceful=False)

    def finish(self, faults, seed=0):
        """The evaluations, and the longest pause in them after each fault in a scoring stage."""
        rng, deadline = np.random.default_rng(seed), time.monotonic() + MOST_SECONDS
        due = {stage: faults[stage] for stage in STAGES if stage in faults}
        pauses, watched, count, grew = defaultdict(float), None, 0, 0.0
        try:
            while self.driver.poll() is None and time.monotonic() < deadline:
                step, rows = self.saved()
                if watched and count < watched[1]:
                    pauses[watched[0]] = max(pauses[watched[0]], time.monotonic() - grew)
                if len(rows) > count:
                    count, grew = len(rows), time.monotonic()
                for stage, fault in list(due.items())[:1]:
                    if (
                        step >= STAGES[stage][0]
                        and count >= STAGES[stage][1]
                        and self.strike(fault, rng)
                    ):
                        self.struck.append(due.pop(stage))
                        watched, grew = (fault, SCORING_ENDS.get(stage, 0)), time.monotonic()
                time.sleep(0.1)
        finally:
            self.driver.kill()
            extra = [node for node in self.cluster.worker_nodes if node not in self.frozen][NODES:]
            for node in self.frozen + extra:
                self.remove(node)
        if self.driver.wait():
            raise RuntimeError(f"the run did not finish:\n{self.log()}")
        return sorted(self.saved()[1]), pauses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    longest, equal = defaultdict(float), 0
    with local_cluster(NODES, _system_config=HEALTH) as cluster, TemporaryDirectory() as root:
        expected, _ = Search(cluster, Path(root, "calm")).finish({})
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            began, search = time.monotonic(), Search(cluster, Path(root, str(seed)))
            rows, pauses = search.finish(schedule(seed), seed)
            equal += rows == expected
            for fault, seconds in pauses.items():
                longest[fault] = max(longest[fault], seconds)
            print(
                f"{seed}: {schedule(seed)}; {len(search.struck)} struck; "
                f"{'equal' if rows == expected else 'DIFFERENT'}; {time.monotonic() - began:.0f} s",
                {fault: round(seconds, 1) for fault, seconds in pauses.items()},
                flush=True,
            )
    print(f"\n{equal} of {args.seeds} runs equal the undisturbed one.")
    print("Longest pause in scoring:", "; ".join(f"{f} {s:.1f} s" for f, s in longest.items()))
    quick = all(longest[fault] < 5 for fault in ACTORS) and longest["frozen node"] < 15
    raise SystemExit(equal < args.seeds or not quick)


if __name__ == "__main__":
    main()
