"""The Pareto front of a Tune experiment."""

import numpy as np
from ray.tune import Result, ResultGrid

from raynas.errors import RaynasError
from raynas.space.front import non_dominated
from raynas.tune.goals import Names, objectives_of, parse_goals


def pareto_front(results: ResultGrid, metric: Names, mode: Names) -> list[Result]:
    """Return the trials whose last result no other dominates, ordered by the first metric.

    The best in it comes first. Failed trials and those with a NaN are left out. Of trials with
    equal metrics, one is kept.
    """
    goals = parse_goals(metric, mode)
    trials = [trial for trial in results if trial.error is None]  # type: ignore[attr-defined]
    rows = [objectives_of(trial.metrics or {}, goals) for trial in trials]
    objectives = np.reshape(rows, (-1, len(goals)))
    usable = np.flatnonzero(np.isfinite(objectives).all(1))
    if not len(usable):
        raise RaynasError(f"no trial ended with a number for each of {', '.join(goals)}")
    return [trials[i] for i in usable[non_dominated(objectives[usable])]]
