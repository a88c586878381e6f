"""The zoo's networks of inverted residuals, over the spaces' `MBConv`."""

import re
from dataclasses import dataclass

from torch import nn

from raynas.networks.blocks import Activation, MBConv, SqueezeExcite, conv_norm_relu
from raynas.networks.regularisers import DropPath
from raynas.zoo.block_lists import BLOCKS

_ACTIVATIONS = {"nre": nn.ReLU, "nr6": nn.ReLU6}


@dataclass(frozen=True)
class Family:
    stem: int = 32
    head: int = 1280
    after_pooling: int | None = None
    outer: Activation = nn.ReLU6  # of the stem and the head
    inner: Activation = nn.ReLU6
    squeeze: Activation | None = None  # default: the block's own
    gate: type[nn.Module] = nn.Hardsigmoid
    squeezes_input: bool = False  # whether the ratio is of the block's input, not its expansion
    dropout: float = 0
    drops_paths: bool = False
    stem_bias: bool = False
    epsilon: float = 1e-5


_FAMILIES = {
    "proxylessnas-mobile": Family(epsilon=1e-3),
    "proxylessnas": Family(40, 1728, epsilon=1e-3),
    "fairnas": Family(dropout=0.2),
    "scarlet": Family(inner=nn.Hardswish, squeeze=nn.ReLU),
    "moga": Family(16, 960, 1280, nn.Hardswish, nn.Hardswish, dropout=0.2),
    "dna": Family(
        outer=nn.SiLU,
        inner=nn.SiLU,
        gate=nn.Sigmoid,
        squeezes_input=True,
        dropout=0.2,
        drops_paths=True,
    ),
    "fbnet": Family(16, 1344, 1984, nn.Hardswish, nn.Hardswish, stem_bias=True),
}


def mobile_network(name: str, classes: int) -> nn.Sequential:
    family = _FAMILIES.get(name) or _FAMILIES[name.partition("-")[0]]
    width = family.stem
    stem = nn.Conv2d(3, width, 3, 2, 1, bias=family.stem_bias)
    network = nn.Sequential(nn.Sequential(stem, nn.BatchNorm2d(width), family.outer(inplace=True)))
    for token in BLOCKS[name].split():
        kind, *words = token.split("_")
        values = {k: float(x) for k, x in re.findall(r"_(se|[rksecm])([\d.]+)", token)}
        for repeat in range(int(values.get("r", 1))):
            stride = 1 if repeat else int(values.get("s", 1))
            network.append(_block(kind, words, values, width, stride, family))
            width = int(values["c"])
    head = conv_norm_relu(width, family.head, 1, activation=family.outer)
    head.append(nn.AdaptiveAvgPool2d(1))
    width = family.head
    if family.after_pooling:
        head.extend([nn.Conv2d(width, family.after_pooling, 1, bias=False), nn.Hardswish()])
        width = family.after_pooling
    head.extend([nn.Flatten(), nn.Dropout(family.dropout), nn.Linear(width, classes)])
    network.append(head)
    for norm in network.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.eps = family.epsilon
    return network


def _block(
    kind: str, words: list[str], values: dict[str, float], inputs: int, stride: int, family: Family
) -> nn.Module:
    activation = next((_ACTIVATIONS[word] for word in words if word in _ACTIVATIONS), family.inner)
    outputs, kernel = int(values["c"]), int(values["k"])
    if kind == "cn":
        return conv_norm_relu(inputs, outputs, kernel, stride, activation=activation)
    hidden = int(values.get("m", inputs * values.get("e", 1)))
    excite: bool | nn.Module = False
    if squeeze := values.get("se"):
        base = inputs if family.squeezes_input else hidden
        squeezed = int(squeeze if squeeze > 1 else squeeze * base)
        down, up = nn.Conv2d(hidden, squeezed, 1), nn.Conv2d(squeezed, hidden, 1)
        excite = SqueezeExcite(down, (family.squeeze or activation)(), up, family.gate())
    block = MBConv(inputs, outputs, kernel, hidden / inputs, stride, activation, excite)
    if kind == "ds":
        del block.layers[:3]
    if "noskip" in words:
        block.residual = False
    if block.residual and family.drops_paths:
        block.layers.append(DropPath())
    return block
