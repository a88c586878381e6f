"""A few budgets, each half of the one above, at which a pretrained model is searched."""

import copy
from collections.abc import Container
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from raynas.seeds import stream
from raynas.space.limits import Feasible, Limits
from raynas.space.space import Space, SpacePath

_ROOM = 2  # a budget below the first is at least so many times the smallest path's cost


class Ladder(Feasible):
    """Feasible paths that each come close to one budget, so that no work goes between budgets.

    Args:
        traded: The cost that falls from one budget to the next. With None there is one budget.
        count: The most budgets. The first is the limits.

    Attributes:
        budgets: [budgets, costs], the bounds of each.
        cost: The column of the traded cost.
        levels: About what each budget's paths have of it.
        stretches: The factor on each budget's epochs. A smaller network has more to relearn, and
            its steps are cheaper, so all are fine-tuned for about the same time.
    """

    def __init__(self, space: Space, limits: Limits, traded: str | None, count: int) -> None:
        super().__init__(space, limits)
        self.cost = cost = space.cost_names.index(traded or "macs")
        self._members, self._epsilon = np.empty(0), 1.0
        top = self.bounds[cost]
        if top >= self.largest[cost]:  # no limit binds on this cost, though one may on another
            rng = stream(0, "budgets")
            grown = space.fitted(super().sample(64, rng), self.bounds, rng, grow=True)
            top = np.median(space.costs(grown)[:, cost])
        lower = top / 2.0 ** np.arange(1, count if traded else 1)
        lower = lower[lower >= _ROOM * self.smallest[cost]]
        self.budgets = np.tile(self.bounds, (1 + len(lower), 1))
        self.budgets[1:, cost] = lower
        self.levels = np.array([top, *lower])
        self.stretches = np.sqrt(2) ** np.arange(len(self.levels))

    def bands(self, paths: ArrayLike) -> np.ndarray:
        """Return the last budget that each path meets."""
        costs = self.space.costs(paths)[:, self.cost]
        return (costs[:, None] <= self.budgets[1:, self.cost]).sum(1)

    def shrunk_to(self, members: np.ndarray, epsilon: float) -> Self:
        """Return a copy that draws from `members`, but for a share `epsilon` (PDNAS, Eq. 9)."""
        shrunk = copy.copy(self)
        shrunk._members, shrunk._epsilon = members, epsilon
        return shrunk

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        free = rng.random(count) < self._epsilon
        paths = np.empty((count, len(self.space.choices)), np.int64)
        if not free.all():
            paths[~free] = rng.choice(self._members, count - free.sum())
        if free.any():
            paths[free] = self.at(rng.integers(len(self.budgets), size=free.sum()), rng)
        return paths

    def at(self, bands: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random path just within each of these budgets."""
        drawn = super().sample(len(bands), rng)
        return self.space.fitted(drawn, self.budgets[bands], rng, grow=True)

    def new_among(self, paths: np.ndarray, seen: Container[SpacePath]) -> list[SpacePath]:
        """Return the new paths among `paths`, once each is scaled to its nearest budget."""
        levels = np.log(self.space.costs(paths)[:, self.cost, None] + 1.0)
        budgets = self.budgets[abs(levels - np.log(self.levels)).argmin(1)]
        rng = stream(0, "nearest budget", int(abs(paths).sum()))
        return super().new_among(self.space.fitted(paths, budgets, rng, grow=True), seen)
