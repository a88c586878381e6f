"""The actors, driven directly."""

from contextlib import contextmanager

import numpy as np
import pytest
import ray
import torch
from torch import nn
from toys import chain, drain, draw, scoring_sets, supernet_of

from raynas import Choice, RaynasError
from raynas.cluster.actors import Cargo, Trainee
from raynas.cluster.failures import fetch
from raynas.cluster.layout import ClusterSettings, resolve
from raynas.cluster.shipping import ship
from raynas.cluster.workers import Workers
from raynas.data.splits import TRAIN
from raynas.engine.device import to_arrays
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.engine.work import Problem, ScorePaths
from raynas.tasks.classification import Classification

CPU = torch.device("cpu")
TRAINING = TrainingSettings(batch=33, precision="fp32")  # ranks get unequal shares


@contextmanager
def workers_of(supernet, digits, **cluster):
    scoring, sets = ScoringSettings(block=64), scoring_sets(digits, 50)
    problem, splits = (
        Problem(supernet, Classification(), {}, *sets),
        {TRAIN: ship(digits.split(TRAIN))},
    )
    cluster = resolve(ClusterSettings(threads=1, **cluster), TRAINING.batch, can_grow=False)
    workers = Workers(Cargo(ship(problem), ship(Trainee(supernet)), splits), cluster)
    try:
        workers.start(print)
        workers.configure(TRAINING, scoring, 0, 0, to_arrays(supernet.state_dict()))
        yield workers, Scorer(supernet, *sets, scoring, CPU)
    finally:
        workers.stop()


def test_two_ranks_match_one_and_leave_unsampled_weights_alone(cluster, digits):
    def without_norms(channels, classes):
        choice = Choice({name: nn.Conv2d(4, 4, 3) for name in "ab"})
        return nn.Sequential(
            nn.Conv2d(channels, 4, 3), choice, nn.Flatten(), nn.Linear(64, classes)
        )

    supernet = supernet_of(without_norms)
    with workers_of(supernet, digits, trainers=2, evaluators=0) as (workers, _):
        workers.train([(1,)] * 2, 1)
        _, before = workers.snapshot()
        workers.train([(0,)] * 3, 1)
        (_, first), (_, second) = fetch([trainer.state.remote() for trainer in workers.trainers])
    alone = Trainer(supernet, digits.split(TRAIN), TRAINING, 0, CPU)
    alone.train([(1,)] * 2 + [(0,)] * 3)
    np.testing.assert_equal(first, second)
    for name, expected in alone.state().items():
        np.testing.assert_allclose(first[name], expected, atol=1e-5)
        if "network" in name:
            assert np.array_equal(first[name], before[name]) == (".options.1." in name)


def test_evaluators_give_the_scores_of_one_process(cluster, digits):
    supernet = supernet_of(chain)
    paths = sorted(draw(supernet.space, 81))
    with workers_of(supernet, digits, trainers=1, evaluators=2, min_evaluators=2) as (
        workers,
        scorer,
    ):
        workers.pool.submit(work := ScorePaths(workers.weights), [])
        while workers.pool.ready < 3:
            workers.pool.collect(work)
        assert drain(workers.pool, work, paths) == list(
            zip(paths, scorer.score(paths), strict=True)
        )


@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [
        ([{"CPU": 2}], {}, ("cpu", 2, 1, 1)),
        ([{"CPU": 2}], {"evaluators": 1}, ("cpu", 1, 1, 2)),
        ([{"CPU": 64}], {}, ("cpu", 8, 4, 8)),
        ([{"CPU": 4}, {"CPU": 16, "GPU": 2}, {"CPU": 16, "GPU": 4}], {}, ("cuda", 1, 4, 6)),
    ],
)
def test_the_layout_follows_the_cluster(monkeypatch, nodes, given, expected):
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": n} for n in nodes])
    layout = resolve(ClusterSettings(**given), batch=64, can_grow=False)
    assert (layout.device, layout.threads, layout.trainers, layout.capacity()) == expected


def test_trainers_that_cannot_fit_are_refused(cluster):
    with pytest.raises(RaynasError, match="1 GPU each do not fit"):
        resolve(ClusterSettings(device="cuda"), batch=64, can_grow=False)


def test_a_range_of_trainers_and_packed_evaluators_follow_the_nodes(monkeypatch):
    nodes = [{"Alive": True, "Resources": {"CPU": 8, "GPU": 2}} for _ in range(3)]
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    settings = ClusterSettings(trainers=4, min_trainers=3, evaluators_per_gpu=3)
    layout = resolve(settings, batch=64, can_grow=True)
    assert (layout.ranks(), layout.most_evaluators(4)) == (4, 6)
    assert layout.resources(3) == {"num_cpus": 1, "num_gpus": 0.3333}
    nodes[0]["Alive"] = nodes[1]["Alive"] = False
    assert (layout.capacity(), layout.ranks()) == (2, 3)
