"""torch's layers, with a `Dim` allowed wherever they take a width or a kernel size.

Each holds the weights of its largest size, and a path runs a slice of them. In an extracted network
they are torch's own classes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from raynas.errors import RaynasError
from raynas.supernet.dim import FIXED, Cut, Dim, Extent, Size
from raynas.supernet.slicing import Attribute, Slicing, apply_slicing

_VECTORS = ("weight", "bias", "running_mean", "running_var")


def _sliced(layer: nn.Module, tensors: dict[str, Cut], **attributes: Attribute) -> nn.Module:
    cuts = {
        name: {axis: extent for axis, extent in cut.items() if extent.dims}
        for name, cut in tensors.items()
        if getattr(layer, name, None) is not None
    }
    slicing = Slicing(type(layer), {name: cut for name, cut in cuts.items() if cut}, attributes)
    if any(slicing.dims()):
        apply_slicing(layer, slicing)
    return layer


def Linear(in_features: Size, out_features: Size, bias: bool = True) -> nn.Module:
    inputs, outputs = Extent.of(in_features), Extent.of(out_features)
    tensors = {"weight": {0: outputs, 1: inputs}, "bias": {0: outputs}}
    layer = nn.Linear(len(inputs), len(outputs), bias)
    return _sliced(layer, tensors, out_features=outputs, in_features=inputs)


def Embedding(num_embeddings: int, embedding_dim: Size, **options: Any) -> nn.Module:
    width = Extent.of(embedding_dim)
    layer = nn.Embedding(num_embeddings, len(width), **options)
    return _sliced(layer, {"weight": {1: width}}, embedding_dim=width)


def LayerNorm(normalized_shape: Size, **options: Any) -> nn.Module:
    width = Extent.of(normalized_shape)
    tensors = {name: {0: width} for name in _VECTORS}
    return _sliced(nn.LayerNorm(len(width), **options), tensors, normalized_shape=(width,))


def GroupNorm(num_groups: int, num_channels: Size, **options: Any) -> nn.Module:
    width = Extent.of(num_channels)
    tensors = {name: {0: width} for name in _VECTORS}
    return _sliced(nn.GroupNorm(num_groups, len(width), **options), tensors, num_channels=width)


def _batch_norm(kind: Callable[..., nn.Module], num_features: Size, **options: Any) -> nn.Module:
    width = Extent.of(num_features)
    layer = kind(len(width), **options | {"track_running_stats": True})
    return _sliced(layer, {name: {0: width} for name in _VECTORS}, num_features=width)


def _convolution(
    kind: Callable[..., Any],
    in_channels: Size,
    out_channels: Size,
    kernel_size: Any,
    stride: Any = 1,
    padding: Any = 0,
    *,
    groups: Size = 1,
    **options: Any,
) -> nn.Module:
    inputs, outputs, sets = map(Extent.of, (in_channels, out_channels, groups))
    size = kernel_size.values[-1] if isinstance(kernel_size, Dim) else kernel_size
    searches_kernel = isinstance(kernel_size, Dim)
    is_same = searches_kernel and padding == "same"
    layer = kind(
        len(inputs), len(outputs), size, stride, 0 if is_same else padding,
        groups=len(sets), **options,
    )  # fmt: skip
    attributes: dict[str, Attribute] = {"out_channels": outputs, "in_channels": inputs}
    first, second = (inputs, outputs) if layer.transposed else (outputs, inputs)
    weight = {0: first, 1: second}
    if len(sets) > 1 and (inputs.dims or outputs.dims or sets.dims):
        if not all(_has_whole_groups(extent, sets) for extent in (inputs, outputs)):
            raise RaynasError(
                "a sliced convolution with groups must drop whole groups: give groups=width, and "
                "multiples of that width as its channels"
            )
        weight, attributes["groups"] = {0: first}, sets
    if searches_kernel:
        attributes |= _kernel(layer, kernel_size, is_same)
        weight |= dict(enumerate(attributes["kernel_size"], 2))  # type: ignore[arg-type]
    return _sliced(layer, {"weight": weight, "bias": {0: outputs}}, **attributes)


def _has_whole_groups(channels: Extent, groups: Extent) -> bool:
    spread = groups * (len(channels) // len(groups))
    return spread.dims == channels.dims and np.array_equal(
        (spread.owners, spread.ranks), (channels.owners, channels.ranks)
    )


def _kernel(layer: Any, dim: Dim, is_same: bool) -> dict[str, Attribute]:
    """A smaller kernel is the centre of the largest, with less padding, so the output is alike."""
    if any(size % 2 == 0 for size in dim.values) or layer.transposed:
        raise RaynasError(f"a kernel size to search must be odd, and not transposed: {dim}")
    half, paddings = dim.values[-1] // 2, []
    for dilation, given in zip(layer.dilation, layer.padding, strict=False):
        pad = half * dilation if is_same else given
        ranks = (2 * np.arange(half, dim.values[0] // 2, -1)).repeat(dilation)
        if isinstance(pad, str) or pad < len(ranks) or layer.padding_mode != "zeros":
            raise RaynasError(f'a kernel size to search needs padding="same", with zeros: {dim}')
        owners = np.where(np.arange(pad) < len(ranks), 0, FIXED)
        paddings.append(Extent([dim], owners, np.pad(ranks, (0, pad - len(ranks)))))
    taps = Extent.ranked(dim, 2 * abs(np.arange(-half, half + 1)))
    return {"kernel_size": (taps,) * len(paddings), "padding": tuple(paddings)}


Conv1d = partial(_convolution, nn.Conv1d)
Conv2d = partial(_convolution, nn.Conv2d)
Conv3d = partial(_convolution, nn.Conv3d)
ConvTranspose2d = partial(_convolution, nn.ConvTranspose2d)
BatchNorm1d = partial(_batch_norm, nn.BatchNorm1d)
BatchNorm2d = partial(_batch_norm, nn.BatchNorm2d)
BatchNorm3d = partial(_batch_norm, nn.BatchNorm3d)
