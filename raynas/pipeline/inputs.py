"""What a run works on, read and checked before anything long begins."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import ValidationError

from raynas.data.dataset import Dataset, load_dataset, reopen_dataset
from raynas.data.sources import PASSED
from raynas.data.splits import SPLIT_NAMES
from raynas.engine.latency import LatencyTable
from raynas.engine.objectives import Objective, arguments_of
from raynas.errors import RaynasError
from raynas.pipeline.imports import imported
from raynas.pipeline.settings import Settings, objective_name
from raynas.pipeline.spaces import SpaceLike, build_supernet
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet


@dataclass(frozen=True)
class Passed:
    """What a program gave as objects, of which a run can store at most an import path."""

    space: SpaceLike | None = None
    data: Any = None
    objectives: Iterable[Any] = field(default_factory=tuple)


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset
    supernet: Supernet  # with its initial weights
    objectives: Mapping[str, Objective]  # the user's own
    latency: LatencyTable | None
    trained: Run | None = None  # whose checkpoint a new run starts from


def separate_data(data: Any) -> tuple[Any, Any]:
    """From a `data` argument: what goes into the settings, and the arrays or data set if any."""
    data = {} if data is None else data
    source = data.get("source", "") if isinstance(data, Mapping) else data
    if isinstance(source, str | os.PathLike):
        return data, None
    return {**(data if isinstance(data, Mapping) else {}), "source": PASSED}, source


def new_inputs(settings: Settings, passed: Passed) -> Inputs:
    space = settings.space if passed.space is None else passed.space
    if space is None:
        raise RaynasError("no space was given")
    objectives = own_objectives(settings, passed)
    table = LatencyTable.read(settings.latency.table) if settings.latency.table else None
    dataset = load_dataset(settings.reading, settings.seed, passed.data)
    supernet = build_supernet(
        space, settings.scale, dataset.shape, len(dataset.classes), settings.seed
    )
    return Inputs(dataset, supernet, objectives, price(supernet, settings, table))


def stored_inputs(run: Run, settings: Settings, passed: Passed) -> Inputs:
    supernet, objectives = rebuild_supernet(run, settings, passed), own_objectives(settings, passed)
    table = price(supernet, settings, stored_latency(run))
    return Inputs(reload_dataset(run, settings, passed), supernet, objectives, table)


def price(
    supernet: Supernet, settings: Settings, table: LatencyTable | None
) -> LatencyTable | None:
    """Add latency to the supernet's costs if there is a table, or the settings call for one."""
    if table is None and settings.needs_latency:
        table = LatencyTable.measure(supernet, settings.latency)
    if table:
        supernet.space = table.priced(supernet)
    return table


def stored_latency(run: Run) -> LatencyTable | None:
    if (name := run.manifest.latency) is None:
        return None
    try:
        return LatencyTable.model_validate_json(run.folder.read(name))
    except ValidationError:
        raise RaynasError(f"{name} in {run.folder.location} is damaged") from None


def own_objectives(settings: Settings, passed: Passed) -> dict[str, Objective]:
    given = {objective_name(f): f for f in passed.objectives if callable(f)}
    objectives = {}
    for name, path in settings.own_objectives.items():
        if name not in given and path.startswith(":"):
            raise RaynasError(
                f"the objective {name} has no import path; pass it as objectives=[...]"
            )
        objectives[name] = given.get(name) or imported(path, "objective")
        arguments_of(name, objectives[name])
    return objectives


def rebuild_supernet(run: Run, settings: Settings, passed: Passed) -> Supernet:
    """The run's supernet, without its weights."""
    manifest, space = run.manifest, settings.space if passed.space is None else passed.space
    if space is None:
        raise RaynasError(
            f"the space of {run.folder.location} has no import path; pass it again, as space=... "
            "in Python or --space file.py:function"
        )
    supernet = build_supernet(
        space, settings.scale, manifest.shape, len(manifest.classes), settings.seed
    )
    if supernet.fingerprint() != manifest.space_fingerprint:
        raise RaynasError(
            f"the space is not the one that {run.folder.location} was started with: its choices, "
            "weights or costs differ"
        )
    return supernet


def reload_dataset(run: Run, settings: Settings, passed: Passed) -> Dataset:
    """The stored splits stand, whatever a later NumPy draws from the seed."""
    names = run.table(run.manifest.splits)["split"].to_pylist()
    splits = np.array([SPLIT_NAMES.index(name) for name in names])
    dataset = reopen_dataset(settings.data, run.manifest.shape[0], splits, passed.data)
    if len(splits) != len(dataset.images) or dataset.fingerprint() != run.manifest.data_fingerprint:
        raise RaynasError(
            f"the images in {settings.data.source} are not those that {run.folder.location} was "
            "started with"
        )
    return dataset
