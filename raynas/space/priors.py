"""MAP-DARTS's priors: which options follow which in good networks (Eq. 3 and 6), as a file."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal, Self

import networkx as nx
import numpy as np
import scipy
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from raynas.errors import RaynasError
from raynas.schema import Section, explain
from raynas.space.diagram import UNREACHED
from raynas.space.space import Space

FORMAT = 1
_MOST_BYTES = 2**24

Row = list[Annotated[float, Field(ge=0, le=1)]]


class PriorSettings(Section):
    top: float = Field(default=0.1, gt=0, le=1)
    """The share of the networks, the best ones, that the prior is made of."""
    weighted: bool = True
    """Weigh them by rank, from 1.5 down to 0.5."""
    threshold: float = Field(default=0.1, ge=0, lt=1)
    """Probabilities below this become 0. A row always keeps its largest."""
    marginals: bool = True
    """Also learn the edges that leave a cell's inputs, which Eq. 6 leaves uniform."""


def dependency_graph(space: Space) -> nx.DiGraph:
    """Return the paper's G', by index of choice: a cell's edge follows the edges that feed it.

    Each node has its `states`. An edge that a node may drop has the state `absent`: the cell's zero
    option, or else one more. Choices outside cells are roots.
    """
    graph = nx.DiGraph()
    for index, choice in enumerate(space.choices):
        graph.add_node(index, name=choice.name, states=choice.options, absent=None)
    for cell in space.cells:
        graph.remove_nodes_from(cell.input_choices)
        feeds = cell.graph.dependencies().edges
        graph.add_edges_from(sorted((cell.choices[a], cell.choices[b]) for a, b in feeds))
        if not cell.graph.keep:
            continue
        for index in cell.choices:
            node = graph.nodes[index]
            if cell.zeros:
                node["absent"] = min(cell.zeros)
            else:
                node["absent"] = len(node["states"])
                node["states"] += ("none",)
    return graph


def states_on(graph: nx.DiGraph, choice: int, paths: np.ndarray) -> np.ndarray:
    """Return the state of a choice on each path.

    An unreached choice has the state `absent`, or stays UNREACHED if it has no such state.
    """
    options = paths[:, choice]
    absent = graph.nodes[choice]["absent"]
    return options if absent is None else np.where(options == UNREACHED, absent, options)


class Prior(BaseModel):
    """A distribution over a space's paths. It goes by names, so it carries to any data and scale.

    A choice has either `marginals`, or `transitions` from each of the edges that feed it.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    format: Literal[1] = 1
    about: str = ""
    options: dict[str, list[str]]
    marginals: dict[str, Row]
    transitions: dict[str, dict[str, list[Row]]] = {}  # [parent's option][own option]
    beta: dict[str, Row] = {}  # of Eq. 4, for each parent. Default: equal
    edge_weights: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}  # PC-DARTS's

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, options in self.options.items():
            parents = self.transitions.get(name, {})
            if (name in self.marginals) == bool(parents):
                raise ValueError(f"{name!r} needs either marginals or transitions")
            rows = [] if parents else [self.marginals[name]]
            for parent, matrix in parents.items():
                if len(matrix) != len(self.options.get(parent, ())) or not matrix:
                    raise ValueError(f"{name!r} needs a row for each option of {parent!r}")
                rows += matrix
            if any(len(row) != len(options) or abs(sum(row) - 1) > 0.02 for row in rows):
                raise ValueError(f"each row of {name!r} needs {len(options)} numbers that sum to 1")
            beta = self.beta.get(name)
            if beta is not None and (len(beta) != len(parents) or not any(beta)):
                raise ValueError(f"{name!r} needs a beta for each of its parents")
        return self

    @classmethod
    def of(
        cls,
        space: Space,
        paths: ArrayLike,
        scores: ArrayLike,
        settings: PriorSettings | None = None,
        about: str = "",
    ) -> Self:
        """Return the prior that Eq. 6 makes of paths and their scores. Higher scores are better."""
        settings = settings or PriorSettings()
        graph = dependency_graph(space)
        values = np.asarray(scores, float)
        count = max(round(settings.top * len(values)), 1)
        best = np.argsort(-values, kind="stable")[:count]
        rows = space.rows(paths)[best]
        weights = np.ones(len(best))
        if settings.weighted:
            weights = 1.5 - (scipy.stats.rankdata(-values[best]) - 1) / max(len(best) - 1, 1)
        one_hot = {
            choice: states_on(graph, choice, rows)[:, None] == np.arange(len(states))
            for choice, states in graph.nodes("states")
        }
        marginals, transitions = {}, {}
        for choice, node in graph.nodes.items():
            counts = weights @ one_hot[choice]
            if not counts.any():
                counts = np.ones_like(counts)
            if not graph.pred[choice]:
                marginals[node["name"]] = (
                    _sparse(counts, settings.threshold, node["absent"])
                    if settings.marginals
                    else [1 / len(counts)] * len(counts)
                )
                continue
            transitions[node["name"]] = {
                graph.nodes[parent]["name"]: [
                    # After an option that no good network has, the edge goes by its own counts.
                    _sparse(row if row.any() else counts, settings.threshold, node["absent"])
                    for row in (one_hot[parent].T * weights) @ one_hot[choice]
                ]
                for parent in graph.pred[choice]
            }
        options = {node["name"]: list(node["states"]) for node in graph.nodes.values()}
        return cls(about=about, options=options, marginals=marginals, transitions=transitions)

    @classmethod
    def read(cls, file: str | os.PathLike[str]) -> Self:
        try:
            with Path(file).expanduser().open("rb") as stream:
                return cls.from_bytes(stream.read(_MOST_BYTES + 1), str(file))
        except OSError as error:
            raise RaynasError(f"cannot read the prior {file}: {error.strerror}") from None

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> Self:
        try:
            if len(content) > _MOST_BYTES:
                raise ValueError(f"it is over {_MOST_BYTES >> 20} MB")
            values = json.loads(content)
            if isinstance(values, dict) and values.get("format", FORMAT) != FORMAT:
                raise RaynasError(
                    f"{name} has prior format {values['format']}, and this raynas reads format "
                    f"{FORMAT}; upgrade raynas"
                )
            return cls.model_validate(values)
        except (ValueError, RecursionError) as error:
            reason = explain(error) if isinstance(error, ValidationError) else error
            raise RaynasError(f"{name} is not a prior from `raynas priors`: {reason}") from None

    def as_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode()

    def check(self, graph: nx.DiGraph) -> None:
        """Raise unless the prior is for the space with this dependency graph."""
        ours = {node["name"]: choice for choice, node in graph.nodes.items()}

        def mismatch(problem: str) -> RaynasError:
            return RaynasError(f"the prior is for another space: {problem}")

        for name in ours:
            if name not in self.options:
                raise mismatch(f"it has no choice {name!r}")
        for name in self.options:
            if name not in ours:
                raise mismatch(f"the space has no choice {name!r}")
        for name, choice in ours.items():
            states = graph.nodes[choice]["states"]
            if self.options[name] != list(states):
                raise mismatch(
                    f"its {name!r} has the options {', '.join(self.options[name])}, and the "
                    f"space's has {', '.join(states)}"
                )
            parents = {graph.nodes[parent]["name"] for parent in graph.pred[choice]}
            if name not in self.marginals and self.transitions[name].keys() != parents:
                raise mismatch(f"other edges feed its {name!r} than the space's")


def _sparse(counts: np.ndarray, threshold: float, absent: int | None) -> list[float]:
    """Return the counts as probabilities, with those below the threshold set to 0.

    Most edges of a large cell are absent, so the threshold applies among the other states.
    """
    row = counts / counts.sum()
    present = np.arange(len(counts)) != absent
    if share := row[present].sum():
        cutoff = min(threshold * share - 1e-12, row[present].max())
        kept = np.where(row[present] >= cutoff, row[present], 0)
        row[present] = kept / kept.sum() * share
    return row.clip(0, 1).tolist()
