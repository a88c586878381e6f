"""The other tasks that the command line offers on images: regression, tagging and segmentation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raynas.data.masks import IGNORED
from raynas.scores import MetricInfo
from raynas.tasks.outputs import View
from raynas.tasks.tallies import Folded, Tally
from raynas.tasks.task import Task
from raynas.trees import main_output


class Regression(Task):
    """`deviations` has each target's standard deviation, so that all weigh alike in the loss."""

    outputs = "values"
    # A shift or a cutout would make a target such as a position or a count wrong.
    recipe = Task.recipe | {"shift": 0, "cutout": 0}

    def __init__(self, deviations: Tensor) -> None:
        super().__init__(_StandardisedLoss(deviations), _absolute_errors, mode="min")
        self.metric = MetricInfo(name="mean_absolute_error", mode="min")


class _StandardisedLoss(torch.nn.Module):
    deviations: Tensor

    def __init__(self, deviations: Tensor) -> None:
        super().__init__()
        self.register_buffer("deviations", deviations)

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        errors = (values - targets) / self.deviations
        return functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=0.1)


def _absolute_errors(values: Tensor, targets: Tensor) -> Tensor:
    return (values - targets).abs()


class Multilabel(Task):
    """A network gives a logit for each tag."""

    outputs = "logits"

    def __init__(self) -> None:
        loss = functional.binary_cross_entropy_with_logits
        super().__init__(loss, mean_average_precision, mode="max")
        self.metric = self.metric.model_copy(update={"perfect": 1, "fraction": True})


def mean_average_precision(logits: Tensor, tags: Tensor) -> Tensor:
    """Return the mean, over the tags that occur, of the precision at each image that has one."""
    scores, order = logits.T.contiguous().sort()
    present = tags.T.gather(1, order)
    below = torch.searchsorted(scores, scores)  # images with equal scores share a threshold
    present_from = present.flip(1).cumsum(1).flip(1).gather(1, below)
    precision = present_from / (len(logits) - below)
    return ((precision * present).sum(1) / present.sum(1)).nanmean()


class Segmentation(Task):
    """A network gives [batch, classes, height, width] logits."""

    outputs = "logits"

    def __init__(self) -> None:
        super().__init__(_pixel_loss)
        self.metric = MetricInfo(name="mean_iou", mode="max", perfect=1, fraction=True)

    def tally(self, count: int, output: Any, target: Any) -> tuple[Tally, View]:
        return Folded(count, _Overlaps(), target.device), lambda output, _: main_output(output)


def _pixel_loss(logits: Tensor, masks: Tensor) -> Tensor:
    total = functional.cross_entropy(logits, masks, ignore_index=IGNORED, reduction="sum")
    return total / (masks != IGNORED).sum().clamp(min=1)


class _Overlaps:
    """Accumulates the mean, over the classes that occur, of the intersection over the union."""

    def reset(self) -> None:
        self._confusion: Any = 0

    def update(self, output: Tensor, target: Tensor) -> None:
        classes = output.shape[1]
        # Ignored pixels go to a row of their own, which is then dropped.
        pairs = target.clamp(max=classes) * classes + output.max(1).indices
        counts = pairs.flatten().bincount(minlength=(classes + 1) * classes)
        self._confusion = self._confusion + counts.view(-1, classes)[:classes]

    def compute(self) -> Tensor:
        both = self._confusion.diagonal()
        return (both / (self._confusion.sum(0) + self._confusion.sum(1) - both)).nanmean()
