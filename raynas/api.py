"""Starting, resuming and opening runs. Bad input is refused before anything is written."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from raynas.errors import RaynasError
from raynas.pipeline import derived
from raynas.pipeline.display import Display
from raynas.pipeline.inputs import Inputs, Passed, new_inputs, separate_data, stored_inputs
from raynas.pipeline.result import RETRAINED, Result
from raynas.pipeline.settings import Settings, merged, parse_settings
from raynas.pipeline.spaces import SpaceLike, space_name
from raynas.space.space import Architecture
from raynas.store.folder import Folder
from raynas.store.lease import Lease
from raynas.store.run import Run
from raynas.study.ledger import Ledger, is_study

if TYPE_CHECKING:
    from raynas.pipeline.job import Job

Location = str | os.PathLike[str]


def search(
    space: SpaceLike,
    data: Any,
    *,
    out: Location,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train a supernet on `data`, search it, confirm the finalists, and return the front.

        result = raynas.search("nasbench201", "photos/", limits={"macs": 50e6}, out="runs/a")

    Args:
        space: A built-in space's name, a function `(channels, classes) -> nn.Module`, or a module.
        data: Class folders, Parquet, a name such as "digits", `(images, labels)`, a torch
            `Dataset`, or the `data` settings with any of these as their `source`.
        out: A new folder for the run, on disk or at any `pyarrow.fs` URI.
        address: A Ray cluster. Default: the connected one, or a private one on this machine.
        progress: Show progress on standard error.
        settings: Any other setting, such as `training={"epochs": 20}`.
    """
    parsed, passed = _parsed(space, data, settings)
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
    return estimate(*_parsed(space, data, settings), address, Display(progress))


def estimate(
    settings: Settings, passed: Passed, address: str | None, display: Display
) -> dict[str, float]:
    """`dry_run`, with the settings already parsed."""
    settings = _checked(settings)
    job = _job(settings, new_inputs(settings, passed), display)
    with job.connected(address):
        return job.estimate()


def _parsed(space: SpaceLike, data: Any, settings: Mapping[str, Any]) -> tuple[Settings, Passed]:
    data, images = separate_data(data)
    parsed = parse_settings(settings, {"data": data, "space": space_name(space)})
    return parsed, Passed(space, images, settings.get("objectives", ()))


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
    """`search`, unless `out` holds a run with these settings."""
    if not Run.exists(Folder(out)):
        return search(space, data, out=out, address=address, progress=progress, **settings)
    data, images = separate_data(data)
    stored = parse_settings(Run.open(out).manifest.settings)
    cluster = merged(settings).get("cluster", {})
    again = stored.changed(merged(settings, {"data": data, "space": space_name(space)}))
    if again.model_dump(exclude={"cluster"}) != stored.model_dump(exclude={"cluster"}):
        raise RaynasError(f"{out} holds a run with other settings; remove it, or change --out")
    return _continue(Folder(out), {"cluster": cluster}, Passed(space, images), address, progress)


def start(
    settings: Settings,
    out: Location,
    passed: Passed,
    *,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """`search`, with the settings already parsed."""
    Run.check_vacant(out)
    settings, display = _checked(settings), Display(progress)
    return _create(Folder(out), settings, new_inputs(settings, passed), passed, address, display)


def search_from(
    run: Location | Result,
    space: SpaceLike | None = None,
    *,
    out: Location,
    data: Any = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Search a finished run's supernet again, for a new budget. It is not trained further.

        raynas.search_from("runs/a", limits={"macs": 20e6}, out="runs/b")

    Args:
        space, data: As for `resume`.
        settings: New `limits`, `objectives`, `latency`, `search`, `confirm`, `scoring`, `cluster`.
    """
    Run.check_vacant(out)
    display = Display(progress)
    data, images = separate_data(data)
    result = load(run, space, data=images)
    origin, passed = result.run, result.passed
    passed = replace(passed, objectives=settings.get("objectives", passed.objectives))
    parsed = derived.new_budget(origin, {**settings, "data": data})
    inputs = derived.budget_inputs(origin, parsed, passed)
    return _create(Folder(out), parsed, inputs, passed, address, display)


def retrain(
    run: Location | Result,
    architecture: Architecture | str | int | None = None,
    *,
    out: Location | None = None,
    space: SpaceLike | None = None,
    data: Any = None,
    address: str | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Train one architecture of a finished run's space to the end, from its initial weights.

    The result's `best` is the trained network. If it is interrupted, the same call resumes it.

    Args:
        architecture: Any, also as text or a file, or a number on the front. Default: the best's.
        out: A folder for the retraining, which is a run itself. Default: within the run's.
        space, data: As for `resume`.
        settings: Changed `training`, `scale`, `data.size`, `cluster` or `seed`.
    """
    data, images = separate_data(data)
    passed = (result := load(run, space, data=images)).passed
    if isinstance(architecture, str):
        architecture = derived.read_architecture(architecture, result.supernet.space)
    elif not isinstance(architecture, Mapping):
        network = result.best if architecture is None else result.network(architecture)
        Display(progress).say(f"Retraining the architecture of {result.name_of(network)}")
        architecture = network.architecture
    parsed = derived.retraining(result, architecture, settings | ({"data": data} if data else {}))
    name = f"{RETRAINED}/{derived.retraining_name(parsed)}"
    folder = Folder(out) if out else result.run.folder.inside(name)
    if out or not Run.exists(folder):
        Run.check_vacant(folder)
        inputs = derived.retraining_inputs(result, parsed, passed)
        retrained = _create(folder, parsed, inputs, passed, address, Display(progress))
    else:
        changes = {"cluster": parsed.cluster.model_dump(exclude_unset=True)}
        changes["data"] = {"source": parsed.data.source}
        retrained = _continue(folder, changes, passed, address, progress)
    if not out:
        write_report(result)
    return retrained


def resume(
    run: Location,
    space: SpaceLike | None = None,
    *,
    data: Any = None,
    objectives: Iterable[Any] = (),
    cluster: Mapping[str, Any] | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """Finish an interrupted run, with the result that it would have had.

    Args:
        space: Needed only if the run's space has no import path.
        data: Needed only if the images have moved, or were passed from Python.
        objectives: Needed only for functions that have no import path.
        cluster: Changed `cluster` settings. Other trainers, threads or devices round differently.
    """
    data, images = separate_data(data)
    changes, passed = {"cluster": cluster or {}, "data": data}, Passed(space, images, objectives)
    return _continue(Folder(run), changes, passed, address, progress)


def load(run: Location | Result, space: SpaceLike | None = None, *, data: Any = None) -> Result:
    """The result of a finished run.

    `space` is needed only if it has no import path, and `data` only to score again on images that
    were passed from Python.
    """
    if not isinstance(run, Result):
        return Result(Run.open(run), Passed(space, data))
    given = {name: x for name, x in {"space": space, "data": data}.items() if x is not None}
    return Result(run.run, replace(run.passed, **given))


def write_report(run: Location | Result) -> str:
    """Write a finished run's or a study's `report.html` anew. Returns where."""
    from raynas.report.page import write_page  # matplotlib is slow to import
    from raynas.report.study_page import write_study_page

    if not isinstance(run, Result) and is_study(folder := Folder(run)):
        return write_study_page(Ledger(folder))
    return write_page(load(run))


def _job(settings: Settings, inputs: Inputs, display: Display) -> "Job":
    from raynas.pipeline.job import Job  # with pymoo, which reading a run does not need

    return Job(settings, inputs, display)


def _create(
    folder: Folder,
    settings: Settings,
    inputs: Inputs,
    passed: Passed,
    address: str | None,
    display: Display,
) -> Result:
    job = _job(settings, inputs, display)
    with job.connected(address):
        if settings.time:
            job.estimate()
        with Lease(folder, display.status):
            run = job.create_run(folder)
            job.complete(run)
    write_report(result := Result(run, passed))
    return result


def _continue(
    folder: Folder, changes: Mapping[str, Any], passed: Passed, address: str | None, progress: bool
) -> Result:
    run = Run.open(folder)
    if run.manifest.statistics is None or run.damage():
        settings, display = parse_settings(run.manifest.settings, changes), Display(progress)
        job = _job(settings, stored_inputs(run, settings, passed), display)
        with Lease(folder, display.status):
            run = Run.open(folder)  # its last owner may have committed since
            run.commit()  # Taking the next manifest number stops that owner from committing.
            job.repair(run)
            with job.connected(address):
                job.complete(run)
        write_report(Result(run, passed))
    return Result(run, passed)
