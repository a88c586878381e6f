"""What a supernet believes of paths that it has not scored, as a hint for a dearer search."""

from collections.abc import Callable, Mapping

import numpy as np
import scipy

from raynas.scores import Score
from raynas.searchers.features import Features
from raynas.searchers.gaussian_process import GaussianProcess, fit_kernel
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.space import SpacePath

_MODELLED, _TUNED_ON = 512, 160


class Opinion:
    """Two standardised columns: the supernet's view of a path, and the path's size.

    The view is the mean of a model of the final `scores` and of the discriminators' `votes`, which
    also know the regions that the search never entered.

    Attributes:
        ranking: The scored paths, the best first.
        kernel: How much each choice matters. That is often right where the best option is not.
    """

    def __init__(
        self,
        feasible: Feasible,
        scores: Mapping[SpacePath, Score],
        votes: Callable[[np.ndarray], np.ndarray],
        seed: int,
    ) -> None:
        self.space, self._votes = feasible.space, votes
        self.ranking = sorted(scores, key=lambda p: (-scores[p].merit, scores[p].loss, p))
        paths = self.ranking[:: len(self.ranking) // _MODELLED + 1]
        self._features = features = Features(self.space)
        points = features(self.space.pruned(paths))
        merits = scipy.special.ndtri(
            (scipy.stats.rankdata([scores[path].merit for path in paths]) - 0.5) / len(paths)
        )
        some = slice(None, None, len(paths) // _TUNED_ON + 1)
        tuning = fit_kernel(points[some], merits[some], features.groups)
        self._model = GaussianProcess(points, merits, features.groups, tuning)
        self.kernel = np.append(tuning[:-1] - tuning[:-1].mean(), 0)
        views = self._views(feasible.sample(512, stream(seed, "hint")))
        self._mean, self._deviation = views.mean(0), views.std(0) + 1e-9

    def __call__(self, paths: np.ndarray) -> np.ndarray:
        """Return the two columns. Those of `paths` beyond the space's choices are ignored."""
        views = (self._views(paths[:, : len(self.space.choices)]) - self._mean) / self._deviation
        return np.column_stack([views[:, :2].mean(1), views[:, 2]])

    def _views(self, paths: np.ndarray) -> np.ndarray:
        modelled, _ = self._model.predict(self._features(self.space.pruned(paths)))
        return np.column_stack([modelled, self._votes(paths), self.space.live_macs(paths)])
