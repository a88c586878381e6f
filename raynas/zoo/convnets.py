"""Small residual networks that learn quickly from scratch, and the space inside one."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt
from torch import Tensor, nn

from raynas.networks.blocks import MBConv, classifier, conv_norm, conv_norm_relu
from raynas.pruning.elastic import elastic
from raynas.supernet.inputs import Example

CONVNET = "convnet"
_SMALLEST_POOLED = 7  # pixels of a map's shorter side
_STAGES = 3

Block = Literal["basic", "inverted"]


class Basic(nn.Module):
    """ResNet's block of two 3x3 convolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = conv_norm_relu(width, width, 3) + conv_norm(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.layers(x)).relu()


def plain_convnet(
    channels: int,
    classes: int,
    image_size: Sequence[int],
    block: Block,
    width: int,
    depth: int,
    stride: int,
) -> nn.Sequential:
    """Return three stages that each double the channels and halve the map, if it is large enough.

    The last two have `depth` blocks. Max pooling learns faster than a stride does, and comes
    before the batch norm, which then has a quarter of the work.
    """
    side, inputs, network = -(-min(image_size) // stride), channels, nn.Sequential()
    halvings = sum(side >= _SMALLEST_POOLED * 2**stage for stage in range(_STAGES))
    for stage in range(_STAGES):
        outputs, reach = width * 2**stage, 1 if stage else stride
        convolution, *rest = conv_norm_relu(inputs, outputs, 2 * reach + 1, reach)
        pooling = [nn.MaxPool2d(2, ceil_mode=True)] * (stage >= _STAGES - halvings)
        layers = nn.Sequential(convolution, *pooling, *rest)
        for _ in range(depth if stage else 0):
            layers.append(Basic(outputs) if block == "basic" else MBConv(outputs, outputs, 3, 2))
        network.add_module(f"stage{stage + 1}", layers)
        inputs = outputs
    network.head = classifier(inputs, classes)
    return network


def convnet(
    channels: int,
    classes: int,
    block: Block = "basic",
    width: PositiveInt = 32,
    depth: PositiveInt = 1,
    stride: PositiveInt = 1,
    image_size: Sequence[int] = (32, 32),
) -> nn.Module:
    """Return the space inside a `plain_convnet`. `stride` is that of its first convolution."""
    network = plain_convnet(channels, classes, image_size, block, width, depth, stride)
    example = Example.of_images((channels, *image_size)).blank(2)
    return elastic(network, example, mean=[0.5], std=[0.25])
