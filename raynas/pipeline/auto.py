"""`--space auto`: from the data, the limits and the time to a model to search inside."""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

from raynas.cluster.start import Connection
from raynas.data.dataset import Outline, load_dataset, outline, reopen_dataset
from raynas.data.loaders import are_loaders
from raynas.errors import RaynasError
from raynas.inputs.candidates import Size, Sizing, Start
from raynas.inputs.loading import Inputs, Passed, new_inputs
from raynas.inputs.tasks import built_in_task, user_task
from raynas.pipeline.display import Display
from raynas.pipeline.plan import too_short
from raynas.pipeline.shortlist import Trial
from raynas.pipeline.throughput import STARTING, trainable_work
from raynas.request.settings import Settings
from raynas.store.run import Candidate
from raynas.supernet.pretrained import width_at
from raynas.zoo import timm_models
from raynas.zoo.convnets import CONVNET

_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {"validation": 0.1, "test": 0.1},
    "elastic": {"rivals": 4, "refit": True, "supernet_share": 0},
    "training": {"flip": "auto", "schedule": "linear"},
    "scoring": {"calibration_images": 32, "validation_images": 64},
    "shrinking": {"stages": 3, "paths": 48},
    "search": {"evaluations": 48, "population": 16},
}
_BUDGETS = 3
_DISTILLATION = 0.5  # from a user's teacher; from the original it gains nothing, and takes time
_PRETRAINED_SHIFT = 0.0625  # such a model has little to learn from larger ones
# The images, counting each epoch's, that a network must be able to train on within the time.
_FINE_TUNING_IMAGES, _SCRATCH_IMAGES, _SCRATCH_EPOCHS = 4500, 45_000, 3
_AMPLE_IMAGES = 25_000  # with fewer, a full search and a second recipe cost more than they repay
_MIRRORED_EPOCHS = 5  # with fewer, mirror images do not repay their trial
_LEAN_MODELS = 2
_LEAN: dict[str, dict[str, Any]] = {
    "elastic": {"rivals": 2},
    "shrinking": {"stages": 1, "paths": 12},
    "search": {"evaluations": 12},
}
_FEWEST_MACS = 1e5
_DESIGN_SHARE, _DESIGN_EPOCHS = 0.03, 4  # designs are tried if each has so many in this share
_CLEAR_LEAD = 0.97  # the share of the plain ResNet's loss that another design must be under
_SPARE_PIXELS = 1.25  # times the needed side, above which the images are read again


def chosen_inputs(
    settings: Settings, passed: Passed, connection: Connection, display: Display
) -> Inputs:
    """Return the inputs of a search inside the most promising uncut network."""
    _check(settings, passed)
    asked, settings, own_task = settings, _with_defaults(settings), user_task(settings, passed.task)
    found = outline(settings.data, passed.data)
    can_grow = not connection.open()
    sizing, starts, seconds = Sizing(settings, found, math.inf), [], 0.0
    if settings.pretrained and not (unsuited := sizing.unsuited()):
        work = trainable_work(settings, can_grow, pretrained=True, began=display.began)
        starts = Sizing(settings, found, work / _FINE_TUNING_IMAGES).pretrained()
        is_brief = starts and work < _AMPLE_IMAGES * starts[0].macs
        starts = _downloaded(starts[:_LEAN_MODELS] if is_brief else starts, display)
    if settings.pretrained and not starts:
        why = f"suits {unsuited}" if unsuited else "meets the limits and the time"
        display.say(f"No pretrained model {why}, so the networks are trained from scratch")
    if not starts:
        work = trainable_work(settings, can_grow, pretrained=False, began=display.began)
        starts, seconds = _designs(settings, found, work)

    sized = settings.with_defaults("data", {"size": _reading_size(sizing.frame, starts)})
    data = load_dataset(sized.reading, settings.seed, passed.data)
    errors: dict[int, float] = {}
    if len(starts) > 1:
        trial = Trial(sized, data, own_task or built_in_task(sized, data), seconds)
        errors = dict(enumerate(trial.errors(starts, sized, can_grow)))
    handicaps = {0: _CLEAR_LEAD} if seconds else {}
    order = sorted(errors, key=lambda i: errors[i] * handicaps.get(i, 1)) or [0]
    shortlist = [
        Candidate(name=starts[i].name, macs=starts[i].macs, error=errors.get(i)) for i in order
    ]
    display.shortlist(shortlist)

    best = starts[order[0]]
    needed = _reading_size(sizing.frame, [best])
    if not settings.data.size and _SPARE_PIXELS * needed[0] < data.shape[1]:
        sized = sized.changed({"data": data.settled() | {"size": needed}})
        again = reopen_dataset(sized.reading, data.shape[0], data.splits, passed.data)
        data = replace(again, left_out=data.left_out, notes=data.notes)
    chosen = {"space": best.space, "scale": best.scale, "pretrained": best.space != CONVNET}
    if chosen["pretrained"]:
        sized = sized.with_defaults("training", {"shift": _PRETRAINED_SHIFT})
    images = work / best.macs if settings.time else math.inf
    if images < _MIRRORED_EPOCHS * found.images and "flip" not in asked.training.model_fields_set:
        sized = sized.changed({"training.flip": False})
    inputs = replace(new_inputs(sized.changed(chosen), passed, data), shortlist=shortlist)
    if images < _AMPLE_IMAGES:
        return replace(inputs, settings=_for_little_time(asked, inputs.settings))
    return inputs


def _for_little_time(asked: Settings, settings: Settings) -> Settings:
    """Return the settings with a brief search and one recipe, unless the user has chosen others."""
    for section, values in _LEAN.items():
        given = getattr(asked, section).model_dump(exclude_unset=True)
        settings = settings.changed({section: values | given})
    if "recipes" not in asked.elastic.model_fields_set:
        settings = settings.changed({"elastic.recipes": settings.elastic.recipes[:1]})
    return settings


def _downloaded(starts: list[Start], display: Display) -> list[Start]:
    """Return the models whose weights can be had. They are fetched before any long work."""
    faults: dict[str, RaynasError] = {}
    for start in starts:
        try:
            timm_models.weights_file(start.space)
        except RaynasError as error:
            faults[start.space] = error
    if faults and len(faults) == len(starts):
        raise faults[starts[0].space]
    for space in faults:
        display.say(f"{space} is left off the shortlist, since its weights cannot be downloaded")
    return [start for start in starts if start.space not in faults]


def _check(settings: Settings, passed: Passed) -> None:
    what = settings.needs_a_fixed_space
    if any(isinstance(limit, str) for _, limit in settings.limits):
        what = "a limit that is a share"
    if are_loaders(passed.data):
        what = "loaders of your own"
    if what:
        raise RaynasError(
            f"the space auto is chosen during the run, and does not go with {what}; name a space, "
            "as in --space nasbench-macro"
        )
    if settings.time and settings.time < STARTING:
        raise too_short(settings.time, STARTING)


def _with_defaults(settings: Settings) -> Settings:
    asked = "trainings" in settings.confirm.model_fields_set and settings.confirm.trainings
    settings = settings.with_defaults("elastic", {"budgets": asked or _BUDGETS})
    distillation = _DISTILLATION if settings.teacher else 0
    settings = settings.with_defaults("training", {"distillation": distillation})
    if settings.time:  # which then decides
        settings = settings.with_defaults("elastic", {"original_epochs": 10**4})
    if settings.task in (None, "classification") and not settings.data.layout:
        settings = settings.with_defaults("data", {"centre": 1})  # other tasks may need the edges
    for section, values in _DEFAULTS.items():
        settings = settings.with_defaults(section, values)
    return settings


def _designs(settings: Settings, found: Outline, work: float) -> tuple[list[Start], float]:
    """Return the networks to train from scratch, and the seconds of each one's trial."""
    images = max(_SCRATCH_EPOCHS * found.images, _SCRATCH_IMAGES)
    if settings.time and work / images < _FEWEST_MACS:
        raise too_short(settings.time, settings.time * _FEWEST_MACS * images / work)
    designs = Sizing(settings, found, work / images).from_scratch()
    starts = list(islice(designs, 1))
    if settings.time and _DESIGN_SHARE * work >= _DESIGN_EPOCHS * found.images * starts[0].macs:
        starts += designs
    return starts, _DESIGN_SHARE * (settings.time or 0)


def _reading_size(frame: Size, starts: list[Start]) -> Size:
    """Return the size at which to read the images. Networks enlarge small ones by themselves."""
    height = max(max(start.scale.get("resolutions", start.size[:1])) for start in starts)
    return (height, width_at(height, frame)) if height < frame[0] else frame
