"""What a run inside a pretrained model needs: the model, its recipe, and a teacher."""

from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from raynas.engine.calibration import has_batch_norm
from raynas.errors import RaynasError, first_line
from raynas.request.imports import imported
from raynas.request.settings import UNNAMED, Settings
from raynas.supernet.derived_weights import copy_network
from raynas.supernet.inputs import call
from raynas.supernet.pretrained import pretrained_of
from raynas.supernet.supernet import Normalize, Supernet
from raynas.trees import main_output
from raynas.zoo.timm_models import PREFIX, configuration

FINAL_CALIBRATION = 256  # examples; a few dozen rank paths, but cost a network a point of accuracy
_BUDGETS = 4
_DEFAULTS: dict[str, dict[str, Any]] = {
    "shrinking": {"warmup": 0, "paths": 64, "epsilon": 0, "racing": False},
    "scoring": {"calibration_images": 64, "validation_images": 128},
    "search": {"evaluations": 64, "population": 32},
    "confirm": {"random": 0, "stop_early": False},
}
_EPOCHS, _FEWEST_STEPS, _FEWEST_ORIGINAL_STEPS = 3, 200, 100  # small sets get more epochs
_RECIPE = {"batch": 32, "ramp": 0.05, "label_smoothing": 0, "sampling": "uniform"}
# Batch norm makes a layer's output independent of its weights' scale, so it bears larger steps.
_RATE_WITH_BATCH_NORM, _RATE_WITHOUT = 3e-3, 2e-4


def with_its_preprocessing(settings: Settings, space: object) -> Settings:
    """Return the settings with the image size and the crop that a pretrained model is used to."""
    own: dict[str, Any] = {}
    if isinstance(space, str) and space.startswith(PREFIX):
        model = configuration(space)
        own = {"size": model.input_size[1:]}
        if settings.task in (None, "classification") and not settings.data.layout:
            own["centre"] = min(model.crop_pct, 1)  # other tasks may need an image's edges
    elif isinstance(space, nn.Module) and (record := pretrained_of(space)) and record.size:
        own = {"size": record.size}
    return settings.with_defaults("data", own) if own else settings


def with_its_defaults(
    settings: Settings, supernet: Supernet, examples: int
) -> tuple[Settings, dict[str, Any]]:
    """Return the settings for this kind of space, and the `training` settings that it prefers."""
    if supernet.work and settings.method.endswith("darts"):
        raise RaynasError(f"{settings.method} cannot mix the values of a Dim; use pdnas or spos")
    if not supernet.pretrained:
        if settings.elastic != type(settings.elastic)():
            raise RaynasError("elastic settings are for a space from raynas.elastic or timm:NAME")
        return settings, {}
    if settings.method not in ("pdnas", "spos") or settings.prior:
        raise RaynasError("a pretrained model is searched by pdnas or spos, and without a prior")
    asked = settings.confirm.trainings if "trainings" in settings.confirm.model_fields_set else 0
    budgets = settings.elastic.budgets or asked or _BUDGETS
    given = settings.training.model_dump(exclude_unset=True)
    steps = max(examples // given.get("batch", _RECIPE["batch"]), 1)  # of an epoch
    original_epochs = max(settings.elastic.original_epochs, _FEWEST_ORIGINAL_STEPS // steps)
    defaults = _DEFAULTS | {"elastic": {"budgets": budgets, "original_epochs": original_epochs}}
    defaults["confirm"] = defaults["confirm"] | {"trainings": budgets}
    for section, values in defaults.items():
        settings = settings.with_defaults(section, values)
    rate = _RATE_WITH_BATCH_NORM if has_batch_norm(supernet) else _RATE_WITHOUT
    recipe = _RECIPE | {"epochs": max(_EPOCHS, _FEWEST_STEPS // steps)}
    if given.get("optimiser") != "sgd":
        recipe |= {"optimiser": "adamw", "learning_rate": rate}
    return settings.changed({"elastic.budgets": budgets}), recipe


def user_teacher(
    settings: Settings, passed: object, supernet: Supernet, takes_images: bool
) -> nn.Module | None:
    """Return a copy of the user's teacher that takes the supernet's input, if there is one."""
    if not settings.teacher:
        return None
    if settings.teacher == UNNAMED and not callable(passed):
        raise RaynasError("the run's teacher was passed from Python; pass it again, as teacher=")
    if settings.method.endswith("darts"):
        raise RaynasError(f"{settings.method} does not distil; leave out the teacher, or use pdnas")
    teacher = passed if callable(passed) else imported(settings.teacher, "teacher")
    if callable(teacher) and not isinstance(teacher, nn.Module):
        try:
            teacher = teacher()
        except Exception as error:
            raise RaynasError(f"calling the teacher's function raised {error!r}") from error
    if not isinstance(teacher, nn.Module):
        raise RaynasError(f"the teacher is a {type(teacher).__name__}, not an nn.Module")
    own, teacher = getattr(teacher, "pretrained_cfg", None), copy_network(teacher).cpu().eval()
    if own and takes_images:
        (normalize := Normalize(supernet.example.form["shape"][0])).take(own["mean"], own["std"])
        teacher = nn.Sequential(OrderedDict(normalize=normalize, network=teacher))
    try:
        with torch.no_grad():
            shape = tuple(main_output(call(teacher, supernet.example.blank(2))).shape[1:])
    except Exception as error:
        reason = first_line(error)
        raise RaynasError(
            f"the teacher fails on an input of {supernet.example}: {reason}"
        ) from error
    if shape != supernet.output_shape:
        raise RaynasError(
            f"the teacher gives outputs of shape {shape} for an example, but the network gives "
            f"{supernet.output_shape}; train the teacher for the same task"
        )
    return teacher
