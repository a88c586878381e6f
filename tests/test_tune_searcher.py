"""PDNASSearch, called as Tune calls it."""

import json
import math
import pickle

import numpy as np
import pytest
from ray import tune
from ray.tune.search import Searcher
from toys import Tangle, supernet_of

from raynas import RaynasError
from raynas.space.diagram import UNREACHED
from raynas.space.limits import Feasible
from raynas.tune import PDNASSearch
from raynas.tune.config_space import ConfigSpace
from raynas.tune.ranges import range_values

MIXED = {
    "lr": tune.loguniform(1e-5, 1e-1),
    "net": {"width": tune.qrandint(8, 64, 8), "act": tune.choice(["relu", "gelu", "tanh"])},
    "drop": [tune.uniform(0, 1), 0.5],
    "epochs": 3,
}


def mixed_loss(config):
    net = config["net"]
    return (
        (math.log10(config["lr"]) + 3) ** 2
        + abs(net["width"] - 40) / 16
        + (net["act"] != "gelu")
        + 4 * (config["drop"][0] - 0.3) ** 2
    )


def searcher_of(space=MIXED, **options):
    return PDNASSearch(space, **{"metric": "loss", "mode": "min", "seed": 0} | options)


def drive(searcher, trials, loss=mixed_loss):
    configs = []
    for trial in range(trials):
        if (config := searcher.suggest(f"t{trial}")) == Searcher.FINISHED:
            break
        searcher.on_trial_complete(f"t{trial}", {"loss": loss(config)})
        configs.append(config)
    return configs


@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(-2, 3),
        tune.qrandint(1, 9, 3),
        tune.qrandint(0, 4, 1),
        tune.lograndint(1, 9),
        tune.qlograndint(2, 12, 2),
        tune.quniform(0, 0.5, 0.1),
        tune.qloguniform(0.5, 2, 0.5),
    ],
)
def test_a_stepped_range_has_the_values_that_tune_draws(domain):
    drawn = domain.sample(size=2000, random_state=np.random.default_rng(0))
    values, positions = range_values("x", domain)
    assert values == sorted({round(x, 9) for x in np.asarray(drawn).tolist()})
    assert {type(value) for value in values} == {type(domain.sample())}
    assert (positions[0], positions[-1]) == (0, 1)


@pytest.mark.parametrize(
    "domain",
    [
        tune.uniform(-1, 3),
        tune.loguniform(1e-6, 1),
        tune.randn(5, 2),
        tune.randint(0, 10**12),
        tune.quniform(0, 1000, 0.01),
    ],
)
def test_a_wide_range_follows_tune_s_distribution(domain):
    drawn = domain.sample(size=4000, random_state=np.random.default_rng(0))
    values, _ = range_values("x", domain)
    shares = np.searchsorted(values, np.quantile(drawn, [0.1, 0.5, 0.9])) / len(values)
    assert shares == pytest.approx([0.1, 0.5, 0.9], abs=0.03)
    assert domain.is_valid(values[0]) and domain.is_valid(values[-1])


def test_a_mixed_space_is_optimised_and_keeps_its_shape():
    configs = drive(searcher_of(), 70)
    best = min(configs, key=mixed_loss)
    assert mixed_loss(best) < 0.05
    assert (best["net"], best["epochs"], best["drop"][1]) == ({"width": 40, "act": "gelu"}, 3, 0.5)


def test_a_conditional_space_is_exhausted_without_repeats():
    optimisers = [{"kind": "sgd", "momentum": tune.choice([0, 0.9])}, {"kind": "adam"}]
    space = {"optimiser": tune.choice(optimisers), "layers": tune.choice([1, 2, 2, True])}
    configs = drive(searcher_of(space), 100, lambda config: 0)
    assert len(configs) == len({json.dumps(config) for config in configs}) == 3 * 3


def test_given_points_run_first_exactly_and_once():
    point = {"lr": 0.00123, "net": {"width": 20, "act": "tanh"}, "drop": [0.1, 0.5]}
    configs = drive(searcher_of(points_to_evaluate=[point, point]), 3)
    assert configs[0] == point | {"epochs": 3} != configs[1]


def test_a_given_point_that_is_a_past_result_does_not_run():
    searcher = searcher_of({"x": tune.choice([1, 2])}, points_to_evaluate=[{"x": 1}])
    searcher.add_evaluated_point({"x": 1}, 0.5)
    assert drive(searcher, 5, lambda config: 0) == [{"x": 2}]


def test_past_results_are_not_repeated_and_steer():
    past = drive(searcher_of(seed=1), 40)
    rewards = list(map(mixed_loss, past))
    by_argument, by_method = (
        searcher_of(points_to_evaluate=past, evaluated_rewards=rewards),
        searcher_of(None),
    )
    for config, reward in zip(past, rewards, strict=True):
        by_method.add_evaluated_point(config, reward)
    by_method.set_search_properties(None, None, MIXED)
    configs = drive(by_argument, 8)
    assert configs == drive(by_method, 8)
    assert not any(config in past for config in configs)
    assert np.median([*map(mixed_loss, configs)]) < np.median([*map(mixed_loss, past[:8])]) / 2


@pytest.mark.parametrize("before", [5, 40])
def test_trials_a_restore_and_five_more_equal_the_straight_run(tmp_path, before):
    straight, first = drive(searcher_of(), before + 5), searcher_of()
    drive(first, before - 1)
    in_flight = first.suggest("late")
    first.save(tmp_path / "state")
    restored = searcher_of(seed=None)
    restored.restore(tmp_path / "state")
    for searcher in (restored, pickle.loads(pickle.dumps(first))):
        searcher.on_trial_complete("unknown", {"loss": -99})
        searcher.on_trial_complete("late", {"loss": mixed_loss(in_flight)})
        assert drive(searcher, 5) == straight[before:]
    other = searcher_of({"x": tune.uniform(0, 1)})
    other.restore(tmp_path / "state")
    with pytest.raises(RaynasError, match="another space"):
        other.suggest("t")


def test_failed_and_empty_trials_count_and_early_stopped_ones_keep_their_last_value():
    searcher = searcher_of()
    for trial in "abcde":
        searcher.suggest(trial)
    searcher.on_trial_result("a", {"loss": 2.0})
    searcher.on_trial_complete("a")
    searcher.on_trial_result("b", {"loss": 1.0})
    searcher.on_trial_complete("b", error=True)
    searcher.on_trial_complete("c", {"loss": math.nan})
    searcher.on_trial_complete("d", {"loss": -math.inf})
    searcher.on_trial_complete("e", {"other": 1})
    expected = [2, math.nan, math.nan, -math.inf, math.nan]
    np.testing.assert_equal(np.ravel(searcher.get_state()["objectives"]), expected)
    assert min(map(mixed_loss, drive(searcher, 60))) < 0.5


def test_limits_are_checked_before_a_trial():
    space = {name: tune.randint(0, 6) for name in "abc"}
    searcher = searcher_of(space, limits={"size": 2}, cost=lambda c: {"size": sum(c.values())})
    configs = drive(searcher, 100, lambda config: -sum(config.values()))
    assert len(configs) == 10
    assert max(sum(config.values()) for config in configs) == 2


def test_a_raynas_space_brings_its_costs_and_joins_other_domains():
    space = supernet_of(Tangle).space
    searcher = searcher_of(space, limits={"macs": "30k"})
    assert searcher.set_search_properties(None, None, {"lr": tune.uniform(0, 1)})
    configs = drive(searcher, 30, lambda config: config["lr"])
    assert max(space.cost(space.path(c["architecture"]))["macs"] for c in configs) <= 30_000
    assert min(config["lr"] for config in configs) < 0.02


@pytest.mark.parametrize("extra", [{}, {"lr": tune.uniform(0, 1)}])
@pytest.mark.parametrize(
    "limits", [{"latency": "5ms"}, {"latency": 5}, {"latency": "5000us", "macs": "30k"}]
)
def test_every_cost_of_a_table_with_latency_is_a_limit(limits, extra):
    space = supernet_of(Tangle).space
    space = space.with_latency((when, cost[0] / 6000) for when, cost in space.charges.items())
    searcher = searcher_of(space, limits=limits)
    searcher.set_search_properties(None, None, extra)

    def cost(config):
        return space.cost(space.path(config["architecture"]))

    costs = list(map(cost, drive(searcher, 12, lambda config: -cost(config)["latency"])))
    assert len(costs) == 12
    assert all(c["latency"] <= 5 and c["macs"] <= 30_000 for c in costs)


def test_a_latency_from_a_cost_function_is_in_milliseconds():
    space = {"x": tune.randint(1, 9)}
    searcher = searcher_of(space, limits={"latency": "3ms"}, cost=lambda c: {"latency": c["x"]})
    assert sorted(config["x"] for config in drive(searcher, 9, lambda config: 0)) == [1, 2, 3]


@pytest.mark.parametrize(
    "domain",
    [
        tune.choice([1, 1, 1, 2]),
        tune.lograndint(1, 1000),
        tune.lograndint(1, 10**6),
        tune.qlograndint(2, 200, 2),
        tune.qloguniform(0.001, 1, 0.001),
        tune.qloguniform(1e-5, 1, 1e-5),
        tune.quniform(0, 1, 0.5),
        tune.qrandint(0, 10, 5),
        tune.qrandn(0, 1, 0.5),
    ],
)
def test_values_start_as_likely_as_tune_makes_them(domain):
    rng, configs = np.random.default_rng(0), ConfigSpace({"x": domain}, None, {})
    theirs = np.sort(domain.sample(size=8000, random_state=rng))
    completed = configs.space.complete(np.full((8000, 1), UNREACHED), rng)
    for paths in (Feasible(configs.space).sample(8000, rng), completed):
        ours = np.sort([configs.config(path)["x"] for path in paths])
        below = [np.searchsorted(values, ours + 1e-9) for values in (ours, theirs)]
        assert abs(below[0] - below[1]).max() < 0.03 * 8000


RATE = tune.loguniform(1e-5, 1)
ADAM = {"name": "adam", "lr": RATE}
OPTIMISERS = {"o": tune.choice([ADAM, {"name": "sgd", "lr": RATE, "momentum": tune.uniform(0, 1)}])}


def test_a_branch_with_more_ranges_is_no_likelier():
    searcher = searcher_of(OPTIMISERS)
    names = [searcher.suggest(f"t{trial}")["o"]["name"] for trial in range(200)]
    assert 80 < names.count("adam") < 120


@pytest.mark.parametrize("seed", range(6))
def test_the_better_branch_is_found_though_most_of_it_is_worse(seed):
    def loss(config):
        rate = math.log10(config["o"]["lr"])
        return (rate + 3) ** 2 if config["o"]["name"] == "adam" else 0.3 + (rate + 1) ** 2 / 50

    configs = drive(searcher_of(OPTIMISERS, seed=seed), 40, loss)
    assert min(map(loss, configs)) < 0.05
    assert sum(config["o"]["name"] == "adam" for config in configs[-10:]) >= 5


ONE = {"x": tune.choice([1, 2])}


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"a": {"b": tune.grid_search([1])}}, {}, "'a/b' is a grid_search.*tune.choice"),
        ({"a": tune.sample_from(lambda _: 1)}, {}, "'a' is a sample_from.*in the trainable"),
        ({"a": 1}, {}, "nothing to search"),
        ({"a": tune.randint(3, 3)}, {}, "no values"),
        ({"a": tune.choice([])}, {}, "no options"),
        ("nasbench201", {}, "raynas.Supernet"),
        (ONE, {"metric": None}, "needs metric="),
        (ONE, {"metric": ["a", "b"]}, "one mode for each"),
        (ONE, {"mode": "best"}, "'min' or 'max'"),
        (ONE, {"limits": {"macs": 1}}, "pass cost="),
        (ONE, {"limits": {"ms": 1}, "cost": lambda c: {"ms": 2}}, "none of 2 configs"),
        (ONE, {"limits": {"ms": 1}, "cost": lambda c: 2}, "must return a dict"),
        (ONE, {"points_to_evaluate": [{"x": 3}]}, "'x' is 3, which is not among"),
        (ONE, {"points_to_evaluate": [{}]}, "no value is given for 'x'"),
        (ONE, {"points_to_evaluate": [{"x": 1, "xx": 1}]}, "no 'xx'"),
        (ONE, {"points_to_evaluate": [{"x": 1}], "evaluated_rewards": []}, "one entry for each"),
        (ONE, {"points_to_evaluate": [{"x": 2}], "limits": {"x": 1}, "cost": dict}, "breaks"),
    ],
)
def test_bad_arguments_are_explained(space, options, message):
    with pytest.raises(RaynasError, match=message):
        searcher_of(space, **options).suggest("t")
