"""Any of timm's models as an elastic space, named as in `timm:resnet50.a1_in1k`."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt
from torch import nn

from raynas.errors import RaynasError, first_line, suggest
from raynas.pruning.elastic import elastic
from raynas.supernet.inputs import Example
from raynas.supernet.pretrained import width_at
from raynas.zoo.weights import download

PREFIX = "timm:"
_HEAD_DEVIATION = 0.01  # of a new classifier's weights, so that its first steps spoil no features


def configuration(space: str) -> Any:
    """Return timm's facts on a model's weights. Only its registered names are taken."""
    import timm  # it takes a second

    name = space.removeprefix(PREFIX)
    if name not in (known := [*timm.list_models(), *timm.list_pretrained()]):
        raise RaynasError(f"timm has no model {name!r}; {suggest(name, known)}")
    return timm.get_pretrained_cfg(name)


def space_of(
    space: str,
    channels: int,
    classes: int,
    image_size: tuple[int, ...],
    resolutions: tuple[PositiveInt, ...] = (),
) -> nn.Module:
    """Return the space without its weights, which a finished run holds itself.

    `resolutions` are the heights to search, in place of eighths of the images'.
    """
    height = max(resolutions, default=image_size[0])
    example = Example.of_images((channels, height, width_at(height, image_size))).blank(2)
    model = build(space, channels, classes, image_size)
    return elastic(model, example, resolution=resolutions or True)


def weights_file(space: str) -> Path:
    """Return the model's published weights, which are downloaded once."""
    if not (repository := configuration(space).hf_hub_id):
        raise RaynasError(f"the model hub has no weights for {space}; choose another model")
    return download(repository, "check the connection, or train from scratch with --no-pretrained")


def load_pretrained(space: str, channels: int, classes: int, size: tuple[int, ...]) -> nn.Module:
    """Return the model with its published weights, and a new classifier."""
    file = weights_file(space)
    weights = {"pretrained_cfg_overlay": {"file": str(file), "custom_load": False}}
    model: Any = build(space, channels, classes, size, pretrained=True, **weights)
    heads = model.get_classifier()
    for head in heads if isinstance(heads, tuple) else [heads]:
        for layer in head.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == classes:
                nn.init.normal_(layer.weight, std=_HEAD_DEVIATION)
    return model


def build(
    space: str, channels: int, classes: int, image_size: tuple[int, ...], **options: Any
) -> nn.Module:
    """Return the plain model. The `options` go to `timm.create_model`."""
    if configuration(space).fixed_input_size:
        options["img_size"] = image_size
    import timm

    try:
        name = space.removeprefix(PREFIX)
        return timm.create_model(name, num_classes=classes, in_chans=channels, **options)
    except Exception as error:
        raise RaynasError(
            f"timm cannot build {space} for this data: {first_line(error)}"
        ) from error
