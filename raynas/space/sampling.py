"""Which paths a supernet trains on."""

from typing import Literal

import numpy as np

from raynas.space.limits import Feasible
from raynas.space.shrunk import ROUNDS, Shrunk
from raynas.space.space import Space, SpacePath, as_paths

Sampling = Literal["size", "uniform", "fair"]

_CANDIDATES = 4  # for each path that is drawn by size


def paths_in_a_step(sampling: Sampling, space: Space) -> int:
    return int(space.sizes.max()) if sampling == "fair" else 1


def training_paths(
    sampling: Sampling, steps: int, feasible: Feasible, shrunk: Shrunk, rng: np.random.Generator
) -> list[SpacePath]:
    """Return `paths_in_a_step` paths for each step, from the shrunk space (PDNAS, Eq. 9).

    Large paths need more steps to converge, so `size` draws in proportion to the live MACs.
    """
    space = feasible.space

    def batch(count: int) -> list[SpacePath]:
        if sampling != "size":
            return as_paths(feasible.sample(count, rng))
        candidates = feasible.sample(_CANDIDATES * count, rng)
        sizes = space.live_macs(candidates) + 1.0
        return as_paths(candidates[rng.choice(len(sizes), count, p=sizes / sizes.sum())])

    def draw(count: int) -> list[SpacePath]:
        return shrunk.pick((batch(count) for _ in range(ROUNDS)), count, rng)

    if sampling != "fair":
        return draw(steps)
    # FairNAS: within a step, every option of a choice is taken once. A path that the limits or
    # the discriminator rule out gives its place to one that they allow.
    width = paths_in_a_step(sampling, space)
    turns = np.tile(np.arange(width)[:, None], (steps, 1, len(space.choices)))
    shuffled = rng.permuted(turns, axis=1)
    offsets = rng.integers(space.sizes, size=(steps, 1, len(space.choices)))
    genes = (shuffled + offsets) % space.sizes
    paths = as_paths(space.complete(genes.reshape(-1, len(space.choices)), rng))
    allowed = np.asarray((space.costs(paths) <= feasible.bounds).all(1))
    if shrunk.scores:
        allowed &= (shrunk.scores(paths) > 0) | (rng.random(len(paths)) < shrunk.epsilon)
    if allowed.all():
        return paths
    others = iter(draw(int((~allowed).sum())))
    return [path if kept else next(others) for path, kept in zip(paths, allowed, strict=True)]
