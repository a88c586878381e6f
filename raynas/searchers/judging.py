"""Comparing the finalists' results, and judging the supernet by them."""

import math
from collections.abc import Sequence
from typing import Literal

from raynas.scores import MetricInfo, Score
from raynas.store.rows import Finalist

Trust = Literal["misled", "beaten", "undecided", "borne out"]

NOISE = 2  # standard errors within which two scores are not told apart


def clearly_above(first: Score, second: Score) -> bool:
    noise = math.hypot(first.standard_error, second.standard_error)
    return first.merit - second.merit > NOISE * noise + 1e-12


def is_unbeatable(score: Score, metric: MetricInfo) -> bool:
    """Return whether even a faultless network would be within noise of it."""
    if metric.perfect is None:
        return False
    return not clearly_above(score._replace(merit=metric.merit(metric.perfect)), score)


def leader_of(finalists: Sequence[Finalist]) -> Finalist:
    return max(finalists, key=lambda row: (not row.stopped, row.score.merit, -row.score.loss))


def soundest(scores: Sequence[Score]) -> int:
    """Return the place of the lowest loss among the scores within a standard error of the best.

    On a few hundred examples, a loss is far steadier than an accuracy.
    """
    best = max(scores, key=lambda score: score.merit)
    floor = best.merit - best.standard_error
    return min(range(len(scores)), key=lambda i: (scores[i].merit < floor, scores[i].loss))


def at_the_end_of(first: Finalist, second: Finalist) -> Score:
    """Return the score that `first` had when `second` ended, which if it was stopped is early."""
    return first.score._replace(merit=first.early_merit) if second.stopped else first.score


def trust_in_supernet(finalists: Sequence[Finalist]) -> Trust:
    """Return how the supernet's pick fared when it was trained alone.

    It misled if a path that it rated no higher is clearly better, and was beaten if any other is.
    Otherwise it is borne out if it is clearly better than some finalist.
    """
    pick = next(row for row in finalists if row.role == "supernet")
    better = [row for row in finalists if not row.stopped and clearly_above(row.score, pick.score)]
    # A differentiable search rates no path, and its pick is its top.
    if any((row.supernet_merit or 0) <= (pick.supernet_merit or 0) for row in better):
        return "misled"
    if better or pick.stopped:
        return "beaten"
    ahead = any(clearly_above(at_the_end_of(pick, row), row.score) for row in finalists)
    return "borne out" if ahead else "undecided"
