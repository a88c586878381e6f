"""From what a user calls a space (a name, an import path, a function or a module) to a supernet."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError
from torch import nn

from raynas.engine.device import seeded_torch
from raynas.engine.faults import watching_for_hangs
from raynas.errors import RaynasError, suggest
from raynas.networks import SPACES
from raynas.pipeline.imports import import_path, imported
from raynas.schema import explain
from raynas.store.migration import LOOSE
from raynas.supernet.derived_weights import copy_network
from raynas.supernet.freezing import mark_frozen
from raynas.supernet.supernet import Supernet

SpaceLike = str | nn.Module | Callable[..., nn.Module]

_IN_TURN = Field(union_mode="left_to_right")


def space_name(space: SpaceLike) -> str | None:
    """What a run stores of it."""
    return next((name for name, known in SPACES.items() if known is space), import_path(space))


def build_supernet(
    space: SpaceLike, scale: Mapping[str, Any], shape: tuple[int, int, int], classes: int, seed: int
) -> Supernet:
    with seeded_torch(seed, "weights"), watching_for_hangs():
        supernet = Supernet(build_network(space, scale, shape, classes), shape)
    if supernet.output_shape != (classes,):
        raise RaynasError(
            f"the network gives outputs of shape {supernet.output_shape} for an image, but the "
            f"data has {classes} classes"
        )
    return supernet


def build_network(
    space: SpaceLike,
    scale: Mapping[str, Any],
    shape: tuple[int, int, int],
    classes: int,
    relaxed: bool = False,
) -> nn.Module:
    function = _import(space) if isinstance(space, str) else space
    if not isinstance(function, nn.Module):
        offered = {"image_size": shape[1:], "relaxed": relaxed}
        return mark_frozen(_call(function, shape[0], classes, scale, offered))
    if scale:
        raise RaynasError("scale needs a space that is a function, not a finished module")
    return mark_frozen(copy_network(function).cpu())


def _import(space: str) -> Callable[..., nn.Module]:
    if space in SPACES:
        return SPACES[space]
    if ":" not in space:
        raise RaynasError(
            f"there is no built-in space {space!r}; {suggest(space, SPACES)} "
            "(your own is given as file.py:function)"
        )
    return imported(space, "space")


def _call(
    function: Callable[..., nn.Module],
    channels: int,
    classes: int,
    scale: Mapping[str, Any],
    offered: Mapping[str, Any],
) -> nn.Module:
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation names what is only imported for type checkers
        signature = inspect.signature(function)
    parameters = dict(list(signature.parameters.items())[2:])
    arguments = {name: value for name, value in offered.items() if name in parameters}
    for name, value in scale.items():
        if name not in parameters:
            way_out = suggest(name, parameters) if parameters else "it takes none"
            raise RaynasError(f"the space has no scale.{name}; {way_out}")
        arguments[name] = _as_declared(value, parameters[name])
    try:
        network = function(channels, classes, **arguments)
    except RaynasError:
        raise
    except Exception as error:
        raise RaynasError(f"calling the space with (channels, classes) raised {error!r}") from error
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
