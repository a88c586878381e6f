"""Which of a run's networks make its front."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from raynas.errors import RaynasError
from raynas.request.settings import Settings, objective_name
from raynas.searchers.judging import clearly_above
from raynas.space.front import non_dominated
from raynas.store.rows import Finalist, Row, Tables
from raynas.store.run import Run

_WORST = 1e30

R = TypeVar("R", bound=Row)


def minimised(rows: Sequence[Row], settings: Settings) -> np.ndarray:
    """Return [rows, objectives], all to be minimised. A row with a NaN is the worst in all."""
    values = []
    for row in rows:
        named = row.costs | dict(zip(settings.user_objectives, row.score.objectives, strict=False))
        others = [named[objective_name(entry)] for entry in settings.objectives[1:]]
        is_sound = all(map(math.isfinite, (row.score.promise, row.score.loss, *others)))
        values.append([-row.score.promise, *others] if is_sound else [_WORST] * (1 + len(others)))
    return np.array(values, float).reshape(len(rows), len(settings.objectives))


def front_of(rows: Sequence[R], settings: Settings, timings: Mapping[str, float]) -> list[R]:
    """Return the front, with the best first. Of equal rows, the one with the lowest loss stands.

    A network that was timed over the latency limit gives way, unless all were.
    """
    if rows and timings and (limit := settings.limits.latency):
        allowed = max(limit, min(timings.get(row.key, 0) for row in rows))
        rows = [row for row in rows if timings.get(row.key, 0) <= allowed]
    rows = sorted(rows, key=lambda r: (r.score.loss, r.costs["macs"], r.costs["params"], r.key))
    objectives = minimised(rows, settings)
    if settings.has_baseline:
        return _unless_clearly_beaten(rows, objectives)
    return [rows[i] for i in non_dominated(objectives) if objectives[i, 0] < _WORST]


def _unless_clearly_beaten(rows: Sequence[R], objectives: np.ndarray) -> list[R]:
    """Return the networks of a few budgets, the largest first.

    Twice the MACs are nearly always worth some accuracy, which a few hundred validation examples
    can hide. So a network gives way only to a cheaper one that is clearly better.
    """
    kept = [
        row
        for row, own in zip(rows, objectives, strict=True)
        if own[0] < _WORST
        and not any(
            other[0] < _WORST
            and all(other[1:] <= own[1:])
            and clearly_above(rival.score, row.score)
            for rival, other in zip(rows, objectives, strict=True)
        )
    ]
    return sorted(kept, key=lambda row: -row.costs["macs"])


def read_front(run: Run, settings: Settings) -> list[Row]:
    """Return the front of the inherited networks and the finalists that ran to the end."""
    manifest = run.manifest
    tables = Tables(run.manifest.metric, list(settings.user_objectives))
    # Up to format 2, a run has only its scores on the validation subset.
    files = [manifest.rescored] if manifest.rescored else manifest.evaluations
    inherited = [row for row in tables.inherited(run, files) if row.step == manifest.step]
    rows = [*inherited, *(row for row in tables.finalists(run) if not row.stopped)]
    if not rows:
        raise RaynasError("every finalist diverged; lower training.learning_rate")
    if not (front := front_of(rows, settings, manifest.timings)):
        culprits = " or ".join(["its outputs", *settings.user_objectives])
        raise RaynasError(f"every network has NaN or infinity in {culprits}, so none can be chosen")
    return front


def weights_kind(row: Row, settings: Settings) -> str:
    if isinstance(row, Finalist):
        return "fine-tuned" if row.role in ("budget", "baseline") else "confirmed"
    return "retrained" if settings.architecture else "inherited"


def front_table(run: Run, settings: Settings, front: Sequence[Row]) -> pa.Table:
    table = Tables(run.manifest.metric, list(settings.user_objectives)).table(front, extra=False)
    table = table.append_column("weights", pa.array(weights_kind(row, settings) for row in front))
    if timings := run.manifest.timings:
        measured = pa.array([timings.get(row.key) for row in front], pa.float64())
        table = table.append_column("measured_latency", measured)
    return table
