"""The inputs of a run that exists, opened again and checked against what it stored."""

import numpy as np
from pydantic import ValidationError

from raynas.data.dataset import Dataset, reopen_dataset
from raynas.data.protocols import Data
from raynas.data.splits import SPLIT_NAMES
from raynas.engine.checks import space_gives
from raynas.engine.latency import LatencyTable
from raynas.errors import RaynasError
from raynas.inputs.loading import Built, Inputs, Passed, assemble_inputs, passed_loaders
from raynas.inputs.spaces import Shape, build_supernet
from raynas.request.settings import Settings
from raynas.space.priors import Prior
from raynas.store.run import Manifest, Run
from raynas.supernet.inputs import Example
from raynas.supernet.supernet import Supernet


def stored_inputs(
    run: Run, settings: Settings, passed: Passed, table: LatencyTable | None
) -> Inputs:
    """Return the inputs of a run that exists, after checking that they have not changed."""
    supernet, manifest = unchanged_supernet(run, settings, passed), run.manifest
    built = Built(supernet, shape_of(manifest), manifest.classes)
    data = reload_data(run, settings, passed)
    prior = stored_prior(run, manifest.prior) if settings.prior else None
    inputs = assemble_inputs(settings, passed, data, table, prior, built)
    if inputs.problem.task.metric != run.manifest.metric:
        raise RaynasError(f"{run.folder.location} was judged by {run.manifest.metric.title}")
    return inputs


def stored_prior(run: Run, name: str | None) -> Prior | None:
    return Prior.from_bytes(run.folder.read(name), run.folder.location_of(name)) if name else None


def stored_latency(run: Run) -> LatencyTable | None:
    if (name := run.manifest.latency) is None:
        return None
    try:
        return LatencyTable.model_validate_json(run.folder.read(name))
    except ValidationError:
        raise RaynasError(f"{name} in {run.folder.location} is damaged") from None


def shape_of(manifest: Manifest) -> Shape:
    return manifest.shape or Example(manifest.example or {})


def rebuild_supernet(run: Run, settings: Settings, passed: Passed) -> Supernet:
    """Return the run's supernet, with its initial weights."""
    manifest, space = run.manifest, passed.space_of(settings)
    shape, classes = shape_of(manifest), len(manifest.classes)
    supernet = build_supernet(
        space, settings.scale, shape, classes, settings.seed, manifest.outputs
    )
    if supernet.fingerprint() != manifest.space_fingerprint:
        raise RaynasError(
            f"the space is not the one that {run.folder.location} was started with: its choices, "
            "weights or costs differ"
        )
    return supernet


def unchanged_supernet(run: Run, settings: Settings, passed: Passed) -> Supernet:
    """Return the run's supernet, after checking that its paths still compute what they did."""
    supernet = rebuild_supernet(run, settings, passed)
    name = run.manifest.space_outputs
    if name and not space_gives(supernet, run.arrays(name)):
        raise changed_space(run)
    return supernet


def changed_space(run: Run) -> RaynasError:
    return RaynasError(
        f"the space's code has changed since {run.folder.location} was started: with the same "
        "weights it gives other outputs; restore it, or search again"
    )


def reopen_images(run: Run, settings: Settings, passed: Passed) -> Dataset:
    """Return the run's images in its stored splits, whatever a later NumPy draws from the seed."""
    if not run.manifest.shape:
        raise RaynasError(
            'the run had loaders of your own; pass them again, as data={"train": ...}'
        )
    splits = np.array(
        list(map(SPLIT_NAMES.index, run.table(run.manifest.splits)["split"].to_pylist()))
    )
    return reopen_dataset(settings.reading, run.manifest.shape[0], splits, passed.data)


def reload_data(run: Run, settings: Settings, passed: Passed) -> Data:
    data = passed_loaders(settings, passed) or reopen_images(run, settings, passed)
    is_whole = not isinstance(data, Dataset) or len(data.splits) == len(data.images)
    if not is_whole or data.fingerprint() != run.manifest.data_fingerprint:
        raise RaynasError(
            f"the examples in {settings.data.source} are not those that {run.folder.location} was "
            "started with"
        )
    return data
