"""Runs that start from another: a new budget on its supernet, or a retraining of one path."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from raynas.data.sources import DataSettings
from raynas.engine.latency import LatencyTable
from raynas.engine.trainer import TrainingSettings
from raynas.errors import RaynasError
from raynas.inputs import loading, stored
from raynas.inputs.loading import Inputs, Passed
from raynas.request.settings import Settings, merged, parse_settings
from raynas.results.result import RETRAINED, Result
from raynas.space.notation import is_notation, parse_architecture
from raynas.space.space import Architecture, Space
from raynas.store.folder import Folder
from raynas.store.rows import Tables
from raynas.store.run import Run, put, put_table

_FOR_A_NEW_BUDGET = (
    "limits",
    "objectives",
    "latency",
    "search",
    "confirm",
    "elastic",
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


_READING = {"source", "size", "centre", "range", "stream", "root"}  # the rest decides the splits


def new_budget(result: Result, changes: Mapping[str, Any], passed: Passed) -> Inputs:
    """Return the inputs of another search of a run's supernet. New limits replace all old ones."""
    origin = result.run
    base = _inherited(origin, changes, _FOR_A_NEW_BUDGET, "the supernet is already trained")
    result.require_supernet()
    changes = merged(changes)
    if "limits" in changes:
        base["limits"] = {}
    if others := changes["data"].keys() - {"source"}:
        raise RaynasError(f"data.{min(others)} cannot change: the supernet is already trained")
    if others := changes.get("elastic", {}).keys() - {"budgets"}:
        raise RaynasError(f"elastic.{min(others)} cannot change: the supernet is already trained")
    if budgets := changes.get("elastic", {}).get("budgets"):
        base["confirm"]["trainings"] = budgets
    settings = parse_settings(base, {"origin": origin.folder.location, "prior": None}, changes)
    table = stored.stored_latency(origin)
    if settings.latency != result.settings.latency:
        table = LatencyTable.read(settings.latency.table) if settings.latency.table else None
    return stored.stored_inputs(origin, settings, passed, table)


def inheritance(origin: Run, folder: Folder, settings: Settings) -> dict[str, Any]:
    """Copy what a run inside a pretrained model hands on, and return the manifest's entries.

    That is the original, and for a new budget the scores that the discriminators learned from.
    """
    manifest = origin.manifest
    if not manifest.original:
        return {}
    file = put(folder, "originals", "safetensors", origin.folder.read(manifest.original.file))
    entries: dict[str, Any] = {"original": manifest.original.model_copy(update={"file": file})}
    entries["shortlist"] = manifest.shortlist
    if not settings.architecture:
        tables = Tables(manifest.metric)
        rows = [x for x in tables.inherited(origin, manifest.evaluations) if x.step < manifest.step]
        entries["evaluations"] = [put_table(folder, "evaluations", tables.table(rows))]
    return entries


def retraining(result: Result, architecture: Architecture, changes: Mapping[str, Any]) -> Settings:
    """Return the run's settings with twice the epochs, and the recipe where they were open."""
    base = _inherited(result.run, changes, _FOR_RETRAINING, "it has no part in a retraining")
    base |= {"method": "spos", "prior": None, "darts": {}, "latency": {}, "search": {}}
    if "size" in merged(changes).get("data", {}):
        base["data"]["stream"] = None
    fixed = set(result.run.manifest.request.get("training", {}))
    if not result.shape or result.settings.task == "regression":
        fixed.add("cutout")
    defaults = TrainingSettings().model_dump()
    training = {
        n: x for n, x in _RECIPE.items() if n not in fixed and base["training"][n] == defaults[n]
    }
    if result.settings.is_elastic:
        if merged(changes).keys() & {"scale"} or "size" in merged(changes).get("data", {}):
            raise RaynasError("a pretrained network goes on from its weights, at its own size")
        training = {}
        base["elastic"] |= {"original_epochs": 0, "refit": False}
        if result.settings.has_baseline:
            training = result.settings.original_training.model_dump()
    recipe = {
        "origin": result.run.folder.location,
        "architecture": architecture,
        "training": training | {"epochs": 2 * result.settings.training.epochs},
        "objectives": [],
        "limits": dict.fromkeys(base["limits"]),
        "confirm.trainings": 0,
    }
    settings = parse_settings(base, recipe, changes)
    for name in DataSettings.model_fields.keys() - _READING:
        if getattr(settings.data, name) != getattr(result.settings.data, name):
            raise RaynasError(
                "a retraining keeps the run's splits, so that its test images stay unseen"
            )
    return settings


def retraining_inputs(result: Result, settings: Settings) -> Inputs:
    """Return the run's data and splits, though perhaps at another size, and initial weights."""
    origin, before, passed = result.run, result.settings.data, result.passed
    if settings.reading.model_copy(update={"source": before.source}) == before:
        data = stored.reload_data(origin, settings, passed)
    else:
        data = stored.reopen_images(origin, settings, passed)
        if (
            list(data.names()) != result.splits["name"].to_pylist()
            or data.classes != result.classes
        ):
            raise RaynasError(f"the images are not those that {origin.folder.location} searched")
    stored.unchanged_supernet(origin, result.settings, passed)
    new = loading.assemble_inputs(settings, passed, data)
    new.feasible.space.path(settings.architecture or {})
    return new


def retraining_folder(origin: Run, settings: Settings) -> Folder:
    """Return the folder within the run for a retraining. Equal requests get the same one."""
    wanted = _essence(settings)
    for name in origin.folder.list(RETRAINED):
        with suppress(RaynasError):
            earlier = Run.open(origin.folder.inside(f"{RETRAINED}/{name}"))
            if _essence(parse_settings(earlier.manifest.settings)) == wanted:
                return earlier.folder
    name = hashlib.sha256(json.dumps(wanted, sort_keys=True).encode()).hexdigest()[:8]
    return origin.folder.inside(f"{RETRAINED}/{name}")


def _essence(settings: Settings) -> dict[str, Any]:
    """Return the settings that decide what a retraining learns."""
    include: Any = {"training": True, "scale": True, "seed": True, "architecture": True}
    include |= {"data": {"size", "centre", "range"}, "scoring": {"metric", "calibration_images"}}
    exclude: Any = {"training": {"precision", "micro_batch", "fuse", "sampling", "balance"}}
    return settings.model_dump(mode="json", include=include, exclude=exclude)


def read_architecture(text: str, space: Space) -> Architecture:
    """Return the architecture from any notation, or from the name of a file of it."""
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


def inherited_request(origin: Run, settings: Settings) -> dict[str, Any]:
    """Return what the user has set, in the origin or now, for a later run to inherit."""
    given = settings.model_dump(mode="json", exclude_unset=True)
    return merged(origin.manifest.request, _chosen_by_hand(given))
