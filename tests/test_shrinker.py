"""The shrinking rule and the sampling recipes, on scores with a known truth."""

from itertools import product

import numpy as np
import pytest
from toys import additive_space, cells, supernet_of

from raynas.discriminator.shrinker import Shrinker, why_not_shrunk
from raynas.request.settings import parse_settings
from raynas.scores import Score
from raynas.searchers.protocol import SearchProblem
from raynas.searchers.random_search import RandomSearch
from raynas.space.limits import Feasible, Limits
from raynas.space.sampling import training_paths
from raynas.space.shrunk import Shrunk

SPACE = additive_space([[(0, 0), (10, 0), (20, 0)]] * 4 + [[(0, 0)] * 3] * 4)
PATHS = np.array(list(product(range(3), repeat=8)))
MACS = SPACE.costs(PATHS)[:, 0]
WORTH = np.random.default_rng(0).normal(size=(4, 3))[np.arange(4), PATHS[:, 4:]].sum(1)


def shrunk_by(accuracy, noise=0.002, stages=4, **settings):
    """The stages' reports, and which paths are left."""
    parsed = parse_settings({"data": "digits", "objectives": []}, settings)
    shrinker, rng = Shrinker(SPACE, parsed.rule), np.random.default_rng(0)
    reports = []
    for step in range(stages):
        now = accuracy(step) if callable(accuracy) else accuracy
        scores, by_path = {}, dict(zip(map(tuple, PATHS.tolist()), now, strict=True))
        for path in RandomSearch(
            SearchProblem(Feasible(SPACE), rng, Shrunk(shrinker.scores, 0.1))
        ).ask(100):
            eighths = by_path[path] + noise * 8**0.5 * rng.normal(size=8)
            trail = tuple(eighths.cumsum() / np.arange(1, 9))
            scores[path] = Score(trail[-1], noise, 0, trail)
        reports.append(shrinker.shrink(step, scores))
    reasons = [why_not_shrunk(report, parsed.shrinking) for report in reports]
    return [report["share"] for report in reports], reasons, shrinker.scores(PATHS) > 0


def test_each_stage_halves_the_space_down_to_the_floor_and_keeps_the_best():
    truth = 0.5 + 0.002 * MACS + 0.02 * WORTH
    shares, _, kept = shrunk_by(truth, stages=5)
    assert shares == pytest.approx([0.5, 0.25, 0.125, 0.09, 0.09], abs=0.005)
    assert kept.mean() < 0.11 and kept[np.argsort(-truth)[:65]].mean() > 0.95


def test_the_paper_s_rule_shrinks_on_any_scores():
    shares, reasons, _ = shrunk_by(0.9 - 0.0001 * MACS, noise=0.02, stages=1, method="pdnas-paper")
    assert reasons == [""] and 0.3 < shares[0] < 0.7


def test_noise_shrinks_nothing():
    _, reasons, kept = shrunk_by(0.9 + 0.0001 * MACS, noise=0.02, stages=2)
    assert kept.all() and set(reasons) == {"they differ mostly by noise"}


def test_nothing_shrinks_while_large_paths_catch_up():
    _, reasons, kept = shrunk_by(lambda step: 0.5 - 0.004 / 3**step * MACS + 0.02 * WORTH, stages=2)
    assert kept.all() and set(reasons) == {"large paths may yet catch up with small ones"}


@pytest.mark.parametrize("objectives", [[], ["macs"]])
def test_where_small_paths_truly_win_the_space_shrinks_and_keeps_them(objectives):
    truth = 0.5 - 0.002 * MACS + 0.02 * WORTH
    _, reasons, kept = shrunk_by(truth, objectives=objectives)
    assert reasons[0] and not any(reasons[1:])
    # With a cost objective every band of cost keeps its own share, so fewer small paths stay.
    best = np.argsort(-truth)[: 20 if objectives else 65]
    assert kept.mean() < 0.15 and kept[best].mean() > 0.9


def test_size_counts_where_the_supernet_underrates_it_unless_it_is_traded():
    underrated = 0.5 + 0.0003 * MACS + 0.02 * WORTH
    cheap = np.quantile(MACS, 0.2) > MACS
    assert not shrunk_by(underrated)[2][cheap].any()
    kept = shrunk_by(underrated, objectives=["macs"])[2]
    assert kept[cheap].mean() > 0.04 and WORTH[kept].mean() > np.quantile(WORTH, 0.8)


def test_the_paper_s_algorithm_by_name_yields_to_a_user_s_settings():
    paper = parse_settings({"data": "digits", "method": "pdnas-paper", "shrinking.stages": 9})
    shrinking = paper.shrinking
    assert (shrinking.stages, shrinking.bands, shrinking.memory) == (9, 1, False)
    assert (paper.training.sampling, paper.confirm.trainings) == ("uniform", 0)


def drawn(sampling, space=SPACE, limits=None, steps=3000):
    feasible, rng = Feasible(space, limits), np.random.default_rng(0)
    return np.array(training_paths(sampling, steps, feasible, Shrunk(), rng))


def test_sampling_by_size_is_in_proportion_to_it():
    for sampling, weights in {"uniform": None, "size": MACS + 1}.items():
        mean = SPACE.costs(drawn(sampling))[:, 0].mean()
        assert mean == pytest.approx(np.average(MACS, weights=weights), abs=1)


def test_a_fair_step_takes_every_option_once_and_keeps_to_limits():
    steps = drawn("fair", steps=50).reshape(50, 3, 8)
    assert (np.sort(steps, axis=1) == np.arange(3)[:, None]).all()
    assert len(np.unique(steps.reshape(-1, 8), axis=0)) > 140
    limited = drawn("fair", limits=Limits(macs=30), steps=50)
    assert len(limited) == 150 and SPACE.costs(limited)[:, 0].max() == 30
    unequal = drawn("fair", additive_space([[(0, 0)] * 2, [(0, 0)] * 3]), steps=400)
    assert unequal[:, 0].mean() == pytest.approx(0.5, abs=0.03)


def test_idle_edges_do_not_count_as_size():
    space = supernet_of(cells).space  # edges 0->1, 0->2 and 1->2, of zero, conv or pool
    paths = [(1, 2, 0), (0, 2, 1), (1, 0, 1)]  # dead, unfed, and both in use
    assert space.pruned(paths).tolist() == [[0, 2, 0], [0, 2, 0], [1, 0, 1]]
    assert Feasible(space).largest_path(np.random.default_rng(0)) == (1, 1, 1)
