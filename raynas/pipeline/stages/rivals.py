"""The paths that compete at each budget of a search inside one model."""

import json
from collections.abc import Sequence

import numpy as np

from raynas.pipeline.stages.stage import Search
from raynas.seeds import stream
from raynas.space.ladder import Ladder
from raynas.space.space import LATENCY, SpacePath, as_paths
from raynas.store.rows import Role
from raynas.supernet.pretrained import RESOLUTION, uncut

_RETIMINGS = 5  # of a path that is measured over the latency limit
_NARROWING = 0.97  # of the share of its latency by which it is over
_LATER_RIVALS = 2  # at each budget below the first

Field = dict[SpacePath, Role]


def fields(search: Search) -> list[Field]:
    """Return each budget's rivals: the uncut model at a resolution that fits, and searched paths.

    Those differ in resolution, which is what a short scoring judges worst. A budget at which the
    whole original fits needs no other.
    """
    settings, space, ladder = search.settings, search.space, search.feasible
    assert isinstance(ladder, Ladder)
    scores = search.record.scores[search.step]
    ranked = sorted(scores, key=lambda path: (-scores[path].promise, scores[path].loss, path))
    bands, whole = ladder.bands(ranked), _whole_paths(search) if settings.has_baseline else []
    found: list[Field] = []
    for band in range(min(len(ladder.budgets), settings.confirm.trainings)):
        count = min(settings.elastic.rivals, _LATER_RIVALS) if band else settings.elastic.rivals
        fitting = [path for path in whole if ladder.bands(path)[0] >= band]
        field: Field = dict.fromkeys(fitting[:1], "budget" if band else "baseline")
        by_resolution: dict[SpacePath, SpacePath] = {}
        for place in np.flatnonzero(bands == band) if space.widest not in field else ():
            if ranked[place] not in whole or not field:
                by_resolution.setdefault(uncut(space, ranked[place]), ranked[place])
        found.append(
            field | dict.fromkeys([*by_resolution.values()][: count - len(field)], "budget")
        )
    narrowed = _within_latency(search, [path for field in found for path in field])
    taken: set[SpacePath] = set()
    for band, field in enumerate(found):
        found[band] = {}
        for path, role in field.items():
            if narrowed[path] not in taken:
                taken.add(narrowed[path])
                found[band][narrowed[path]] = role
    return found


def _whole_paths(search: Search) -> list[SpacePath]:
    """Return the uncut model at each resolution that meets the limits, the highest first."""
    space, bounds = search.space, search.feasible.bounds.copy()
    paths = [space.widest]
    for place, choice in enumerate(space.choices):
        if choice.name == RESOLUTION:
            options = reversed(range(len(choice.options)))
            paths = [(*space.widest[:place], x, *space.widest[place + 1 :]) for x in options]
    if _is_timed(search):
        bounds[space.cost_names.index(LATENCY)] = np.inf
        timings = _timings(search, paths)
        paths = [path for path in paths if timings[path] <= _allowed(search, path)]
    return [path for path in paths if (space.costs(path) <= bounds).all()]


def _within_latency(search: Search, paths: Sequence[SpacePath]) -> dict[SpacePath, SpacePath]:
    """Return each path, narrowed until it is measured within the latency limit.

    The table is only a model, and a path that is searched up to a limit is often just over it.
    """
    space, narrowed = search.space, {path: path for path in paths}
    for _ in range(_RETIMINGS if _is_timed(search) else 0):
        timings = _timings(search, list(narrowed.values()))
        for key, path in narrowed.items():
            if timings[path] > (limit := _allowed(search, path)):
                bounds = space.costs(path)[0].astype(float)
                bounds[space.cost_names.index(LATENCY)] *= _NARROWING * limit / timings[path]
                rows = space.fitted(space.rows(path), bounds, stream(0, "narrowing"))
                [narrowed[key]] = as_paths(rows)
    return narrowed


def _is_timed(search: Search) -> bool:
    """Return whether there is a latency limit, and this machine is the one that it is for."""
    table = search.plan.inputs.latency
    return bool(table and search.settings.limits.latency and table.is_local())


def _allowed(search: Search, path: SpacePath) -> float:
    """Return what its timing may be. `auto` has already left a margin when it sized the model."""
    table, limit = search.plan.inputs.latency, search.settings.limits.latency
    assert table and limit
    is_sized = path == search.space.widest and search.run.manifest.shortlist
    return limit if is_sized else table.settings.aim(limit)


def _timings(search: Search, paths: Sequence[SpacePath]) -> dict[SpacePath, float]:
    """Return the paths' latencies. Each is measured only once in a run."""
    inputs, timings = search.plan.inputs, search.run.manifest.timings
    keys = {path: json.dumps(search.space.architecture(path)) for path in paths}
    if new := [key for key in keys.values() if key not in timings]:
        assert inputs.latency
        measured = inputs.latency.check(inputs.problem.supernet, list(map(json.loads, new)))
        search.record.commit(timings=(timings := timings | dict(zip(new, measured, strict=True))))
    return {path: timings[key] for path, key in keys.items()}
