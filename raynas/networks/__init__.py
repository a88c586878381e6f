"""The built-in spaces. Each is a function `(channels, classes, **scale)`, as a user would write."""

from collections.abc import Callable

from torch import nn

from raynas.networks.darts import darts
from raynas.networks.mobilenetv2 import mobilenetv2, mobilenetv2_plus
from raynas.networks.nasbench201 import nasbench201
from raynas.networks.nasbench_macro import nasbench_macro
from raynas.networks.shufflenetv2 import shufflenetv2, shufflenetv2_plus
from raynas.networks.unet import unet

SPACES: dict[str, Callable[..., nn.Module]] = {
    "nasbench-macro": nasbench_macro,
    "nasbench201": nasbench201,
    "darts": darts,
    "shufflenetv2": shufflenetv2,
    "shufflenetv2+": shufflenetv2_plus,
    "mobilenetv2": mobilenetv2,
    "mobilenetv2+": mobilenetv2_plus,
    "unet": unet,
}
