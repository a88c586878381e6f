"""Which of a run's networks make its front."""

import json

import pyarrow as pa

from raynas.engine.latency import LatencyTable
from raynas.errors import RaynasError
from raynas.pipeline.record import front_of, read_confirmations, read_evaluations
from raynas.pipeline.settings import Settings
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet


def read_front(run: Run, settings: Settings, timings: dict[str, float] | None = None) -> pa.Table:
    """Of the networks whose weights the run has: inherited ones, and confirmed ones in a `file`.

    A network that was timed over the latency limit gives way, unless all were.
    """
    scored = read_evaluations(run)
    scored = scored.filter(scored["step"].to_numpy() == run.manifest.step)
    scored = scored.drop_columns(["step", "trail"])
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
    if not scored:
        raise RaynasError("every finalist diverged; lower training.learning_rate")
    if timings := run.manifest.timings if timings is None else timings:
        measured = [timings.get(text) for text in scored["architecture"].to_pylist()]
        scored = scored.append_column("measured_latency", pa.array(measured, pa.float64()))
        if limit := settings.limits.latency:
            least = min(time or 0 for time in measured)
            scored = scored.filter([(time or 0) <= max(limit, least) for time in measured])
    return front_of(scored, settings.objective_names)


def time_front(
    run: Run, settings: Settings, supernet: Supernet, table: LatencyTable
) -> dict[str, float]:
    """The measured latency of the finalists, of the front, and of what gave way on it."""
    timings: dict[str, float] = {}
    while True:
        tables = read_front(run, settings, timings), read_confirmations(run)
        texts = (row["architecture"] for table in tables for row in table.to_pylist())
        if not (new := [text for text in dict.fromkeys(texts) if text not in timings]):
            return timings
        timings |= zip(new, table.check(supernet, list(map(json.loads, new))), strict=True)
