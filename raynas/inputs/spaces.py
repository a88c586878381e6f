"""From what a user calls a space (a name, an import path, a function or a module) to a supernet."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeGuard

from pydantic import Field, TypeAdapter, ValidationError
from torch import nn

from raynas import networks
from raynas.engine.device import seeded_torch
from raynas.engine.faults import watching_for_hangs
from raynas.errors import RaynasError, suggest
from raynas.request.imports import import_path, imported
from raynas.request.settings import AUTO
from raynas.schema import explain
from raynas.store.migration import LOOSE
from raynas.supernet.derived_weights import copy_network
from raynas.supernet.freezing import mark_frozen
from raynas.supernet.inputs import Example
from raynas.supernet.supernet import Supernet
from raynas.trees import shapes_of
from raynas.zoo import timm_models
from raynas.zoo.convnets import CONVNET, convnet

SpaceLike = str | nn.Module | Callable[..., nn.Module]

SPACES = networks.SPACES | {CONVNET: convnet}
_IN_TURN = Field(union_mode="left_to_right")


Shape = tuple[int, int, int] | Example  # of raynas's own images, or the form of any other input
Classes = int | Callable[[], int]  # counting them may take a pass over the data


def space_name(space: SpaceLike) -> str | None:
    """Return what a run stores of a space."""
    return next((name for name, known in SPACES.items() if known is space), import_path(space))


def is_named(space: object) -> bool:
    """Return whether it names a built-in space or one of timm's, and so no code to import."""
    return isinstance(space, str) and (space in SPACES or is_published(space))


def is_published(space: object) -> TypeGuard[str]:
    """Return whether it names one of timm's models."""
    return isinstance(space, str) and space.startswith(timm_models.PREFIX)


def build_supernet(
    space: SpaceLike,
    scale: Mapping[str, Any],
    shape: Shape,
    classes: Classes,
    seed: int,
    outputs: str = "logits",
) -> Supernet:
    with seeded_torch(seed, "weights"), watching_for_hangs():
        return Supernet(build_network(space, scale, shape, classes), shape, outputs == "values")


def load_weights(space: SpaceLike, supernet: Supernet, seed: int) -> None:
    """Give a supernet the weights that its space publishes, if it does."""
    if is_published(space):
        channels, *size = shapes_of(supernet.example.blank(1))[0]
        with seeded_torch(seed, "classifier"):
            classes = supernet.output_shape[0]
            model = timm_models.load_pretrained(space, channels, classes, tuple(size))
        supernet.network.load_state_dict(model.state_dict())


def build_network(
    space: SpaceLike,
    scale: Mapping[str, Any],
    shape: Shape,
    classes: Classes,
    relaxed: bool = False,
) -> nn.Module:
    function = _import(space) if isinstance(space, str) else space
    if not isinstance(function, nn.Module):
        return mark_frozen(_call(function, shape, classes, scale, relaxed))
    if scale:
        raise RaynasError("scale needs a space that is a function, not a finished module")
    return mark_frozen(copy_network(function).cpu())


def _import(space: str) -> Callable[..., nn.Module]:
    if space in SPACES:
        return SPACES[space]
    if space == AUTO:
        raise RaynasError("only a search can choose the space `auto`; name a space here")
    if is_published(space):
        timm_models.configuration(space)
        return partial(timm_models.space_of, space)
    if ":" not in space:
        raise RaynasError(
            f"there is no built-in space {space!r}; {suggest(space, [AUTO, *SPACES])} "
            "(a pretrained model is given as timm:NAME, and your own as file.py:function)"
        )
    return imported(space, "space")


def _call(
    function: Callable[..., nn.Module],
    shape: Shape,
    classes: Classes,
    scale: Mapping[str, Any],
    relaxed: bool,
) -> nn.Module:
    """Return the space's network. With a user's loaders, it need not take channels and classes."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation names what is only imported for type checkers
        signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    required = [
        n
        for n, p in parameters.items()
        if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    sizes = shapes_of(shape.blank(1))[0] if isinstance(shape, Example) else shape
    offered, positional = {"image_size": sizes[1:], "relaxed": relaxed}, []
    if not isinstance(shape, Example) or set(required) - scale.keys() - offered.keys():
        positional = [math.prod(sizes[:1]), classes() if callable(classes) else classes]
        parameters = dict(list(parameters.items())[2:])
    arguments = {name: value for name, value in offered.items() if name in parameters}
    for name, value in scale.items():
        if name not in parameters:
            way_out = suggest(name, parameters) if parameters else "it takes none"
            raise RaynasError(f"the space has no scale.{name}; {way_out}")
        arguments[name] = _as_declared(value, parameters[name])
    try:
        network = function(*positional, **arguments)
    except RaynasError:
        raise
    except Exception as error:
        given = " with (channels, classes)" if positional else ""
        raise RaynasError(f"calling the space{given} raised {error!r}") from error
    if not isinstance(network, nn.Module):
        raise RaynasError(f"the space returns {type(network).__name__}, not an nn.Module")
    return network


def _as_declared(value: Any, parameter: inspect.Parameter) -> Any:
    """Return the value in the type of the parameter's annotation, or else of its default.

    Files and the command line give every value as text.
    """
    loose = isinstance(value, dict) and LOOSE in value
    value = value[LOOSE] if loose else value
    kind = parameter.annotation
    if kind is parameter.empty or isinstance(kind, str):
        kind = bool if loose else _type_of_unannotated(value, parameter.default)
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise RaynasError(explain(error, f"scale.{parameter.name}")) from None


def _type_of_unannotated(value: Any, default: Any) -> Any:
    if not isinstance(value, str) or isinstance(default, str):
        return Any
    if isinstance(default, bool) or value.lower() in ("true", "false"):
        return Annotated[bool | str, _IN_TURN]
    return Annotated[int | float | str, _IN_TURN]
