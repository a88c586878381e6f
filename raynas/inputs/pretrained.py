"""What a run inside one model needs: the model, its recipe, and a teacher."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from torch import nn

from raynas.engine.calibration import has_batch_norm
from raynas.engine.optimiser import OptimiserSettings
from raynas.engine.recipes import FINE_TUNING, FROM_SCRATCH
from raynas.errors import RaynasError, first_line
from raynas.inputs.spaces import is_published
from raynas.request.imports import imported
from raynas.request.settings import UNNAMED, Settings
from raynas.supernet.derived_weights import copy_network
from raynas.supernet.inputs import call
from raynas.supernet.pretrained import pretrained_of
from raynas.supernet.supernet import Normalize, Supernet
from raynas.trees import main_output
from raynas.zoo.convnets import CONVNET
from raynas.zoo.timm_models import configuration

FINAL_CALIBRATION = 256  # examples; a few dozen rank paths, but cost a network a point of accuracy
_BUDGETS = 4
_DEFAULTS: dict[str, dict[str, Any]] = {
    "shrinking": {"warmup": 0, "paths": 64, "epsilon": 0, "racing": False},
    "scoring": {"calibration_images": 64, "validation_images": 128},
    "search": {"evaluations": 64, "population": 32},
    "confirm": {"random": 0, "stop_early": False},
}
_EPOCHS, _FEWEST_STEPS, _FEWEST_ORIGINAL_STEPS = 3, 200, 100  # small sets get more epochs
_SCRATCH_EPOCHS, _SCRATCH_STEPS = 20, (400, 40_000)  # the second bounds the first
_RECIPE: dict[str, Any] = {"batch": 32, "ramp": 0.05, "label_smoothing": 0, "sampling": "uniform"}
# Batch norm makes a layer's output independent of its weights' scale, so it bears larger steps.
_RATE_WITH_BATCH_NORM, _RATE_WITHOUT = 3e-3, 2e-4


def with_its_preprocessing(settings: Settings, space: object) -> Settings:
    """Return the settings with the image size and the crop that a pretrained model is used to."""
    own: dict[str, Any] = {}
    if is_published(space):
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
    if settings.space == CONVNET:
        settings = settings.changed({"pretrained": False})
    given = settings.training.model_dump(exclude_unset=True)
    recipe = _RECIPE if settings.pretrained else _RECIPE | FROM_SCRATCH
    steps = max(examples // given.get("batch", recipe["batch"]), 1)  # of an epoch
    elastic: dict[str, Any] = {"budgets": budgets}
    if settings.pretrained:
        elastic["original_epochs"] = max(_EPOCHS, _FEWEST_ORIGINAL_STEPS // steps)
        epochs = max(_EPOCHS, _FEWEST_STEPS // steps)
        rate = _RATE_WITH_BATCH_NORM if has_batch_norm(supernet) else _RATE_WITHOUT
        recipe = recipe | {"optimiser": "adamw", "learning_rate": rate}
        if is_published(settings.space) and has_batch_norm(supernet):
            open_ = [{n: x for n, x in own.items() if n not in given} for own in FINE_TUNING]
            elastic["recipes"] = open_ if "learning_rate" not in given else open_[:1]
    else:
        elastic["original_epochs"] = np.clip(_SCRATCH_EPOCHS * steps, *_SCRATCH_STEPS) / steps
        epochs = max(round(elastic["original_epochs"] / 2), 1)
    alike = ("adamw", "adam") if settings.pretrained else ("muon",)
    if given.get("optimiser", alike[0]) not in alike:  # another optimiser has its own defaults
        recipe = {n: x for n, x in recipe.items() if n not in OptimiserSettings.model_fields}
        elastic.pop("recipes", None)
    defaults = _DEFAULTS | {"elastic": elastic}
    defaults["confirm"] = defaults["confirm"] | {"trainings": budgets}
    for section, values in defaults.items():
        settings = settings.with_defaults(section, values)
    return settings.changed({"elastic.budgets": budgets}), recipe | {"epochs": epochs}


def licence_of(settings: Settings) -> str | None:
    """Return a sentence on the published weights that a run starts from, if there are any."""
    if not (is_published(settings.space) and settings.pretrained):
        return None
    model = configuration(settings.space)
    terms = f"the licence {model.license}" if model.license else "no stated licence"
    return (
        f"{model.hf_hub_id} on Hugging Face, under {terms}. The terms of the data that it was "
        "trained on may apply too; ImageNet's allow only non-commercial research."
    )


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
