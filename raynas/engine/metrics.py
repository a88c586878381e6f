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


Metric = Callable[[Tensor, Tensor], Score]  # of outputs and labels


def classification(logits: Tensor, labels: Tensor) -> Score:
    correct = (logits.argmax(1) == labels) & logits.isfinite().all(1)
    accuracy = int(correct.sum()) / len(labels)
    loss = functional.cross_entropy(logits, labels).item()
    error = math.sqrt(accuracy * (1 - accuracy) / len(labels))
    return Score(accuracy, error, math.inf if math.isnan(loss) else loss)
