"""A decision diagram of a space: one route from its root to its end for every distinct path.

A chain of choices gives one node for each choice. Nesting and ties add a node for each context in
which a choice can be met. Counting, costing and sampling are then walks over a few arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raynas.errors import RaynasError

END = 0
UNREACHED = -1
MAX_CHOICES = 500
MAX_NODES = 20_000

Clause = tuple[tuple[int, int], ...]  # holds when every (choice, option) in it is on the path
Condition = frozenset[Clause]  # holds when any of its clauses does
ALWAYS: Condition = frozenset({()})

_Pending = frozenset[tuple[int, Clause]]  # an item, and what is left of one of its clauses


@dataclass(frozen=True)
class Diagram:
    """A diagram as arrays. Children have lower numbers than parents, so the root is last."""

    choice: np.ndarray  # [nodes]: what each node decides
    child: np.ndarray  # [nodes, options], END past a choice's last option
    cost: np.ndarray  # [nodes, options, costs]
    fixed_cost: np.ndarray  # [costs]

    @property
    def root(self) -> int:
        return len(self.choice) - 1

    def walk(self, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the path that each row of options selects, and its costs."""
        paths = np.full_like(genes, UNREACHED)
        costs = np.tile(self.fixed_cost, (len(genes), 1))
        rows = np.arange(len(genes))
        nodes = np.full(len(genes), self.root)
        while len(rows):
            choices = self.choice[nodes]
            options = genes[rows, choices]
            paths[rows, choices] = options
            costs[rows] += self.cost[nodes, options]
            nodes = self.child[nodes, options]
            rows, nodes = rows[nodes != END], nodes[nodes != END]
        return paths, costs


def build_diagram(
    sizes: Sequence[int],
    reached: Sequence[Condition],
    charged: Sequence[Condition],
    costs: np.ndarray,
) -> Diagram:
    """Return the diagram of some choices and their costs.

    Choice i has `sizes[i]` options and is on the paths where `reached[i]` holds. A path pays
    `costs[j]`, once, when `charged[j]` holds.
    """
    if len(sizes) > MAX_CHOICES:
        raise RaynasError(
            f"the space has {len(sizes)} choices, above the limit of {MAX_CHOICES}; "
            "tie some together with key="
        )
    nodes: list[tuple[int, list[int], list[np.ndarray]]] = [(UNREACHED, [], [])]
    known: dict[tuple[tuple[int, ...], _Pending, _Pending], int] = {}

    def node(ready: tuple[int, ...], waiting: _Pending, unpaid: _Pending) -> int:
        if not ready:
            return END
        if (ready, waiting, unpaid) not in known:
            choice = ready[0]
            children, prices = [], []
            for option in range(sizes[choice]):
                opened, still_waiting = _settle(_decide(waiting, choice, option))
                paid, still_unpaid = _settle(_decide(unpaid, choice, option))
                # Nested choices go first: the contexts that they split then merge again at once.
                children.append(node((*opened, *ready[1:]), still_waiting, still_unpaid))
                prices.append(costs[paid].sum(0))
            if len(nodes) > MAX_NODES:
                raise RaynasError(
                    "the space's tied and nested choices depend on each other in more than "
                    f"{MAX_NODES:,} ways; untie or un-nest some"
                )
            known[ready, waiting, unpaid] = len(nodes)
            nodes.append((choice, children, prices))
        return known[ready, waiting, unpaid]

    opened, waiting = _settle(_pending(reached))
    paid, unpaid = _settle(_pending(charged))
    node(tuple(opened), waiting, unpaid)

    child = np.full((len(nodes), max(sizes)), END)
    cost = np.zeros((*child.shape, costs.shape[1]), costs.dtype)
    for index, (_, children, prices) in enumerate(nodes[1:], 1):
        child[index, : len(children)] = children
        cost[index, : len(children)] = prices
    return Diagram(np.array([choice for choice, _, _ in nodes]), child, cost, costs[paid].sum(0))


def _pending(conditions: Sequence[Condition]) -> _Pending:
    return frozenset((i, clause) for i, condition in enumerate(conditions) for clause in condition)


def _decide(pending: _Pending, choice: int, option: int) -> _Pending:
    """Return what is left of the clauses that can still hold once `choice` takes `option`."""
    return frozenset(
        (item, tuple(pair for pair in clause if pair[0] != choice))
        for item, clause in pending
        if all(c != choice or o == option for c, o in clause)
    )


def _settle(pending: _Pending) -> tuple[list[int], _Pending]:
    """Return the items whose condition now holds, and the clauses of the others."""
    met = {item for item, clause in pending if not clause}
    return sorted(met), frozenset(entry for entry in pending if entry[0] not in met)
