"""Which of a stage's scored paths count as good (PDNAS, Eq. 4; Algorithm 1, line 10)."""

import numpy as np


def cost_bands(cost: np.ndarray, bands: int) -> np.ndarray:
    """Return each path's band. Paths of equal cost share one."""
    return np.searchsorted(np.sort(cost), cost) * bands // len(cost)


def label_paths(
    merit: np.ndarray, loss: np.ndarray, cost: np.ndarray, ratio: float, bands: int
) -> np.ndarray:
    """Return True for the best `ratio` of the paths in each of `bands` equally full ranges of cost.

    With one band this is the paper's rule, which would label the cheap end of a front weak.
    The loss breaks ties in merit.
    """
    band, ranking = cost_bands(cost, bands), np.lexsort((loss, -merit))
    good = np.zeros(len(cost), bool)
    for members in (ranking[band[ranking] == b] for b in np.unique(band)):
        good[members[: max(round(ratio * len(members)), 1)]] = True
    return good
