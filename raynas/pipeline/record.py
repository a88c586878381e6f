"""Every evaluation of a run, and the front among them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raynas.engine.metrics import Score
from raynas.space.front import non_dominated
from raynas.space.space import COSTS, Path, Space
from raynas.store.run import Run, put_table

SCHEMA = pa.schema(
    {
        "architecture": pa.string(),  # JSON
        **dict.fromkeys(Score._fields, pa.float64()),
        **dict.fromkeys(COSTS, pa.int64()),
        "step": pa.int64(),  # the training steps behind the weights that gave the score
    }
)


def read_evaluations(run: Run) -> pa.Table:
    return pa.concat_tables([SCHEMA.empty_table(), *map(run.table, run.manifest.evaluations)])


def read_scores(run: Run, space: Space) -> dict[int, dict[Path, Score]]:
    """By step, then by path."""
    scores: dict[int, dict[Path, Score]] = defaultdict(dict)
    for row in read_evaluations(run).to_pylist():
        path = space.path(json.loads(row["architecture"]))
        scores[row["step"]][path] = Score(*(row[name] for name in Score._fields))
    return scores


def minimised(columns: Any, objectives: Sequence[str]) -> np.ndarray:
    """[paths, objectives] from named columns. Accuracy, which comes first, is negated."""
    return np.column_stack([-np.array(columns["accuracy"]), *(columns[c] for c in objectives[1:])])


def front_of(evaluations: pa.Table, step: int, objectives: Sequence[str]) -> pa.Table:
    """The front of the paths scored at `step`, best first. Of equals, the lowest loss stands."""
    scored = evaluations.filter(evaluations["step"].to_numpy() == step)
    scored = scored.sort_by([(name, "ascending") for name in ("loss", *COSTS, "architecture")])
    return scored.take(non_dominated(minimised(scored, objectives))).drop_columns("step")


class Record:
    """The scores by step and path."""

    def __init__(self, run: Run, space: Space) -> None:
        self.run, self.space = run, space
        self.scores = read_scores(run, space)
        self._unsaved: list[tuple[int, Path, Score]] = []

    def __len__(self) -> int:
        return sum(map(len, self.scores.values()))

    def add(self, step: int, scores: dict[Path, Score]) -> None:
        self.scores[step] |= scores
        self._unsaved += [(step, path, score) for path, score in scores.items()]

    def commit(self, **changes: Any) -> None:
        """Commit the new scores, together with other `changes` to the manifest."""
        unsaved, self._unsaved = self._unsaved, []
        if unsaved:
            steps, paths, scores = zip(*unsaved, strict=True)
            architectures = [json.dumps(self.space.architecture(path)) for path in paths]
            columns = [architectures, *np.array(scores).T, *self.space.costs(paths).T, steps]
            name = put_table(self.run.folder, "evaluations", pa.table(columns, schema=SCHEMA))
            changes["evaluations"] = [*self.run.manifest.evaluations, name]
        if changes:
            self.run.commit(**changes)
