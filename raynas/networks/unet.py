"""A small U-Net (Ronneberger et al., 2015) with a choice of block at each place."""

from collections.abc import Sequence

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from raynas.networks.blocks import MBConv, conv_norm_relu, strides_for
from raynas.supernet.choice import Choice


def unet(
    channels: int,
    classes: int,
    width: PositiveInt = 8,
    depth: PositiveInt = 3,
    image_size: Sequence[int] = (64, 64),
) -> nn.Sequential:
    """Return a space whose networks give scores of [batch, classes, height, width].

    The first level has `width` channels. Each of the `depth` levels below it doubles them, and
    halves the map unless that would leave it smaller than 4x4.
    """
    strides = strides_for(image_size, [2] * depth)
    network = nn.Sequential()
    network.stem = conv_norm_relu(channels, width, 3)
    network.body = _Level(width, strides)
    network.head = nn.Conv2d(width, classes, 1)
    return network


class _Level(nn.Module):
    """One resolution of the U, which holds the coarser ones. Its output has its input's shape."""

    def __init__(self, width: int, strides: Sequence[int]) -> None:
        super().__init__()
        stride, *later = strides
        self.encode = _block(width, width)
        self.down = _block(width, 2 * width, stride)
        self.inner = _Level(2 * width, later) if later else _block(2 * width, 2 * width)
        self.narrow = conv_norm_relu(2 * width, width, 1)
        self.merge = _block(2 * width, width)
        self.decode = _block(width, width)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.encode(x)
        coarse = self.narrow(self.inner(self.down(fine)))
        # Nearest-neighbour upsampling has a deterministic gradient on a GPU; bilinear has not.
        enlarged = functional.interpolate(coarse, size=fine.shape[2:], mode="nearest")
        return self.decode(self.merge(torch.cat([fine, enlarged], 1)))


def _block(inputs: int, outputs: int, stride: int = 1) -> Choice:
    """Return the choice at one place. It can be skipped if it keeps its input's shape."""

    def separable(kernel: int) -> nn.Sequential:
        depthwise = conv_norm_relu(inputs, inputs, kernel, stride, groups=inputs)
        return depthwise + conv_norm_relu(inputs, outputs, 1)

    options: dict[str, nn.Module] = {
        "sep3": separable(3),
        "sep5": separable(5),
        "conv3": conv_norm_relu(inputs, outputs, 3, stride),
        "k3e2": MBConv(inputs, outputs, 3, 2, stride),
    }
    if stride == 1 and inputs == outputs:
        options["identity"] = nn.Identity()
    return Choice(options)
