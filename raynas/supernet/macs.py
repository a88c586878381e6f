"""Counting the multiply-accumulates of the operators that run for one image."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from raynas.private.torch import DispatchMode, operator_name, tree_leaves
from raynas.trees import tensors_in


class Uncountable(Exception):
    """Its text ends a sentence that begins with the part of the network at fault."""


def _rows(x: Tensor) -> int:
    return prod(x.shape[:-1])


def _product(first: Tensor, second: Tensor) -> int:
    """Return the MACs of a product of vectors, matrices or batches of matrices."""
    return first.numel() * (second.shape[-1] if second.ndim > 1 else 1)


def _attention(query: Tensor, key: Tensor, value: Tensor) -> int:
    """Every head of the query meets every key, however many heads share the keys."""
    return _rows(query) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _self_attention(sequences: Tensor, *weights: Tensor) -> int:
    """The sequences may be a nested tensor, in which each has its own length."""
    size = sum(weight.numel() for weight in weights)
    return sum(len(x) * size + _attention(x, x, x) for x in sequences.unbind())


def _recurrent(steps: Tensor, weights: list[Tensor]) -> int:
    return _rows(steps) * sum(weight.numel() for weight in weights if weight.ndim == 2)


# The operators that torch has no formula for. Each takes the arguments and the output.
_FORMULAS: dict[str, Callable[[Any, Any], int]] = {
    **dict.fromkeys(["aten::mv", "aten::dot", "aten::vdot"], lambda a, _: _product(a[0], a[1])),
    **dict.fromkeys(
        [
            *("aten::addmv", "aten::addbmm", "aten::_addmm_activation"),
            *("aten::addmv_", "aten::addbmm_", "aten::addmm_", "aten::baddbmm_"),
        ],
        lambda a, _: _product(a[1], a[2]),
    ),
    "aten::_scaled_dot_product_flash_attention_for_cpu": lambda a, _: _attention(*a[:3]),
    "aten::_native_multi_head_attention": lambda a, _: _self_attention(a[0], a[5], a[7]),
    "aten::_transformer_encoder_layer_fwd": (
        lambda a, _: _self_attention(a[0], a[3], a[5], a[14], a[16])
    ),
    "aten::mkldnn_rnn_layer": lambda a, _: _recurrent(a[0], a[1:3]),
    "aten::_cudnn_rnn": lambda a, _: _recurrent(a[0], a[1]),
    # nn.Bilinear multiplies its first input by the weight, and the result by its second input.
    "aten::_trilinear": lambda a, out: out.numel() * (a[0].shape[-1] + 1) * a[2].shape[-1],
    "torchvision::deform_conv2d": lambda a, out: out.numel() * prod(a[1].shape[1:]),
}

# Operators that scale, look up or move values, beside those that torch tags as pointwise.
_FREE = re.compile(
    r"torchvision::.*roi_.*|aten::.*("
    r"(batch|layer|group|instance|rms)_norm|prelu|rrelu|softmax|_thnn_fused|quantize|_fq_|"
    r"embedding|index|gather|scatter|take|put|masked|where|bucketize|searchsorted|isin|equal|"
    r"grid_sampler|unpool|cat$|stack|block_diag|copy|fill|_nested_|complex|polar|addr|lerp|"
    r"floor_divide|cross|loss|normal|bernoulli"
    r").*"
)


class MacCounter(DispatchMode):
    """Counts what runs while it is active, for the single example in `inputs`.

    A tensor that exists beforehand is a weight, and so is whatever follows from weights alone.
    Work on weights alone, such as normalising them, is not work for an image.
    """

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self._macs = self._registered = 0
        self._activations = WeakIdKeyDictionary({_memory(x): True for x in tensors_in(inputs)})

    def read(self) -> np.ndarray:
        """Return the MACs so far, and what torch's own formulas make of the same operators."""
        return np.array([self._macs, self._registered])

    def counted(self, macs: int, output: Any) -> None:
        """Is called after each operator that has MACs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        name, leaves = operator_name(func), tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        formula = flop_registry.get(func.overloadpacket)
        registered = formula(*args, **kwargs, out_val=output) // 2 if formula else 0
        self._registered += registered

        before = self._macs
        for_image = any(map(self._is_activation, tensors))
        if for_image and torch.Tag.pointwise not in func.tags:
            dense = all(x.layout == torch.strided and not x.is_quantized for x in tensors)
            if formula and dense:
                self._macs += registered
            elif name in _FORMULAS and dense:
                self._macs += _FORMULAS[name](args, output)
            elif any(map(self._is_weight, leaves)) and not _FREE.fullmatch(name):
                raise Uncountable(
                    f"gives weights to {name}{'' if dense else ' on sparse or quantised tensors'}"
                    ", whose MACs cannot be counted; use dense floating-point layers, or give "
                    "your own operator a formula with torch.utils.flop_counter."
                    "register_flop_formula"
                )
        if self._macs > before:
            self.counted(self._macs - before, output)
        if for_image or _starts_an_activation(name, tensors, output):
            for leaf in tree_leaves(output):
                if isinstance(leaf, Tensor):
                    self._activations[_memory(leaf)] = True
        return output

    def _is_activation(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._activations

    def _is_weight(self, value: Any) -> bool:
        """A quantised layer packs its weights into a `ScriptObject`."""
        return isinstance(value, nn.Parameter | torch.ScriptObject) or (
            isinstance(value, Tensor) and not self._is_activation(value)
        )


def _memory(tensor: Tensor) -> object:
    """Return what a tensor shares with its views, so that writing to one marks them all."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _starts_an_activation(name: str, inputs: list[Tensor], output: Any) -> bool:
    """Return whether each example would have its own, though it does not follow from the input.

    Examples are a recurrent layer's first state, and learned queries. Repeating those for a batch
    of one leaves their size as it is.
    """
    if name in ("aten::expand", "aten::repeat"):
        return output.numel() == inputs[0].numel()
    return name.startswith(("aten::new_", "aten::lift_fresh")) or not (
        inputs or name == "aten::eye"
    )
