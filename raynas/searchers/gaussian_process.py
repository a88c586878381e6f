"""A Gaussian process small and quick enough to refit for every suggestion."""

import numpy as np
import scipy

NOISE = 0.01  # its variance beside the signal's, before any data is seen
PRIOR_STD = 0.7  # the prior's standard deviation on the logs of the weights and of the noise


class GaussianProcess:
    """A zero-mean process with a squared-exponential kernel and a weight for each column group.

    `hyperparameters` holds the logs of the groups' weights and of the noise, relative to their
    defaults.
    """

    def __init__(
        self,
        points: np.ndarray,
        values: np.ndarray,
        groups: np.ndarray,
        hyperparameters: np.ndarray,
    ) -> None:
        self._scales = np.exp(hyperparameters[groups] / 2)
        self._points = points * self._scales
        self._noise = NOISE * np.exp(hyperparameters[-1]) + 1e-6
        self._kernel = _kernel(self._points, self._points)
        factor = scipy.linalg.cholesky(
            self._kernel + self._noise * np.eye(len(points)), True, check_finite=False
        )
        self._whiten = scipy.linalg.lapack.dtrtri(factor, lower=True)[0]
        self._whitened = self._whiten @ values

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation at each point."""
        projected = self._whiten @ _kernel(self._points, points * self._scales)
        variance = 1 - np.einsum("ij,ij->j", projected, projected)
        return self._whitened @ projected, np.sqrt(np.maximum(variance, 0))

    def held_out_error(self) -> float:
        """Return the mean squared error of predicting each value from all the others."""
        residuals = self._whiten.T @ self._whitened / np.square(self._whiten).sum(0)
        return float(np.square(residuals).mean())

    def negative_log_likelihood(self, groups: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log likelihood, and its gradient by the hyperparameters.

        The signal variance is taken at its most likely value.
        """
        points = self._points
        count = len(points)
        fit = self._whitened @ self._whitened + 1e-9
        weights = self._whiten.T @ self._whitened
        # The chain rule: by the covariance matrix, by the kernel's exponents, then by each column.
        precision = self._whiten.T @ self._whiten
        by_covariance = (precision - np.outer(weights, weights) * count / fit) / 2
        by_exponent = by_covariance * self._kernel
        by_column = 2 * (points * (by_exponent @ points)).sum(0)
        by_column -= 2 * by_exponent.sum(0) @ np.square(points)
        gradient = np.append(np.bincount(groups, by_column), self._noise * np.trace(by_covariance))
        return count / 2 * np.log(fit) - np.log(np.diag(self._whiten)).sum(), gradient


def fit_kernel(points: np.ndarray, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the maximum a posteriori hyperparameters of a `GaussianProcess`.

    Each weight has its own deviation from the default, and all of them share another.
    """

    def hyperparameters_of(deviations: np.ndarray) -> np.ndarray:
        return PRIOR_STD * np.append(deviations[:-2] + deviations[-2], 2 * deviations[-1])

    def objective(deviations: np.ndarray) -> tuple[float, np.ndarray]:
        process = GaussianProcess(points, values, groups, hyperparameters_of(deviations))
        loss, slope = process.negative_log_likelihood(groups)
        gradient = PRIOR_STD * np.append(slope[:-1], [slope[:-1].sum(), 2 * slope[-1]])
        return loss + deviations @ deviations / 2, gradient + deviations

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
    return hyperparameters_of(found.x)


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    exponent = 2 * first @ second.T
    exponent -= np.square(first).sum(1)[:, None]
    exponent -= np.square(second).sum(1)
    return np.exp(exponent, out=exponent)
