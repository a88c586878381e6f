"""Which of a run's networks make its front."""

import json

import numpy as np
import pyarrow as pa

from raynas.engine.latency import LatencyTable
from raynas.errors import RaynasError
from raynas.pipeline.record import front_of, read_confirmations, read_evaluations
from raynas.pipeline.settings import Settings
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet


def read_front(run: Run, settings: Settings) -> pa.Table:
    """Return the front of the inherited networks, and the confirmed ones in a `file`."""
    rescored = run.manifest.rescored
    scored = run.table(rescored) if rescored else _last_evaluations(run)
    kind = "retrained" if settings.architecture else "inherited"
    scored = scored.append_column("weights", pa.repeat(kind, len(scored)))
    scored = scored.append_column("file", pa.nulls(len(scored), pa.string()))
    if confirmed := read_confirmations(run):
        confirmed = confirmed.append_column("weights", pa.repeat("confirmed", len(confirmed)))
        confirmed = confirmed.filter(confirmed["file"].is_valid())
        confirmed = confirmed.drop_columns(
            ["role", "supernet_accuracy", "early_accuracy", "stopped"]
        )
        scored = pa.concat_tables([scored, confirmed], promote_options="default")
    if not scored and not settings.is_one_shot:
        raise RaynasError("every finalist diverged; lower training.learning_rate")
    if not (front := _usable_front(scored, settings, run.manifest.timings)):
        culprits = " or ".join(["its outputs", *settings.own_objectives])
        raise RaynasError(f"every network has NaN or infinity in {culprits}, so none can be chosen")
    return front


def inherited_front(run: Run, settings: Settings, timings: dict[str, float]) -> pa.Table:
    """Return the front of the supernet's last scores, which are of the validation subset."""
    return _usable_front(_last_evaluations(run), settings, timings)


def time_front(
    run: Run, settings: Settings, supernet: Supernet, table: LatencyTable
) -> dict[str, float]:
    """The measured latency of the finalists, of the front, and of what gave way on it."""
    timings: dict[str, float] = {}
    while True:
        tables = inherited_front(run, settings, timings), read_confirmations(run)
        texts = (row["architecture"] for table in tables for row in table.to_pylist())
        if not (new := [text for text in dict.fromkeys(texts) if text not in timings]):
            return timings
        timings |= zip(new, table.check(supernet, list(map(json.loads, new))), strict=True)


def _last_evaluations(run: Run) -> pa.Table:
    scored = read_evaluations(run)
    scored = scored.filter(scored["step"].to_numpy() == run.manifest.step)
    return scored.drop_columns(["step", "trail"])


def _usable_front(scored: pa.Table, settings: Settings, timings: dict[str, float]) -> pa.Table:
    """A network that was timed over the latency limit gives way, unless all were."""
    if scored:
        values = [scored[name].to_numpy() for name in ("loss", *settings.objective_names)]
        scored = scored.filter(np.isfinite(values).all(0))
    if not scored:
        return scored
    if timings:
        measured = [timings.get(text) for text in scored["architecture"].to_pylist()]
        scored = scored.append_column("measured_latency", pa.array(measured, pa.float64()))
        if limit := settings.limits.latency:
            least = min(time or 0 for time in measured)
            scored = scored.filter([(time or 0) <= max(limit, least) for time in measured])
    return front_of(scored, settings.objective_names)
