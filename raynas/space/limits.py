"""Hard limits on cost, and the paths that meet them."""

import re
from collections.abc import Callable, Container, Iterator
from decimal import Decimal
from functools import cached_property, partial
from itertools import islice
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, SerializeAsAny, WrapValidator

from raynas.errors import RaynasError
from raynas.schema import Section
from raynas.space.counting import count_paths
from raynas.space.diagram import END, UNREACHED, Diagram
from raynas.space.space import UNITS, Space, SpacePath, as_paths

_PREFIXES = {"G": 10**9, "M": 10**6, "k": 10**3}
_GRID_POINTS = 2**14
_LISTED = 1000  # paths with widths that are counted one by one


def parse_quantity(value: Any) -> Any:
    """Return `50M`, `1.5 G` or `300k` as a number, and anything else unchanged."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([kMG])\s*", str(value), re.IGNORECASE)
    if not match:
        return value
    scale = next(scale for p, scale in _PREFIXES.items() if p.lower() == match[2].lower())
    return float(Decimal(match[1]) * scale)


def parse_milliseconds(value: Any) -> Any:
    """Return `5ms`, `800us` or `1s` as a number of milliseconds, and anything else unchanged."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([mu\u00b5\u03bc]?)s\s*", str(value).lower())
    if not match:
        return value
    exponent = {"": 3, "m": 0}.get(match[2], -3)  # every other prefix spells micro
    return float(Decimal(match[1]).scaleb(exponent))


def format_quantity(value: float) -> str:
    for prefix, scale in _PREFIXES.items():
        if scale <= value < 1000 * scale:
            return f"{value / scale:.4g}{prefix}"
    return f"{value:.4g}"


def _number_or_share(value: Any, number: Callable[[Any], float]) -> float | str:
    """Return `25 %` or `12,5%` in the one form that is stored, and anything else as a number."""
    match = re.fullmatch(r"\s*(\d+[.,]?\d*|\.\d+)\s*%\s*", str(value))
    if not match:
        return number(value)
    percent = Decimal(match[1].replace(",", "."))
    if not 0 < percent <= 100:
        raise ValueError(f"the share {value} must be above 0% and at most 100%")
    return f"{percent.normalize():f}%"


Quantity = Annotated[float, BeforeValidator(parse_quantity), Field(gt=0)]
Milliseconds = Annotated[float, BeforeValidator(parse_milliseconds), Field(gt=0)]
_OR_SHARE = WrapValidator(_number_or_share)


class Limits(Section):
    """Each may be a share such as `25%` of what the original, or the largest path, costs."""

    macs: Annotated[Quantity, _OR_SHARE, SerializeAsAny()] | None = None
    """The most multiply-accumulates for one image, such as `50M`, or `25%` of the most."""
    params: Annotated[Quantity, _OR_SHARE, SerializeAsAny()] | None = None
    """The most parameters, such as `1.5M` or `25%`."""
    latency: Annotated[Milliseconds, _OR_SHARE, SerializeAsAny()] | None = None
    """The longest forward pass, such as `5ms`, `800us` or `25%`. A bare number is in ms."""

    def within(self, space: Space) -> "Limits":
        """Return the limits with each share turned into a number for this space."""
        shares = {name: x for name, x in self if isinstance(x, str) and name in space.cost_names}
        if not shares:
            return self
        largest = dict(zip(space.cost_names, Feasible(space).largest.tolist(), strict=True))
        return self.model_copy(
            update={
                name: float(share[:-1]) / 100 * largest[name] / UNITS.get(name, 1)
                for name, share in shares.items()
            }
        )


def _shown(name: str, cost: float) -> str:
    return f"{cost / UNITS[name]:.3g}ms" if name in UNITS else f"{cost:,.0f}"


def _log_shares(space: Space) -> np.ndarray:
    """Return each option's log probability, [choices, options], up to a factor all paths have.

    Leaving that factor out gives exact zeros where every path meets a choice of equal options.
    """
    logs = np.zeros((len(space.choices), space.sizes.max()))
    for row, choice, size in zip(logs, space.choices, space.sizes, strict=True):
        if choice.odds:
            row[:size] = np.log(choice.odds)
        elif () not in choice.reached:
            row[:size] = -np.log(size)
    return logs


class Feasible:
    """The paths of a space that meet the limits.

    A draw is distributed as if each choice that it reaches took an option at random, however many
    paths lie below that option, and draws over a limit were thrown away.

    Paths are built one choice at a time. Each option is weighted by the chance of finishing within
    what is left of the limits, worked out on a grid. So a limit that one path in 10^9 meets costs
    no more than a loose one, and the distribution holds up to the grid's resolution.

    Widths are drawn at random too, and then lowered together until the path meets the limits.
    """

    def __init__(self, space: Space, limits: Limits | None = None) -> None:
        self.space, self.limits = space, (limits or Limits()).within(space)
        diagram = space.diagram
        self._offered = np.arange(diagram.child.shape[1]) < space.sizes[diagram.choice, None]
        cheapest, widest = self._completions(diagram, np.min), space.widest_diagram
        self.smallest = diagram.fixed_cost + cheapest[-1]
        self.largest = widest.fixed_cost + self._completions(widest, np.max)[-1]
        given = self.limits.model_dump()
        names = space.cost_names
        self.bounds = np.array([(given[name] or np.inf) * UNITS.get(name, 1) for name in names])
        self.bounds = self.bounds.round(3)  # or 1.001 ms would be just under 1,001,000 ns
        for name, bound, low, high in zip(
            names, self.bounds, self.smallest, self.largest, strict=True
        ):
            if bound < low:
                raise RaynasError(
                    f"limits.{name}={_shown(name, bound)} is below this space's smallest path: its "
                    f"paths have {_shown(name, low)} to {_shown(name, high)} {name}; raise the "
                    "limit or lower the width"
                )

        self._binding = binding = np.flatnonzero(self.bounds < self.largest)
        self._slack = (self.bounds - self.smallest)[binding].astype(np.int64)
        # What an option costs beyond the cheapest way to finish from its node.
        excess = diagram.cost + cheapest[diagram.child] - cheapest[:, None]
        self._excess = excess[..., binding] * self._offered[..., None]
        points = int(_GRID_POINTS ** (1 / len(binding))) if len(binding) else 1
        self._unit = self._slack // (points - 1) + 1 if len(binding) else self._slack
        self._log_shares = _log_shares(space)[diagram.choice]
        self._log_ways = self._count_ways(self._log_shares)
        if next(self._enumerate(), None) is None:
            both = " and ".join(
                f"limits.{names[i]}={_shown(names[i], self.bounds[i])}" for i in binding
            )
            raise RaynasError(f"no path meets {both} together, though some meet each; raise one")

    @property
    def count(self) -> int:
        """Return how many paths meet the limits. It is an estimate unless `count_is_exact`.

        With widths, only a few paths can be counted, and for more it is the size of the space.
        """
        return self._counted[0]

    @property
    def count_is_exact(self) -> bool:
        return self._counted[1]

    @cached_property
    def _counted(self) -> tuple[int, bool]:
        if not len(self._slack):
            return self.space.size, True
        if self.space.products:
            listed = sum(1 for _ in islice(self._enumerate(), _LISTED))
            return listed if listed < _LISTED else self.space.size, listed < _LISTED
        ways = self._count_ways(np.zeros_like(self._log_shares))
        child = self.space.diagram.child
        log_ways = partial(self._look_up, ways)
        count, exact = count_paths(child, self._offered, self._excess, self._slack, log_ways)
        return min(max(count, 1), self.space.size), exact

    def new_among(self, paths: np.ndarray, seen: Container[SpacePath]) -> list[SpacePath]:
        """Return the distinct feasible paths among `paths` that are not in `seen`."""
        within = paths[np.all(self.space.costs(paths) <= self.bounds, axis=1)]
        return [path for path in dict.fromkeys(as_paths(within)) if path not in seen]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return feasible paths, [count, choices], drawn with replacement."""
        paths = np.empty((0, len(self.space.choices)), np.int64)
        while len(paths) < count:  # more than once only where two limits leave dead ends
            paths = np.concatenate([paths, self._attempt(count, rng)])
        return self.space.fitted(paths[:count], self.bounds, rng)

    def unseen(
        self, count: int, rng: np.random.Generator, seen: Container[SpacePath]
    ) -> list[SpacePath]:
        """Return `count` distinct paths that are not in `seen`, or all that are left."""
        found: dict[SpacePath, None] = {}
        for _ in range(8):
            found |= {p: None for p in as_paths(self.sample(count + 16, rng)) if p not in seen}
            if len(found) >= count:
                return list(found)[:count]
        rest = (path for path in self._enumerate() if path not in seen and path not in found)
        return [*found, *islice(rest, count - len(found))]

    def largest_path(self, rng: np.random.Generator) -> SpacePath:
        """Return the path with the most live MACs that hill climbing from random samples finds."""
        paths = as_paths(self.space.fitted(self.sample(256, rng), self.bounds, rng, grow=True))
        leaders = None
        while True:
            sizes = self.space.live_macs(paths)
            best = [paths[row] for row in np.argsort(-sizes, kind="stable")[:8]]
            if best == leaders:
                return best[0]
            leaders = best
            edits = self.space.mutate(self.space.rows(best * 16), rng)
            paths = best + self.new_among(np.vstack([edits, self.space.mutate(edits, rng)]), best)

    def _completions(self, diagram: Diagram, extreme: Any) -> np.ndarray:
        """Return the least or the most that the rest of a path can cost, as [nodes, costs]."""
        totals = np.zeros_like(diagram.cost[:, 0])
        for node in range(1, len(totals)):
            through = diagram.cost[node] + totals[diagram.child[node]]
            totals[node] = extreme(through[self._offered[node]], axis=0)
        return totals

    def _count_ways(self, log_shares: np.ndarray) -> np.ndarray:
        """Return the log of the number of ways to finish, by node and units left: [nodes, *grid].

        A way counts as the product of its options' shares, which are [nodes, options]. Costs are
        rounded down, so a count may be too high but never misses a path.
        """
        child = self.space.diagram.child
        grid = self._slack // self._unit + 1
        ways = np.full((len(child), *grid), -np.inf)
        ways[END] = 0
        for node, option in zip(*np.nonzero(self._offered[1:]), strict=True):
            units = self._excess[node + 1, option] // self._unit
            if (units < grid).all():
                here = (node + 1, *(slice(spent, None) for spent in units))
                there = (child[node + 1, option], *(slice(left) for left in grid - units))
                ways[here] = np.logaddexp(ways[here], ways[there] + log_shares[node + 1, option])
        return ways

    def _log_weights(self, nodes: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Return log weights, [nodes, options], with -inf where no feasible path follows."""
        return self._look_up(self._log_ways, nodes, slack)

    def _look_up(self, table: np.ndarray, nodes: np.ndarray, slack: np.ndarray) -> np.ndarray:
        """Return what a `_count_ways` table holds for the rest of the path: [nodes, options]."""
        left = slack[:, None] - self._excess[nodes]
        units = np.moveaxis(np.maximum(left, 0) // self._unit, -1, 0)
        ways = table[(self.space.diagram.child[nodes], *units)]
        return np.where(self._offered[nodes] & (left >= 0).all(-1), ways, -np.inf)

    def _preferences(self, nodes: np.ndarray, slack: np.ndarray, paths: np.ndarray) -> np.ndarray:
        """Return the log weights by which these unfinished paths draw their next option."""
        return self._log_weights(nodes, slack) + self._log_shares[nodes]

    def _attempt(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` paths, and return those that met no dead end."""
        diagram = self.space.diagram
        paths = np.full((count, len(self.space.choices)), UNREACHED)
        nodes = np.full(count, diagram.root)
        slack = np.tile(self._slack, (count, 1))
        alive = np.ones(count, bool)
        while True:
            rows = np.flatnonzero(alive & (nodes != END))
            if not len(rows):
                return paths[alive]
            at = nodes[rows]
            weights = self._preferences(at, slack[rows], paths[rows])
            alive[rows] = np.isfinite(weights).any(1)
            largest = np.nan_to_num(weights.max(1, keepdims=True))
            cumulative = np.exp(weights - largest).cumsum(1)
            options = (cumulative > rng.random((len(rows), 1)) * cumulative[:, -1:]).argmax(1)
            paths[rows, diagram.choice[at]] = options
            slack[rows] -= self._excess[at, options]
            nodes[rows] = diagram.child[at, options]

    def _enumerate(self) -> Iterator[SpacePath]:
        diagram = self.space.diagram
        stack = [(diagram.root, self._slack, (UNREACHED,) * len(self.space.choices))]
        while stack:
            node, slack, path = stack.pop()
            if node == END:
                yield path
                continue
            choice = diagram.choice[node]
            [weights] = self._log_weights(np.array([node]), slack[None])
            options = np.flatnonzero(np.isfinite(weights))
            longer = np.tile(path, (len(options), 1))
            longer[:, choice] = options
            left = slack - self._excess[node, options]
            fits = np.ones(len(options), bool)
            if products := self.space.products:
                fits = np.asarray((products.excess(longer)[:, self._binding] <= left).all(1))
            children = diagram.child[node, options[fits]]
            stack += zip(children, left[fits], as_paths(longer[fits]), strict=True)
