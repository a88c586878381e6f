"""Starting, resuming and opening runs. Bad input is refused before anything is written."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raynas.cluster.start import Connection
from raynas.errors import RaynasError
from raynas.inputs.loading import Inputs, Passed, new_inputs, separate_data
from raynas.inputs.spaces import SpaceLike, space_name
from raynas.inputs.stored import stored_inputs, stored_latency
from raynas.pipeline import derived
from raynas.pipeline.display import Display
from raynas.request.settings import AUTO, Settings, merged, parse_settings
from raynas.results.result import Result
from raynas.space.space import Architecture
from raynas.store.folder import Folder
from raynas.store.run import Run
from raynas.study.ledger import Ledger, is_study
from raynas.tasks.task import Task

if TYPE_CHECKING:
    from raynas.pipeline.job import Job

Location = str | os.PathLike[str]


def search(
    space: SpaceLike,
    data: Any,
    *,
    out: Location,
    task: Task | str | None = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a supernet on `data`, search it, confirm the finalists, and return the front.

        result = raynas.search("auto", "photos/", limits={"macs": 20e6}, time="6m", out="runs/a")

    Args:
        space: "auto", a built-in space's name, "timm:NAME", a function
            `(channels, classes) -> nn.Module`, or a module, such as one from `raynas.elastic`.
        data: Class folders, Parquet, a name such as "digits", `(images, labels)`, a torch
            `Dataset`, or the `data` settings with any of these as their `source`. Or your own
            loaders or data sets of any kind, as `{"train": ..., "validation": ..., "test": ...}`.
        task: A `raynas.Task`, or "regression", "multilabel" or "segmentation". Default: classes.
        out: A new folder for the run, on disk or at any `pyarrow.fs` URI.
        address: A Ray cluster. Default: the connected one, or a private one on this machine.
        progress: Show progress on standard error.
        settings: Any other setting, such as `training={"epochs": 20}` or `teacher=module`.
    """
    parsed, passed = parse_request(space, data, settings | {"task": task})
    return start(parsed, out, passed, address=address, progress=progress)


def dry_run(
    space: SpaceLike,
    data: Any,
    *,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> dict[str, float]:
    """Check a search's inputs and rehearse it briefly, writing nothing. It takes `search`'s
    arguments, and returns the seconds that each kind of work would take.
    """
    return estimate(*parse_request(space, data, settings), address, Display(progress))


def estimate(
    settings: Settings, passed: Passed, address: str | None, display: Display
) -> dict[str, float]:
    """Return what `dry_run` does, for settings that are already parsed."""
    settings = _checked(settings)
    with Connection(address) as connection:
        return _job(_new_inputs(settings, passed, connection, display), display).dry_run(connection)


def parse_request(
    space: SpaceLike, data: Any, settings: Mapping[str, Any]
) -> tuple[Settings, Passed]:
    """Return the settings that the arguments of `search` stand for, and the objects among them."""
    data, examples = separate_data(data)
    values = merged(
        {
            name: value
            for name, value in settings.items()
            if name not in ("task", "teacher") or value is not None
        }
    )
    task, searcher = values.get("task"), _searcher_in(values)
    if not isinstance(task, Task | str | None):
        raise RaynasError(
            f"task is a {type(task).__name__}; give raynas.Task(loss=..., metric=...)"
        )
    parsed = parse_settings(values, {"data": data, "space": space_name(space)})
    objectives, teacher = values.get("objectives", ()), values.get("teacher")
    return parsed, Passed(space, examples, objectives, task, searcher, teacher)


def _searcher_in(settings: Mapping[str, Any]) -> Any:
    section = merged(settings).get("search")
    return section.get("algorithm") if isinstance(section, Mapping) else None


def _checked(settings: Settings) -> Settings:
    if settings.origin or settings.architecture:
        raise RaynasError("origin and architecture are set by `search --from` and by `retrain`")
    if settings.time and "epochs" in settings.training.model_fields_set:
        raise RaynasError("time decides the epochs, so give only one of the two")
    return settings.changed({"space": settings.space and space_name(settings.space)})


def search_or_resume(
    space: SpaceLike,
    data: Any,
    *,
    out: Location,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Return what `search` does, but resume `out` if it holds a run with these settings."""
    if not Run.exists(Folder(out)):
        return search(space, data, out=out, address=address, progress=progress, **settings)
    parsed, passed = parse_request(space, data, settings)
    stored = parse_settings(Run.open(out).manifest.settings)
    request = parsed.model_dump(exclude_unset=True)
    cluster = request.pop("cluster", {})
    if parsed.space == AUTO and Run.open(out).manifest.shortlist:
        request["space"] = stored.space
    if stored.changed(request).model_dump() != stored.model_dump():
        raise RaynasError(f"{out} holds a run with other settings; remove it, or change --out")
    return _continue(Folder(out), {"cluster": cluster}, passed, address, progress)


def start(
    settings: Settings,
    out: Location,
    passed: Passed,
    *,
    address: str | None = None,
    progress: bool = True,
    began: float | None = None,
) -> Result:
    """Return what `search` does, for settings that are already parsed.

    Its time counts from the `time.monotonic()` at which it `began`, or else from now.
    """
    Run.check_vacant(out)
    settings, display = _checked(settings), Display(progress, began=began)
    request = settings.model_dump(mode="json", exclude_unset=True)
    with Connection(address) as connection:
        inputs = _new_inputs(settings, passed, connection, display)
        return _create(Folder(out), inputs, request, connection, display)


def search_from(
    run: Location | Result,
    space: SpaceLike | None = None,
    *,
    out: Location,
    data: Any = None,
    task: Task | None = None,
    teacher: Any = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Search a finished run's supernet again, for a new budget. It is not trained further.

        raynas.search_from("runs/a", limits={"macs": 20e6}, out="runs/b")

    Args:
        space, data, task, teacher: As for `resume`.
        settings: New `limits`, `objectives`, `latency`, `search`, `confirm`, `scoring`, `cluster`.
    """
    Run.check_vacant(out)
    display = Display(progress)
    data, examples = separate_data(data)
    result = load(run, space, data=examples, task=task, teacher=teacher)
    passed = replace(
        result.passed,
        objectives=settings.get("objectives", result.passed.objectives),
        searcher=_searcher_in(settings) or result.passed.searcher,
    )
    inputs = derived.new_budget(result, {**settings, "data": data}, passed)
    request = derived.inherited_request(result.run, inputs.settings)
    return _create(Folder(out), inputs, request, Connection(address), display, trained=result.run)


def retrain(
    run: Location | Result,
    architecture: Architecture | str | int | None = None,
    *,
    out: Location | None = None,
    space: SpaceLike | None = None,
    data: Any = None,
    task: Task | None = None,
    teacher: Any = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train one architecture of a finished run's space to the end, from its initial weights.

    Inside a pretrained model, it starts from the trained supernet's weights.

    The result's `best` is the trained network. If it is interrupted, the same call resumes it.

    Args:
        architecture: Any, also as text or a file, or a number on the front. Default: the best's.
        out: A folder for the retraining, which is a run itself. Default: within the run's.
        space, data, task, teacher: As for `resume`.
        settings: Changed `training`, `scale`, `data.size`, `cluster` or `seed`.
    """
    data, examples = separate_data(data)
    result, display = load(run, space, data=examples, task=task, teacher=teacher), Display(progress)
    if isinstance(architecture, str):
        architecture = derived.read_architecture(architecture, result.supernet.space)
    elif not isinstance(architecture, Mapping):
        network = result.best if architecture is None else result.network(architecture)
        display.say(f"Retraining the architecture of {result.name_of(network)}")
        architecture = network.architecture
    parsed = derived.retraining(result, architecture, settings | ({"data": data} if data else {}))
    folder = Folder(out) if out else derived.retraining_folder(result.run, parsed)
    if out or not Run.exists(folder):
        Run.check_vacant(folder)
        inputs = derived.retraining_inputs(result, parsed)
        request = derived.inherited_request(result.run, parsed)
        retrained = _create(folder, inputs, request, Connection(address), display)
    else:
        changes = {"cluster": parsed.cluster.model_dump(exclude_unset=True)}
        changes["data"] = {"source": parsed.data.source}
        retrained = _continue(folder, changes, result.passed, address, progress)
    if not out:
        write_report(result)
    return retrained


def resume(
    run: Location,
    space: SpaceLike | None = None,
    *,
    data: Any = None,
    task: Task | None = None,
    teacher: Any = None,
    objectives: Iterable[Any] = (),
    searcher: Any = None,
    cluster: Mapping[str, Any] | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """Finish an interrupted run, with the result that it would have had.

    Args:
        space: Needed only if the run's space has no import path.
        data: Needed only if it has moved, or was passed from Python.
        task, teacher, objectives, searcher: Needed only if they were passed as objects without one.
        cluster: Changed `cluster` settings. Other trainers, threads or devices round differently.
    """
    data, examples = separate_data(data)
    passed = Passed(space, examples, objectives, task, searcher, teacher)
    return _continue(
        Folder(run), {"cluster": cluster or {}, "data": data}, passed, address, progress
    )


def load(
    run: Location | Result,
    space: SpaceLike | None = None,
    *,
    data: Any = None,
    task: Task | None = None,
    teacher: Any = None,
) -> Result:
    """Return the result of a finished run.

    `space` is needed only if it has no import path, and `data`, `task` and `teacher` only to score
    again with ones that were passed from Python.
    """
    if not isinstance(run, Result):
        return Result(Run.open(run), Passed(space, data, task=task, teacher=teacher))
    given = {"space": space, "data": data, "task": task, "teacher": teacher}
    return Result(run.run, replace(run.passed, **{n: x for n, x in given.items() if x is not None}))


def write_report(run: Location | Result) -> str:
    """Write a finished run's or a study's `report.html` anew, and return where."""
    from raynas.report.page import write_page  # matplotlib is slow to import
    from raynas.report.study_page import write_study_page

    if not isinstance(run, Result) and is_study(folder := Folder(run)):
        return write_study_page(Ledger(folder))
    return write_page(load(run))


def _new_inputs(
    settings: Settings, passed: Passed, connection: Connection, display: Display
) -> Inputs:
    if settings.space != AUTO:
        return new_inputs(settings, passed)
    from raynas.pipeline.auto import chosen_inputs

    return chosen_inputs(settings, passed, connection, display)


def _job(inputs: Inputs, display: Display, trained: Run | None = None) -> "Job":
    from raynas.pipeline.job import Job  # with pymoo, which reading a run does not need

    return Job(inputs, display, trained)


def _create(
    folder: Folder,
    inputs: Inputs,
    request: dict[str, Any],
    connection: Connection,
    display: Display,
    trained: Run | None = None,
) -> Result:
    with connection:
        run = _job(inputs, display, trained).start(folder, request, connection)
    result = Result(run, inputs.passed)
    write_report(result)
    return result


def _continue(
    folder: Folder, changes: Mapping[str, Any], passed: Passed, address: str | None, progress: bool
) -> Result:
    run = Run.open(folder)
    if run.manifest.statistics is None or run.damage():
        settings = parse_settings(run.manifest.settings, changes)
        display = Display(progress)
        inputs = stored_inputs(run, settings, passed, stored_latency(run))
        with Connection(address) as connection:
            run = _job(inputs, display).resume(folder, connection)
        write_report(Result(run, passed))
    return Result(run, passed)
