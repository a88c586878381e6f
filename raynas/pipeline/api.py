"""Starting, resuming and opening runs. Bad input is refused before anything is written."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from raynas.pipeline.display import Display
from raynas.pipeline.inputs import Passed, new_inputs, separate_data, stored_inputs
from raynas.pipeline.job import Job
from raynas.pipeline.result import Result
from raynas.pipeline.settings import Settings, parse_settings
from raynas.pipeline.spaces import SpaceLike, space_name
from raynas.store.folder import Folder
from raynas.store.lease import Lease
from raynas.store.run import Run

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
    """Train a supernet on `data`, search it, and return the front.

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
    data, images = separate_data(data)
    parsed = parse_settings(settings, {"data": data, "space": space_name(space)})
    passed = Passed(space, images, settings.get("objectives", ()))
    return start(parsed, out, passed, address=address, progress=progress)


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
    settings = settings.changed({"space": settings.space and space_name(settings.space)})
    display, folder = Display(progress), Folder(out)
    job = Job(settings, new_inputs(settings, passed), display)
    with job.connected(address), Lease(folder, display.status):
        run = job.create_run(folder)
        job.complete(run)
    return Result(run, passed)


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
    opened = Run.open(run)
    data, images = separate_data({} if data is None else data)
    passed = Passed(space, images, objectives)
    if opened.manifest.statistics is None:
        settings = parse_settings(
            opened.manifest.settings, {"cluster": cluster or {}, "data": data}
        )
        display = Display(progress)
        job = Job(settings, stored_inputs(opened, settings, passed), display)
        with Lease(opened.folder, display.status):
            opened = Run.open(run)  # its last owner may have committed since
            opened.commit()  # and from here on cannot
            with job.connected(address):
                job.complete(opened)
    return Result(opened, passed)


def load(run: Location, space: SpaceLike | None = None, *, data: Any = None) -> Result:
    """The result of a finished run.

    `space` is needed only if it has no import path, and `data` only to score again on images that
    were passed from Python.
    """
    return Result(Run.open(run), Passed(space, data))
