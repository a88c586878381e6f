"""A space of your own, searched under a limit: python examples/own_space.py runs/own"""

import sys

from torch import nn

import raynas
from raynas.networks.blocks import MBConv, classifier, conv_norm_relu


def network(channels, classes, width=16):
    def layer():
        return raynas.Choice(
            k3=MBConv(width, width, 3), k5=MBConv(width, width, 5), skip=nn.Identity()
        )

    return nn.Sequential(
        conv_norm_relu(channels, width, 3),
        *[layer() for _ in range(4)],
        classifier(width, classes),
    )


if __name__ == "__main__":
    out = sys.argv[1] if sys.argv[1:] else "runs/own-space"
    result = raynas.search(
        network, "digits", limits={"macs": "400k"}, training={"epochs": 20}, out=out
    )
    for found in result.front:
        print(f"{found.accuracy:.1%} with {found.macs:,} MACs: {found.architecture}")
    print(f"Test accuracy of the best: {result.test_accuracy:.1%}")
    model = result.best.module()  # a plain nn.Module with its own weights
