"""A model of the results so far, which says how promising an untried path is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from raynas.searchers.features import Features
from raynas.searchers.gaussian_process import GaussianProcess, most_probable_tuning
from raynas.space.front import non_dominated

# Outside opinions of paths, [paths] or [paths, opinions]: higher is better, and near ±1.
Hint = Callable[[np.ndarray], np.ndarray]

PESSIMISM = 0.8  # with one objective: how far below average a path unlike any other is expected
DISAPPOINTMENT = 0.2  # deviations that a running trial is assumed to fall short, to spread trials


@dataclass(frozen=True)
class Tuning:
    """What is worth learning only now and then, for one objective."""

    kernel: np.ndarray
    ranked: bool = True  # or else modelled as it is, as suits a cost that adds up

    @classmethod
    def default(cls, features: Features) -> Self:
        return cls(np.zeros(features.groups.max() + 2))


def learn_tunings(features: Features, paths: np.ndarray, objectives: np.ndarray) -> list[Tuning]:
    points, alone, tunings = features(paths), objectives.shape[1] == 1, []
    for column in objectives.T:
        errors = []
        for ranked in [True] if alone else [True, False]:
            values = _merits(column, ranked, alone)
            kernel = most_probable_tuning(points, values, features.groups)
            process = GaussianProcess(points, values, features.groups, kernel)
            errors.append((process.held_out_error(), Tuning(kernel, ranked)))
        tunings.append(min(errors, key=lambda entry: entry[0])[1])
    return tunings


class Surrogate:
    """A Gaussian process for each objective. The hint, if any, is about the first.

    If `bold`, a path unlike any other is expected to be average, not below.
    """

    def __init__(
        self,
        features: Features,
        paths: np.ndarray,
        objectives: np.ndarray,
        tunings: list[Tuning],
        hint: Hint | None = None,
        pending: np.ndarray | None = None,
        bold: bool = False,
    ) -> None:
        self._features, self._hint = features, hint
        self._objectives = (objectives - objectives.min(0)) / (np.ptp(objectives, axis=0) + 1e-300)
        self._front = non_dominated(objectives)
        self._merits = [
            _merits(column, tuning.ranked, len(tunings) == 1) - PESSIMISM * bold
            for column, tuning in zip(objectives.T, tunings, strict=True)
        ]
        residuals = list(self._merits)
        if hint:  # a regression whose weights start at a half, so a misleading hint fades
            opinions = hint(paths).reshape(len(paths), -1)
            self._usual, opinions = opinions.mean(0), opinions - opinions.mean(0)
            prior = 2 * np.eye(opinions.shape[1])
            self._trust = np.linalg.solve(
                opinions.T @ opinions + prior, opinions.T @ residuals[0] + 1
            )
            residuals[0] = residuals[0] - opinions @ self._trust
        points = features(paths)
        self._processes = [
            GaussianProcess(points, values, features.groups, tuning.kernel)
            for values, tuning in zip(residuals, tunings, strict=True)
        ]
        if pending is not None and len(pending):
            awaited = features(pending)
            for i, tuning in enumerate(tunings):
                mean, deviation = self._processes[i].predict(awaited)
                values = np.concatenate([residuals[i], mean - DISAPPOINTMENT * deviation])
                self._processes[i] = GaussianProcess(
                    np.vstack([points, awaited]), values, features.groups, tuning.kernel
                )

    def hopes(self, paths: np.ndarray, optimism: float) -> np.ndarray:
        """[objectives, paths]: the merits that lie `optimism` deviations above the means."""
        points = self._features(paths)
        predictions = (process.predict(points) for process in self._processes)
        hopes = np.array([mean + optimism * deviation for mean, deviation in predictions])
        if self._hint:
            hopes[0] += (self._hint(paths).reshape(len(paths), -1) - self._usual) @ self._trust
        return hopes

    def margins(self, hopes: np.ndarray, weights: np.ndarray, in_merits: bool) -> np.ndarray:
        """By how much each path would pass the front: the weighted additive epsilon indicator.

        In the objectives' own units, this looks for wide gaps. In merits, it also refines where
        results are crowded.
        """
        margins = [
            hope[:, None] - self._merits[i][self._front]
            if in_merits
            else self._objectives[self._front, i] - self._as_objective(i, hope)[:, None]
            for i, hope in enumerate(hopes)
        ]
        return (weights[:, None, None] * margins).max(0).min(1)

    def _as_objective(self, index: int, merits: np.ndarray) -> np.ndarray:
        """Undo `_merits`. Past the best result the scale goes on, at half its typical slope."""
        order = np.argsort(self._merits[index])
        known, values = self._merits[index][order], self._objectives[order, index]
        slope = np.median(values) / (known[-1] - np.median(known) + 1e-9)
        return np.interp(merits, known, values) - slope / 2 * np.maximum(merits - known[-1], 0)


def _merits(objective: np.ndarray, ranked: bool, alone: bool) -> np.ndarray:
    """Standardised, higher better. Ranks tame outliers, and their log spreads out the best."""
    shares = (scipy.stats.rankdata(objective) - 0.5) / len(objective)
    merits = -(np.log(shares) if alone else scipy.special.ndtri(shares) if ranked else objective)
    return (merits - merits.mean()) / (merits.std() or 1) + PESSIMISM * alone
