"""Pareto fronts."""

import numpy as np


def non_dominated(objectives: np.ndarray) -> np.ndarray:
    """Return the indices of the Pareto front of [points, objectives], all minimised.

    They are ordered by the first objective. Of equal points, only the first is on the front.
    """
    left = np.lexsort(objectives.T[::-1])
    front = []
    while len(left):
        front.append(left[0])
        left = left[(objectives[left] < objectives[left[0]]).any(1)]
    return np.array(front, np.int64)
