"""Faster ways to the same results, for layers that torch runs slowly."""

import copy
import sys
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynas.engine.depthwise import Depthwise, has_slow_gradients
from raynas.engine.device import compute_type
from raynas.networks.blocks import ChannelSplit
from raynas.private.torch import CONVOLVE, convolve
from raynas.supernet.overrides import Overrides
from raynas.supernet.slicing import kind_of


def faster_kernels(network: nn.Module) -> Overrides:
    """Return what is to stand in for the slow layers of a network."""
    faster: Overrides = {}
    for m in network.modules():
        if type(m) is nn.AvgPool2d and m.kernel_size != m.stride and not m.ceil_mode:
            faster[m, "forward"] = partial(_average, m, {})
        elif type(m) is nn.AdaptiveAvgPool2d and m.output_size in (1, (1, 1)):
            faster[m, "forward"] = partial(_average_all, m)
        elif type(m) is ChannelSplit:
            faster[m, "forward"] = partial(_deal, m)
        elif kind_of(m) is nn.Conv2d and m.dilation == (1, 1) and m.padding_mode == "zeros":
            faster[m, CONVOLVE] = partial(_convolve, cast(nn.Conv2d, m))
        elif type(m) is nn.Conv2d and _is_dilated_depthwise(m):
            dense = copy.copy(m)
            dense.dilation = dense.stride = (1, 1)
            dense.padding = (m.kernel_size[0] // 2,) * 2
            faster[m, CONVOLVE] = partial(_convolve_dilated, m, dense)
    return faster


def _average(pool: nn.AvgPool2d, made: dict[object, tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    """On a CPU, a depthwise convolution sums overlapping windows several times as fast."""
    if not x.is_cpu or x.ndim != 4 or torch.compiler.is_compiling():
        return nn.AvgPool2d.forward(pool, x)
    channels = x.shape[1]

    def window_sums(images: Tensor, window: Tensor) -> Tensor:
        return functional.conv2d(images, window, None, pool.stride, pool.padding, groups=channels)

    if (key := (x.shape[1:], x.dtype)) not in made:
        size = pool.kernel_size
        window = x.new_ones(channels, 1, *((size, size) if isinstance(size, int) else size))
        ones = x[:1].detach().clone().fill_(1)  # with the layout of x
        sums = window_sums(ones, window)
        made[key] = window, (sums / nn.AvgPool2d.forward(pool, ones.float())).round().to(sums.dtype)
    window, divisors = made[key]
    return window_sums(x, window).div_(divisors)


def _average_all(pool: nn.AdaptiveAvgPool2d, x: Tensor) -> Tensor:
    """torch's own takes a mean, which copies bf16 to fp32, and whose gradient loses the layout."""
    if not x.is_cpu or x.ndim != 4:
        return nn.AdaptiveAvgPool2d.forward(pool, x)
    return functional.avg_pool2d(x, x.shape[2:])


def _deal(split: ChannelSplit, x: Tensor) -> tuple[Tensor, Tensor]:
    """Two bf16 channels are one 32-bit integer, which a CPU splits far faster than it gathers."""
    pixels = x.movedim(1, -1)
    packed = x.is_cpu and x.dtype == torch.bfloat16 and pixels.is_contiguous()
    if x.requires_grad or not packed or torch.compiler.is_compiling() or sys.byteorder == "big":
        return ChannelSplit.forward(split, x)
    pairs = pixels.view(torch.int32)
    even, odd = (half.to(torch.int16).view(x.dtype).movedim(-1, 1) for half in (pairs, pairs >> 16))
    return even, odd


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight, padding = without_rim(conv, x, weight)
    learning = (weight.requires_grad or x.requires_grad) and torch.is_grad_enabled()
    if learning and x.is_cpu and x.ndim == 4 and has_slow_gradients(conv, x, weight, padding):
        dtype = compute_type(x)
        x = Depthwise.apply(x.to(dtype), weight.to(dtype), conv.stride[0])
        return x if bias is None else x + bias.to(dtype)[:, None, None]
    if learning and _is_mostly_weights(conv, x, padding):
        return _multiply_windows(x, weight, bias, conv.stride, padding)
    return functional.conv2d(x, weight, bias, conv.stride, padding, conv.dilation, conv.groups)


def _is_mostly_weights(conv: nn.Conv2d, x: Tensor, padding: Any) -> bool:
    """Return whether the maps are so small that oneDNN would spend its time reordering weights."""
    is_dense = conv.groups == 1 and x.ndim == 4 and not isinstance(padding, str)
    if not (is_dense and x.is_cpu and compute_type(x) == torch.bfloat16):
        return False
    windows = x[:, 0].numel() / (conv.stride[0] * conv.stride[1])
    return windows <= 1.5 * conv.out_channels and not torch.compiler.is_compiling()


def _multiply_windows(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
) -> Tensor:
    """Convolve by one matrix product, whose gradients take a third to a half of the time."""
    pixels = x.to(torch.bfloat16).movedim(1, -1)
    if any(padding):
        pixels = functional.pad(pixels, (0, 0, padding[1], padding[1], padding[0], padding[0]))
    places = torch.arange(pixels.shape[1] * pixels.shape[2]).view(pixels.shape[1:3])
    places = places.unfold(0, weight.shape[2], stride[0]).unfold(1, weight.shape[3], stride[1])
    windows = pixels.flatten(1, 2).index_select(1, places.flatten())
    rows = windows.view(len(x), *places.shape[:2], -1)
    return functional.linear(rows, weight.movedim(1, -1).flatten(1), bias).movedim(-1, 1)


def _is_dilated_depthwise(conv: nn.Conv2d) -> bool:
    size = conv.kernel_size[0]
    return (
        conv.groups == conv.in_channels == conv.out_channels
        and (conv.kernel_size, conv.padding) == ((size, size), (size - 1, size - 1))
        and (conv.dilation, conv.padding_mode, size % 2) == ((2, 2), "zeros", 1)
        and conv.stride in ((1, 1), (2, 2))
    )


def _convolve_dilated(
    conv: nn.Conv2d, dense: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """oneDNN has no kernels for its gradients. But it is a dense convolution of each of the four
    grids of every second pixel, and with a stride, of the first alone.
    """
    if x.is_cpu and x.ndim == 4 and x.requires_grad:
        pixels, (count, _, height, width) = x.movedim(1, -1), x.shape
        if conv.stride[0] == 2:
            return _convolve(dense, pixels[:, ::2, ::2].contiguous().movedim(-1, 1), weight, bias)
        if height % 2 == width % 2 == 0:
            grids = pixels.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(0, 2, 4, 1, 3, 5)
            out = _convolve(dense, grids.flatten(0, 2).movedim(-1, 1), weight, bias)
            grids = out.movedim(1, -1).unflatten(0, (count, 2, 2)).permute(0, 3, 1, 4, 2, 5)
            return grids.reshape(pixels.shape).movedim(-1, 1)
    return convolve(conv, x, weight, bias)


def without_rim(conv: nn.Conv2d, x: Tensor, weight: Tensor) -> tuple[Tensor, Any]:
    """Return the weight and padding without the rim that, on a small map, only meets padding."""
    padding = conv.padding
    if isinstance(padding, str) or conv.dilation != (1, 1):
        return weight, padding
    if x.shape[-1] <= padding[1] * conv.stride[1]:
        rim = min(
            min(pad - (side + 2 * pad - kernel) // stride * stride, kernel - pad - side)
            for side, kernel, pad, stride in zip(
                x.shape[-2:], conv.kernel_size, padding, conv.stride, strict=True
            )
        )
        if rim > 0:
            return weight[..., rim:-rim, rim:-rim], tuple(p - rim for p in padding)
    return weight, padding
