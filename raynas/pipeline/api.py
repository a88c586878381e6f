"""Starting, resuming and opening runs. Bad input is refused before anything is written."""

import os
from collections.abc import Mapping
from typing import Any

from raynas.data.dataset import load_dataset
from raynas.errors import RaynasError
from raynas.pipeline.display import Display
from raynas.pipeline.job import Job
from raynas.pipeline.result import Result, rebuild_supernet, reload_dataset
from raynas.pipeline.settings import Settings, parse_settings
from raynas.pipeline.spaces import SpaceLike, build_supernet, import_path
from raynas.store.folder import Folder
from raynas.store.lease import Lease
from raynas.store.run import Run

Location = str | os.PathLike[str]


def search(
    space: SpaceLike,
    data: Location | Mapping[str, Any],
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
        data: A folder of class folders, a Parquet file, "digits", or the `data` settings.
        out: A new folder for the run, on disk or at any `pyarrow.fs` URI.
        address: A Ray cluster. Default: the connected one, or a private one on this machine.
        progress: Show progress on standard error.
        settings: Any other setting, such as `training={"epochs": 20}`.
    """
    parsed = parse_settings(settings, {"data": data, "space": import_path(space)})
    return start(parsed, out, space=space, address=address, progress=progress)


def start(
    settings: Settings,
    out: Location,
    *,
    space: SpaceLike | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """`search`, with the settings already parsed."""
    Run.check_vacant(out)
    space = settings.space if space is None else space
    if space is None:
        raise RaynasError("no space was given")
    settings = settings.changed({"space": import_path(space)})
    dataset = load_dataset(settings.data, settings.seed)
    supernet = build_supernet(
        space, settings.scale, dataset.shape, len(dataset.classes), settings.seed
    )
    display, folder = Display(progress), Folder(out)
    job = Job(settings, dataset, supernet, display)
    with job.connected(address), Lease(folder, display.status):
        run = job.create_run(folder)
        job.complete(run)
    return Result(run, space)


def resume(
    run: Location,
    space: SpaceLike | None = None,
    *,
    data: Location | None = None,
    cluster: Mapping[str, Any] | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Result:
    """Finish an interrupted run, with the result that it would have had.

    Args:
        space: Needed only if the run's space has no import path.
        data: Needed only if the images have moved.
        cluster: Changed `cluster` settings. Other trainers, threads or devices round differently.
    """
    opened = Run.open(run)
    if opened.manifest.statistics is None:
        moved = {"data": data} if data else {}
        settings = parse_settings(opened.manifest.settings, {"cluster": cluster or {}, **moved})
        supernet = rebuild_supernet(opened, settings, space)
        display = Display(progress)
        job = Job(settings, reload_dataset(opened, settings), supernet, display)
        with Lease(opened.folder, display.status):
            opened = Run.open(run)  # its last owner may have committed since
            opened.commit()  # and from here on cannot
            with job.connected(address):
                job.complete(opened)
    return Result(opened, space)


def load(run: Location, space: SpaceLike | None = None) -> Result:
    """The result of a finished run. `space` is needed only if it has no import path."""
    return Result(Run.open(run), space)
