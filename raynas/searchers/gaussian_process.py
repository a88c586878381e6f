"""A Gaussian process small and quick enough to refit for every suggestion."""

import numpy as np
import scipy

NOISE = 0.01  # its variance beside the signal's, before any data is seen
SPREAD = 0.7  # the prior's standard deviation on the logs of the weights and of the noise


class GaussianProcess:
    """A squared-exponential kernel, with a weight for each group of columns, and zero mean.

    `tuning` holds the logs of the groups' weights and of the noise, relative to their defaults.
    """

    def __init__(
        self, points: np.ndarray, values: np.ndarray, groups: np.ndarray, tuning: np.ndarray
    ) -> None:
        self._scales = np.exp(tuning[groups] / 2)
        self._points = points * self._scales
        self._noise = NOISE * np.exp(tuning[-1]) + 1e-6
        self._kernel = _kernel(self._points, self._points)
        factor = scipy.linalg.cholesky(
            self._kernel + self._noise * np.eye(len(points)), True, check_finite=False
        )
        self._whiten = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
        self._whitened = self._whiten @ values

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the standard deviation."""
        projected = self._whiten @ _kernel(self._points, points * self._scales)
        variance = 1 - np.einsum("ij,ij->j", projected, projected)
        return self._whitened @ projected, np.sqrt(np.maximum(variance, 0))

    def held_out_error(self) -> float:
        """The mean squared error of predicting each value from all the others."""
        residuals = self._whiten.T @ self._whitened / np.square(self._whiten).sum(0)
        return float(np.square(residuals).mean())

    def surprise(self, groups: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood at the best signal variance, and its gradient by `tuning`."""
        count, fit = len(self._points), self._whitened @ self._whitened + 1e-9
        weights = self._whiten.T @ self._whitened
        slope = (self._whiten.T @ self._whiten - np.outer(weights, weights) * count / fit) / 2
        pull, points = slope * self._kernel, self._points
        by_column = 2 * (points * (pull @ points)).sum(0) - 2 * pull.sum(0) @ np.square(points)
        gradient = np.append(np.bincount(groups, by_column), self._noise * np.trace(slope))
        return count / 2 * np.log(fit) - np.log(np.diag(self._whiten)).sum(), gradient


def most_probable_tuning(points: np.ndarray, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each weight has its own deviation from the default, and all of them share another."""

    def tuning_of(deviations: np.ndarray) -> np.ndarray:
        return SPREAD * np.append(deviations[:-2] + deviations[-2], 2 * deviations[-1])

    def objective(deviations: np.ndarray) -> tuple[float, np.ndarray]:
        process = GaussianProcess(points, values, groups, tuning_of(deviations))
        surprise, slope = process.surprise(groups)
        gradient = SPREAD * np.append(slope[:-1], [slope[:-1].sum(), 2 * slope[-1]])
        return surprise + deviations @ deviations / 2, gradient + deviations

    start = np.zeros(groups.max() + 3)
    options = {"maxiter": 6, "maxfun": 8}
    found = scipy.optimize.minimize(
        objective,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[(-7, 7)] * len(start),
        options=options,
    )
    return tuning_of(found.x)


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    exponent = 2 * first @ second.T
    exponent -= np.square(first).sum(1)[:, None]
    exponent -= np.square(second).sum(1)
    return np.exp(exponent, out=exponent)
