"""From a network's outputs on the validation images to its score."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional


class Score(NamedTuple):
    accuracy: float  # a fraction
    standard_error: float  # of the accuracy, from the number of images
    loss: float  # breaks ties in accuracy
    trail: tuple[float, ...] = ()  # the accuracy after each eighth of the images that it has seen
    own: tuple[float, ...] = ()  # the user's objectives

    def reported(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in REPORTED}


REPORTED = ("accuracy", "standard_error", "loss")


Metric = Callable[[Tensor, Tensor], Score]  # of outputs and labels


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels) & logits.isfinite().all(1)


def classification(logits: Tensor, labels: Tensor) -> Score:
    accuracy = int(hits(logits, labels).sum()) / len(labels)
    loss = functional.cross_entropy(logits, labels).item()
    error = math.sqrt(accuracy * (1 - accuracy) / len(labels))
    return Score(accuracy, error, math.inf if math.isnan(loss) else loss)
