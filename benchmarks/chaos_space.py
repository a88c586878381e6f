"""A small space whose steps and scores take long enough for a fault to land in them."""

import time

from torch import nn

from raynas import Choice
from raynas.networks.blocks import conv_norm_relu


class Pause(nn.Module):
    def forward(self, x):
        time.sleep(0.05)
        return x


def network(channels, classes):
    def choice():
        return Choice(k1=conv_norm_relu(8, 8, 1), k3=conv_norm_relu(8, 8, 3), skip=nn.Identity())

    stem, head = conv_norm_relu(channels, 8, 3, 2), nn.Linear(8 * 16, classes)
    return nn.Sequential(stem, *[choice() for _ in range(5)], nn.Flatten(), head, Pause())
