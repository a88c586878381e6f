"""Finding the space of a probed network: names, ties, nesting and the cost table."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

import numpy as np
from torch import nn

from raynas.errors import RaynasError
from raynas.private.torch import children_by_name
from raynas.space.cell_graph import CellChoices
from raynas.space.diagram import ALWAYS, Condition
from raynas.space.products import Product
from raynas.space.space import Decision, Space
from raynas.supernet.cell import Cell, Zero
from raynas.supernet.choice import Choice
from raynas.supernet.dim import Dim, Switch
from raynas.supernet.probe import Scope
from raynas.supernet.scaling import Factor, Operator, Term, terms
from raynas.supernet.slicing import cuts_in, dims_in, slicing_of


def _both(first: Condition, second: Condition) -> Condition:
    return frozenset(a + b for a in first for b in second)


def _any_of(choice: int, options: list[int]) -> Condition:
    return frozenset(((choice, option),) for option in options)


class Discovery:
    """Walks a network's modules, with the condition under which a path holds each of them."""

    def __init__(self, network: nn.Module, resize: nn.Module | None = None) -> None:
        self._decisions: dict[str, Decision] = {}
        self._cells: dict[str, CellChoices] = {}
        self._names: dict[nn.Module, str] = {}  # a module in two places has the first's name
        self._kept: dict[nn.Module, Condition] = defaultdict(lambda: ALWAYS)
        self._holders: dict[nn.Parameter, Condition] = defaultdict(frozenset)
        self.choices: dict[Choice, int] = {}  # which of the space's choices each one follows
        self.cells: dict[Cell, CellChoices] = {}
        self.dims: dict[Dim, int] = {}
        self._dim_names: dict[Dim, str] = {}
        self._switches: dict[nn.Parameter, list[Factor]] = defaultdict(list)  # that enclose it
        self._cuts = cuts_in(network)
        for dim in dims_in(resize) if resize else []:
            self._note_dim(dim, "", ALWAYS)
        self._visit(network, "", ALWAYS)
        if not self._decisions:
            raise RaynasError(
                "the network has nothing to search: put a Choice, a Cell or a Dim in it, or pass "
                "raynas.elastic(network, example)"
            )

    def condition(self, scope: Scope) -> Condition:
        return reduce(_both, (self._taken(*entry) for entry in scope), ALWAYS)

    def space(self, macs: Counter[Scope]) -> Space:
        charges: dict[Condition, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))
        for scope, count in macs.items():
            charges[self.condition(scope)] += (count, 0)
        for parameter, condition in self._holders.items():
            charges[condition] += (0, parameter.numel())
        return Space(list(self._decisions.values()), charges, list(self._cells.values()))

    def sliced_space(self, operators: list[Operator]) -> tuple[Space, dict[str, list[Product]]]:
        """Return the space of a network with Dims, and the kinds of work that take its time."""
        work: dict[str, list[tuple[Condition, Iterable[Term]]]] = defaultdict(list)
        for operator in operators:
            when, cut, factors = self.condition(operator.scope), operator.cut, operator.factors
            kind = "grouped MACs" if getattr(operator.layer, "groups", 1) > 1 else "dense MACs"
            work[kind].append((when, terms(operator.macs, list(cut.values()), factors)))
            channels = [cut[0]] if 0 in cut else []
            work["outputs"].append((when, terms(operator.outputs, channels, factors)))
            switches = [factor for factor in factors if isinstance(factor[0], Switch)]
            work["layers"].append((when, terms(1, [], switches)))
        for weight, when in self._holders.items():
            extents = list(self._cuts.get(weight, {}).values())
            work["parameters"].append(
                (when, terms(weight.numel(), extents, self._switches[weight]))
            )
        tabled = {kind: self._products(parts) for kind, parts in work.items()}
        costs: dict[tuple[Condition, tuple], np.ndarray] = defaultdict(lambda: np.zeros(2))
        for kind, column in {"dense MACs": 0, "grouped MACs": 0, "parameters": 1}.items():
            for term in tabled.get(kind, []):
                costs[term.condition, term.factors][column] += term.amounts[0]
        # A Dim that costs nothing is still one that sampling and limits treat as a width.
        for dim, choice in self.dims.items():
            costs[ALWAYS, ((choice, dim.values),)] += 0
        products = [Product(*key, tuple(amounts.tolist())) for key, amounts in costs.items()]
        decisions, cells = list(self._decisions.values()), list(self._cells.values())
        return Space(decisions, {}, cells, products=products), tabled

    def _products(self, parts: list[tuple[Condition, Iterable[Term]]]) -> list[Product]:
        amounts: dict[tuple[Condition, tuple], float] = defaultdict(float)
        for when, found in parts:
            for factors, amount in found:
                amounts[when, tuple(sorted((self.dims[d], x) for d, x in factors))] += amount
        return [Product(*key, (amount,)) for key, amount in amounts.items()]

    def _note_dim(self, dim: Dim, place: str, reached: Condition) -> None:
        name = self._dim_names.setdefault(dim, dim.key or place)
        if not dim.key and list(self._dim_names.values()).count(name) > 1:  # as in `a + b`
            name = self._dim_names[dim] = f"{place}.{len(self._dim_names)}"
        self.dims[dim] = self._decide(name, dim.names, reached)
        positions = tuple(np.linspace(0, 1, len(dim.values)).tolist())
        self._decisions[name] = replace(self._decisions[name], positions=positions)

    def _visit(
        self, module: nn.Module, place: str, held: Condition, kept: Condition = ALWAYS
    ) -> None:
        """`kept` says when the residual blocks around the module run."""
        prefix = f"{place}." if place else ""
        for parameter in module.parameters(recurse=False):
            self._holders[parameter] |= held
        if slicing := slicing_of(module):
            if switch := slicing.switch:
                self._note_dim(switch, place, _both(held, kept))
                kept = _both(kept, _any_of(self.dims[switch], [1]))
                for parameter in module.parameters():
                    self._switches[parameter].append((switch, switch.values))
            for name, dim in slicing.dims():
                self._note_dim(dim, prefix + name, _both(held, kept))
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
            self._visit(child, prefix + name, held, kept)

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
