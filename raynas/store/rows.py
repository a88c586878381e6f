"""A run's results as typed rows, and as the tables in which they are stored."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from raynas.scores import MetricInfo, Score
from raynas.space.space import COSTS, LATENCY, Architecture
from raynas.store.run import Run

Role = Literal["supernet", "largest", "guided", "decoded", "probe", "random", "budget", "baseline"]

# The names that a user's objective cannot have.
COLUMNS = (
    *("architecture", "score", "accuracy", "standard_error", "loss", *COSTS, LATENCY, "step"),
    *("trail", "measured_latency", "weights", "file", "role", "stopped", "supernet_score"),
    *("supernet_accuracy", "early_score", "early_accuracy"),
)


@dataclass(frozen=True)
class Row:
    """A network and its score. `costs` has `macs`, `params` and any `latency`."""

    architecture: Architecture
    score: Score
    costs: dict[str, Any]

    @property
    def key(self) -> str:
        """The architecture as it is stored."""
        return json.dumps(self.architecture)


@dataclass(frozen=True)
class Inherited(Row):
    """A path with the weights that the supernet had after `step`."""

    step: int


@dataclass(frozen=True)
class Finalist(Row):
    """A network that was trained alone. If it was `stopped`, it is not fit for use.

    Successive halving gives a network a row for each of its trainings, with the weights so far.
    """

    role: Role
    supernet_merit: float | None
    early_merit: float  # after a third of its steps, or its first rung
    stopped: bool
    file: str | None


@dataclass(frozen=True)
class Tables:
    """Converts one run's rows. `objectives` names the user's own."""

    metric: MetricInfo
    objectives: Sequence[str] = ()

    def table(self, rows: Sequence[Row], extra: bool = True) -> pa.Table:
        """Return rows of one kind as a table, with the `extra` columns of that kind."""
        columns: dict[str, Any] = {"architecture": pa.array([r.key for r in rows], pa.string())}
        columns |= self._score_columns("", [row.score.merit for row in rows])
        for name in ("standard_error", "loss"):
            columns[name] = pa.array([getattr(row.score, name) for row in rows], pa.float64())
        for name in rows[0].costs if rows else COSTS:
            kind = pa.float64() if name == LATENCY else pa.int64()
            columns[name] = pa.array([row.costs[name] for row in rows], kind)
        for index, name in enumerate(self.objectives):
            values = [row.score.objectives[index] if row.score.objectives else None for row in rows]
            columns[name] = pa.array(values, pa.float64())
        finalists = [row for row in rows if extra and isinstance(row, Finalist)]
        if finalists:
            columns["role"] = [row.role for row in finalists]
            columns |= self._score_columns("supernet_", [row.supernet_merit for row in finalists])
            columns |= self._score_columns("early_", [row.early_merit for row in finalists])
            columns["stopped"] = [row.stopped for row in finalists]
            columns["file"] = pa.array([row.file for row in finalists], pa.string())
        elif extra:
            steps = [row.step for row in rows if isinstance(row, Inherited)]
            sign = self.metric.sign
            running = [[sign * x for x in row.score.running] for row in rows]
            columns["step"] = pa.array(steps, pa.int64())
            if rows and rows[0].score.divergence is not None:
                columns["divergence"] = pa.array([r.score.divergence for r in rows], pa.float64())
            columns["trail"] = pa.array(running, pa.list_(pa.float64()))
        return pa.table(columns)

    def inherited(self, run: Run, names: Sequence[str]) -> list[Inherited]:
        """Return the rows of these files of the run."""
        return [Inherited(*self._common(row), row["step"]) for row in _stored(run, names)]

    def finalists(self, run: Run) -> list[Finalist]:
        return [
            Finalist(
                *self._common(row),
                row["role"],
                self._merit(row, "supernet_"),
                self._merit(row, "early_"),
                row["stopped"],
                row["file"],
            )
            for row in _stored(run, run.manifest.confirmations)
        ]

    def _score_columns(self, prefix: str, merits: Sequence[float | None]) -> dict[str, pa.Array]:
        values = [None if merit is None else self.metric.sign * merit for merit in merits]
        names = ["score", "accuracy"] if self.metric.is_accuracy else ["score"]
        return {prefix + name: pa.array(values, pa.float64()) for name in names}

    def _common(self, row: dict[str, Any]) -> tuple[Architecture, Score, dict[str, Any]]:
        running = tuple(self._merit_of(row, value) for value in row.get("trail") or ())
        objectives = tuple(row[name] for name in self.objectives if row.get(name) is not None)
        score = Score(self._merit(row), row["standard_error"], row["loss"], running, objectives)
        if "divergence" not in self.objectives:
            score = score._replace(divergence=row.get("divergence"))
        costs = {name: row[name] for name in (*COSTS, LATENCY) if name in row}
        return json.loads(row["architecture"]), score, costs

    def _merit(self, row: dict[str, Any], prefix: str = "") -> Any:
        value = row[prefix + ("accuracy" if "accuracy" in row else "score")]
        return None if value is None else self._merit_of(row, value)

    def _merit_of(self, row: dict[str, Any], value: float) -> float:
        """Up to format 2, a table had only `accuracy`, which for an EER held one minus the rate."""
        is_old_rate = self.metric.name == "eer" and "accuracy" in row
        return value - 1 if is_old_rate else self.metric.sign * value


def _stored(run: Run, names: Sequence[str]) -> list[dict[str, Any]]:
    return [row for name in names for row in run.table(name).to_pylist()]
