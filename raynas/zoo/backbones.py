"""The pretrained models that `--space auto` chooses from."""

from typing import NamedTuple

FULL_SIDE = 224  # at which all of them were trained


class Backbone(NamedTuple):
    """A model of timm's, with its costs at its full side and without a classifier."""

    name: str
    macs: float
    params: float


# They take any image size, and were trained on ImageNet-1k. The cheapest is first.
BACKBONES = (
    Backbone("mobilenetv3_small_100.lamb_in1k", 55e6, 1.52e6),
    Backbone("mobilenetv4_conv_small.e2400_r224_in1k", 185e6, 2.49e6),
    Backbone("mobilenetv3_large_100.ra_in1k", 215e6, 4.20e6),
    Backbone("efficientnet_b0.ra_in1k", 385e6, 4.01e6),
    Backbone("resnet18.a1_in1k", 1814e6, 11.2e6),
    Backbone("resnet50.a1_in1k", 4087e6, 23.5e6),
)
# For limits that none of those meets. A linear probe overrates it, since it gains little from
# fine-tuning.
SMALLEST = Backbone("mobilenetv3_small_050.lamb_in1k", 23e6, 0.57e6)
