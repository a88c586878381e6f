"""A model of the results so far, which says how promising an untried path is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from raynas.searchers.features import Features
from raynas.searchers.gaussian_process import GaussianProcess, fit_kernel
from raynas.space.front import non_dominated

# Outside scores of paths, [paths] or [paths, sources]: higher is better, and near ±1.
Hint = Callable[[np.ndarray], np.ndarray]

# With one objective: how many standard deviations the prior mean lies below the average result.
PRIOR_MEAN_OFFSET = 0.8
# A running trial is assumed to fall so many deviations short of its prediction, to spread trials.
CONSTANT_LIAR = 0.2


@dataclass(frozen=True)
class Hyperparameters:
    """The kernel hyperparameters of one objective's model, which are refitted only now and then."""

    kernel: np.ndarray
    ranked: bool = True  # or else modelled as it is, as suits a cost that adds up

    @classmethod
    def default(cls, features: Features) -> Self:
        return cls(np.zeros(features.groups.max() + 2))


def fit_hyperparameters(
    features: Features, paths: np.ndarray, objectives: np.ndarray
) -> list[Hyperparameters]:
    """Return each objective's hyperparameters.

    Of several objectives, each is modelled by rank or as it is, whichever predicts better.
    """
    points = features(paths)
    single_objective = objectives.shape[1] == 1
    transforms = [True] if single_objective else [True, False]
    hyperparameters = []
    for column in objectives.T:
        errors = []
        for ranked in transforms:
            values = _merits(column, ranked, single_objective)
            kernel = fit_kernel(points, values, features.groups)
            process = GaussianProcess(points, values, features.groups, kernel)
            errors.append((process.held_out_error(), Hyperparameters(kernel, ranked)))
        _, best = min(errors, key=lambda entry: entry[0])
        hyperparameters.append(best)
    return hyperparameters


class Surrogate:
    """A Gaussian process for each objective. The hint, if any, is about the first.

    With `explore`, the prior mean offset is taken off: an unfamiliar path counts as average.
    """

    def __init__(
        self,
        features: Features,
        paths: np.ndarray,
        objectives: np.ndarray,
        hyperparameters: list[Hyperparameters],
        hint: Hint | None = None,
        pending: np.ndarray | None = None,
        explore: bool = False,
    ) -> None:
        self._features, self._hint = features, hint
        self._objectives = (objectives - objectives.min(0)) / (np.ptp(objectives, axis=0) + 1e-300)
        self._front = non_dominated(objectives)
        offset = PRIOR_MEAN_OFFSET if explore else 0
        self._merits = [
            _merits(column, fitted.ranked, len(hyperparameters) == 1) - offset
            for column, fitted in zip(objectives.T, hyperparameters, strict=True)
        ]
        residuals = list(self._merits)
        if hint:  # a regression whose weights start at a half, so a misleading hint fades
            hints = hint(paths).reshape(len(paths), -1)
            self._hint_means = hints.mean(0)
            hints = hints - self._hint_means
            prior = 2 * np.eye(hints.shape[1])
            self._hint_weights = np.linalg.solve(
                hints.T @ hints + prior, hints.T @ residuals[0] + 1
            )
            residuals[0] = residuals[0] - hints @ self._hint_weights
        points = features(paths)
        self._processes = [
            GaussianProcess(points, values, features.groups, fitted.kernel)
            for values, fitted in zip(residuals, hyperparameters, strict=True)
        ]
        if pending is not None and len(pending):
            pending_points = features(pending)
            for i, fitted in enumerate(hyperparameters):
                mean, deviation = self._processes[i].predict(pending_points)
                values = np.concatenate([residuals[i], mean - CONSTANT_LIAR * deviation])
                self._processes[i] = GaussianProcess(
                    np.vstack([points, pending_points]), values, features.groups, fitted.kernel
                )

    def upper_bounds(self, paths: np.ndarray, beta: float) -> np.ndarray:
        """Return the upper confidence bounds of the merits, as [objectives, paths].

        They lie `beta` standard deviations above the means.
        """
        points = self._features(paths)
        predictions = (process.predict(points) for process in self._processes)
        bounds = np.array([mean + beta * deviation for mean, deviation in predictions])
        if self._hint:
            hints = self._hint(paths).reshape(len(paths), -1)
            bounds[0] += (hints - self._hint_means) @ self._hint_weights
        return bounds

    def margins(self, upper_bounds: np.ndarray, weights: np.ndarray, in_merits: bool) -> np.ndarray:
        """Return how far each path would pass the front: the weighted additive epsilon indicator.

        In the objectives' own units, this looks for wide gaps. In merits, it also refines where
        results are crowded.
        """
        margins = []  # [objectives, paths, front]
        for i, bounds in enumerate(upper_bounds):
            if in_merits:
                margins.append(bounds[:, None] - self._merits[i][self._front])
            else:
                values = self._as_objective(i, bounds)
                margins.append(self._objectives[self._front, i] - values[:, None])
        return (weights[:, None, None] * margins).max(0).min(1)

    def _as_objective(self, index: int, merits: np.ndarray) -> np.ndarray:
        """Return merits as values of an objective, which undoes `_merits`.

        Past the best result the scale goes on, at half its typical slope.
        """
        order = np.argsort(self._merits[index])
        known, values = self._merits[index][order], self._objectives[order, index]
        slope = np.median(values) / (known[-1] - np.median(known) + 1e-9)
        return np.interp(merits, known, values) - slope / 2 * np.maximum(merits - known[-1], 0)


def _merits(objective: np.ndarray, ranked: bool, single_objective: bool) -> np.ndarray:
    """Return an objective's values standardised, with higher better.

    Ranks limit the effect of outliers, and their log spreads out the best.
    """
    shares = (scipy.stats.rankdata(objective) - 0.5) / len(objective)
    if single_objective:
        merits = -np.log(shares)
    elif ranked:
        merits = -scipy.special.ndtri(shares)
    else:
        merits = -objective
    offset = PRIOR_MEAN_OFFSET if single_objective else 0
    return (merits - merits.mean()) / (merits.std() or 1) + offset
