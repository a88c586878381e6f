"""Exact ROC curves from counts, so that the impostors' scores need not be kept.

The true accept rate changes only at a genuine score. So the curve's corners are given by the number
of scores above each of those, and at or above it.
"""

from typing import NamedTuple, Self

import numpy as np


def corners(genuine: np.ndarray) -> np.ndarray:
    """Return the thresholds of the corners, falling. A score at or above one is accepted."""
    values = np.unique(genuine)[::-1]
    return np.column_stack([np.nextafter(values, values.dtype.type(np.inf)), values]).ravel()


def accepted(ordered: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return how many of the sorted scores each threshold accepts."""
    return len(ordered) - np.searchsorted(ordered, thresholds[::-1])[::-1]


class Roc(NamedTuple):
    far: np.ndarray  # the false accept rate, rising from 0 to 1
    tar: np.ndarray

    @classmethod
    def through(cls, far: np.ndarray, tar: np.ndarray) -> Self:
        return cls(np.concatenate([[0], far, [1]]), np.concatenate([[0], tar, [1]]))

    @classmethod
    def of(cls, genuine: np.ndarray, impostor: np.ndarray) -> Self:
        thresholds = corners(genuine)
        far = accepted(np.sort(impostor), thresholds) / len(impostor)
        tar = accepted(np.sort(genuine), thresholds) / len(genuine)
        return cls.through(far, tar)

    def equal_error_rate(self) -> float:
        """Return the rate at which FAR = 1 - TAR, on a curve that is straight between corners."""
        return float(np.interp(1, self.far + self.tar, self.far))

    def tar_at(self, far: float) -> float:
        """Return the TAR at the best threshold whose FAR is at most `far`."""
        return float(self.tar[np.searchsorted(self.far, far, "right") - 1])
