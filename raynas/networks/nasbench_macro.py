"""NAS-Bench-Macro's space (Su et al., CVPR 2021): a chain of 3^8 paths."""

from collections import OrderedDict

from pydantic import PositiveInt
from torch import nn

from raynas.networks.blocks import MBConv, classifier, conv_norm, conv_norm_relu
from raynas.supernet.choice import Choice


def nasbench_macro(
    channels: int, classes: int, width: PositiveInt = 32, depth: PositiveInt = 3
) -> nn.Sequential:
    """Return a space of three stages after a stem of `width` channels.

    The later stages have `depth` layers, and the first has one fewer.
    """
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=conv_norm_relu(channels, width, 3))
    inputs = width
    for stage, count in enumerate([max(depth - 1, 1), depth, depth], 1):
        outputs = width * 2**stage
        for stride in [2] + [1] * (count - 1):
            layers[f"layer{len(layers)}"] = Choice(
                identity=nn.Identity() if stride == 1 else conv_norm(inputs, outputs, 1, stride),
                k3e3=MBConv(inputs, outputs, 3, 3, stride),
                k5e6=MBConv(inputs, outputs, 5, 6, stride),
            )
            inputs = outputs
    layers["head"] = conv_norm_relu(inputs, 40 * width, 1) + classifier(40 * width, classes)
    return nn.Sequential(layers)
