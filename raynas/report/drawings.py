"""An architecture's shape for the page, from its names alone, so that no user's code is run."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import networkx as nx

from raynas.space.space import Architecture

_STEP = 130  # pixels between nodes
_RISE = 26  # pixels between arcs
_MARGIN = 20  # pixels around a drawing


@dataclass(frozen=True)
class Arc:
    curve: str  # an SVG path
    x: float  # of its label
    y: float
    option: str


@dataclass(frozen=True)
class CellDrawing:
    name: str
    nodes: dict[str, int]  # where each lies on the axis
    arcs: list[Arc]
    box: tuple[float, float, float, float]


def drawn(architecture: Architecture) -> tuple[Architecture, list[CellDrawing]]:
    """Return the choices that form a chain, and a drawing of each cell."""
    chain = {}
    cells: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    for name, option in architecture.items():
        if match := re.fullmatch(r"(.*)\.([^.]*)->(.*)", name):
            cells[match[1]][match[2], match[3]] = option
        elif ".inputs of " not in name:
            chain[name] = option
    return chain, [_cell(name, edges) for name, edges in cells.items()]


def _cell(name: str, edges: Mapping[tuple[str, str], str]) -> CellDrawing:
    """Return a cell's drawing, with its nodes on a line.

    Longer edges arch higher, and those from odd nodes arch below the line.
    """
    order = list(nx.lexicographical_topological_sort(nx.DiGraph(list(edges))))
    arcs = []
    for (source, target), option in edges.items():
        start, end = order.index(source), order.index(target)
        y = _RISE * (end - start - 1) * (1 if start % 2 else -1)
        left, right = start * _STEP, end * _STEP
        curve = f"M{left} 0 Q{(left + right) / 2} {2 * y} {right} 0"
        arcs.append(Arc(curve, (left + right) / 2, y - 5, option))
    heights = [arc.y for arc in arcs]
    top = min(heights) - _MARGIN
    bottom = max(0, *heights) + _MARGIN
    box = -_MARGIN, top, (len(order) - 1) * _STEP + 2 * _MARGIN, bottom - top
    return CellDrawing(name, {node: i * _STEP for i, node in enumerate(order)}, arcs, box)
