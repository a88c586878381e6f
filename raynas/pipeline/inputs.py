"""What a run works on, read and checked before anything long begins."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import ValidationError

from raynas.darts.mixing import Mixing
from raynas.darts.relaxation import Relaxation
from raynas.data.dataset import Dataset, load_dataset, reopen_dataset
from raynas.data.sources import PASSED
from raynas.data.splits import SPLIT_NAMES
from raynas.engine.checks import space_gives
from raynas.engine.device import seeded_torch
from raynas.engine.latency import LatencyTable
from raynas.engine.objectives import Objective, arguments_of
from raynas.errors import RaynasError
from raynas.pipeline.imports import imported
from raynas.pipeline.settings import Settings, objective_name
from raynas.pipeline.spaces import SpaceLike, build_network, build_supernet
from raynas.space.priors import Prior
from raynas.store.run import Run
from raynas.supernet.supernet import Supernet


@dataclass(frozen=True)
class Passed:
    """What a program gave as objects, of which a run can store at most an import path."""

    space: SpaceLike | None = None
    data: Any = None
    objectives: Iterable[Any] = field(default_factory=tuple)

    def space_of(self, settings: Settings) -> SpaceLike:
        if (space := settings.space if self.space is None else self.space) is None:
            raise RaynasError(
                "the run's space has no import path; pass it again, as space=... in Python or "
                "--space file.py:function"
            )
        return space


@dataclass(frozen=True)
class Inputs:
    dataset: Dataset
    supernet: Supernet  # with its initial weights
    objectives: Mapping[str, Objective]  # the user's own
    latency: LatencyTable | None
    trained: Run | None = None  # whose checkpoint a new run starts from
    prior: Prior | None = None
    relaxation: Relaxation | None = None  # what a differentiable search trains instead
    request: dict[str, Any] | None = None  # what the user set, if the settings are another run's


def separate_data(data: Any) -> tuple[Any, Any]:
    """From a `data` argument: what goes into the settings, and the arrays or data set if any."""
    data = {} if data is None else data
    source = data.get("source", "") if isinstance(data, Mapping) else data
    if isinstance(source, str | os.PathLike):
        return data, None
    return {**(data if isinstance(data, Mapping) else {}), "source": PASSED}, source


def new_inputs(settings: Settings, passed: Passed) -> Inputs:
    space = passed.space_of(settings)
    objectives = own_objectives(settings, passed)
    table = LatencyTable.read(settings.latency.table) if settings.latency.table else None
    prior = Prior.read(settings.prior) if settings.prior else None
    dataset = load_dataset(settings.reading, settings.seed, passed.data)
    supernet = build_supernet(
        space, settings.scale, dataset.shape, len(dataset.classes), settings.seed
    )
    relaxation = _relax(supernet, settings, passed, prior)
    table = price(supernet, settings, table)
    return Inputs(dataset, supernet, objectives, table, prior=prior, relaxation=relaxation)


def stored_inputs(run: Run, settings: Settings, passed: Passed) -> Inputs:
    supernet, objectives = (
        unchanged_supernet(run, settings, passed),
        own_objectives(settings, passed),
    )
    table = price(supernet, settings, stored_latency(run))
    dataset, prior = reload_dataset(run, settings, passed), stored_prior(run, run.manifest.prior)
    relaxation = _relax(supernet, settings, passed, prior)
    return Inputs(dataset, supernet, objectives, table, prior=prior, relaxation=relaxation)


def stored_prior(run: Run, name: str | None) -> Prior | None:
    return Prior.from_bytes(run.folder.read(name), run.folder.location_of(name)) if name else None


def _relax(
    supernet: Supernet, settings: Settings, passed: Passed, prior: Prior | None
) -> Relaxation | None:
    if not settings.is_differentiable:
        return None
    space, darts = passed.space_of(settings), settings.darts
    with seeded_torch(settings.seed, "relaxation"):
        mixing = Mixing(
            supernet.space,
            transitions=settings.method.startswith("map-"),
            edge_weights=darts.partial > 1,
            prior=prior,
            smoothing=darts.doubt,
        )
        classes = supernet.output_shape[0]
        network = build_network(space, settings.scale, supernet.shape, classes, relaxed=True)
        return Relaxation(supernet, network, mixing, darts.partial)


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
    manifest, space = run.manifest, passed.space_of(settings)
    supernet = build_supernet(
        space, settings.scale, manifest.shape, len(manifest.classes), settings.seed
    )
    if supernet.fingerprint() != manifest.space_fingerprint:
        raise RaynasError(
            f"the space is not the one that {run.folder.location} was started with: its choices, "
            "weights or costs differ"
        )
    return supernet


def unchanged_supernet(run: Run, settings: Settings, passed: Passed) -> Supernet:
    """Return the run's supernet, after checking that its paths still compute what they did."""
    supernet, name = rebuild_supernet(run, settings, passed), run.manifest.space_outputs
    if name and not space_gives(supernet, run.arrays(name)):
        raise changed_space(run)
    return supernet


def changed_space(run: Run) -> RaynasError:
    return RaynasError(
        f"the space's code has changed since {run.folder.location} was started: with the same "
        "weights it gives other outputs; restore it, or search again"
    )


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
