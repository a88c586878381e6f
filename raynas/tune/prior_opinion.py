"""A prior from `raynas priors`, as a hint for a search."""

import os

import numpy as np

from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.priors import Prior
from raynas.space.probable import DOUBT, Probable
from raynas.space.space import Space


class PriorOpinion:
    """A path's standardised log-probability."""

    def __init__(self, space: Space, file: str | os.PathLike[str]) -> None:
        self.space, self._probable = space, Probable(space, Prior.read(file), doubt=DOUBT)
        self.favourites = [path for path, _ in self._probable.best(3)]
        logs = self._probable.log_probability(Feasible(space).sample(512, stream(0, "hint")))
        self._mean, self._deviation = logs.mean(), logs.std() + 1e-9

    def __call__(self, paths: np.ndarray) -> np.ndarray:
        logs = self._probable.log_probability(paths[:, : len(self.space.choices)])
        return (logs - self._mean) / self._deviation
