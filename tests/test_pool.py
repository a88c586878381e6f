"""The pool, with actors that sleep in place of scoring."""

import os
import time
from types import SimpleNamespace

import pytest
import ray
from toys import drain

from raynas.cluster.failures import Lost
from raynas.cluster.pool import Pool

pytestmark = pytest.mark.usefixtures("cluster")
WORK = SimpleNamespace(factor=10, is_long=False)
PATHS = [(i,) for i in range(40)]
SCORES = [(path, 10 * path[0]) for path in PATHS]


def sleeper(fault=None, **options):
    class Sleeper:
        def ready(self):
            pass

        def run(self, work, paths):
            if fault == "dies":
                os._exit(1)
            time.sleep(600 if fault == "hangs" else 0.02 * len(paths))
            return [work.factor * path[0] for path in paths]

    return ray.remote(Sleeper).options(**{"num_cpus": 0} | options).remote()


@pytest.mark.parametrize("fault", ["dies", "hangs"])
def test_a_dead_or_late_worker_loses_and_doubles_nothing(fault):
    pool = Pool([sleeper(fault), sleeper()], sleeper, 0, lambda: 0, 60)
    assert drain(pool, WORK, PATHS) == SCORES
    assert (pool.retries, pool.collect(WORK)) == (1, {})


def test_it_grows_with_a_backlog_and_lets_go_when_idle():
    pool = Pool([], sleeper, 1, lambda: 3, idle_seconds=0.5)
    assert len(pool.evaluators) == 1
    assert drain(pool, WORK, PATHS) == SCORES
    pool.release_idle()
    assert len(pool.evaluators) == 3
    time.sleep(0.5)
    pool.release_idle()
    assert pool.width == 1
    pool.stop()


def test_nothing_waits_for_an_evaluator_that_finds_no_room():
    pool = Pool([sleeper()], lambda: sleeper(num_gpus=1), 0, lambda: 2, 60)
    assert drain(pool, WORK, PATHS) == SCORES
    assert (pool.ready, pool.width) == (1, 3)
    pool.stop()


def test_a_late_score_from_older_weights_is_not_taken():
    pool = Pool([sleeper()], sleeper, 0, lambda: 0, 60)
    pool.submit(older := SimpleNamespace(factor=3, is_long=False), PATHS)
    assert pool.collect(older) == {}
    assert drain(pool, WORK, PATHS) == SCORES


def test_losing_the_last_scorer_is_reported():
    with pytest.raises(Lost):
        drain(Pool([sleeper("dies")], sleeper, 0, lambda: 0, 60), WORK, PATHS)
