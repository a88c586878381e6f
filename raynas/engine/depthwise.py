"""Gradients of a depthwise convolution on a CPU, by the few routes that oneDNN has kernels for.

Its weight gradient is quick only for kernels up to 3 wide, on maps no smaller than the kernel, and
its bf16 input gradient only at stride 1. The other cases take 10 to 100 times as long.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

_PIECE = 3


def has_slow_gradients(conv: nn.Conv2d, x: Tensor, weight: Tensor, padding: Any) -> bool:
    """Return whether `Depthwise` can run this convolution, and would be faster."""
    size = weight.shape[-1]
    stride = conv.stride[0]
    return (
        1 < conv.groups == conv.in_channels == conv.out_channels
        and weight.shape[-2] == size
        and size % 2 == 1
        and padding == (size // 2,) * 2
        and conv.stride in ((1, 1), (2, 2))
        and (size > _PIECE or stride > 1 or x.shape[2] < size)
        and size >= _PIECE
    )


class Depthwise(torch.autograd.Function):
    """A convolution with an odd square kernel, padded by half of it, in the type of its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2, 1, len(weight))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        stride = ctx.stride
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        pad = weight.shape[-1] // 2
        channels = len(weight)
        if not ctx.needs_input_grad[0]:
            of_input = None
        elif stride == 1:
            of_input = functional.conv2d(gradient, weight.flip(2, 3), None, 1, pad, 1, channels)
        else:
            # Not torch.nn.grad's function, which would answer in the other layout.
            of_input = torch.ops.aten.convolution_backward(
                gradient.float(),
                torch.empty_like(x, dtype=torch.float32),
                weight.float(),
                bias_sizes=None,
                stride=[stride, stride],
                padding=[pad, pad],
                dilation=[1, 1],
                transposed=False,
                output_padding=[0, 0],
                groups=channels,
                output_mask=[True, False, False],
            )[0].to(x.dtype)
        of_weight = None
        if ctx.needs_input_grad[1]:
            of_weight = _weight_gradient(x, weight, gradient, stride)
        return of_input, of_weight, None


def _weight_gradient(x: Tensor, weight: Tensor, gradient: Tensor, stride: int) -> Tensor:
    """Return the weight's gradient, computed three columns of the kernel at a time.

    Each three are taken against the part of the input that they meet.
    """
    channels, _, size, _ = weight.shape
    pad = size // 2
    result = torch.empty_like(weight)
    # The rows are padded here where oneDNN would not do it.
    rows = pad if x.shape[2] < size + stride or (pad > 1 and pad % stride) else 0
    for left in range(0, size - 1, _PIECE - 1):
        right = size - _PIECE - left
        if rows or left != right:
            part = functional.pad(x, (pad - left, pad - right, rows, rows))
            padding = (pad - rows, 0)
        else:
            part = x
            padding = (pad, 1)
        result[..., left : left + _PIECE] = conv2d_weight(
            part, (channels, 1, size, _PIECE), gradient, stride, padding, 1, channels
        )
    return result
