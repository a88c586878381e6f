"""NAS-Bench-201's space (Dong and Yang, ICLR 2020): one cell of 5^6 paths, repeated."""

from collections import OrderedDict
from itertools import combinations

import networkx as nx
from pydantic import PositiveInt
from torch import Tensor, nn

from raynas.networks.blocks import classifier, conv_norm, relu_conv_norm
from raynas.supernet.cell import Cell, Factory, Zero

OPTIONS: dict[str, Factory] = {
    "none": lambda channels, stride: Zero(stride),
    "skip_connect": lambda channels, stride: nn.Identity(),
    "nor_conv_1x1": lambda channels, stride: relu_conv_norm(channels, channels, 1, stride),
    "nor_conv_3x3": lambda channels, stride: relu_conv_norm(channels, channels, 3, stride),
    "avg_pool_3x3": lambda channels, stride: nn.AvgPool2d(3, stride, 1, count_include_pad=False),
}


class Reduction(nn.Module):
    """A residual block that halves the image and doubles the channels."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        outputs = 2 * inputs
        self.main = relu_conv_norm(inputs, outputs, 3, 2) + relu_conv_norm(outputs, outputs, 3)
        self.shortcut = nn.Sequential(
            nn.AvgPool2d(2, ceil_mode=True),  # rounds odd sizes as the strided convolution does
            nn.Conv2d(inputs, outputs, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


def nasbench201(
    channels: int, classes: int, width: PositiveInt = 16, depth: PositiveInt = 5
) -> nn.Sequential:
    """Return a space of three stages of `depth` cells, the first with `width` channels."""
    graph = nx.DiGraph(combinations(range(4), 2))

    def stage() -> nn.Sequential:
        return nn.Sequential(*(Cell(graph, OPTIONS, key="cell") for _ in range(depth)))

    return nn.Sequential(
        OrderedDict(
            stem=conv_norm(channels, width, 3),
            stage1=stage(),
            reduction1=Reduction(width),
            stage2=stage(),
            reduction2=Reduction(2 * width),
            stage3=stage(),
            head=nn.Sequential(
                nn.BatchNorm2d(4 * width), nn.ReLU(), *classifier(4 * width, classes)
            ),
        )
    )
