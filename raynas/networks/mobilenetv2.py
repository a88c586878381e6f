"""The MobileNetV2 spaces of ProxylessNAS (Cai et al., 2019) and GreedyNAS (You et al., 2020)."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import product
from typing import Literal

from pydantic import PositiveFloat
from torch import nn

from raynas.networks.blocks import (
    Activation,
    MBConv,
    classifier,
    conv_norm,
    conv_norm_relu,
    scaled,
    strides_for,
)
from raynas.supernet.choice import Choice

Widths = Literal["narrow", "wide"]

# The stem, the fixed block, the six stages and the head.
_WIDTHS = {
    "narrow": (32, 16, 32, 40, 80, 96, 192, 320, 1280),
    "wide": (40, 24, 32, 56, 112, 128, 256, 432, 1728),
}
_DEPTHS = (4, 4, 4, 4, 4, 1)
_STRIDES = (2, 2, 2, 2, 1, 2, 1)  # the stem's, then the stages'


def mobilenetv2(
    channels: int,
    classes: int,
    image_size: Sequence[int] = (224, 224),
    widths: Widths = "narrow",
    multiplier: PositiveFloat = 1.0,
) -> nn.Sequential:
    """Return a space of 7^21 paths: kernels 3, 5 and 7, expansions 3 and 6, and the identity."""
    sizes = scaled(_WIDTHS[widths], multiplier)
    network = _network(channels, classes, image_size, sizes, nn.ReLU6, nn.ReLU6, [False])
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.eps = 1e-3
    return network


def mobilenetv2_plus(
    channels: int,
    classes: int,
    image_size: Sequence[int] = (224, 224),
    widths: Widths = "narrow",
    multiplier: PositiveFloat = 1.0,
) -> nn.Sequential:
    """Return a space of 13^21 paths: blocks also come with squeeze-and-excitation (suffix `s`)."""
    sizes = scaled(_WIDTHS[widths], multiplier)
    network = _network(channels, classes, image_size, sizes, nn.ReLU, nn.Hardswish, [False, True])
    network.head.insert(-1, nn.Dropout(0.2))  # type: ignore[operator, union-attr]
    return network


def _network(
    channels: int,
    classes: int,
    image_size: Sequence[int],
    widths: Sequence[int],
    outer: Activation,
    inner: Activation,
    excitations: Sequence[bool],
) -> nn.Sequential:
    stem, inputs, *stages, head = widths
    stem_stride, *strides = strides_for(image_size, _STRIDES)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=conv_norm_relu(channels, stem, 3, stem_stride, activation=outer)
        + conv_norm_relu(stem, stem, 3, groups=stem, activation=inner)
        + conv_norm(stem, inputs, 1)
    )
    for outputs, depth, first_stride in zip(stages, _DEPTHS, strides, strict=True):
        for stride in [first_stride] + [1] * (depth - 1):
            options: dict[str, nn.Module] = {}
            for excite, kernel, expansion in product(excitations, (3, 5, 7), (3, 6)):
                suffix = "s" if excite else ""
                block = MBConv(inputs, outputs, kernel, expansion, stride, inner, excite)
                options[f"k{kernel}e{expansion}{suffix}"] = block
            same = stride == 1 and inputs == outputs
            identity = nn.Identity() if same else conv_norm(inputs, outputs, 1, stride)
            layers[f"layer{len(layers)}"] = Choice(options, identity=identity)
            inputs = outputs
    layers["head"] = conv_norm_relu(inputs, head, 1, activation=outer) + classifier(head, classes)
    return nn.Sequential(layers)
