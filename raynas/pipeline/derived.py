"""Runs that start from another: a new budget on its supernet, or a retraining of one path."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raynas.data.dataset import reopen_dataset
from raynas.data.sources import DataSettings
from raynas.data.splits import SPLIT_NAMES
from raynas.engine.latency import LatencyTable
from raynas.engine.trainer import TrainingSettings
from raynas.errors import RaynasError
from raynas.pipeline.inputs import (
    Inputs,
    Passed,
    own_objectives,
    price,
    reload_dataset,
    stored_latency,
    unchanged_supernet,
)
from raynas.pipeline.result import Result, require_supernet
from raynas.pipeline.settings import Settings, merged, parse_settings
from raynas.pipeline.spaces import build_supernet
from raynas.space.notation import is_notation, parse_architecture
from raynas.space.space import Architecture, Space
from raynas.store.run import Run

_FOR_A_NEW_BUDGET = (
    "limits",
    "objectives",
    "latency",
    "search",
    "confirm",
    "scoring",
    "cluster",
    "time",
)
_FOR_RETRAINING = ("training", "scale", "data", "scoring", "cluster", "seed", "checkpoint_seconds")
_RECIPE = {"ramp": 0.03, "cutout": 0.25, "decay_vectors": False}
_RECIPE |= {"drop_path": 0.2, "auxiliary": 0.4}  # for networks that have places for them
_TUNED = {  # for the machine that the first run had
    "cluster": {},
    "time": {},
    "training": {"precision", "micro_batch"},
    "scoring": {"precision", "block"},
    "confirm": {"parallel"},
}


def new_budget(origin: Run, changes: Mapping[str, Any]) -> Settings:
    """The origin's limits hold unless new ones are given."""
    base = _inherited(origin, changes, _FOR_A_NEW_BUDGET, "the supernet is already trained")
    if base["architecture"]:
        raise RaynasError(f"{origin.folder.location} is a retraining, and has no supernet")
    require_supernet(origin)
    changes = merged(changes)
    if "limits" in changes:
        base["limits"] = {}
    if others := changes["data"].keys() - {"source"}:
        raise RaynasError(f"data.{min(others)} cannot change: the supernet is already trained")
    return parse_settings(base, {"origin": origin.folder.location, "prior": None}, changes)


def budget_inputs(origin: Run, settings: Settings, passed: Passed) -> Inputs:
    supernet = unchanged_supernet(origin, settings, passed)
    if settings.latency == parse_settings(origin.manifest.settings).latency:
        table = stored_latency(origin)
    else:
        table = LatencyTable.read(settings.latency.table) if settings.latency.table else None
    dataset, objectives = reload_dataset(origin, settings, passed), own_objectives(settings, passed)
    return Inputs(
        dataset,
        supernet,
        objectives,
        price(supernet, settings, table),
        origin,
        request=_request(origin, settings),
    )


def retraining(result: Result, architecture: Architecture, changes: Mapping[str, Any]) -> Settings:
    """Twice the supernet's epochs, with a ramp, cutout, and no decay of norms and biases.

    What the user chose for the run stands.
    """
    base = _inherited(result.run, changes, _FOR_RETRAINING, "it has no part in a retraining")
    base |= {"method": "spos", "prior": None, "darts": {}}
    if "size" in merged(changes).get("data", {}):
        base["data"]["stream"] = None
    requested, defaults = result.run.manifest.request.get("training", {}), TrainingSettings()
    open_to_the_recipe = {
        name: value
        for name, value in _RECIPE.items()
        if name not in requested and base["training"][name] == getattr(defaults, name)
    }
    recipe = {
        "origin": result.run.folder.location,
        "architecture": architecture,
        "training": open_to_the_recipe | {"epochs": 2 * result.settings.training.epochs},
        "objectives": ["accuracy"],
        "limits": dict.fromkeys(base["limits"]),
        "confirm.trainings": 0,
    }
    settings = parse_settings(base, recipe, changes)
    splitting = DataSettings.model_fields.keys() - {
        "source",
        "size",
        "centre",
        "range",
        "stream",
        "root",
    }
    if any(getattr(settings.data, n) != getattr(result.settings.data, n) for n in splitting):
        raise RaynasError(
            "a retraining keeps the run's splits, so that its test images stay unseen"
        )
    return settings


def retraining_inputs(result: Result, settings: Settings, passed: Passed) -> Inputs:
    """The run's images and splits, though perhaps at another size, and fresh weights."""
    origin, before = result.run, result.settings.data
    if settings.reading.model_copy(update={"source": before.source}) == before:
        dataset = reload_dataset(origin, settings, passed)
    else:
        stored = result.splits
        splits = np.array([SPLIT_NAMES.index(name) for name in stored["split"].to_pylist()])
        dataset = reopen_dataset(settings.reading, result.shape[0], splits, passed.data)
        if list(dataset.names()) != stored["name"].to_pylist() or dataset.classes != result.classes:
            raise RaynasError(f"the images are not those that {origin.folder.location} searched")
    unchanged_supernet(origin, result.settings, passed)  # it is still the run's space
    space = passed.space_of(settings)
    assert settings.architecture
    supernet = build_supernet(
        space, settings.scale, dataset.shape, len(dataset.classes), settings.seed
    )
    supernet.space.path(settings.architecture)
    return Inputs(dataset, supernet, {}, None, request=_request(origin, settings))


def retraining_name(settings: Settings) -> str:
    """Equal requests get one folder, so asking again resumes."""
    request = settings.model_dump(
        mode="json", exclude={"cluster": True, "origin": True, "data": {"source"}}
    )
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:8]


def read_architecture(text: str, space: Space) -> Architecture:
    """From any notation, or the name of a file of it."""
    try:
        text = text if is_notation(text) else Path(text).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise RaynasError(f"cannot read the architecture {text}: {error}") from None
    return parse_architecture(text, space)


def _inherited(
    origin: Run, changes: Mapping[str, Any], allowed: tuple[str, ...], reason: str
) -> dict[str, Any]:
    for name in changes:
        if name.partition(".")[0] not in (*allowed, "data"):
            raise RaynasError(f"{name} cannot change: {reason}; {', '.join(allowed)} can")
    untuned: Any = {section: names or True for section, names in _TUNED.items()}
    inherited = parse_settings(origin.manifest.settings).model_dump(exclude=untuned)
    return merged(inherited, _chosen_by_hand(origin.manifest.request))


def _chosen_by_hand(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that a run would otherwise have tuned for its machine."""
    return {
        section: {name: x for name, x in values[section].items() if name in (names or [name])}
        for section, names in _TUNED.items()
        if isinstance(values.get(section), Mapping)
    }


def _request(origin: Run, settings: Settings) -> dict[str, Any]:
    """Return what the user has set, in the origin or now, for a later run to inherit."""
    return merged(
        origin.manifest.request,
        _chosen_by_hand(settings.model_dump(mode="json", exclude_unset=True)),
    )
