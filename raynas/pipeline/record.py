"""Every evaluation of a run, and the front among them."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raynas.engine.metrics import REPORTED, Score
from raynas.pipeline.curves import Point, write_events
from raynas.space.front import non_dominated
from raynas.space.space import COSTS, Space, SpacePath
from raynas.store.run import Run, put_table

_WORST = 1e30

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


def read_confirmations(run: Run) -> pa.Table:
    tables = list(map(run.table, run.manifest.confirmations))
    return pa.concat_tables(tables) if tables else pa.table({})


def read_scores(
    run: Run, space: Space, own: Sequence[str] = ()
) -> dict[int, dict[SpacePath, Score]]:
    """By step, then by path. `own` names the user's objectives."""
    scores: dict[int, dict[SpacePath, Score]] = defaultdict(dict)
    for row in read_evaluations(run).to_pylist():
        scores[row["step"]][space.path(json.loads(row["architecture"]))] = Score(
            **{name: row[name] for name in REPORTED},
            trail=tuple(row["trail"] or ()),
            own=tuple(row[name] for name in own if row.get(name) is not None),
        )
    return scores


def score_columns(
    space: Space, paths: Sequence[SpacePath], scores: Sequence[Score], own: Sequence[str]
) -> dict[str, Any]:
    """Only the search's scores have the user's objectives."""
    columns: dict[str, Any] = {n: [getattr(score, n) for score in scores] for n in REPORTED}
    columns |= space.columns(paths)
    for index, name in enumerate(own):
        columns[name] = pa.array([s.own[index] if s.own else None for s in scores], pa.float64())
    return columns


def minimised(columns: Any, objectives: Sequence[str]) -> np.ndarray:
    """[paths, objectives] from named columns. Accuracy, which comes first, is negated.

    A path with an objective that is NaN or infinite is the worst in all of them.
    """
    rows = np.column_stack([-np.array(columns["accuracy"]), *(columns[c] for c in objectives[1:])])
    return np.where(np.isfinite(rows).all(1, keepdims=True), rows, _WORST)


def front_of(candidates: pa.Table, objectives: Sequence[str]) -> pa.Table:
    """Best first. Of equals, the lowest loss stands."""
    scored = candidates.sort_by([(name, "ascending") for name in ("loss", *COSTS, "architecture")])
    return scored.take(non_dominated(minimised(scored, objectives)))


class Record:
    """The scores by step and path, and what else a run notes as it goes."""

    def __init__(
        self, run: Run, space: Space, own: Sequence[str] = (), began: float | None = None
    ) -> None:
        self.run, self.space, self.own = run, space, own
        self.scores = read_scores(run, space, own)
        self._unsaved: list[tuple[int, SpacePath, Score]] = []
        self.stages = {stage["step"]: stage for stage in run.manifest.stages}
        self._losses: dict[int, float] = {}
        self._points: list[Point] = []
        self.seconds = defaultdict(float, run.manifest.seconds)
        self._work, self._since = "starting", began or time.monotonic()

    def __len__(self) -> int:
        return sum(map(len, self.scores.values()))

    def add(self, step: int, scores: dict[SpacePath, Score]) -> None:
        self.scores[step] |= scores
        self._unsaved += [(step, path, score) for path, score in scores.items()]

    def add_stage(self, stage: dict[str, float], median: float) -> None:
        self.stages[step := int(stage["step"])] = stage
        values = {"median_accuracy": median, **{n: stage[n] for n in ("reliability", "share")}}
        self._points += [(f"shrinking/{name}", step, value) for name, value in values.items()]

    def plot(self, curve: str, step: int, value: float) -> None:
        self._points.append((curve, step, value))

    def add_loss(self, step: int, loss: float) -> None:
        if np.isfinite(loss):  # it is not, if all of the steps were skipped
            self._losses[step] = loss

    def spend_on(self, work: str) -> None:
        """The time from now on is counted for this."""
        now = time.monotonic()
        self.seconds[self._work] += now - self._since
        self._work, self._since = work, now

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
        losses, self._losses = self._losses, {}
        if losses and "step" in changes:  # without a checkpoint those steps will be taken again
            table = pa.table({"step": list(losses), "loss": list(losses.values())})
            changes["losses"] = [
                *self.run.manifest.losses,
                put_table(self.run.folder, "losses", table),
            ]
            self._points += [("training/loss", step, loss) for step, loss in losses.items()]
        if changes:
            self.spend_on(self._work)
            self.run.commit(
                **changes, stages=list(self.stages.values()), seconds=dict(self.seconds)
            )
            if points := self._points:
                self._points = []
                write_events(self.run.folder, points)
