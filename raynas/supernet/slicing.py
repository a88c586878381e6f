"""Modules of any class that run only the selected slices of their weights.

Such a module gets a subclass of its class, in which each sliced weight and size is a property. So
its own `forward` sees the slices, while `parameters()` and `state_dict()` stay whole.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from raynas.supernet.dim import Cut, Dim, Extent, Region, Switch, is_narrowed, region
from raynas.trees import tensors_in

_RECORD = "raynas_slicing"

Attribute = Extent | tuple[Extent, ...]


@dataclass
class Slicing:
    """How one module depends on `Dim`s.

    Attributes:
        kind: Its class without slicing.
        tensors: Its own parameters and buffers that are sliced, by name.
        attributes: Its sizes that follow, such as `out_channels` or `num_heads`.
        switch: Whether it runs at all. If not, it returns its input.
        outputs: The length of the tuple that it returns, or 0 for a tensor.
        stand_in: Whether `nn.Identity` can take its place. If not, it leaves its list.
        leaves: Within `gathering`, the copies that stand in for the slices of weights.
    """

    kind: Any
    tensors: dict[str, Cut] = field(default_factory=dict)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    switch: Switch | None = None
    outputs: int = 0
    stand_in: bool = True
    leaves: dict[Tensor, Tensor] | None = None

    def dims(self) -> Iterator[tuple[str, Dim]]:
        """Yield its `Dim`s but the switch, each with the name of something that it sizes."""
        for name, attribute in self.attributes.items():
            for extent in attribute if isinstance(attribute, tuple) else [attribute]:
                yield from ((name, dim) for dim in extent.dims)
        for name, cut in self.tensors.items():
            yield from ((name, dim) for extent in cut.values() for dim in extent.dims)


def apply_slicing(module: nn.Module, slicing: Slicing) -> None:
    vars(module)[_RECORD] = slicing
    names = tuple(slicing.tensors), tuple(slicing.attributes)
    module.__class__ = _subclass(slicing.kind, *names, skips=slicing.switch is not None)


def slicing_of(module: nn.Module) -> Slicing | None:
    return vars(module).get(_RECORD)


def kind_of(module: nn.Module) -> type:
    """Return a module's class, apart from its slicing."""
    slicing = slicing_of(module)
    return slicing.kind if slicing else type(module)


def dims_in(network: nn.Module) -> list[Dim]:
    return dims_of(network.modules())


def dims_of(modules: Iterable[nn.Module]) -> list[Dim]:
    dims: list[Dim] = []
    for slicing in filter(None, map(slicing_of, modules)):
        dims += filter(None, [slicing.switch, *(dim for _, dim in slicing.dims())])
    return list(dict.fromkeys(dims))


@contextmanager
def taking(values: dict[Dim, int]) -> Iterator[None]:
    """Within the block, each `Dim` has that value."""
    before = {dim: dim.value for dim in values}
    try:
        for dim, value in values.items():
            dim.value = value
        yield
    finally:
        for dim, value in before.items():
            dim.value = value


@contextmanager
def gathering(slicings: Sequence[Slicing]) -> Iterator[dict[Tensor, Tensor]]:
    """Within the block, each slice of a weight is a dense copy that takes its own gradient.

    That spares a gradient of the whole weight's size. Yield the copies by weight, as they are made.
    The path must not change meanwhile.
    """
    leaves: dict[Tensor, Tensor] = {}
    try:
        for slicing in slicings:
            slicing.leaves = leaves
        yield leaves
    finally:
        for slicing in slicings:
            slicing.leaves = None


def whole(module: nn.Module, name: str) -> Tensor:
    """Return a parameter or a buffer without slicing."""
    return nn.Module.__getattr__(module, name)  # type: ignore[return-value]


def write(module: nn.Module, name: str, value: Tensor) -> None:
    """Set the selected slice of a buffer."""
    tensor, slicing = whole(module, name), slicing_of(module)
    cut = slicing and slicing.tensors.get(name)
    if cut:
        tensor[region(cut, tensor)] = value.to(tensor.dtype)
    else:
        tensor.copy_(value)


def cuts_in(network: nn.Module) -> dict[Tensor, Cut]:
    """Return how each sliced parameter and buffer is cut."""
    return {
        whole(module, name): cut
        for module in network.modules()
        if (slicing := slicing_of(module))
        for name, cut in slicing.tensors.items()
    }


def compact(tensor: Tensor, index: Region, like: Tensor | None = None) -> Tensor:
    """Return a dense copy of a region, channels-last if the tensor, or `like`, is."""
    like = tensor if like is None else like
    is_last = like.ndim == 4 and like.stride(1) < like.stride(3)
    layout = torch.channels_last if is_last else torch.contiguous_format
    return tensor.detach()[index].clone(memory_format=layout)


def make_plain(copied: nn.Module, source: nn.Module) -> None:
    """Give a copy of `source`, whose weights are already cut, its plain class and present sizes."""
    if slicing := slicing_of(source):
        copied.__class__ = slicing.kind
        del vars(copied)[_RECORD]
        vars(copied).update({name: getattr(source, name) for name in slicing.attributes})


@cache
def _subclass(
    kind: type, tensors: tuple[str, ...], attributes: tuple[str, ...], skips: bool
) -> type[nn.Module]:
    members: dict[str, Any] = {name: property(partial(_tensor, name)) for name in tensors}
    members |= {name: property(partial(_attribute, name)) for name in attributes}
    members |= {"forward": _forward_or_skip} if skips else {}
    members["__module__"] = kind.__module__  # which tells whose code must travel with it
    return type(kind.__name__, (kind,), members)


def _tensor(name: str, module: nn.Module) -> Tensor:
    tensor, slicing = whole(module, name), vars(module)[_RECORD]
    leaves, cut = slicing.leaves, slicing.tensors[name]
    if not is_narrowed(cut):
        return tensor
    if leaves is None or not tensor.requires_grad:
        return tensor[region(cut, tensor)]
    if tensor not in leaves:
        leaves[tensor] = compact(tensor, region(cut, tensor)).requires_grad_()
    return leaves[tensor]


def _attribute(name: str, module: nn.Module) -> int | tuple[int, ...]:
    attribute = vars(module)[_RECORD].attributes[name]
    return tuple(x.size for x in attribute) if isinstance(attribute, tuple) else attribute.size


def _forward_or_skip(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    slicing = vars(module)[_RECORD]
    if slicing.switch.value:
        return slicing.kind.forward(module, *args, **kwargs)
    x = tensors_in((args, kwargs))[0]
    return (x, *[None] * (slicing.outputs - 1)) if slicing.outputs else x
