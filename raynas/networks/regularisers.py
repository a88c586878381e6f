"""Places in a network where the trainer regularises it. Outside training they do nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class DropPath(nn.Module):
    """Drops a branch for some of the images, at the rate that `training.drop_path` leads to."""

    rate = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        kept = x.new_empty(len(x), *[1] * (x.ndim - 1)).bernoulli_(1 - self.rate)
        return x * kept / (1 - self.rate)


class Auxiliary(nn.Module):
    """The place of an auxiliary classifier.

    With `training.auxiliary`, the trainer calls `head()` for a second classifier of what passes
    here. Its weights are the trainer's, so they are in no cost and no export.
    """

    def __init__(self, head: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.head = head

    def forward(self, x: Any) -> Any:
        return x
