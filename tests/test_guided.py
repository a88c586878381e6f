"""The guided searcher and its model. tests/test_searchers.py holds it to the common contract."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from toys import additive_space

from raynas.searchers.features import Features
from raynas.searchers.gaussian_process import NOISE, GaussianProcess, fit_kernel
from raynas.searchers.guided import GuidedSearch
from raynas.space.limits import Feasible
from raynas.space.space import Decision, Space

SPACE = additive_space([[(1, 1)] * 4] * 8)
WORTH = np.random.default_rng(0).random((8, 4))


def error_of(paths):
    return -WORTH[np.arange(8), paths].sum(1, keepdims=True)


def queries_to_best(seed, measure=error_of, **options):
    search = GuidedSearch(Feasible(SPACE), 1, seed, **options)
    while tuple(WORTH.argmax(1)) not in search.asked and len(search.asked) < 300:
        paths = search.ask(1)
        search.tell(paths, measure(np.array(paths)))
    return len(search.asked)


def test_a_gaussian_process_by_hand():
    process = GaussianProcess(np.array([[0.0]]), np.array([2.0]), np.array([0]), np.zeros(2))
    [mean], [deviation] = process.predict(np.array([[1.0]]))
    expected = 2 / np.e / (1 + NOISE), np.sqrt(1 - np.e**-2 / (1 + NOISE))
    assert (mean, deviation) == pytest.approx(expected, rel=1e-4)


def test_the_likelihood_s_gradient_and_the_held_out_error_match_their_definitions():
    rng = np.random.default_rng(0)
    points, values, groups = rng.random((12, 3)), rng.normal(size=12), np.array([0, 1, 1])
    hyperparameters = rng.normal(size=3)

    def process(hyperparameters=hyperparameters, rows=slice(None)):
        return GaussianProcess(points[rows], values[rows], groups, hyperparameters)

    def loss_and_gradient(at):
        return process(at).negative_log_likelihood(groups)

    numeric = approx_fprime(hyperparameters, lambda at: loss_and_gradient(at)[0])
    assert loss_and_gradient(hyperparameters)[1] == pytest.approx(numeric, rel=1e-3, abs=1e-4)
    guesses = [process(rows=np.arange(12) != i).predict(points[[i]])[0][0] for i in range(12)]
    assert process().held_out_error() == pytest.approx(np.square(values - guesses).mean())


def test_tuning_finds_the_group_that_matters():
    points = np.random.default_rng(0).random((60, 3))
    weights = fit_kernel(points, np.sin(6 * points[:, 1]), np.arange(3))
    assert weights[1] > max(weights[0], weights[2]) + 1


def test_options_are_counted_by_name_whatever_their_order():
    features = Features(Space([Decision("a", ("x", "y", "z")), Decision("b", ("y", "x"))]))
    counts = features(np.array([[0, 0], [1, 1], [0, 1]]))[:, features.groups == 2]
    assert counts[0].tolist() == counts[1].tolist() != counts[2].tolist()
    assert features.uniform_paths().tolist() == [[0, 1], [1, 0]]


def test_it_finds_the_best_of_65536_in_few_queries():
    assert max(queries_to_best(seed) for seed in range(3)) < 80


def test_it_learns_to_avoid_failures():
    failures = []

    def measure(paths):
        failures.append(paths[0, 0] == WORTH[0].argmin())
        return np.where(failures[-1], np.nan, error_of(paths))

    assert queries_to_best(0, measure) < 120
    assert 0 < np.mean(failures) < 0.15  # a quarter of all paths fail


def test_a_true_hint_helps_and_a_false_one_fades():
    def hint(sign):
        return lambda paths: sign * (-error_of(paths)[:, 0] - WORTH.mean(1).sum())

    helped, alone, misled = (
        np.mean([queries_to_best(seed, hint=h) for seed in range(3)])
        for h in (hint(1), None, hint(-1))
    )
    assert helped < alone / 2
    assert misled < 1.5 * alone


def test_a_black_box_limit_that_one_path_in_a_billion_meets():
    space = additive_space([[(1, 1)] * 10] * 12)
    paths = GuidedSearch(Feasible(space), 1, 0, excess=lambda path: sum(path) - 3).ask(5)
    assert len(set(paths)) == 5
    assert max(map(sum, paths)) <= 3
