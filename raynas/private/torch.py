"""The private parts of torch that raynas relies on, under public names."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

BatchNorm = _BatchNorm  # the base class of batch norms of any dimension
Convolution = _ConvNd
outside_dispatch_modes = _disable_current_modes
multiply_int8 = torch._int_mm

CONVOLVE = "_conv_forward"  # the method of a convolution that takes (input, weight, bias)
COMPILER_MODULE = "torch._dynamo.convert_frame"  # it is on the stack during compilation


class DispatchMode(TorchDispatchMode):
    """Sees every operator, without importing the compiler as torch's own would."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def operator_name(operator: Any) -> str:
    """Return a name such as `aten::mm`."""
    return operator._schema.name


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that an operator was given, by the names in its schema."""
    return dict(zip((x.name for x in operator._schema.arguments), args, strict=False)) | kwargs


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_vnni() -> bool:
    return torch.cpu._is_vnni_supported()


def was_changed_in_place(tensor: Tensor) -> bool:
    return tensor._version > 0


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Return the module's own dict of them, in which they can be removed."""
    return module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def children_by_name(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each child under all of its names; `named_children` hides a second one."""
    return ((name, child) for name, child in list(module._modules.items()) if child is not None)


def pruned_name(hook: Any) -> str:
    """Return the name of the weight that a pruning hook computes."""
    return hook._tensor_name


def recurrent_state(layer: nn.RNNBase) -> dict[str, Any]:
    """Return a recurrent layer's state for pickling, without the graph of its last pass."""
    state = nn.Module.__getstate__(layer)
    del state["_flat_weight_refs"]
    state["_flat_weights"] = [
        w if w is None or w.is_leaf else w.detach() for w in layer._flat_weights
    ]
    return state


def unlimited_recompilation() -> AbstractContextManager[Any]:
    """Return a context in which the compiler does not give up on code after 8 shapes."""
    limits = {"recompile_limit": 10**4, "accumulated_recompile_limit": 10**4}
    return torch._dynamo.config.patch(limits)


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return torch's own convolution, with the layer's geometry and these weights."""
    return nn.Conv2d._conv_forward(conv, x, weight, bias)


def onednn_weight(*arguments: Any) -> Tensor:
    """Return a convolution's weight in the order that oneDNN prefers for an input's shape."""
    return torch.ops.mkldnn._reorder_convolution_weight(*arguments)


def onednn_convolution(*arguments: Any) -> Tensor:
    """Return a convolution with the activation that oneDNN applies in the same pass."""
    return torch.ops.mkldnn._convolution_pointwise(*arguments)
