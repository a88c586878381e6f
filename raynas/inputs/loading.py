"""What a run works on, read and checked before anything long begins."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import ValidationError

from raynas.data.batch_forms import input_and_target
from raynas.data.dataset import Dataset, load_dataset, reopen_dataset
from raynas.data.loaders import Loaders, are_loaders
from raynas.data.protocols import Data
from raynas.data.sources import PASSED
from raynas.data.splits import SPLIT_NAMES, TRAIN, VALIDATION
from raynas.engine.checks import space_gives
from raynas.engine.latency import LatencyTable
from raynas.engine.objectives import Objective, arguments_of
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.work import Problem
from raynas.errors import RaynasError
from raynas.inputs.spaces import Shape, SpaceLike, build_supernet
from raynas.inputs.tasks import built_in_task, check_outputs, try_task, user_task
from raynas.request.imports import imported
from raynas.request.settings import Settings, objective_name
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.priors import Prior
from raynas.space.probable import PRIOR_SMOOTHING, Probable
from raynas.space.space import as_paths
from raynas.store.rows import COLUMNS
from raynas.store.run import Manifest, Run
from raynas.supernet.inputs import Example
from raynas.supernet.supernet import Supernet
from raynas.tasks.task import Task

_AUGMENTATIONS = ("shift", "flip", "crop", "jitter", "cutout")


@dataclass(frozen=True)
class Passed:
    """What a program gave as objects, of which a run can store at most an import path."""

    space: SpaceLike | None = None
    data: Any = None
    objectives: Iterable[Any] = ()
    task: Any = None
    searcher: Any = None

    def space_of(self, settings: Settings) -> SpaceLike:
        space = settings.space if self.space is None else self.space
        if space is None:
            raise RaynasError(
                "the run's space has no import path; pass it again, as space=... in Python or "
                "--space file.py:function"
            )
        return space


@dataclass(frozen=True)
class Inputs:
    """
    Attributes:
        settings: The request, with all that the data and the task decide.
        shape, classes: What the space was built for.
        feasible: The paths that meet the limits, drawn by the `prior` if there is one.
    """

    settings: Settings
    passed: Passed
    data: Data
    problem: Problem
    shape: Shape
    classes: list[str]
    feasible: Feasible
    latency: LatencyTable | None
    prior: Prior | None

    @property
    def examples(self) -> int:
        """The number of training examples."""
        return len(self.data.split(TRAIN))


def separate_data(data: Any) -> tuple[Any, Any]:
    """Return the part of a `data` argument that is settings, and any arrays or data sets in it."""
    data = {} if data is None else data
    if are_loaders(data):
        return {"source": PASSED}, data
    source = data.get("source", "") if isinstance(data, Mapping) else data
    if isinstance(source, str | os.PathLike):
        return data, None
    return {**(data if isinstance(data, Mapping) else {}), "source": PASSED}, source


def new_inputs(settings: Settings, passed: Passed) -> Inputs:
    passed.space_of(settings)
    for name in settings.user_objectives:
        names = list(map(objective_name, settings.objectives))
        if name in COLUMNS or names.count(name) > 1:
            raise RaynasError(f"the objective's name {name!r} is taken; rename that function")
    _objectives(settings, passed)
    table = LatencyTable.read(settings.latency.table) if settings.latency.table else None
    prior = Prior.read(settings.prior) if settings.prior else None
    data = _loaders(settings, passed) or load_dataset(settings.reading, settings.seed, passed.data)
    return assemble_inputs(settings, passed, data, table, prior)


def stored_inputs(
    run: Run, settings: Settings, passed: Passed, table: LatencyTable | None
) -> Inputs:
    """Return the inputs of a run that exists, after checking that they have not changed."""
    supernet = unchanged_supernet(run, settings, passed)
    data, prior = reload_data(run, settings, passed), stored_prior(run, run.manifest.prior)
    inputs = assemble_inputs(
        settings, passed, data, table, prior if settings.prior else None, (supernet, run.manifest)
    )
    if inputs.problem.task.metric != run.manifest.metric:
        raise RaynasError(f"{run.folder.location} was judged by {run.manifest.metric.title}")
    return inputs


def assemble_inputs(
    settings: Settings,
    passed: Passed,
    data: Data,
    table: LatencyTable | None = None,
    prior: Prior | None = None,
    rebuilt: tuple[Supernet, Manifest] | None = None,
) -> Inputs:
    own_task = user_task(settings, passed.task)
    task = own_task or built_in_task(settings, data)
    settings = _for_the_data(settings, task, data, is_built_in=not own_task)
    if rebuilt:
        supernet, shape, classes = rebuilt[0], shape_of(rebuilt[1]), rebuilt[1].classes
    else:
        shape = data.shape if isinstance(data, Dataset) else _example(task, data)
        arguments = passed.space_of(settings), settings.scale, shape, lambda: len(data.classes)
        supernet = build_supernet(*arguments, settings.seed, task.outputs)
        classes = data.classes if not own_task or "classes" in vars(data) else []
    if not own_task:
        check_outputs(supernet, data, settings)
    settings.training.check_groups(name for name, _ in supernet.named_parameters())

    scoring, rng = settings.scoring, stream(settings.seed, "scoring images")
    sets = task.scoring_sets(data, scoring.calibration_images, scoring.validation_images, rng)
    if supernet.normalize:
        supernet.normalize.fit(sets[0].pixels[..., : len(supernet.normalize.mean)])  # type: ignore[attr-defined]
    if supernet.rescale:
        supernet.rescale.fit(data.split(TRAIN).labels)
    try_task(supernet, task, sets[1])
    table = price(supernet, settings, table)
    feasible = Feasible(supernet.space, settings.limits)
    if prior:
        feasible = Probable(supernet.space, prior, settings.limits, PRIOR_SMOOTHING)
    problem = Problem(supernet, task, _objectives(settings, passed), *sets)
    if problem.objectives:  # a mistake in one should not wait for the search
        scorer = Scorer(
            supernet, sets[0][:8], sets[1], ScoringSettings(), torch.device("cpu"), task
        )
        scorer.score(as_paths(feasible.sample(1, stream(0, "trial"))), None, problem.objectives)
    return Inputs(settings, passed, data, problem, shape, classes, feasible, table, prior)


def _for_the_data(settings: Settings, task: Task, data: Data, is_built_in: bool) -> Settings:
    """Return the settings with the task's recipe, and with what loading the data decided."""
    recipe = dict(task.recipe)
    if settings.training.balance and task.metric.name not in ("accuracy", "balanced_accuracy"):
        raise RaynasError("training.balance is for classification; give your loader a sampler")
    if isinstance(data, Loaders):
        for name in settings.training.model_fields_set & set(_AUGMENTATIONS):
            if getattr(settings.training, name) != (name == "crop"):
                raise RaynasError(f"training.{name} is for raynas's own images; use a transform")
        recipe |= {"shift": 0, "cutout": 0} | ({"batch": data.batch} if data.batch else {})
        _, target = data.first_batches(VALIDATION)[0]
        if torch.is_tensor(target) and target.is_floating_point():  # bf16 has only three digits
            recipe["precision"] = "fp32"
            settings = settings.with_defaults("scoring", {"precision": "fp32"})
    settings = settings.with_defaults("training", recipe).changed({"data": data.settled()})
    is_classifier = is_built_in and settings.task in (None, "classification")
    return settings.changed({"scoring.metric": task.metric.name}) if is_classifier else settings


def _loaders(settings: Settings, passed: Passed) -> Loaders | None:
    if not are_loaders(passed.data):
        return None
    task = user_task(settings, passed.task)
    return Loaders(passed.data, task.split if task else None)


def _example(task: Task, data: Any) -> Example:
    given = [] if task.example is None else [input_and_target((task.example, None))[0]]
    return Example.of(*given, *(inputs for inputs, _ in data.first_batches(VALIDATION)))


def _objectives(settings: Settings, passed: Passed) -> dict[str, Objective]:
    given: dict[str, Callable[..., float]] = {
        objective_name(f): f for f in passed.objectives if callable(f)
    }
    objectives = {}
    for name, path in settings.user_objectives.items():
        if name not in given and path.startswith(":"):
            raise RaynasError(
                f"the objective {name} has no import path; pass it as objectives=[...]"
            )
        objectives[name] = given.get(name) or imported(path, "objective")
        arguments_of(name, objectives[name])
    return objectives


def price(
    supernet: Supernet, settings: Settings, table: LatencyTable | None
) -> LatencyTable | None:
    """Add latency to the supernet's costs if there is a table or a need, and return the table."""
    if table is None and settings.needs_latency:
        table = LatencyTable.measure(supernet, settings.latency)
    if table:
        supernet.space = table.priced(supernet)
    return table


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
    supernet, name = rebuild_supernet(run, settings, passed), run.manifest.space_outputs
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
    data = _loaders(settings, passed) or reopen_images(run, settings, passed)
    is_whole = not isinstance(data, Dataset) or len(data.splits) == len(data.images)
    if not is_whole or data.fingerprint() != run.manifest.data_fingerprint:
        raise RaynasError(
            f"the examples in {settings.data.source} are not those that {run.folder.location} was "
            "started with"
        )
    return data
