from collections import Counter
from itertools import product

import numpy as np
import pytest
from scipy.stats import chisquare
from toys import Tangle, additive_space, cells, draw, supernet_of

from raynas import RaynasError
from raynas.space.front import non_dominated
from raynas.space.limits import Feasible, Limits
from raynas.space.space import as_paths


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
    assert space.function((1, 1, 0)) == space.function((2, 1, 0))
    assert space.function((1, 1, 1)) != space.function((2, 1, 1))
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
    assert sorted(feasible.unseen(100, rng, ())) == sorted(expected)
    counts = Counter(as_paths(feasible.sample(4000, rng)))
    assert set(counts) == expected
    assert max(counts.values()) < 2 * 4000 / len(expected)


def test_eq1_nested_spaces_are_sampled_uniformly_over_paths():
    space = supernet_of(Tangle).space
    counts = Counter(as_paths(Feasible(space).sample(20_000, np.random.default_rng(0))))
    assert len(counts) == space.size
    assert chisquare(list(counts.values())).pvalue > 0.001


def test_a_limit_that_one_path_in_a_billion_meets():
    space = additive_space([[(1000 + 100 * option, 1) for option in range(10)]] * 12)
    feasible = Feasible(space, Limits(macs=12_300))
    paths = feasible.unseen(1000, np.random.default_rng(0), ())
    assert len(set(paths)) == 455  # ways to spread at most 3 steps over 12 choices, of 10^12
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
