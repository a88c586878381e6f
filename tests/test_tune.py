"""PDNASSearch and the trainables in a real Tuner."""

import math
import signal
from collections import Counter

import pytest
import ray
from processes import Command, wait_until
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter
from scipy.stats import kendalltau
from toys import chain, draw

import raynas
from raynas.tune import PDNASSearch, pareto_front
from raynas.tune.warm_start import RunOpinion

pytestmark = pytest.mark.usefixtures("cluster")
CUBE = {name: tune.choice([0, 1, 2]) for name in "abc"}

STUDY = """
import sys, time
from pathlib import Path
from ray import tune
import raynas

folder = Path(sys.argv[1])

def train(config):
    (folder / f"started {config['x']}").touch()
    while len(list(folder.glob("started *"))) > 4 and not (folder / "go").exists():
        time.sleep(0.05)
    return {"loss": (config["x"] - 9) ** 2}

with raynas.connect(num_cpus=2):
    if tune.Tuner.can_restore(str(folder / "study")):
        tuner = tune.Tuner.restore(str(folder / "study"), train)
    else:
        searcher = raynas.tune.PDNASSearch(metric="loss", mode="min", seed=0)
        tuner = tune.Tuner(
            train,
            param_space={"x": tune.randint(0, 12)},
            tune_config=tune.TuneConfig(
                search_alg=searcher, num_samples=12, max_concurrent_trials=2, reuse_actors=True
            ),
            run_config=tune.RunConfig(name="study", storage_path=str(folder), verbose=0),
        )
    print(sorted(trial.config["x"] for trial in tuner.fit() if "loss" in (trial.metrics or {})))
"""


@pytest.fixture
def fit(tmp_path):
    def fit(trainable, searcher, space=None, **options):
        config = tune.TuneConfig(search_alg=searcher, reuse_actors=True, **options)
        run = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
        return tune.Tuner(trainable, param_space=space, tune_config=config, run_config=run).fit()

    return fit


def test_a_budget_of_100_on_27_configs_runs_27_and_mixed_modes_give_the_front(fit):
    def train(config):
        a, b, c = config.values()
        return {"acc": 2 * a + b - c, "cost": {"ms": a + b + c}}

    goals = {"metric": ["acc", "cost/ms"], "mode": ["max", "min"]}
    results = fit(train, ConcurrencyLimiter(PDNASSearch(**goals, seed=0), 3), CUBE, num_samples=100)
    assert len(results) == len({tuple(trial.config.values()) for trial in results}) == 27
    front = [tuple(trial.config.values()) for trial in pareto_front(results, **goals)]
    assert front == [(2, 2, 0), (2, 1, 0), (2, 0, 0), (1, 0, 0), (0, 0, 0)]

    again = PDNASSearch(CUBE, **goals)
    again.add_evaluated_trials(results)
    assert again.suggest("t") == PDNASSearch.FINISHED


def test_asha_with_failed_nan_and_silent_trials(fit):
    def train(config):
        if config["x"] == 0:
            raise ValueError("a failing trial")
        for epoch in range(4):
            loss = math.nan if config["x"] == 1 else config["x"] / (1 + epoch)
            tune.report({"loss": loss} | ({} if config["x"] == 2 else {"ms": 1}))

    searcher = PDNASSearch(metric=["loss", "ms"], mode=["min", "min"], seed=0)
    scheduler = ASHAScheduler(metric="loss", mode="min", max_t=4, reduction_factor=2)
    results = fit(train, searcher, {"x": tune.randint(0, 14)}, scheduler=scheduler, num_samples=-1)
    assert sorted(trial.config["x"] for trial in results) == list(range(14))
    assert results.num_errors == 1
    assert min(trial.metrics["training_iteration"] for trial in results if not trial.error) < 4
    assert pareto_front(results, ["loss", "ms"], ["min", "min"])[0].config["x"] >= 3


def test_objects_reach_trials_points_and_limits_as_themselves(fit):
    def train(config):
        return {"y": config["f"](config["data"]), "name": config["f"].__name__}

    space = {
        "f": tune.choice([min, max, sum, len]),
        "data": range(1, 5),
        "pair": tune.choice([(1, abs)]),
    }
    searcher = PDNASSearch(
        points_to_evaluate=[{"f": max, "pair": (1, abs)}],
        limits={"y": 9},
        cost=lambda config: {"y": config["f"](config["data"])},
    )
    results = fit(train, searcher, space, metric="y", mode="min", num_samples=10)
    names = [trial.metrics["name"] for trial in results]
    assert names[0] == "max" and sorted(names) == ["len", "max", "min"]
    assert results.get_best_result().config == {"f": min, "data": range(1, 5), "pair": (1, abs)}


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (CUBE, {"metric": "acc", "mode": "min"}, "make them agree"),
        (CUBE, {"metric": "loss", "mode": "max"}, "make them agree"),
        (CUBE | {"d": tune.sample_from(lambda _: 1)}, {}, "'d' is a sample_from"),
        (CUBE | {"d": tune.grid_search([1, 2])}, {}, "'d' is a grid_search"),
        (CUBE, {"num_samples": 20}, "no trial has reported the metric 'acc'.*'accu'"),
    ],
)
def test_mistakes_raise(fit, space, options, message):
    searcher = PDNASSearch(metric=["acc", "ms"], mode=["max", "min"])
    with pytest.raises(Exception, match=message):
        fit(lambda config: {"accu": 1, "ms": 1}, searcher, space, **options)


def test_a_study_too_short_to_abort_still_reports_the_missing_metric(fit):
    results = fit(lambda config: {"accu": 1}, PDNASSearch(metric="acc", mode="max"), CUBE)
    assert "no trial has reported the metric 'acc'" in str(results.errors[0])


def test_a_restore_with_trials_running_completes_the_budget(preloading, tmp_path):
    first = Command(tmp_path, program=("-c", STUDY), env=preloading)
    wait_until(lambda: len(list(tmp_path.glob("started *"))) >= 5)
    first.send_signal(signal.SIGINT)
    assert str(list(range(12))) not in first.finish(tracebacks=True)
    (tmp_path / "go").touch()
    assert str(list(range(12))) in Command(tmp_path, program=("-c", STUDY), env=preloading).finish()


def test_scoring_on_a_run_s_supernet_with_reused_actors_and_a_warm_start(fit, finished):
    searcher = PDNASSearch(
        metric="accuracy", mode="max", warm_start=finished.run.folder.location, seed=0
    )
    results = fit(
        raynas.tune.score_paths(finished), searcher, num_samples=12, max_concurrent_trials=1
    )
    assert results[0].metrics["accuracy"] == pytest.approx(finished.best.accuracy, abs=0.01)
    space = finished.supernet.space
    paths = [space.path(trial.config["architecture"]) for trial in results]
    expected = [
        (s.loss, space.cost(p)["macs"])
        for s, p in zip(finished.scorer().score(paths), paths, strict=True)
    ]
    assert [(trial.metrics["loss"], trial.metrics["macs"]) for trial in results] == expected
    assert max(Counter(trial.metrics["pid"] for trial in results).values()) > 6


def test_a_run_s_opinion_follows_its_supernet(finished):
    space = finished.supernet.space
    paths = draw(space, 81)
    accuracy = [score.merit for score in finished.scorer().score(paths)]
    assert kendalltau(RunOpinion(finished)(space.rows(paths)), accuracy)[0] > 0.4


def test_stand_alone_training_goes_on_from_its_checkpoint(tmp_path):
    trainable = raynas.tune.train_paths(chain, "digits", training={"epochs": 3})
    config = {"architecture": trainable.space.architecture((0, 1, 2, 0))}
    straight, restored = (ray.remote(trainable).remote(config) for _ in "ab")
    straight.train.remote()
    restored.restore.remote(straight.save.remote(str(tmp_path)))
    first, second = ray.get([straight.train.remote(), restored.train.remote()])
    assert (first["loss"], first["training_iteration"]) == (second["loss"], 2)


def test_training_paths_stand_alone_with_searched_training_settings(fit):
    trainable = raynas.tune.train_paths(chain, "digits", training={"epochs": 4})
    searcher = PDNASSearch(trainable.space, "accuracy", "max", limits={"macs": "40k"}, seed=0)
    space = {"training": {"learning_rate": tune.choice([1e-6, 0.05])}}
    results = fit(trainable, searcher, space, num_samples=5, max_concurrent_trials=1)
    learned = {
        (t.config["training"]["learning_rate"], t.metrics["accuracy"] > 0.8) for t in results
    }
    assert learned == {(1e-6, False), (0.05, True)}
    assert all(
        t.metrics["training_iteration"] == 4 and t.metrics["macs"] <= 40_000 for t in results
    )
