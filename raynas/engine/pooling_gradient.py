"""A repair of average pooling's gradient on a GPU.

Before torch 2.14.1, CUDA's kernel for channels-last input ignores the padding, and gives a wrong
gradient without an error: https://github.com/pytorch/pytorch/issues/188344. The operator itself is
replaced, since a network may pool by a module, a subclass or a function.
"""

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache  # the kernel stays registered only while its library lives
def repair_pooling_gradient() -> torch.library.Library:
    """Replace the kernel in this process, if this version of torch needs it."""
    library = torch.library.Library("aten", "IMPL")
    if torch.__version__ < "2.14.1":
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            library.impl("avg_pool2d_backward", pooling_gradient, "CUDA")
    return library


def pooling_gradient(
    gradient: Tensor, x: Tensor, kernel: Any, stride: Any, padding: Any, *options: Any
) -> Tensor:
    """Return the input's gradient in the input's layout, by the channels-first kernel if padded."""
    result = x.new_empty(x.shape) if any(padding) else torch.empty_like(x)
    # The operator reads only the shape and the layout of its input.
    torch.ops.aten.avg_pool2d_backward.grad_input(
        gradient, torch.empty_like(result), kernel, stride, padding, *options, grad_input=result
    )
    return result if result.stride() == x.stride() else torch.empty_like(x).copy_(result)
