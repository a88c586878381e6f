import hashlib
from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.stats import chisquare
from toys import Tangle, additive_space, cells, draw, supernet_of

from raynas import RaynasError
from raynas.space.counting import EXACT_UP_TO
from raynas.space.front import non_dominated
from raynas.space.limits import Feasible, Limits
from raynas.space.priors import Prior
from raynas.space.probable import Probable
from raynas.space.space import Decision, Space, as_paths


def test_paths_and_architectures_convert_both_ways():
    space = supernet_of(Tangle).space
    paths = draw(space, 10_000)
    # outer: 1 + 3; tied: 3; repeat: 3; the cell's nodes keep 1 of 2 and 1 of 3 edges of 2 options
    assert len(paths) == space.size == 4 * 3 * 3 * (2 * 2) * (3 * 2)
    assert all(space.path(space.architecture(path)) == path for path in paths)
    plain = next(a for a in map(space.architecture, paths) if a["outer"] == "plain")
    assert not any(name.startswith("outer.") for name in plain)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ({"cell.0->1": "conv"}, "no option for cell.0->2, cell.1->2"),
        ({"cell.0-1": "conv"}, "did you mean 'cell.0->1'"),
        ({"cell.0->1": "cnv"}, "did you mean 'conv'"),
    ],
)
def test_a_wrong_architecture_is_explained(architecture, message):
    with pytest.raises(RaynasError, match=message):
        supernet_of(cells).space.path(architecture)


def test_a_mutation_is_one_edit_and_stays_in_the_space():
    rng = np.random.default_rng(0)
    space = supernet_of(Tangle).space
    paths = space.rows(draw(space, 10_000))
    edited = space.mutate(paths, rng)
    assert set(as_paths(edited)) <= set(as_paths(paths))
    assert (((paths != edited) & (paths >= 0) & (edited >= 0)).sum(1) == 1).all()


def test_paths_that_differ_in_a_dead_edge_compute_the_same():
    space = supernet_of(cells).space
    assert space.canonical((1, 1, 0)) == space.canonical((2, 1, 0))
    assert space.canonical((1, 1, 1)) != space.canonical((2, 1, 1))
    assert space.cost((1, 1, 0))["macs"] > space.cost((2, 1, 0))["macs"]


@pytest.mark.parametrize("seed", range(12))
def test_draws_are_uniform_over_exactly_the_feasible_paths(seed):
    rng = np.random.default_rng(seed)
    space = additive_space(rng.integers(1, 10**6, (4, 3, 2)))
    every = np.array(list(product(range(3), repeat=4)))
    costs = space.costs(every)
    macs, params = costs[rng.integers(len(costs))].tolist()  # a path lies on the limits
    limits = Limits(macs=macs, params=params if seed % 2 else None)
    expected = set(as_paths(every[(costs <= [macs, limits.params or np.inf]).all(1)]))
    feasible = Feasible(space, limits)
    assert (feasible.count, feasible.count_is_exact) == (len(expected), True)
    assert sorted(feasible.unseen(100, rng, ())) == sorted(expected)
    counts = Counter(as_paths(feasible.sample(4000, rng)))
    assert set(counts) == expected
    assert max(counts.values()) < 2 * 4000 / len(expected)


@pytest.mark.parametrize("macs", [None, 30_000])
def test_each_reached_choice_takes_its_options_equally_often_within_the_limits(macs):
    space = supernet_of(Tangle).space
    paths = [p for p in draw(space, 10_000) if space.cost(p)["macs"] <= (macs or np.inf)]
    odds = np.where(space.rows(paths) >= 0, 1 / space.sizes, 1).prod(1)
    feasible = Feasible(space, Limits(macs=macs))
    counts = Counter(as_paths(feasible.sample(20_000, np.random.default_rng(0))))
    assert set(counts) == set(paths)
    assert chisquare([counts[path] for path in paths], 20_000 * odds / odds.sum()).pvalue > 0.001
    assert (feasible.count, feasible.count_is_exact) == (len(paths), True)


def test_an_even_prior_draws_a_nested_space_as_no_prior_does():
    inner = [Decision(f"c{i}", ("a", "b", "c"), frozenset({((0, 1),)})) for i in range(1, 4)]
    charges = {frozenset({((i, o),)}): (10 * o, 0) for i in range(1, 4) for o in range(3)}
    space = Space([Decision("outer", ("plain", "deep")), *inner], charges)
    paths, limits = draw(space, 28), Limits(macs=10)
    prior = Prior.of(space, paths, np.arange(28.0))
    for feasible in (Feasible(space, limits), Probable(space, prior, limits, smoothing=1)):
        deep = feasible.sample(8000, np.random.default_rng(0))[:, 0].mean()
        assert deep == pytest.approx(4 / (27 + 4), abs=0.015)  # 4 of its 27 paths meet the limit


@pytest.mark.parametrize(
    ("limits", "digest"),
    [
        ({}, "07fd3d11a486"),
        ({"macs": 4e6}, "8a00d5e8f2d2"),
        ({"macs": 5e6, "params": 4e6}, "18f6ce1d946a"),
    ],
)
def test_a_space_without_nesting_draws_what_version_0_2_0_drew(limits, digest):
    rng = np.random.default_rng(0)
    space = additive_space([rng.integers(1, 10**6, (2 + i % 5, 2)) for i in range(12)])
    paths = space.mutate(Feasible(space, Limits(**limits)).sample(2000, rng), rng)
    assert hashlib.sha256(str(paths.tolist()).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize("share", [0.001, 0.1, 0.5, 0.9])
def test_the_count_is_exact_when_small_and_close_otherwise(share):
    space = additive_space(np.random.default_rng(1).integers(1, 10**6, (7, 6, 2)))
    costs = space.costs(np.indices([6] * 7).reshape(7, -1).T)
    macs, params = np.quantile(costs, share**0.5, axis=0).tolist()
    feasible = Feasible(space, Limits(macs=macs, params=params))
    expected = (costs <= [macs, params]).all(1).sum()
    assert feasible.count_is_exact or expected > EXACT_UP_TO
    assert feasible.count == pytest.approx(expected, rel=0 if feasible.count_is_exact else 0.05)


def test_counting_13_to_the_21_paths():
    space = additive_space(np.random.default_rng(0).integers(1, 10**6, (21, 13, 2)))
    assert (Feasible(space).count, Feasible(space).count_is_exact) == (13**21, True)
    feasible = Feasible(space, Limits(macs=1e7, params=1e7))
    costs = space.costs(np.random.default_rng(0).integers(13, size=(50_000, 21)))
    assert not feasible.count_is_exact
    assert feasible.count / 13**21 == pytest.approx((costs <= 1e7).all(1).mean(), rel=0.1)


def test_a_path_on_a_latency_limit_meets_it():
    space = additive_space([[(1, 1), (2, 2)]])
    space = space.with_latency(zip(space.charges, [1.001, 2], strict=True))
    assert Feasible(space, Limits(latency="1.001ms")).count == 1


def test_a_limit_that_one_path_in_a_billion_meets():
    space = additive_space([[(1000 + 100 * option, 1) for option in range(10)]] * 12)
    feasible = Feasible(space, Limits(macs=12_300))
    paths = feasible.unseen(1000, np.random.default_rng(0), ())
    # The ways to spread at most 3 steps over 12 choices, of 10^12.
    assert len(set(paths)) == feasible.count == 455
    assert all(sum(path) <= 3 for path in paths)


def test_impossible_limits_are_refused_with_the_range():
    space = additive_space([[(10, 40), (40, 10)]] * 3)
    with pytest.raises(RaynasError, match=r"limits.macs=29 .* 30 to 120 macs"):
        Feasible(space, Limits(macs=29))
    with pytest.raises(RaynasError, match="together"):
        Feasible(space, Limits(macs=80, params=80))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("50M", 5e7),
        ("50m", 5e7),
        (" 1.5 G", 1.5e9),
        ("8.2M", 8_200_000),
        ("300K", 3e5),
        ("5e7", 5e7),
    ],
)
def test_quantities(text, value):
    assert Limits(macs=text).macs == value


@pytest.mark.parametrize("objectives", [1, 2, 3])
def test_the_front_equals_its_definition(objectives):
    points = np.random.default_rng(0).integers(8, size=(200, objectives))
    expected = {tuple(p) for p in points if not ((points <= p).all(1) & (points < p).any(1)).any()}
    assert [tuple(p) for p in points[non_dominated(points)]] == sorted(expected)


def test_a_limit_on_choices_with_unequal_numbers_of_options():
    space = additive_space([[(100, 1), (900, 1)], [(500, 1), (600, 1), (700, 1)]])
    paths = Feasible(space, Limits(macs=750)).unseen(9, np.random.default_rng(0), ())
    assert sorted(paths) == [(0, 0), (0, 1)]
