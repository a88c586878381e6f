"""A search space: named choices, and what each path through them costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from raynas.errors import RaynasError, suggest
from raynas.space.cell_graph import CellChoices
from raynas.space.diagram import ALWAYS, UNREACHED, Condition, Diagram, build_diagram
from raynas.space.products import Product, Products, highest_that_fits

COSTS = ("macs", "params")
LATENCY = "latency"  # a third cost, where it has been measured
UNITS = {LATENCY: 10**6}  # tables hold nanoseconds, and users see milliseconds

SpacePath = tuple[int, ...]  # an option for each choice, UNREACHED where the path does not meet it
Architecture = dict[str, str]  # each reached choice's name, and its option's
Guesses = dict[str, list[float]]  # by ordered choice, the harm of each step down, the lowest first


@dataclass(frozen=True)
class Decision:
    """One choice of a space, however many places in a network it governs."""

    name: str
    options: tuple[str, ...]
    reached: Condition = ALWAYS
    positions: tuple[float, ...] | None = None  # from 0 to 1, if the options are a range's values
    odds: tuple[float, ...] | None = None  # the options' probabilities, unless they are equal


def as_paths(rows: np.ndarray) -> list[SpacePath]:
    return list(map(tuple, rows.tolist()))


class Space:
    """Named choices and a cost table.

    A path pays each of the `charges`, a row of costs, whose condition holds on it, and
    each of the `products`, which are the costs that depend on widths.
    """

    def __init__(
        self,
        choices: Sequence[Decision],
        charges: Mapping[Condition, ArrayLike] | None = None,
        cells: Sequence[CellChoices] = (),
        cost_names: tuple[str, ...] = COSTS,
        products: Sequence[Product] = (),
    ) -> None:
        self.cost_names = cost_names
        self.charges = dict(charges or {})
        self.choices = tuple(choices)
        self.cells = tuple(cells)
        self.sizes = np.array([len(choice.options) for choice in choices])
        self.ordered = np.array([choice.positions is not None for choice in choices])
        self.products = Products(products) if products else None
        self.diagram = self._diagram(0)

    @cached_property
    def widest_diagram(self) -> Diagram:
        """The same diagram, with the products at their greatest and not at their least."""
        return self._diagram(-1) if self.products else self.diagram

    def _diagram(self, option: int) -> Diagram:
        charges = list(self.charges.items())
        if self.products:
            charges += self.products.charges(option).items()
        return build_diagram(
            self.sizes.tolist(),
            [choice.reached for choice in self.choices],
            [condition for condition, _ in charges],
            np.array([cost for _, cost in charges], np.int64).reshape(-1, len(self.cost_names)),
        )

    @property
    def size(self) -> int:
        """Return the number of distinct paths."""
        counts = [1]
        for choice, children in zip(self.diagram.choice[1:], self.diagram.child[1:], strict=True):
            counts.append(sum(counts[child] for child in children[: self.sizes[choice]]))
        return counts[-1]

    def rows(self, paths: ArrayLike) -> np.ndarray:
        return np.asarray(paths, np.int64).reshape(-1, len(self.choices))

    def costs(self, paths: ArrayLike) -> np.ndarray:
        """Return the costs of the stand-alone networks, [paths, costs], dead edges included."""
        paths, costs = self.diagram.walk(self.rows(paths))
        return costs + self.products.excess(paths) if self.products else costs

    def fitted(
        self, paths: np.ndarray, bounds: np.ndarray, rng: np.random.Generator, grow: bool = False
    ) -> np.ndarray:
        """Return the paths with all of their widths lowered together until they meet the bounds.

        With `grow`, those below the bounds are raised to them.
        """
        if not self.products:
            return paths
        columns = self.products.choices
        sizes = self.sizes[columns]
        genes = np.where(paths == UNREACHED, rng.integers(self.sizes, size=paths.shape), paths)
        levels = genes[:, columns] + rng.random((len(paths), len(columns)))

        def shifted(shifts: np.ndarray) -> np.ndarray:
            genes[:, columns] = (levels + shifts[:, None] * sizes).clip(0, sizes - 1)
            return genes

        def fits(shifts: np.ndarray) -> np.ndarray:
            return np.asarray((self.costs(shifted(shifts)) <= bounds).all(1))

        return self.diagram.walk(shifted(highest_that_fits(fits, len(paths), float(grow))))[0]

    @property
    def widest(self) -> SpacePath:
        """The path that takes the last option of every choice."""
        return as_paths(self.diagram.walk(self.rows(self.sizes - 1))[0])[0]

    def pruned(self, paths: ArrayLike) -> np.ndarray:
        """Return the paths with zeros on the edges that no input feeds or no output needs."""
        rows = self.rows(paths).copy()
        for cell in self.cells:
            if cell.zeros:
                options = rows[:, cell.choices]
                present = (options != UNREACHED) & ~np.isin(options, list(cell.zeros))
                idle = present & ~cell.graph.useful(present)
                rows[:, cell.choices] = np.where(idle, min(cell.zeros), options)
        return rows

    def live_macs(self, paths: ArrayLike) -> np.ndarray:
        """Return each path's size: the MACs that can affect its output."""
        return self.costs(self.pruned(paths))[:, 0]

    def columns(self, paths: ArrayLike) -> dict[str, np.ndarray]:
        """Return each cost of the paths, by name and in the units that users see."""
        columns = zip(self.cost_names, self.costs(paths).T, strict=True)
        return {name: column / UNITS[name] if name in UNITS else column for name, column in columns}

    def cost(self, path: SpacePath) -> dict[str, Any]:
        return {name: column.item() for name, column in self.columns(path).items()}

    def with_latency(
        self, charges: Iterable[tuple[Condition, float]], products: Iterable[Product] = ()
    ) -> "Space":
        """Return the space with latency as a further cost. Both kinds give it in milliseconds."""
        unit, free = UNITS[LATENCY], (0,) * len(self.cost_names)
        table = {when: np.append(cost, 0) for when, cost in self.charges.items()}
        for when, milliseconds in charges:
            table.setdefault(when, np.array([*free, 0]))[-1] += round(milliseconds * unit)
        own = self.products.items if self.products else ()
        terms = [term._replace(amounts=(*term.amounts, 0)) for term in own]
        terms += [term._replace(amounts=(*free, term.amounts[0] * unit)) for term in products]
        return Space(self.choices, table, self.cells, (*self.cost_names, LATENCY), terms)

    def complete(self, genes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return valid paths from edited ones: draw newly reached choices, and clear unreached."""
        drawn = rng.integers(self.sizes, size=genes.shape)
        for column, choice in zip(drawn.T, self.choices, strict=True):
            if choice.odds:
                column[:] = rng.choice(len(choice.odds), len(column), p=choice.odds)
        return self.diagram.walk(np.where(genes == UNREACHED, drawn, genes))[0]

    def mutate(self, paths: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return each path with another option in one of its choices: an edit distance of 1.

        In a range, a step's length is log-uniform, so that both small and large steps are common.
        """
        rows = np.arange(len(paths))
        editable = (paths != UNREACHED) & (self.sizes > 1)
        choices = (rng.random(paths.shape) * editable).argmax(1)
        sizes = self.sizes[choices]
        steps = rng.integers(1, np.maximum(sizes, 2))
        if self.ordered.any():
            lengths = (sizes ** rng.random(len(rows))).astype(int) * rng.choice([-1, 1], len(rows))
            steps = np.where(self.ordered[choices], lengths, steps)
        edited = paths.copy()
        edited[rows, choices] = (paths[rows, choices] + steps) % sizes
        return self.complete(edited, rng)

    def one_hot(self, paths: ArrayLike) -> np.ndarray:
        """Return one-hot codes, [paths, choices, options]. An unreached choice is all zeros."""
        return (self.rows(paths)[..., None] == np.arange(self.sizes.max())).astype(np.float32)

    def canonical(self, path: SpacePath) -> SpacePath:
        """Return the path without zero and dead edges: equal for paths that compute the same."""
        options = list(path)
        for cell in self.cells:
            live = cell.live(path)
            idle = [choice for edge, choice in enumerate(cell.choices) if edge not in live]
            for choice in (*idle, *cell.input_choices):  # the live edges say which inputs are kept
                options[choice] = UNREACHED
        return tuple(options)

    def architecture(self, path: SpacePath) -> Architecture:
        return {
            choice.name: choice.options[option]
            for choice, option in zip(self.choices, path, strict=True)
            if option != UNREACHED
        }

    def path(self, architecture: Mapping[str, str]) -> SpacePath:
        """Return the path of an architecture. Options given for unreached choices are ignored."""
        index = {choice.name: i for i, choice in enumerate(self.choices)}
        genes = [0] * len(index)
        for name, option in architecture.items():
            if name not in index:
                raise RaynasError(f"the space has no choice {name!r}; {suggest(name, index)}")
            options = self.choices[index[name]].options
            if option not in options:
                raise RaynasError(f"{name!r} has no option {option!r}; {suggest(option, options)}")
            genes[index[name]] = options.index(option)
        [path] = as_paths(self.diagram.walk(self.rows(genes))[0])
        if missing := [name for name in self.architecture(path) if name not in architecture]:
            raise RaynasError(f"the architecture gives no option for {', '.join(missing)}")
        return path
