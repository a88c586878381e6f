"""Faster routes to the same results, for layers that torch runs slowly."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def fast_kernels(network: nn.Module) -> Iterator[None]:
    """The routes apply within the block only, so the network can still be copied and exported."""
    routes: list[tuple[nn.Module, str, Any]] = []
    for m in network.modules():
        if type(m) is nn.AvgPool2d and m.kernel_size != m.stride and not m.ceil_mode:
            routes.append((m, "forward", partial(_average, m, {})))
        elif type(m) is nn.Conv2d and m.dilation == (1, 1) and m.padding_mode == "zeros":
            routes.append((m, "_conv_forward", partial(_convolve, m)))
    for module, method, route in routes:
        vars(module)[method] = route
    try:
        yield
    finally:
        for module, method, _ in routes:
            del vars(module)[method]


def _average(pool: nn.AvgPool2d, made: dict[object, tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    """On a CPU, a depthwise convolution sums overlapping windows several times as fast."""
    if not x.is_cpu or x.ndim != 4:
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


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """On a small map, drop the rim of the kernel that only ever meets padding."""
    padding = conv.padding
    if not isinstance(padding, str) and x.shape[-1] <= padding[1] * conv.stride[1]:
        rim = min(
            min(pad - (side + 2 * pad - kernel) // stride * stride, kernel - pad - side)
            for side, kernel, pad, stride in zip(
                x.shape[-2:], conv.kernel_size, padding, conv.stride, strict=True
            )
        )
        if rim > 0:
            weight, padding = weight[..., rim:-rim, rim:-rim], tuple(p - rim for p in padding)
    return functional.conv2d(x, weight, bias, conv.stride, padding, 1, conv.groups)
