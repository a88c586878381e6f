"""The operations on the edges of DARTS's cells (Liu et al., ICLR 2019), and of its relatives'."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from raynas.supernet.cell import Factory, Zero


class Halves(nn.Module):
    """Two strided 1x1 convolutions, of the even pixels and of the odd ones."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs - outputs // 2, 1, bias=False)
        self.odd = nn.Conv2d(inputs, outputs // 2, 1, bias=False) if outputs > 1 else None

    def forward(self, x: Tensor) -> Tensor:
        even = self.even(x[:, :, ::2, ::2])
        if self.odd is None:
            return even
        if x.shape[2] % 2 or x.shape[3] % 2:
            x = functional.pad(x, (0, 1, 0, 1))
        return torch.cat([even, self.odd(x[:, :, 1::2, 1::2])], 1)


def factorised_reduce(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.ReLU(), Halves(inputs, outputs), nn.BatchNorm2d(outputs))


def separable(width: int, kernel: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    padding = kernel // 2 * dilation
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(width, width, kernel, stride, padding, dilation, groups=width, bias=False),
        nn.Conv2d(width, width, 1, bias=False),
        nn.BatchNorm2d(width),
    )


def crossed(width: int, kernel: int, stride: int, *between: nn.Module) -> nn.Sequential:
    """Return a block of a 1xk convolution and then a kx1."""
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(width, width, (1, kernel), (1, stride), (0, kernel // 2), bias=False),
        *between,
        nn.Conv2d(width, width, (kernel, 1), (stride, 1), (kernel // 2, 0), bias=False),
        nn.BatchNorm2d(width),
    )


SEARCHED: dict[str, Factory] = {
    "max_pool_3x3": lambda c, stride: nn.MaxPool2d(3, stride, 1),
    "avg_pool_3x3": lambda c, stride: nn.AvgPool2d(3, stride, 1, count_include_pad=False),
    "skip_connect": lambda c, stride: nn.Identity() if stride == 1 else factorised_reduce(c, c),
    "sep_conv_3x3": lambda c, stride: separable(c, 3, stride) + separable(c, 3),
    "sep_conv_5x5": lambda c, stride: separable(c, 5, stride) + separable(c, 5),
    "dil_conv_3x3": lambda c, stride: separable(c, 3, stride, 2),
    "dil_conv_5x5": lambda c, stride: separable(c, 5, stride, 2),
}
OPERATIONS: dict[str, Factory] = SEARCHED | {
    "none": lambda c, stride: Zero(stride),
    "sep_conv_7x7": lambda c, stride: separable(c, 7, stride) + separable(c, 7),
    "conv_7x1_1x7": lambda c, stride: crossed(c, 7, stride),
}


def with_normed_pooling(operations: dict[str, Factory]) -> dict[str, Factory]:
    def normed(make: Factory) -> Factory:
        return lambda c, stride: nn.Sequential(make(c, stride), nn.BatchNorm2d(c))

    return {name: normed(make) if "pool" in name else make for name, make in operations.items()}
