"""A prior from `raynas priors`, as a hint for a search."""

import os

import numpy as np

from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.priors import Prior
from raynas.space.probable import PRIOR_SMOOTHING, Probable
from raynas.space.space import Space


class PriorOpinion:
    """A hint that scores a path by its standardised log probability under a prior."""

    def __init__(self, space: Space, file: str | os.PathLike[str]) -> None:
        self.space = space
        self._probable = Probable(space, Prior.read(file), smoothing=PRIOR_SMOOTHING)
        self.favourites = [path for path, _ in self._probable.best(3)]
        logs = self._probable.log_probability(Feasible(space).sample(512, stream(0, "hint")))
        self._mean, self._deviation = logs.mean(), logs.std() + 1e-9

    def __call__(self, paths: np.ndarray) -> np.ndarray:
        logs = self._probable.log_probability(paths[:, : len(self.space.choices)])
        return (logs - self._mean) / self._deviation
