"""Counting the paths that stay within limits, without listing them."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np

from raynas.space.diagram import END

EXACT_UP_TO = 10_000  # path prefixes that are followed before they are subsampled
_SAMPLED = 2_000  # prefixes that are followed from then on
_CORNERS = 2_048  # of the staircase that bounds what the rest of a path can cost


def count_paths(
    child: np.ndarray,
    offered: np.ndarray,
    excess: np.ndarray,
    slack: np.ndarray,
    log_ways: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[int, bool]:
    """Return how many routes through a diagram fit in `slack`, and whether that count is exact.

    Prefixes that reach one node with the same slack are merged, and those that cannot finish are
    dropped. If too many remain, a weighted sample goes on, which keeps the count unbiased.

    Args:
        child: [nodes, options]; the root is the last node.
        offered: [nodes, options]: whether the node has that option.
        excess: [nodes, options, limits]: what an option spends of the slack.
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
    nodes = np.array([len(child) - 1])
    left = slack[None]
    counts = np.ones(1, object)  # Python's integers, which do not overflow
    total = 0
    exact = True
    while len(nodes):
        ways = log_ways(nodes, left)
        rows, options = np.nonzero(np.isfinite(ways))
        ways, counts = ways[rows, options], counts[rows]
        at = nodes[rows]
        nodes = child[at, options]
        left = np.minimum(left[rows] - excess[at, options], most[nodes])
        total += counts[nodes == END].sum()

        going = nodes != END
        for pair, corners in stairs.items():
            for node in np.unique(nodes[going]):
                here = nodes == node
                first, second = left[here][:, pair].T
                step = np.searchsorted(corners[node][:, 0], first, "right")
                going[here] &= np.append(np.inf, corners[node][:, 1])[step] <= second
        if not going.any():
            break

        # Merge the prefixes that have the same node and the same slack.
        states = np.column_stack([nodes, left])
        order = np.flatnonzero(going)[np.lexsort(states[going].T)]
        starts = np.flatnonzero(np.append(True, np.diff(states[order], axis=0).any(1)))
        rows = order[starts]
        counts = np.add.reduceat(counts[order], starts)
        if len(rows) > (EXACT_UP_TO if exact else _SAMPLED):
            kept, factors = _subsample(ways[rows] + list(map(math.log, counts)), rng)
            rows = rows[kept]
            counts = counts[kept] * factors
            exact = False
        nodes, left = nodes[rows], left[rows]
    return int(total), exact


def _staircases(
    child: np.ndarray, offered: np.ndarray, excess: np.ndarray, slack: np.ndarray
) -> list[np.ndarray]:
    """Return, for each node, the Pareto front of what finishing costs under two limits.

    Each front is [corners, 2]. A long one is coarsened towards the cheap side, so it never rules
    out a path.
    """
    fronts = [np.zeros((1, 2), np.int64)]
    for node in range(1, len(child)):
        options = np.flatnonzero(offered[node])
        costs = np.vstack([excess[node, o] + fronts[child[node, o]] for o in options])
        costs = costs[(costs <= slack).all(1)]
        costs = costs[np.lexsort(costs.T[::-1])]
        least_before = np.minimum.accumulate(np.append(np.inf, costs[:, 1]))[:-1]
        costs = costs[costs[:, 1] < least_before]
        starts = np.arange(0, len(costs), len(costs) // _CORNERS + 1)
        fronts.append(np.minimum.reduceat(costs, starts))
    return fronts


def _subsample(log_sizes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return about `_SAMPLED` indices, drawn in proportion to size, and the weight of each.

    A weight is the number of prefixes that the drawn one stands for.
    """
    sizes = np.exp(np.maximum(log_sizes - log_sizes.max(), -30))
    factors = np.ceil(sizes.sum() / _SAMPLED / sizes)
    # Systematic sampling: keep an index wherever the summed probabilities pass a whole number.
    cumulative = np.cumsum(np.append(rng.random(), 1 / factors))
    kept = np.flatnonzero(np.diff(np.floor(cumulative)))
    return kept, factors[kept].astype(np.int64).astype(object)
