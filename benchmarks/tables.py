"""The NAS-Bench-201 and NAS-Bench-Macro tables, as problems that a searcher can query."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

# A cell's edges, in the order in which the table's `arch` string lists them.
EDGES = ["0->1", "0->2", "1->2", "0->3", "1->3", "2->3"]
MACRO_OPTIONS = ["identity", "k3e3", "k5e6"]


@cache
def read(folder: Path, name: str) -> tuple[list[tuple[str, ...]], dict[str, np.ndarray]]:
    """Each row's options, and the columns, of `nasbench201` or `nasbench_macro`."""
    table = pq.read_table(folder / f"{name}.parquet")
    if name == "nasbench201":
        options = [
            tuple(entry.split("~")[0] for entry in arch.split("|") if "~" in entry)
            for arch in table["arch"].to_pylist()
        ]
    else:
        options = [tuple(MACRO_OPTIONS[int(d)] for d in arch) for arch in table["arch"].to_pylist()]
    return options, {column: table[column].to_numpy() for column in table.column_names}


def hypervolume(points: np.ndarray) -> float:
    """The area that two minimised objectives dominate, up to (1.1, 1.1)."""
    points = points[np.lexsort(points.T[::-1])]
    widths = np.diff(points[:, 0], append=1.1)
    return float(widths @ (1.1 - np.minimum.accumulate(points[:, 1])))


@dataclass
class Problem:
    """A table behind anonymous option names, which counts the distinct queries made of it.

    The seed shuffles the names and their order. As in the table, all choices share one set of
    names. Objectives are minimised, and scaled to the table's range.
    """

    options: list[list[str]]
    objectives: np.ndarray
    rows: dict[tuple[str, ...], int]
    queried: dict[int, None]
    solved: bool = False

    @classmethod
    def shuffled(cls, folder: Path, table: str, columns: list[str], seed: int) -> "Problem":
        """`columns` is an accuracy, then any cost."""
        rng = np.random.default_rng(seed)
        architectures, values = read(folder, table)
        names = sorted({option for row in architectures for option in row})
        alias = {name: f"op{i}" for name, i in zip(names, rng.permutation(len(names)), strict=True)}
        objectives = np.stack([-values[columns[0]], *(values[c] for c in columns[1:])], axis=1)
        return cls(
            options=[rng.permutation(list(alias.values())).tolist() for _ in architectures[0]],
            objectives=(objectives - objectives.min(0)) / np.ptp(objectives, axis=0),
            rows={tuple(alias[o] for o in row): i for i, row in enumerate(architectures)},
            queried={},
        )

    def query(self, options: list[str]) -> list[float]:
        row = self.rows[tuple(options)]
        self.queried[row] = None
        self.solved |= not self.objectives[row].any()
        return self.objectives[row].tolist()


def table_paths(folder: Path, space_name: str, space) -> tuple[list, dict[str, np.ndarray]]:
    """A built-in space's path for each row of its table, and the table's columns."""
    architectures, columns = read(folder, space_name.replace("-", "_"))
    names = [choice.name for choice in space.choices]
    if space_name == "nasbench201":
        names = [f"cell.{edge}" for edge in EDGES]
    return [space.path(dict(zip(names, row, strict=True))) for row in architectures], columns
