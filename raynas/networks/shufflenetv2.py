"""The ShuffleNetV2 space of SPOS (Guo et al., 2020), and the one on ShuffleNetV2+ Large."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import product

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from raynas.networks.blocks import (
    Activation,
    ChannelSplit,
    SqueezeExcite,
    conv_norm,
    conv_norm_relu,
    scaled,
    strides_for,
)
from raynas.supernet.choice import Choice

_DEPTHS = (4, 4, 8, 4)
_XCEPTION = "x"


class ShuffleBlock(nn.Module):
    """A ShuffleNetV2 block, whose `kind` is a kernel size, or "x" for three 3x3 units.

    A stage's `first` block sends its whole input through both branches. In the others the even
    channels pass untouched, which is the only shuffle.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kind: str,
        stride: int,
        first: bool,
        activation: Activation = nn.ReLU,
        excite: bool = False,
    ) -> None:
        super().__init__()
        if not first:
            inputs //= 2
        middle = outputs // 2
        last = outputs - inputs
        kernel = 3 if kind == _XCEPTION else int(kind)

        def unit(before: int, after: int, stride: int = 1) -> nn.Sequential:
            pointwise = conv_norm_relu(before, after, 1, activation=activation)
            return conv_norm(before, before, kernel, stride, groups=before) + pointwise

        self.side = unit(inputs, inputs, stride) if first else None
        self.split = ChannelSplit()
        if kind == _XCEPTION:
            self.main = unit(inputs, middle, stride) + unit(middle, middle) + unit(middle, last)
        else:
            self.main = conv_norm_relu(inputs, middle, 1, activation=activation)
            self.main.extend(unit(middle, last, stride))
        if excite:
            self.main.append(_excitation(last))

    def forward(self, x: Tensor) -> Tensor:
        if self.side is None:
            side, x = self.split(x)
        else:
            side = self.side(x)
        return torch.cat([side, self.main(x)], 1)


def shufflenetv2(
    channels: int,
    classes: int,
    image_size: Sequence[int] = (224, 224),
    multiplier: PositiveFloat = 1.0,
) -> nn.Sequential:
    """Return a space of 4^20 paths: kernels of 3, 5 and 7, and an Xception block."""
    *widths, width = scaled((16, 64, 160, 320, 640, 1024), multiplier)
    head = conv_norm_relu(widths[-1], width, 1) + nn.Sequential(
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, classes, False)
    )
    return _network(channels, image_size, widths, nn.ReLU, [False], head)


def shufflenetv2_plus(
    channels: int,
    classes: int,
    image_size: Sequence[int] = (224, 224),
    multiplier: PositiveFloat = 1.0,
) -> nn.Sequential:
    """Return a space of 8^20 paths: blocks also come with squeeze-and-excitation (`_se`)."""
    *widths, width = scaled((16, 68, 168, 336, 672, 1280), multiplier)
    head = conv_norm_relu(widths[-1], width, 1, activation=nn.Hardswish) + nn.Sequential(
        nn.AdaptiveAvgPool2d(1),
        _excitation(width),
        nn.Flatten(),
        nn.Linear(width, width, False),
        nn.Hardswish(),
        nn.Dropout(0.2),
        nn.Linear(width, classes, False),
    )
    return _network(channels, image_size, widths, nn.Hardswish, [False, True], head)


def _excitation(width: int) -> SqueezeExcite:
    squeezed = max(width // 4, 1)
    expand = nn.Conv2d(squeezed, width, 1, bias=False)
    return SqueezeExcite(*conv_norm_relu(width, squeezed, 1), expand, nn.Hardsigmoid())


def _network(
    channels: int,
    image_size: Sequence[int],
    widths: Sequence[int],
    activation: Activation,
    excitations: Sequence[bool],
    head: nn.Module,
) -> nn.Sequential:
    inputs, *stages = widths
    stem_stride, *strides = strides_for(image_size, [2] * 5)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=conv_norm_relu(channels, inputs, 3, stem_stride, activation=activation)
    )
    for stage, (outputs, depth, stride) in enumerate(zip(stages, _DEPTHS, strides, strict=True)):
        for first in [True] + [False] * (depth - 1):
            options = {}
            for excite, kind in product(excitations, ("3", "5", "7", _XCEPTION)):
                suffix = "_se" if excite else ""
                options[f"choice_{kind}{suffix}"] = ShuffleBlock(
                    inputs,
                    outputs,
                    kind,
                    stride if first else 1,
                    first,
                    activation if stage else nn.ReLU,
                    excite,
                )
            layers[f"layer{len(layers)}"] = Choice(options)
            inputs = outputs
    network = nn.Sequential(OrderedDict(layers, head=head))
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            small = isinstance(layer, nn.Linear) or name.startswith("stem") or ".gate." in name
            nn.init.normal_(layer.weight, std=0.01 if small else 1 / layer.weight.shape[1])
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.constant_(layer.bias, 1e-4)
    return network
