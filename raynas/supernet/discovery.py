"""Finding the space of a probed network: names, ties, nesting and the cost table."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import reduce

import numpy as np
from torch import nn

from raynas.errors import RaynasError
from raynas.private.torch import children_by_name
from raynas.space.cell_graph import CellChoices
from raynas.space.diagram import ALWAYS, Condition
from raynas.space.space import Decision, Space
from raynas.supernet.cell import Cell, Zero
from raynas.supernet.choice import Choice
from raynas.supernet.probe import Scope


def _both(first: Condition, second: Condition) -> Condition:
    return frozenset(a + b for a in first for b in second)


def _any_of(choice: int, options: list[int]) -> Condition:
    return frozenset(((choice, option),) for option in options)


class Discovery:
    """Walks a network's modules, with the condition under which a path holds each of them."""

    def __init__(self, network: nn.Module) -> None:
        self._decisions: dict[str, Decision] = {}
        self._cells: dict[str, CellChoices] = {}
        self._names: dict[nn.Module, str] = {}  # a module in two places has the first's name
        self._kept: dict[nn.Module, Condition] = defaultdict(lambda: ALWAYS)
        self._holders: dict[nn.Parameter, Condition] = defaultdict(frozenset)
        self.choices: dict[Choice, int] = {}  # which of the space's choices each one follows
        self.cells: dict[Cell, CellChoices] = {}
        self._visit(network, "", ALWAYS)
        if not self._decisions:
            raise RaynasError("the network has nothing to search: put a Choice or a Cell in it")

    def condition(self, scope: Scope) -> Condition:
        return reduce(_both, (self._taken(*entry) for entry in scope), ALWAYS)

    def space(self, macs: Counter[Scope]) -> Space:
        charges: dict[Condition, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))
        for scope, count in macs.items():
            charges[self.condition(scope)] += (count, 0)
        for parameter, condition in self._holders.items():
            charges[condition] += (0, parameter.numel())
        return Space(list(self._decisions.values()), charges, list(self._cells.values()))

    def _visit(self, module: nn.Module, place: str, held: Condition) -> None:
        prefix = f"{place}." if place else ""
        for parameter in module.parameters(recurse=False):
            self._holders[parameter] |= held
        if isinstance(module, Choice):
            name = self._names.setdefault(module, module.key or place or "network")
            self.choices[module] = self._decide(name, module.names, _both(held, self._kept[module]))
            for index, option in enumerate(module.options):
                taken = _both(held, self._taken(module, index))
                self._visit(option, f"{prefix}options.{index}", taken)
            return
        if isinstance(module, Cell):
            self._visit_cell(module, place, held)
        for name, child in children_by_name(module):
            self._visit(child, prefix + name, held)

    def _visit_cell(self, cell: Cell, place: str, held: Condition) -> None:
        name = self._names.setdefault(cell, cell.key or place or "network")
        graph = cell.graph
        if not cell.edges:
            raise RaynasError(f"the network never runs the Cell at {place!r}; remove it")
        input_sets = graph.input_sets()
        choices, options_by_edge = [], []
        input_choices: dict[int, int] = {}
        for (source, target), edge in zip(graph.edges, cell.edges, strict=True):
            assert isinstance(edge, Choice)
            if sets := input_sets.get(target):
                options = tuple(",".join(graph.labels[node] for node in nodes) for nodes in sets)
                inputs = self._decide(f"{name}.inputs of {graph.labels[target]}", options, held)
                input_choices[target] = inputs
                self._kept[edge] = _any_of(inputs, [i for i, s in enumerate(sets) if source in s])
            self._names[edge] = f"{name}.{graph.edge_name((source, target))}"
            choices.append(self._decide(self._names[edge], edge.names, frozenset()))
            options_by_edge.append(edge.options)
        zeros = frozenset(
            option
            for option, modules in enumerate(zip(*options_by_edge, strict=True))
            if all(type(module) is Zero for module in modules)
        )
        found = CellChoices(graph, tuple(choices), tuple(input_choices.values()), zeros)
        self.cells[cell] = found
        if self._cells.setdefault(name, found) != found:
            raise RaynasError(f"the cells tied by key={name!r} differ in graph, keep or outputs")

    def _decide(self, name: str, options: tuple[str, ...], reached: Condition) -> int:
        known = self._decisions.get(name, Decision(name, options, frozenset()))
        if known.options != options:
            raise RaynasError(
                f"the choices tied as {name!r} must list the same options in the same order, "
                f"but one has {', '.join(known.options)} and another {', '.join(options)}"
            )
        self._decisions[name] = replace(known, reached=known.reached | reached)
        return list(self._decisions).index(name)

    def _taken(self, choice: Choice, option: int) -> Condition:
        if choice not in self.choices:
            raise RaynasError("the network runs a Choice that is not one of its submodules")
        return _both(self._kept[choice], _any_of(self.choices[choice], [option]))
