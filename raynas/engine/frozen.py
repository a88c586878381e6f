"""A convolution whose weights no longer change, with the activation that follows it."""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynas.engine.kernels import without_rim
from raynas.private.torch import cpu_has_bf16, has_forward_hooks, onednn_convolution, onednn_weight
from raynas.supernet.slicing import kind_of

# How oneDNN is told to apply each as it writes the convolution's output, where it costs nothing.
ACTIVATIONS: dict[type, tuple[str, list[float], str]] = {
    nn.Identity: ("none", [], ""),
    nn.ReLU: ("relu", [], ""),
    nn.ReLU6: ("hardtanh", [0.0, 6.0], ""),
    nn.Hardswish: ("hardswish", [], ""),
    nn.SiLU: ("swish", [], ""),
}


def can_fold(conv: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Return whether it is a plain convolution, with a padding that oneDNN's operators take."""
    is_plain = kind_of(conv) is nn.Conv2d and not has_forward_hooks(conv)
    return is_plain and conv.padding_mode == "zeros" and conv.padding not in ("same", "valid")


def suits_onednn(x: Tensor, dtype: torch.dtype) -> bool:
    """Return whether oneDNN's fused operators apply: they need channels-last, and real bf16."""
    return (
        x.is_cpu
        and x.ndim == 4
        and x.stride(1) == 1
        and torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16()))
    )


class Frozen:
    """A convolution for inputs of the size and layout of `x`, in the type of `weight`."""

    def __init__(
        self, conv: nn.Conv2d, weight: Tensor, bias: Tensor, activation: nn.Module, x: Tensor
    ) -> None:
        self._weight, padding = without_rim(conv, x, weight)
        self._bias, self._activation = bias, activation
        self._geometry: Any = padding, conv.stride, conv.dilation, conv.groups
        self._packed = None
        if suits_onednn(x, weight.dtype):
            self._packed = onednn_weight(self._weight, *self._geometry, x.shape)

    def __call__(self, x: Tensor) -> Tensor:
        x, (padding, stride, *rest) = x.to(self._weight.dtype), self._geometry
        if self._packed is None:
            x = functional.conv2d(x, self._weight, self._bias, stride, padding, *rest)
            return self._activation(x)
        return onednn_convolution(
            x, self._packed, self._bias, *self._geometry, *ACTIVATIONS[type(self._activation)]
        )


def scale_and_activate(x: Tensor, scale: Tensor, bias: Tensor, activation: nn.Module) -> Tensor:
    """Return the result as a 1x1 depthwise convolution, in a third of the time of two passes."""
    return onednn_convolution(
        *(x, scale.to(x.dtype).view(-1, 1, 1, 1), bias.to(x.dtype)),
        *((0, 0), (1, 1), (1, 1), len(scale), *ACTIVATIONS[type(activation)]),
    )
