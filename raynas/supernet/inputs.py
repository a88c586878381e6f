"""How a network is called, and made-up inputs of the form that it takes."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def call(network: nn.Module, inputs: Any) -> Any:
    """Return the network's output for a batch of inputs."""
    if isinstance(inputs, Tensor):
        return network(inputs)
    args, kwargs = arguments_for(network, inputs)
    return network(*args, **kwargs)


def arguments_for(network: nn.Module, inputs: Any) -> Arguments:
    """Return the inputs as arguments: a tuple spread out, or a dict by name, if `forward` fits.

    Entries of a dict that `forward` has no parameter for are left out.
    """
    signature = _signature(type(network).forward)
    spread: Arguments = (inputs,), {}
    if isinstance(inputs, tuple | list):
        spread = tuple(inputs), {}
    elif isinstance(inputs, dict):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        spread = (), {k: x for k, x in inputs.items() if takes_any or k in signature.parameters}
    try:
        signature.bind(network, *spread[0], **spread[1])
    except TypeError:
        return (inputs,), {}
    return spread if any(spread) else ((inputs,), {})


@cache
def _signature(forward: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(forward)


@dataclass(frozen=True)
class Example:
    """The form of a network's input, as JSON. It holds none of the data, so a run can store it.

    A tensor is described by the `shape` of one example, its `dtype`, the axes whose size is
    `varying`, and for integers and booleans a `value` that is known to be valid.
    """

    form: dict[str, Any]

    @classmethod
    def of_images(cls, shape: Sequence[int]) -> Self:
        return cls({"shape": list(shape), "dtype": "float32", "varying": []})

    @classmethod
    def of(cls, *batches: Any) -> Self:
        """Return the form of the first batch. The others show which axes vary."""
        return cls(_form_of(batches))

    def __str__(self) -> str:
        return ", ".join("x".join(map(str, x["shape"])) or "scalar" for x in _leaves(self.form))

    def blank(self, count: int, device: torch.device | None = None) -> Any:
        """Return a batch whose floats are all zero."""
        return _built(self.form, lambda leaf, _: _filled(leaf, count).to(device))

    def noise(self, count: int) -> Any:
        """Return a batch whose floats are noise from 0 to 1, smooth in every second example.

        It is the same in every release, since NumPy never changes a `RandomState`'s stream.
        """

        def tensor(leaf: dict[str, Any], place: str) -> Tensor:
            blank = _filled(leaf, count)
            rng = np.random.RandomState(crc32(place.encode()))
            if "value" in leaf:
                return blank
            noise = rng.standard_normal(blank.shape)
            for axis in range(1, noise.ndim)[-2:]:
                noise[1::2] = noise[1::2].cumsum(axis) / np.sqrt(noise.shape[axis])
            return torch.tensor(noise).sigmoid().to(blank.dtype)

        return _built(self.form, tensor)

    def varying_axes(self) -> list[list[int]]:
        """Return, for each tensor, the axes beside the batch's whose size can change."""
        return [leaf["varying"] for leaf in _leaves(self.form)]


def _form_of(batches: Sequence[Any]) -> dict[str, Any]:
    first = batches[0]
    if isinstance(first, dict):
        return {"dict": {key: _form_of([batch[key] for batch in batches]) for key in first}}
    if isinstance(first, tuple | list) and not all(isinstance(x, str) for x in first):
        parts = [_form_of([batch[index] for batch in batches]) for index in range(len(first))]
        return {"tuple" if isinstance(first, tuple) else "list": parts}
    if not isinstance(first, Tensor):
        return {"constant": first if isinstance(first, int | float | str) else None}
    varying = [i for i in range(1, first.ndim) if len({batch.shape[i] for batch in batches}) > 1]
    dtype = str(first.dtype).removeprefix("torch.")
    form: dict[str, Any] = {"shape": list(first.shape[1:]), "dtype": dtype, "varying": varying}
    if first.dtype == torch.bool:  # the first position is no padding, whichever value marks that
        form["value"] = bool(first.flatten()[0])
    elif not (first.is_floating_point() or first.is_complex()):
        form["value"] = int(first.max())  # a valid token, a full mask, or the longest length
    return form


def _filled(leaf: dict[str, Any], count: int) -> Tensor:
    dtype = getattr(torch, leaf["dtype"])
    return torch.full((count, *leaf["shape"]), leaf.get("value", 0), dtype=dtype)


def _built(form: dict[str, Any], tensor: Any, place: str = "") -> Any:
    """Return the input's structure, with `tensor(leaf, place)` for each tensor."""
    if "dict" in form:
        return {key: _built(x, tensor, f"{place}/{key}") for key, x in form["dict"].items()}
    for kind in (tuple, list):
        if parts := form.get(kind.__name__):
            return kind(_built(x, tensor, f"{place}/{index}") for index, x in enumerate(parts))
    return form["constant"] if "constant" in form else tensor(form, place)


def _leaves(form: dict[str, Any]) -> list[dict[str, Any]]:
    leaves: list[dict[str, Any]] = []
    _built(form, lambda leaf, _: leaves.append(leaf))
    return leaves
