"""Every evaluation of a run, and the front among them."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raynas.engine.metrics import REPORTED, Score
from raynas.space.front import non_dominated
from raynas.space.space import COSTS, Path, Space
from raynas.store.run import Run, put_table

# Latency and the user's objectives add columns.
SCHEMA = pa.schema(
    {
        "architecture": pa.string(),  # JSON
        **dict.fromkeys(REPORTED, pa.float64()),
        **dict.fromkeys(COSTS, pa.int64()),
        "step": pa.int64(),  # the training steps behind the weights that gave the score
        "trail": pa.list_(pa.float64()),
    }
)


def read_evaluations(run: Run) -> pa.Table:
    tables = [SCHEMA.empty_table(), *map(run.table, run.manifest.evaluations)]
    return pa.concat_tables(tables, promote_options="default")


def read_scores(run: Run, space: Space, own: Sequence[str] = ()) -> dict[int, dict[Path, Score]]:
    """By step, then by path. `own` names the user's objectives."""
    scores: dict[int, dict[Path, Score]] = defaultdict(dict)
    for row in read_evaluations(run).to_pylist():
        scores[row["step"]][space.path(json.loads(row["architecture"]))] = Score(
            **{name: row[name] for name in REPORTED},
            trail=tuple(row["trail"] or ()),
            own=tuple(row[name] for name in own if row.get(name) is not None),
        )
    return scores


def score_columns(
    space: Space, paths: Sequence[Path], scores: Sequence[Score], own: Sequence[str]
) -> dict[str, Any]:
    """Only the search's scores have the user's objectives."""
    columns: dict[str, Any] = {n: [getattr(score, n) for score in scores] for n in REPORTED}
    columns |= space.columns(paths)
    for index, name in enumerate(own):
        columns[name] = pa.array([s.own[index] if s.own else None for s in scores], pa.float64())
    return columns


def minimised(columns: Any, objectives: Sequence[str]) -> np.ndarray:
    """[paths, objectives] from named columns. Accuracy, which comes first, is negated."""
    return np.column_stack([-np.array(columns["accuracy"]), *(columns[c] for c in objectives[1:])])


def front_of(candidates: pa.Table, objectives: Sequence[str]) -> pa.Table:
    """Best first. Of equals, the lowest loss stands."""
    scored = candidates.sort_by([(name, "ascending") for name in ("loss", *COSTS, "architecture")])
    return scored.take(non_dominated(minimised(scored, objectives)))


class Record:
    """The scores by step and path."""

    def __init__(self, run: Run, space: Space, own: Sequence[str] = ()) -> None:
        self.run, self.space, self.own = run, space, own
        self.scores = read_scores(run, space, own)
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
            columns = {
                "architecture": [json.dumps(self.space.architecture(path)) for path in paths],
                **score_columns(self.space, paths, scores, self.own),
                "step": steps,
                "trail": pa.array([score.trail for score in scores], SCHEMA.field("trail").type),
            }
            name = put_table(self.run.folder, "evaluations", pa.table(columns))
            changes["evaluations"] = [*self.run.manifest.evaluations, name]
        if changes:
            self.run.commit(**changes)
