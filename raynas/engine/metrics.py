"""From a network's outputs on the validation images to its score."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional

from raynas.biometrics.leave_one_out import leave_one_out
from raynas.biometrics.measures import cosine, measure


class Score(NamedTuple):
    accuracy: float  # a fraction
    standard_error: float  # of the accuracy, from the number of images
    loss: float  # breaks ties in accuracy
    trail: tuple[float, ...] = ()  # the accuracy after each eighth of the images that it has seen
    own: tuple[float, ...] = ()  # the user's objectives

    def reported(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in REPORTED}


MARKS = 8
REPORTED = ("accuracy", "standard_error", "loss")


Metric = Callable[[Tensor, Tensor], Score]  # of outputs and labels


def marks(images: int) -> np.ndarray:
    """The numbers of images after which a trail notes the accuracy."""
    return -(-np.arange(1, MARKS + 1) * images // MARKS)


def hits(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels) & logits.isfinite().all(1)


def classification(logits: Tensor, labels: Tensor) -> Score:
    accuracy = int(hits(logits, labels).sum()) / len(labels)
    loss = functional.cross_entropy(logits, labels).item()
    error = math.sqrt(accuracy * (1 - accuracy) / len(labels))
    return Score(accuracy, error, math.inf if math.isnan(loss) else loss)


def identification(embeddings: Tensor, labels: Tensor) -> Score:
    """The rank-1 rate of each image against the others. The equal error rate breaks ties."""
    found, _, rate = _matched(embeddings, labels)
    return _of_credits(found.mean(), found, rate)


def verification(embeddings: Tensor, labels: Tensor) -> Score:
    """One minus the equal error rate over all pairs. The rank-1 rate breaks ties."""
    found, errors, rate = _matched(embeddings, labels)
    return _of_credits(1 - rate, 1 - errors, 1 - found.mean())


METRICS: dict[str, Metric] = {
    "accuracy": classification,
    "arr": identification,
    "eer": verification,
}


def across_sessions(
    metric: str, probes: tuple[Tensor, Any], templates: tuple[Tensor, Any]
) -> float:
    """From the embeddings and the labels of each."""
    measures = measure(cosine(probes[0], templates[0]), probes[1], templates[1])
    return measures.arr.value if metric == "arr" else 1 - measures.eer.value


def _matched(embeddings: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray, float]:
    values = embeddings.nan_to_num(0, 0, 0).flatten(1).numpy(force=True)
    return leave_one_out(values, labels.numpy(force=True))


def _of_credits(accuracy: float, credits: np.ndarray, loss: float) -> Score:
    error = credits.std() / math.sqrt(len(credits))
    trail = credits.cumsum()[(ends := marks(len(credits))) - 1] / ends
    return Score(float(accuracy), float(error), float(loss), tuple(trail.tolist()))
