"""Batch-norm statistics for one path: measured on one batch, then folded into the convolutions."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import gcd
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_ROW = 256  # values that a CPU reduces side by side


def is_plain_sequence(module: nn.Module) -> TypeGuard[nn.Sequential]:
    """Whether running the module is just running its children in turn."""
    return type(module).forward is nn.Sequential.forward and not _is_hooked(module)


def _is_hooked(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class Calibration:
    """Takes over a network that is in evaluation mode. Its modules and their names stay."""

    def __init__(self, network: nn.Module) -> None:
        self._measured: dict[_BatchNorm, list[tuple[Tensor, Tensor]]] | None = None
        self._folded: dict[tuple[nn.Conv2d, nn.BatchNorm2d], tuple[Tensor, Tensor]] = {}
        for module in network.modules():
            if is_plain_sequence(module):
                module.forward = partial(_in_turn, self._fuse(list(module)))  # type: ignore[method-assign]
        for module in network.modules():
            if isinstance(module, _BatchNorm):
                module.register_forward_pre_hook(self._measure)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Each batch norm that runs in the block takes its input's mean and biased variance."""
        self._measured = defaultdict(list)
        try:
            yield
            for norm, calls in self._measured.items():
                if len(calls) > 1:  # a norm used twice has room for only one set
                    _set_statistics(
                        norm, *(torch.stack(x).mean(0) for x in zip(*calls, strict=True))
                    )
        finally:
            self._measured = None

    def _measure(self, norm: _BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        if self._measured is not None:
            self._measured[norm].append(moments(inputs[0]))
            _set_statistics(norm, *self._measured[norm][-1])

    def _fuse(self, layers: list[nn.Module]) -> list[Callable[[Any], Any]]:
        fused: list[Callable[[Any], Any]] = []
        for layer in layers:
            conv = fused[-1] if fused else None
            foldable = type(conv) is nn.Conv2d and type(layer) is nn.BatchNorm2d
            if foldable and not _is_hooked(conv) and not _is_hooked(layer):  # type: ignore[arg-type]
                fused[-1] = partial(self._conv_norm, conv, layer)  # type: ignore[arg-type]
            else:
                fused.append(layer)
        return fused

    def _conv_norm(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
        if self._measured is not None:
            self._folded.pop((conv, norm), None)
            return norm(conv(x))
        if (conv, norm) not in self._folded:
            assert norm.running_mean is not None and norm.running_var is not None
            weight, bias = nn.utils.fuse_conv_bn_weights(
                conv.weight,
                conv.bias,
                norm.running_mean,
                norm.running_var,
                norm.eps,
                norm.weight,
                norm.bias,
            )
            dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else weight.dtype
            self._folded[conv, norm] = weight.to(dtype), bias.to(dtype)
        return conv._conv_forward(x, *self._folded[conv, norm])


def path_statistics(network: nn.Module, images: Tensor) -> dict[str, Tensor]:
    """The entries of a stand-alone network's state that calibrating it on `images` would set."""
    twin = copy.deepcopy(network).eval().to(images.device)
    with torch.inference_mode(), Calibration(twin).measuring():
        twin(images)
    state = twin.state_dict()
    return {name: state[name] for name in state if name.endswith(("running_mean", "running_var"))}


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The fp32 mean and biased variance of each channel of [images, channels, ...]."""
    channels, groups = x.shape[1], 1
    if x.is_cpu and (pixels := x.movedim(1, -1)).is_contiguous():
        # With few channels torch's kernel leaves its vectors empty, so rows hold several pixels.
        groups = gcd(x.numel() // channels, 1 << (_ROW // channels).bit_length() >> 1 or 1)
        x = pixels.view(-1, groups * channels)
    scratch = torch.zeros(2, groups * channels, device=x.device)  # makes the kernel answer in fp32
    means, variances = torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)
    between, mean = torch.var_mean(means.view(groups, channels), 0, correction=0)
    return mean, variances.view(groups, channels).mean(0) + between


def _set_statistics(norm: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    assert norm.running_mean is not None and norm.running_var is not None
    norm.running_mean.copy_(mean)
    norm.running_var.copy_(variance)


def _in_turn(layers: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
