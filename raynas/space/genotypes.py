"""DARTS's genotypes, in their usual text form. The text is parsed, and never run."""

import ast
import re
import reprlib
from typing import Any, NamedTuple, Self

from raynas.errors import RaynasError
from raynas.space.space import Architecture

KINDS = ("normal", "reduce")
_LONGEST = 10_000  # characters

Steps = list[tuple[str, int]]  # entries 2n and 2n + 1, an operation and its source, feed node n + 2


class Genotype(NamedTuple):
    normal: Steps
    normal_concat: list[int]
    reduce: Steps
    reduce_concat: list[int]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the genotype that the text holds.

        Whatever precedes `Genotype(`, such as a name or a log's prefix, is ignored.
        """
        if len(text) > _LONGEST or text.count("Genotype(") != 1:
            raise RaynasError(f"give one Genotype(...), in at most {_LONGEST:,} characters")
        try:
            call = ast.parse(text[text.index("Genotype(") :].strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise RaynasError(f"the genotype is malformed: {error}") from None
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise RaynasError("the genotype is malformed: something follows Genotype(...)")
        given = list(zip(cls._fields, call.args, strict=False))
        given += [(str(keyword.arg), keyword.value) for keyword in call.keywords]
        if sorted(name for name, _ in given) != sorted(cls._fields) or len(call.args) > len(given):
            raise RaynasError(
                f"a genotype has {', '.join(cls._fields)}; this one has "
                f"{', '.join(name for name, _ in given) or 'nothing'}"
            )
        values = {name: _listed(name, node) for name, node in given}
        for kind in KINDS:
            values[kind] = _checked(kind, values[kind], values[f"{kind}_concat"])
        return cls(**values)

    @classmethod
    def of(cls, architecture: Architecture) -> Self | None:
        """Return an architecture's genotype, or None if it has none.

        It has one if it is a normal and a reduction cell, with two inputs for each node.
        """
        edges: dict[str, list[tuple[int, int, str]]] = {kind: [] for kind in KINDS}
        for name, option in architecture.items():
            if match := re.fullmatch(r"(normal|reduce)\.(\d+)->(\d+)", name):
                edges[match[1]].append((int(match[3]), int(match[2]), option))
            elif ".inputs of " not in name:
                return None
        fields: list[Any] = []
        for steps in map(sorted, edges.values()):
            nodes = list(range(2, 2 + len(steps) // 2))
            if not steps or [target for target, _, _ in steps] != sorted(2 * nodes):
                return None
            fields += [[(option, source) for _, source, option in steps], nodes]
        return cls(*fields)

    def cell(self, kind: str) -> tuple[Steps, list[int]]:
        return getattr(self, kind), getattr(self, f"{kind}_concat")

    def architecture(self) -> Architecture:
        """Return the genotype as an architecture of the `darts` space."""
        architecture = {}
        for kind in KINDS:
            steps, concat = self.cell(kind)
            nodes = list(range(2, 2 + len(steps) // 2))
            if concat != nodes:
                raise RaynasError(
                    f"the genotype's {kind}_concat is {concat}, but the space joins {nodes}"
                )
            for node, *pair in zip(nodes, steps[::2], steps[1::2], strict=True):
                first, second = sorted(source for _, source in pair)
                if first == second:
                    raise RaynasError(
                        f"node {node} of the genotype's {kind} cell reads {first} twice, but the "
                        "space has one edge between two nodes"
                    )
                if node > 2:
                    architecture[f"{kind}.inputs of {node}"] = f"{first},{second}"
                architecture |= {f"{kind}.{source}->{node}": name for name, source in pair}
        return architecture


def _listed(name: str, node: ast.expr) -> list[Any]:
    """Return the values of a parsed list, tuple or range, without running any code."""
    try:
        match node:
            case ast.Call(func=ast.Name(id="list"), args=[inner]):
                return _listed(name, inner)
            case ast.Call(func=ast.Name(id="range"), args=bounds):
                return list(range(*map(ast.literal_eval, bounds))[:_LONGEST])
            case ast.List() | ast.Tuple():
                return list(ast.literal_eval(node))
    except (ValueError, TypeError):
        pass
    raise RaynasError(
        f"the genotype's {name} is {reprlib.repr(ast.unparse(node))}, not a plain list or a range"
    )


def _checked(kind: str, steps: list[Any], concat: list[Any]) -> Steps:
    """Return a cell's steps as tuples, or raise if they or `concat` are malformed."""
    if not steps or len(steps) % 2:
        raise RaynasError(f"the genotype's {kind} has {len(steps)} entries; each node needs two")
    for index, step in enumerate(steps):
        if not isinstance(step, tuple | list) or list(map(type, step)) != [str, int]:
            raise RaynasError(f"the genotype's {kind} has {step!r}, not ('operation', source)")
        node = index // 2 + 2
        if not 0 <= step[1] < node:
            raise RaynasError(
                f"node {node} of the genotype's {kind} cell reads {step[1]}, which is not before it"
            )
    nodes = len(steps) // 2 + 2
    if not concat or any(type(node) is not int or not 0 <= node < nodes for node in concat):
        raise RaynasError(
            f"the genotype's {kind}_concat is {reprlib.repr(concat)}, but the cell has nodes 0 to "
            f"{nodes - 1}"
        )
    return [(name, source) for name, source in steps]
