"""Batch-norm statistics for one path: measured on one batch, then folded into the convolutions."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import gcd
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raynas.engine.device import compute_type
from raynas.engine.frozen import ACTIVATIONS, Frozen, can_fold, scale_and_activate, suits_onednn
from raynas.engine.wiring import Fold
from raynas.private.torch import CONVOLVE, BatchNorm, has_forward_hooks
from raynas.supernet.freezing import is_frozen
from raynas.supernet.inputs import call
from raynas.supernet.overrides import Overrides, evaluating
from raynas.supernet.slicing import kind_of, write

_ROW = 256  # values that a CPU reduces side by side


def is_plain_sequence(module: nn.Module) -> TypeGuard[nn.Sequential]:
    """Return whether running the module is just running its children in turn."""
    return type(module).forward is nn.Sequential.forward and not has_forward_hooks(module)


class Calibration:
    """Measures and folds the batch norms of a network in evaluation mode, through `overrides`.

    If it is `replayed`, by the compiler or as CUDA graphs, all of its state stays in tensors.
    Layers are folded where an `nn.Sequential` holds them side by side, and where `folds` says so.
    """

    def __init__(
        self, network: nn.Module, replayed: bool = False, folds: Sequence[Fold] = ()
    ) -> None:
        self.is_measuring, self._replayed = False, replayed
        self._measured: dict[BatchNorm, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._folded: dict[nn.Module, dict[Hashable, Frozen]] = defaultdict(dict)  # by norm
        self._wired = {fold.conv for fold in folds}
        self._applied: nn.Module | None = None  # the activation whose work has just been done
        self.overrides: Overrides = {}
        for module in network.modules():
            if is_plain_sequence(module):
                self.overrides[module, "forward"] = partial(_in_turn, self._fuse(list(module)))
            elif isinstance(module, BatchNorm):
                self.overrides[module, "forward"] = partial(self._normalise, module, module.forward)
        for conv, norm, activation in folds:
            # A new module, since the network's own is still called, and must be called only once.
            fused = partial(self._conv_norm, conv, norm, type(activation or nn.Identity())())
            self.overrides[conv, "forward"] = fused
            self.overrides[norm, "forward"] = partial(self._rest_of, norm, activation)
            if activation:
                self.overrides[activation, "forward"] = partial(self._activate, activation)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Each batch norm that runs in the block takes its input's mean and biased variance,
        unless it is frozen.
        """
        self.is_measuring = True
        try:
            yield
            for norm, calls in self._measured.items():
                if len(calls) > 1:  # a norm that ran several times has room for only one set
                    _set_statistics(
                        norm, *(torch.stack(x).mean(0) for x in zip(*calls, strict=True))
                    )
        finally:
            self.is_measuring = False
            self._measured.clear()

    def _normalise(self, norm: BatchNorm, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        self._measure(norm, x)
        return forward(x)

    def _rest_of(self, norm: nn.Module, activation: nn.Module | None, x: Tensor) -> Tensor:
        self._applied = activation
        return _without_normalising(norm, x)

    def _activate(self, activation: nn.Module, x: Tensor) -> Tensor:
        is_applied, self._applied = self._applied is activation, None
        return x if is_applied else type(activation).forward(activation, x)

    def _measure(self, norm: BatchNorm, x: Tensor) -> None:
        if not self.is_measuring:
            return
        if not self._replayed:
            self._folded.pop(norm, None)
        if not is_frozen(norm):
            measured = moments(x)
            _set_statistics(norm, *measured)
            if not self._replayed:
                self._measured[norm].append(measured)

    def _fuse(self, layers: list[nn.Module]) -> list[Callable[[Any], Any]]:
        fused: list[Callable[[Any], Any]] = []
        while layers:
            kinds = [None if has_forward_hooks(layer) else kind_of(layer) for layer in layers[:3]]
            conv = layers[0]
            if can_fold(conv) and kinds[1:2] == [nn.BatchNorm2d] and conv not in self._wired:
                count = 3 if kinds[-1] in ACTIVATIONS else 2
                activation = layers[2] if count == 3 else nn.Identity()
                fused.append(partial(self._conv_norm, conv, layers[1], activation))
                layers = layers[count:]
            else:
                fused.append(layers.pop(0))
        return fused

    def _conv_norm(self, conv: Any, norm: Any, activation: nn.Module, x: Tensor) -> Tensor:
        if self.is_measuring:
            x = nn.Conv2d.forward(conv, x)
            self._measure(norm, x)
            if self._replayed or not suits_onednn(x, x.dtype):
                return activation(nn.BatchNorm2d.forward(norm, x))
            return scale_and_activate(x, *_as_line(norm), activation)
        if self._replayed:
            return activation(getattr(conv, CONVOLVE)(x, *_fold(conv, norm, compute_type(x))))
        made, key = self._folded[norm], (conv, activation, x.shape[1:], x.stride(1))
        if key not in made:
            made[key] = Frozen(conv, *_fold(conv, norm, compute_type(x)), activation, x)
        return made[key](x)


def folded_for_training(folds: Sequence[Fold]) -> Overrides:
    """Return overrides that fold frozen batch norms anew in each pass, so that both still learn.

    That scales a few weights, in place of every output.
    """

    def conv_norm(conv: nn.Conv2d, norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
        return getattr(conv, CONVOLVE)(x, *_fold(conv, norm, conv.weight.dtype))

    overrides: Overrides = {}
    for conv, norm, _ in folds:
        if is_frozen(norm):
            overrides[conv, "forward"] = partial(conv_norm, conv, norm)
            overrides[norm, "forward"] = partial(_without_normalising, norm)
    return overrides


@torch.no_grad()
def absorb_statistics(network: nn.Module, inputs: Any) -> None:
    """Give the batch norms the statistics of these inputs, and keep what the network computes.

    A pretrained model's features differ in mean and scale on new data, and later layers rely on
    that. Calibration would wipe it out, unless the norms' scales and shifts have taken it over.
    """

    def absorb(norm: Any, arguments: tuple[Tensor, ...]) -> None:
        (scale, bias), (mean, variance) = _as_line(norm), moments(arguments[0])
        norm.weight.copy_(scale * (variance + norm.eps).sqrt())
        norm.bias.copy_(bias + scale * mean)
        _set_statistics(norm, mean, variance)

    with ExitStack() as stack, evaluating(network):
        for norm in network.modules():
            if isinstance(norm, BatchNorm) and norm.affine and not is_frozen(norm):
                stack.enter_context(norm.register_forward_pre_hook(absorb))
        if has_batch_norm(network):
            call(network, inputs)


def _without_normalising(norm: nn.Module, x: Tensor) -> Tensor:
    """Run what a folded norm does besides normalising. A subclass may hold an activation."""
    if kind_of(norm) is nn.BatchNorm2d:
        return x
    with _WithoutBatchNorm():
        return type(norm).forward(norm, x)


class _WithoutBatchNorm(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is functional.batch_norm else func(*args, **(kwargs or {}))


def _as_line(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Return what it multiplies each channel by, and then adds."""
    assert norm.running_mean is not None and norm.running_var is not None
    scale = torch.rsqrt(norm.running_var + norm.eps)
    scale = scale if norm.weight is None else scale * norm.weight
    bias = -norm.running_mean * scale
    return scale, bias if norm.bias is None else bias + norm.bias


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale, bias = _as_line(norm)
    bias = bias if conv.bias is None else bias + conv.bias * scale
    return (conv.weight * scale[:, None, None, None]).to(dtype), bias.to(dtype)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance, in at least fp32. Channels are on axis 1."""
    if torch.compiler.is_compiling():  # in a form that it can fuse
        return torch.var_mean(x.float(), [0, *range(2, x.ndim)], correction=0)[::-1]
    channels, groups = x.shape[1], 1
    if x.is_cpu and (pixels := x.movedim(1, -1)).is_contiguous():
        # With few channels torch's kernel leaves its vectors empty, so rows hold several pixels.
        groups = gcd(x.numel() // channels, 1 << (_ROW // channels).bit_length() >> 1 or 1)
        x = pixels.view(-1, groups * channels)
    exact = torch.promote_types(x.dtype, torch.float32)  # the kernel answers in the scratch's type
    scratch = torch.zeros(2, groups * channels, dtype=exact, device=x.device)
    means, variances = torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0)
    between, mean = torch.var_mean(means.view(groups, channels), 0, correction=0)
    return mean, variances.view(groups, channels).mean(0) + between


def _set_statistics(norm: BatchNorm, mean: Tensor, variance: Tensor) -> None:
    write(norm, "running_mean", mean)
    write(norm, "running_var", variance)


def _in_turn(layers: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def has_batch_norm(network: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in network.modules())
