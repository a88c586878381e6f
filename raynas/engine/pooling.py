"""Average pooling as a depthwise convolution, which on a CPU is several times as fast."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn import functional


@contextmanager
def fast_pooling(network: nn.Module) -> Iterator[None]:
    """Within the block, the network's overlapping average pools take the faster route."""
    pools = [
        pool
        for pool in network.modules()
        if type(pool) is nn.AvgPool2d and pool.kernel_size != pool.stride and not pool.ceil_mode
    ]
    for pool in pools:
        pool.forward = partial(_pool, pool, {})  # type: ignore[method-assign]
    try:
        yield
    finally:
        for pool in pools:
            del pool.forward


def _pool(pool: nn.AvgPool2d, made: dict[object, tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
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
