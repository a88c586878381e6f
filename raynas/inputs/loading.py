"""What a run works on, read and checked before anything long begins."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from raynas.data.batch_forms import input_and_target
from raynas.data.dataset import Dataset, load_dataset
from raynas.data.loaders import Loaders, are_loaders
from raynas.data.protocols import Data
from raynas.data.sources import PASSED
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.latency import LatencyTable
from raynas.engine.objectives import Objective, arguments_of
from raynas.engine.scorer import Scorer, ScoringSettings
from raynas.engine.work import Problem
from raynas.errors import RaynasError
from raynas.inputs.pretrained import (
    FINAL_CALIBRATION,
    user_teacher,
    with_its_defaults,
    with_its_preprocessing,
)
from raynas.inputs.spaces import Shape, SpaceLike, build_supernet, load_weights
from raynas.inputs.tasks import built_in_task, check_outputs, try_task, user_task
from raynas.request.imports import imported
from raynas.request.settings import AUTO, Settings, objective_name
from raynas.seeds import stream
from raynas.space.ladder import Ladder
from raynas.space.limits import Feasible
from raynas.space.priors import Prior
from raynas.space.probable import PRIOR_SMOOTHING, Probable
from raynas.space.space import as_paths
from raynas.store.rows import COLUMNS
from raynas.store.run import Candidate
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
    teacher: Any = None

    def space_of(self, settings: Settings) -> SpaceLike:
        space = settings.space if self.space in (None, AUTO) else self.space
        if space is None:
            raise RaynasError(
                "the run's space has no import path; pass it again, as space=... in Python or "
                "--space file.py:function"
            )
        return space


class Built(NamedTuple):
    """A supernet, with the input and the classes that it was built for."""

    supernet: Supernet
    shape: Shape
    classes: list[str]


@dataclass(frozen=True)
class Inputs:
    """Everything that a run works on.

    Attributes:
        settings: The request, with all that the data and the task decide.
        shape, classes: What the space was built for.
        feasible: The paths that meet the limits, drawn by the `prior` if there is one.
        shortlist: From which `auto` chose the space.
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
    shortlist: list[Candidate] = field(default_factory=list)

    @cached_property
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


def new_inputs(settings: Settings, passed: Passed, data: Data | None = None) -> Inputs:
    """Return a new run's inputs. The `data` is loaded, unless that has been done."""
    settings = with_its_preprocessing(settings, passed.space_of(settings))
    for name in settings.user_objectives:
        names = list(map(objective_name, settings.objectives))
        if name in COLUMNS or names.count(name) > 1:
            raise RaynasError(f"the objective's name {name!r} is taken; rename that function")
    _objectives(settings, passed)
    table = LatencyTable.read(settings.latency.table) if settings.latency.table else None
    prior = Prior.read(settings.prior) if settings.prior else None
    data = data or passed_loaders(settings, passed)
    data = data or load_dataset(settings.reading, settings.seed, passed.data)
    return assemble_inputs(settings, passed, data, table, prior)


def assemble_inputs(
    settings: Settings,
    passed: Passed,
    data: Data,
    table: LatencyTable | None = None,
    prior: Prior | None = None,
    built: Built | None = None,
) -> Inputs:
    own_task = user_task(settings, passed.task)
    task = own_task or built_in_task(settings, data)
    supernet, shape, classes = built or _build(settings, passed, data, task, not own_task)
    settings, recipe = with_its_defaults(settings, supernet, len(data.split(TRAIN)))
    settings = _for_the_data(settings, task, data, recipe, is_built_in=not own_task)
    teacher = user_teacher(settings, passed.teacher, supernet, isinstance(data, Dataset))
    if not own_task:
        check_outputs(supernet, data, settings)
    settings.training.check_groups(name for name, _ in supernet.named_parameters())

    scoring, rng = settings.scoring, stream(settings.seed, "scoring images")
    sets = task.scoring_sets(data, scoring.calibration_images, scoring.validation_images, rng)
    if settings.pretrained:
        load_weights(passed.space_of(settings), supernet, settings.seed)
    if supernet.normalize and not supernet.pretrained:
        supernet.normalize.fit(sets[0].pixels[..., : len(supernet.normalize.mean)])  # type: ignore[attr-defined]
    if supernet.rescale:
        supernet.rescale.fit(data.split(TRAIN).labels)
    try_task(supernet, task, sets[1])
    table = price(supernet, settings, table)
    feasible = Feasible(supernet.space, settings.limits)
    if feasible.limits != settings.limits:  # a share has become a number
        settings = settings.changed({"limits": feasible.limits.model_dump()})
    if (rule := settings.rule).budgets:
        feasible = Ladder(supernet.space, rule.limits, rule.traded, rule.budgets)
    if prior:
        feasible = Probable(supernet.space, prior, settings.limits, PRIOR_SMOOTHING)
    final = None
    if supernet.pretrained and scoring.calibration_images < FINAL_CALIBRATION:
        final = task.scoring_sets(data, FINAL_CALIBRATION, 1, rng)[0]
    problem = Problem(supernet, task, _objectives(settings, passed), *sets, teacher, final)
    if problem.objectives:  # a mistake in one should not wait for the search
        scorer = Scorer(
            supernet, sets[0][:8], sets[1], ScoringSettings(), torch.device("cpu"), task
        )
        scorer.score(as_paths(feasible.sample(1, stream(0, "trial"))), None, problem.objectives)
    return Inputs(settings, passed, data, problem, shape, classes, feasible, table, prior)


def _build(settings: Settings, passed: Passed, data: Data, task: Task, is_built_in: bool) -> Built:
    """Finding a loader's classes takes a pass over it, so that waits until they are needed."""
    classes = data.classes if is_built_in or isinstance(data, Dataset) else []

    def count_classes() -> int:
        classes[:] = data.classes
        return len(classes)

    shape = data.shape if isinstance(data, Dataset) else _example(task, data)
    supernet = build_supernet(
        passed.space_of(settings), settings.scale, shape, count_classes, settings.seed, task.outputs
    )
    return Built(supernet, shape, classes)


def _for_the_data(
    settings: Settings, task: Task, data: Data, recipe: dict[str, Any], is_built_in: bool
) -> Settings:
    """Return the settings with the task's recipe, and with what loading the data decided."""
    recipe = task.recipe | recipe
    if settings.training.balance and task.metric.name not in ("accuracy", "balanced_accuracy"):
        raise RaynasError("training.balance is for classification; give your loader a sampler")
    if settings.training.flip == "auto" and not settings.is_elastic:
        raise RaynasError("training.flip=auto is for a search inside one model; give true or false")
    if isinstance(data, Loaders):
        if settings.elastic.refit:
            raise RaynasError("elastic.refit is for raynas's own images, and not for loaders")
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


def passed_loaders(settings: Settings, passed: Passed) -> Loaders | None:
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
