"""How scoring scales with actors, what the driver can take, and how fast lost work flows again.

    python benchmarks/scaling.py [efficiency] [throughput] [memory] [recovery]

The evaluators sleep in place of a GPU. Ray, the pool, the searcher, the discriminator actor and the
run's record are the real ones, on a 13^21 space.
"""

import argparse
import gc
import time
import tracemalloc
from contextlib import closing, contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import psutil
import ray
from chaos import processes_of, signal_all

import raynas
from raynas.cluster.local import local_cluster
from raynas.cluster.pool import Pool
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.pipeline.display import Display
from raynas.pipeline.plan import Plan
from raynas.pipeline.stages.scoring import Scoring
from raynas.pipeline.stages.search import SearchSupernet
from raynas.pipeline.stages.stage import Search
from raynas.request.settings import parse_settings
from raynas.results.record import Record
from raynas.scores import Score
from raynas.space.limits import Feasible
from raynas.space.shrunk import Shrunk
from raynas.space.space import Decision, Space
from raynas.store.folder import Folder
from raynas.store.run import Manifest, Run, put_arrays

SLEEP = 0.5
SPACE = Space(
    [Decision(f"layer{i}", tuple(f"op{o}" for o in range(13))) for i in range(21)],
    {frozenset({((i, o),)}): (1000 * (o + i), o) for i in range(21) for o in range(13)},
)
FEASIBLE = Feasible(SPACE)
SETTINGS = parse_settings({"data": "digits", "method": "pdnas-paper"})
NAP = SimpleNamespace(is_long=False)


class Sleeper:
    def __init__(self, seconds):
        self.seconds = seconds

    def ready(self):
        pass

    def run(self, work, paths):
        time.sleep(self.seconds * len(paths))
        return [Score(sum(path) / 252, 0.01, 1.0, (0.5,) * 8) for path in paths]


class SleepingPool(Pool):
    """Deals a nap in place of any work, since raynas's own would make each actor import torch."""

    def submit(self, work, paths):
        super().submit(NAP, paths)

    def collect(self, work):
        return super().collect(NAP)


@contextmanager
def pool_of(actors, seconds, cpus=0):
    create = partial(ray.remote(Sleeper).options(num_cpus=cpus).remote, seconds)
    pool = SleepingPool([], create, actors, lambda: actors, 60)
    pool.submit(NAP, [])
    try:
        while pool.ready < actors:
            pool.collect(NAP)
        yield pool
    finally:
        pool.stop()


@contextmanager
def new_record():
    with TemporaryDirectory() as location:
        folder = Folder(location)
        name = put_arrays(folder, "checkpoints", {})
        manifest = Manifest(
            settings={},
            shape=(1, 1, 1),
            classes=[],
            data_fingerprint="",
            space_fingerprint="",
            splits=name,
            checkpoint=name,
        )
        record = Record(Run.create(folder, manifest), SETTINGS, SPACE, time.monotonic())
        discriminator = RemoteDiscriminator(SPACE, SETTINGS.rule, record.scores)
        discriminator.start()
        with closing(discriminator):
            yield record, discriminator


def new_search(kind, count, pool, record, discriminator):
    """A search at a step of its own, which has no trainers and writes only when it ends."""
    record.commit(step=len(record.scores))
    search = {"evaluations": count, "asynchronous": kind == "asynchronous"}
    settings = parse_settings({"data": "digits", "search": search, "checkpoint_seconds": 3600})
    plan = Plan(settings, (SearchSupernet(),), SimpleNamespace(feasible=FEASIBLE))
    workers = SimpleNamespace(pool=pool, weights=None, trainers=[], scorer_notes=list)
    return Search(plan, record, workers, discriminator, Display(shown=False))


def work(kind, count, pool, record, discriminator, shrunk=None):
    """The seconds that `count` evaluations take, until they are written."""
    search = new_search(kind, count, pool, record, discriminator)
    search.shrunk = shrunk or Shrunk()
    began = time.perf_counter()
    if kind == "labelling":
        Scoring(search).evaluate(FEASIBLE.unseen(count, np.random.default_rng(search.step), ()))
    else:
        SearchSupernet().run(search)
    record.commit()
    if shrunk:  # this returns once the actor has taken in every score
        discriminator.scores([(0,) * 21])
    assert len(record.scores[search.step]) == count
    return time.perf_counter() - began


@contextmanager
def shrunk_run():
    """A record whose discriminator has been fitted, and the shrunk space."""
    with new_record() as (record, discriminator):
        with pool_of(1, 0) as pool:
            work("labelling", 200, pool, record, discriminator)
        discriminator.shrink(0)
        yield record, discriminator, Shrunk(discriminator.scores, 0.1)


KINDS = ("labelling", "asynchronous", "generational")


def efficiency():
    print(f"| Actors | {' | '.join(KINDS)} |\n|---|---|---|---|")
    met = True
    with raynas.connect(), shrunk_run() as run:
        for actors in (1, 4, 16, 32):
            count = 25 * actors
            with pool_of(actors, SLEEP) as pool:
                shares = [count * SLEEP / actors / work(kind, count, pool, *run) for kind in KINDS]
            print(f"| {actors} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)
            met &= min(shares[:2]) >= 0.9
    return met


def throughput():
    with raynas.connect(), shrunk_run() as run, pool_of(2, 0) as pool:
        rates = [20_000 / work(kind, 20_000, pool, *run) for kind in KINDS]
    print(
        "Evaluations a second:",
        "; ".join(f"{k} {r:,.0f}" for k, r in zip(KINDS, rates, strict=True)),
    )
    return min(rates) >= 5000


def memory():
    sizes = []
    with raynas.connect(), pool_of(2, 0) as pool:
        for count in (10_000, 100_000):
            with new_record() as run:
                gc.collect()
                tracemalloc.start()
                work("labelling", count, pool, *run)
                sizes.append(tracemalloc.get_traced_memory()[1] / count)
                tracemalloc.stop()
            print(f"Driver's peak memory at {count:,}: {sizes[-1]:,.0f} bytes an evaluation")
    return sizes[1] <= 1.1 * sizes[0]


def recovery():
    """With Ray's own health checks: from a fault until the paths that it caught are scored."""
    met = True
    with local_cluster(3) as cluster, raynas.connect(cluster.address), pool_of(3, SLEEP, 1) as pool:
        faults = [
            ("killed actor", psutil.Process.kill, 5),
            ("frozen node", psutil.Process.suspend, 15),
        ]
        for node, (fault, action, target) in zip(cluster.worker_nodes, faults, strict=False):
            while pool.ready < 3:
                pool.collect(NAP)
            paths = FEASIBLE.unseen(9, np.random.default_rng(target), ())
            pool.submit(NAP, paths)
            while not (scores := pool.collect(NAP)):
                pass
            processes = processes_of(node)
            actors = [p for p in processes if "Sleeper" in p.name()]
            signal_all(actors if fault == "killed actor" else processes, action)
            began, retries = time.perf_counter(), pool.retries
            while len(scores) < len(paths):
                scores |= pool.collect(NAP)
            seconds = time.perf_counter() - began
            print(f"After a {fault}: {seconds:.1f} s; chunks redealt: {pool.retries - retries}")
            met &= seconds < target and pool.retries > retries
        signal_all(processes, psutil.Process.kill)
    return met


def main():
    parts = {part.__name__: part for part in (efficiency, throughput, memory, recovery)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    missed = [name for name in parser.parse_args().parts if not parts[name]()]
    print("Missed:", ", ".join(missed) or "nothing")
    raise SystemExit(bool(missed))


if __name__ == "__main__":
    main()
