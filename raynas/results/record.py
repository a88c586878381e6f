"""What a run notes as it goes: every score, the stages of shrinking, the losses and the time."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raynas.request.settings import Settings
from raynas.results.curves import Point, write_events
from raynas.scores import Score
from raynas.space.space import Space, SpacePath
from raynas.store.rows import Finalist, Inherited, Tables
from raynas.store.run import Run, put_table


def read_scores(
    run: Run, space: Space, objectives: Sequence[str] = ()
) -> dict[int, dict[SpacePath, Score]]:
    """Return the supernet's scores by step and path. `objectives` names the user's own."""
    scores: dict[int, dict[SpacePath, Score]] = defaultdict(dict)
    for row in Tables(run.manifest.metric, objectives).inherited(run, run.manifest.evaluations):
        scores[row.step][space.path(row.architecture)] = row.score
    return scores


class Record:
    """Nothing in it is stored until `commit`."""

    def __init__(self, run: Run, settings: Settings, space: Space, began: float) -> None:
        self.run, self.space, self.metric = run, space, run.manifest.metric
        self.tables = Tables(self.metric, list(settings.user_objectives))
        self.scores = read_scores(run, space, self.tables.objectives)
        self.finalists = {space.path(row.architecture): row for row in self.tables.finalists(run)}
        self.stages = {stage["step"]: stage for stage in run.manifest.stages}
        self.seconds = defaultdict(float, run.manifest.seconds)
        self._unsaved: list[Inherited] = []
        self._losses: dict[int, float] = {}
        self._points: list[Point] = []
        self._work, self._since = "starting", began
        self._curve = "accuracy" if self.metric.is_accuracy else "score"

    @property
    def evaluations(self) -> int:
        """The number of scores that the supernet has given."""
        return sum(map(len, self.scores.values()))

    def rows(self, step: int, paths: Sequence[SpacePath]) -> list[Inherited]:
        columns = self.space.columns(paths)
        values = zip(*(column.tolist() for column in columns.values()), strict=True)
        costs = [dict(zip(columns, row, strict=True)) for row in values]
        return [
            Inherited(self.space.architecture(path), self.scores[step][path], cost, step)
            for path, cost in zip(paths, costs, strict=True)
        ]

    def add(self, step: int, scores: dict[SpacePath, Score]) -> None:
        self.scores[step] |= scores
        self._unsaved += self.rows(step, list(scores))

    def add_stage(self, stage: dict[str, float]) -> list[float]:
        """Note a stage of shrinking, and return the metric's finite values at it."""
        step = int(stage["step"])
        merits = [score.merit for score in self.scores[step].values()]
        values = [self.metric.sign * merit for merit in merits if math.isfinite(merit)]
        self.stages[step] = stage
        curves = {f"median_{self._curve}": float(np.median(values or [0]))}
        curves |= {name: stage[name] for name in ("reliability", "share")}
        self._points += [(f"shrinking/{name}", step, value) for name, value in curves.items()]
        return values

    def add_finalist(self, row: Finalist) -> None:
        name = put_table(self.run.folder, "confirmations", self.tables.table([row]))
        value = self.metric.sign * row.score.merit
        self._points.append((f"confirm/{self._curve}", len(self.finalists), value))
        self.commit(confirmations=[*self.run.manifest.confirmations, name])
        self.finalists[self.space.path(row.architecture)] = row

    def add_loss(self, step: int, loss: float) -> None:
        if math.isfinite(loss):  # it is not, if all of the steps were skipped
            self._losses[step] = loss

    def spend_on(self, work: str) -> None:
        """Count the time from now on for this work."""
        now = time.monotonic()
        self.seconds[self._work] += now - self._since
        self._work, self._since = work, now

    def commit(self, **changes: Any) -> None:
        """Commit the new scores, together with other `changes` to the manifest."""
        folder, manifest = self.run.folder, self.run.manifest
        unsaved, losses = self._unsaved, self._losses
        self._unsaved, self._losses = [], {}
        if unsaved:
            name = put_table(folder, "evaluations", self.tables.table(unsaved))
            changes["evaluations"] = [*manifest.evaluations, name]
        if losses and "step" in changes:  # without a checkpoint those steps will be taken again
            table = pa.table({"step": list(losses), "loss": list(losses.values())})
            changes["losses"] = [*manifest.losses, put_table(folder, "losses", table)]
            self._points += [("training/loss", step, loss) for step, loss in losses.items()]
        if changes:
            self.spend_on(self._work)
            self.run.commit(
                **changes, stages=list(self.stages.values()), seconds=dict(self.seconds)
            )
            if self._points:
                points, self._points = self._points, []
                write_events(folder, points)
