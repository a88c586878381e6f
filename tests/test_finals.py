"""Choosing finalists, and the verdict on the supernet, with look-ups in place of trainings."""

import numpy as np
import pytest
from test_shrinker import MACS, PATHS, SPACE, WORTH
from toys import additive_space, cells, draw, supernet_of

from raynas.scores import Score
from raynas.searchers.finals import Finals
from raynas.searchers.judging import leader_of, trust_in_supernet
from raynas.searchers.opinion import Opinion
from raynas.space.limits import Feasible, Limits
from raynas.store.rows import Finalist

TRUTH = dict(zip(map(tuple, PATHS.tolist()), 0.8 + 0.0005 * MACS + 0.02 * WORTH, strict=True))


def finals_of(space, believed, limits=None, seed=0):
    feasible = Feasible(space, limits)
    paths = feasible.unseen(100, np.random.default_rng(seed), ())
    scores = {path: Score(believed(path), 0, 0) for path in paths}
    return Finals(feasible, Opinion(feasible, scores, lambda p: np.zeros(len(p)), seed), seed)


def confirmed(finals, count, sign=1):
    results = []
    while len(results) < count:
        [path] = finals.ask(1)
        finals.tell([path], -np.array([[TRUTH[path]]]))
        results.append(result(finals.role(path), TRUTH[path], rated=sign * TRUTH[path], path=path))
    return results


def result(role, accuracy, stopped=False, rated=0, path=None):
    early = accuracy if stopped else accuracy - 0.1
    return Finalist(path, Score(accuracy, 0.005, 0), {}, role, rated, early, stopped, None)


@pytest.mark.parametrize(("sign", "count", "misled"), [(1, 5, False), (-1, 20, True)])
def test_a_true_supernet_helps_and_a_false_one_does_no_harm(sign, count, misled):
    for seed in range(2):
        results = confirmed(
            finals_of(SPACE, lambda path: sign * TRUTH[path], seed=seed), count, sign
        )
        assert [row.role for row in results[:3]] == ["supernet", "largest", "guided"]
        assert leader_of(results).score.merit >= np.quantile(list(TRUTH.values()), 0.98)
        assert (trust_in_supernet(results) == "misled") == misled


def test_finalists_and_their_random_peers_keep_to_the_limit():
    finals = finals_of(SPACE, TRUTH.get, Limits(macs=30))
    results = confirmed(finals, 6)
    tried, winner = [row.architecture for row in results], leader_of(results).architecture
    peers = finals.peers(winner, 3)
    assert SPACE.cost(finals.largest)["macs"] == SPACE.costs(tried)[:, 0].max() == 30
    assert len(set(tried + peers)) == 9
    assert set(SPACE.costs(peers)[:, 0]) == {SPACE.cost(winner)["macs"]}


def test_a_first_round_of_any_width_has_no_two_paths_that_compute_the_same():
    space = supernet_of(cells).space
    paths = finals_of(space, sum).ask(30)
    assert sorted(paths) == sorted(set(map(tuple, space.pruned(draw(space, 27)).tolist())))


@pytest.mark.parametrize(
    ("others", "trust"),
    [
        ([result("guided", 0.91)], "undecided"),
        ([result("guided", 0.92)], "misled"),
        ([result("guided", 0.92, rated=1)], "beaten"),
        (
            [result("largest", 0.99, rated=1), result("guided", 0.7, True)],
            "beaten",
        ),
        ([result("guided", 0.91), result("random", 0.88)], "borne out"),
        ([result("guided", 0.95, stopped=True)], "undecided"),
        ([result("guided", 0.8, stopped=True)], "undecided"),
        ([result("guided", 0.7, stopped=True)], "borne out"),
    ],
)
def test_differences_within_two_standard_errors_decide_nothing(others, trust):
    assert trust_in_supernet([result("supernet", 0.9), *others]) == trust


def test_a_space_of_two_paths_and_one_score_runs_out_quietly():
    feasible = Feasible(additive_space([[(1, 1), (2, 2)]]))
    opinion = Opinion(feasible, {(0,): Score(0.5, 0, 0)}, lambda paths: np.zeros(len(paths)), 0)
    finals = Finals(feasible, opinion, 0)
    assert finals.ask(5) == [(0,), (1,)]
    finals.tell([(0,), (1,)], np.full((2, 1), -0.5))
    assert finals.ask(1) == finals.peers((0,), 2) == finals.peers((0,), 0) == []
