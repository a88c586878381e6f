"""`raynas evaluate`: models x databases x protocols, as in the palmprint study."""

import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from raynas.api import Location
from raynas.data.tables import is_table
from raynas.errors import RaynasError
from raynas.pipeline.display import Display
from raynas.report.study_page import write_study_page
from raynas.request.settings import merged
from raynas.schema import validated
from raynas.store.folder import Folder
from raynas.store.lease import Lease
from raynas.store.run import parquet_bytes
from raynas.study.contenders import located
from raynas.study.ledger import Ledger
from raynas.study.running import plan_tasks, run_tasks
from raynas.study.settings import StudySettings
from raynas.study.tables import tables


def evaluate(
    data: Location | Sequence[Location],
    models: Location | Sequence[Location],
    *,
    out: Location,
    layout: str | Sequence[str] | None = None,
    protocols: str | Sequence[str] = "separate",
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> pa.Table:
    """Train, enrol and test each model on each database, and return every row in `out`.

        raynas.evaluate("tongji/", ["compcode", "proxylessnas"], layout="tongji", out="runs/palms")

    Rows that `out` already holds are kept, so the same call resumes, and another adds rows.

    Args:
        data: Folders, or manifests as CSV.
        models: Names of baselines or of the zoo's networks, `name=weights.safetensors`, or runs.
        layout: One for all folders, or one for each database.
        protocols: "separate", "mixed" or both.
        settings: Such as `recipe="paper"` or `training={"epochs": 10}`.
    """
    sources, layouts = _listed(data), _listed(layout or ())
    if len(layouts) not in (0, 1, len(sources)):
        raise RaynasError(f"give one layout, or one for each of the {len(sources)} databases")
    layouts = layouts * len(sources) if len(layouts) == 1 else layouts or [""] * len(sources)
    values = merged({"data": {}}, settings)
    reading = values.pop("data")
    request = {
        "databases": [
            {**reading, "source": source, "layout": own or None}
            for source, own in zip(sources, layouts, strict=True)
        ],
        "models": list(dict.fromkeys(map(located, _listed(models)))),
        "protocols": _listed(protocols),
    }
    return _complete(Folder(out), validated(StudySettings, values | request), address, progress)


def resume_study(out: Location, address: str | None = None, progress: bool = True) -> pa.Table:
    """Finish every request that the folder holds."""
    ledger = Ledger(folder := Folder(out))
    for request in ledger.requests:
        if any(not ledger.has(*key) for key in request["rows"]):
            _complete(folder, validated(StudySettings, request["settings"]), address, progress)
    return write_study(Ledger(folder))


def write_study(ledger: Ledger) -> pa.Table:
    """Write `results.parquet`, the tables and the report."""
    if results := ledger.results():
        ledger.folder.write("results.parquet", parquet_bytes(results))
        for table in tables(results):
            forms = {"csv": table.as_csv(), "md": table.as_markdown(), "tex": table.as_latex()}
            for suffix, text in forms.items():
                ledger.folder.write(f"tables/{table.name}.{suffix}", text.encode(errors="replace"))
        write_study_page(ledger)
    return results


def _complete(
    folder: Folder, settings: StudySettings, address: str | None, progress: bool
) -> pa.Table:
    settings = settings.following(Ledger(folder).method())
    method, display = settings.method(), Display(progress)
    for database in settings.databases:
        if not database.layout and not is_table(database.source):
            raise RaynasError(f"say how {database.source} is laid out, as in --layout tongji")
    Ledger(folder).check(method, [])
    tasks = list(plan_tasks(settings, display))
    with Lease(folder, display.status):
        ledger, wanted = Ledger(folder), [task.about for task in tasks]
        ledger.check(method, wanted)
        ledger.request(settings.model_dump(mode="json"), method, wanted)
        left = [task for task in tasks if task.about not in ledger]
        failures = run_tasks(left, settings, ledger, display, address) if left else []
        results = write_study(ledger)
    if failures:
        raise RaynasError(
            f"{len(failures)} of {len(tasks)} rows failed, and the others are saved. "
            + "; ".join(failures)
        )
    return results


def _listed(values: Any) -> list[str]:
    return [os.fspath(x) for x in ([values] if isinstance(values, str | os.PathLike) else values)]
