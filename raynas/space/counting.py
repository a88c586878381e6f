"""Counting the paths that stay within limits, without listing them."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np

from raynas.space.diagram import END

EXACT_UP_TO = 10_000  # beginnings of paths that are followed before some stand for others
_SAMPLED = 2_000  # beginnings that are followed from then on
_CORNERS = 2_048  # of the staircase that bounds what the rest of a path can cost


def count_paths(
    child: np.ndarray,
    offered: np.ndarray,
    excess: np.ndarray,
    slack: np.ndarray,
    log_ways: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[int, bool]:
    """The routes through a diagram whose `excess` is within `slack`, and whether that is exact.

    Beginnings that reach one node with the same slack are merged, and those that cannot finish are
    dropped. If too many remain, a weighted sample goes on, which keeps the count unbiased.

    Args:
        child: [nodes, options]; the root is the last node.
        offered: [nodes, options]: whether the node has that option.
        excess: [nodes, options, limits].
        log_ways: From nodes and their slack to [nodes, options]: roughly how many ways lead on.
    """
    most = np.zeros_like(excess[:, 0])  # slack beyond this cannot be spent
    for node in range(1, len(child)):
        most[node] = (excess[node] + most[child[node]])[offered[node]].max(0)
    stairs = {
        pair: _staircases(child, offered, excess[..., pair], slack[list(pair)])
        for pair in combinations(range(len(slack)), 2)
    }
    rng = np.random.default_rng(0)
    nodes, left = np.array([len(child) - 1]), slack[None]
    counts = np.ones(1, object)  # Python's integers, which do not overflow
    total, exact = 0, True
    while len(nodes):
        ways = log_ways(nodes, left)
        rows, options = np.nonzero(np.isfinite(ways))
        ways, counts, at = ways[rows, options], counts[rows], nodes[rows]
        nodes = child[at, options]
        left = np.minimum(left[rows] - excess[at, options], most[nodes])
        total += counts[nodes == END].sum()

        going = nodes != END
        for pair, corners in stairs.items():
            for node in np.unique(nodes[going]):
                here, (first, second) = nodes == node, left[nodes == node][:, pair].T
                step = np.searchsorted(corners[node][:, 0], first, "right")
                going[here] &= np.append(np.inf, corners[node][:, 1])[step] <= second
        if not going.any():
            break
        states = np.column_stack([nodes, left])
        order = np.flatnonzero(going)[np.lexsort(states[going].T)]
        starts = np.flatnonzero(np.append(True, np.diff(states[order], axis=0).any(1)))
        rows, counts = order[starts], np.add.reduceat(counts[order], starts)
        if len(rows) > (EXACT_UP_TO if exact else _SAMPLED):
            kept, factors = _thinned(ways[rows] + list(map(math.log, counts)), rng)
            rows, counts, exact = rows[kept], counts[kept] * factors, False
        nodes, left = nodes[rows], left[rows]
    return int(total), exact


def _staircases(
    child: np.ndarray, offered: np.ndarray, excess: np.ndarray, slack: np.ndarray
) -> list[np.ndarray]:
    """For each node, [corners, 2]: the Pareto front of what finishing costs under two limits.

    A long front is coarsened towards the cheap side, so it never rules out a path.
    """
    fronts = [np.zeros((1, 2), np.int64)]
    for node in range(1, len(child)):
        options = np.flatnonzero(offered[node])
        costs = np.vstack([excess[node, o] + fronts[child[node, o]] for o in options])
        costs = costs[(costs <= slack).all(1)]
        costs = costs[np.lexsort(costs.T[::-1])]
        costs = costs[costs[:, 1] < np.minimum.accumulate(np.append(np.inf, costs[:, 1]))[:-1]]
        starts = np.arange(0, len(costs), len(costs) // _CORNERS + 1)
        fronts.append(np.minimum.reduceat(costs, starts))
    return fronts


def _thinned(log_sizes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """About `_SAMPLED` indices, drawn by size, and for how many each of them stands."""
    sizes = np.exp(np.maximum(log_sizes - log_sizes.max(), -30))
    factors = np.ceil(sizes.sum() / _SAMPLED / sizes)
    kept = np.flatnonzero(np.diff(np.floor(np.cumsum([rng.random(), *1 / factors]))))
    return kept, factors[kept].astype(np.int64).astype(object)
