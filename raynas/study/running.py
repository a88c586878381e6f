"""The rows that a study still lacks, as Ray tasks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray

from raynas.cluster.failures import Lost, fetch
from raynas.cluster.layout import ClusterSettings, for_tasks
from raynas.cluster.start import connect
from raynas.errors import RaynasError
from raynas.pipeline.display import Display
from raynas.study.contenders import Contender, RowPlan, contender
from raynas.study.databases import Database, open_databases
from raynas.study.ledger import KEYS, Ledger, Row
from raynas.study.row import evaluate_row
from raynas.study.settings import StudySettings

_ROWS = "Rows"


@dataclass(frozen=True)
class Task:
    about: Row
    model: Contender
    database: Database
    plan: RowPlan
    rows: Any


def plan_tasks(settings: StudySettings, display: Display) -> Iterator[Task]:
    """Yield a task for each row. Every image and every file of weights is checked here."""
    models = [contender(model, settings) for model in settings.models]
    for model in models:
        if [other.name for other in models].count(model.name) > 1:
            raise RaynasError(f"two models would be called {model.name!r}; rename one")
    for database in open_databases(settings.databases):
        display.say(f"{database.name}: {database.dataset.describe(sessions=True)}")
        signature = database.dataset.fingerprint()
        for model in models:
            plan = model.plan(database, settings.protocols)
            for protocol in settings.protocols:
                about = dict(zip(KEYS, (model.name, database.name, protocol), strict=True)) | {
                    "pretrained": bool(model.weights),
                    "approximate": model.approximate or "",
                    "model_signature": model.signature,
                    "database_signature": signature,
                }
                yield Task(about, model, database, plan, database.split(protocol, plan.templates))


def run_tasks(
    tasks: list[Task],
    settings: StudySettings,
    ledger: Ledger,
    display: Display,
    address: str | None,
) -> list[str]:
    """Run the tasks, and return why any failed. One that fails does not stop the others."""
    failures = []
    with connect(address) as private, display:
        wanted = ClusterSettings(device=settings.device, threads=settings.threads)
        cluster = for_tasks(wanted, len(tasks), can_grow=not private)
        remote: Any = ray.remote(evaluate_row).options(**cluster.resources())
        weights = {model: ray.put(model.weights) for model in {task.model for task in tasks}}
        images = {task.database.name: task.database.dataset.images for task in tasks}
        shared = {name: ray.put(own) for name, own in images.items()}
        # Networks first, since the baselines are short and fill the gaps.
        running = {
            remote.remote(
                *(task.plan, weights[task.model], shared[task.database.name], task.rows),
                *(settings, cluster.device, cluster.threads),
            ): task.about
            for task in sorted(tasks, key=lambda task: bool(task.plan.baseline))
        }
        try:
            while running:
                display.reach(_ROWS, len(tasks) - len(running), len(tasks))
                [done], _ = ray.wait(list(running))
                name = ", ".join(map((about := running.pop(done)).__getitem__, KEYS))
                try:
                    row = about | fetch(done)
                except (RaynasError, Lost) as error:
                    failures.append(f"{name}: {error}")
                    continue
                ledger.add(row)
                display.say(f"{name}: ARR {row['arr']:.2%}, EER {row['eer']:.2%}")
            display.reach(_ROWS, len(tasks), len(tasks))
        finally:
            for reference in running:
                ray.cancel(reference, force=True)
    return failures
