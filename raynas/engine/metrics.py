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


def balanced(logits: Tensor, labels: Tensor) -> Score:
    """The mean of the classes' recalls, over the classes that `labels` has."""
    right, classes = hits(logits, labels).numpy(force=True), labels.numpy(force=True)

    def recalls(count: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.bincount(classes[:count])
        return np.bincount(classes[:count], right[:count])[sizes > 0] / sizes[sizes > 0], sizes

    recall, sizes = recalls(len(classes))
    error = math.sqrt((recall * (1 - recall) / sizes[sizes > 0]).sum()) / len(recall)
    losses = functional.cross_entropy(logits, labels, reduction="none").numpy(force=True)
    loss = float((losses / sizes[classes]).sum() / len(recall))
    trail = tuple(float(recalls(end)[0].mean()) for end in marks(len(classes)))
    return Score(float(recall.mean()), error, math.inf if math.isnan(loss) else loss, trail)


def chance(metric: str, labels: np.ndarray) -> float:
    """Return the best score that can be expected of a guess which does not see the images."""
    if metric == "eer":
        return 0.5
    sizes = np.unique(labels, return_counts=True)[1]
    return float(sizes.max() / sizes.sum() if metric == "accuracy" else 1 / len(sizes))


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
    "balanced_accuracy": balanced,
    "arr": identification,
    "eer": verification,
}


def across_sessions(
    metric: str, probes: tuple[Tensor, Any], templates: tuple[Tensor, Any]
) -> Score:
    """From the embeddings and the labels of each."""
    measures = measure(cosine(probes[0], templates[0]), probes[1], templates[1])
    arr, eer = measures.arr.value, measures.eer.value
    value, loss = (arr, eer) if metric == "arr" else (1 - eer, 1 - arr)
    return Score(value, math.sqrt(value * (1 - value) / len(probes[1])), loss)


def _matched(embeddings: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray, float]:
    values = embeddings.nan_to_num(0, 0, 0).flatten(1).numpy(force=True)
    return leave_one_out(values, labels.numpy(force=True))


def _of_credits(accuracy: float, credits: np.ndarray, loss: float) -> Score:
    error = credits.std() / math.sqrt(len(credits))
    trail = credits.cumsum()[(ends := marks(len(credits))) - 1] / ends
    return Score(float(accuracy), float(error), float(loss), tuple(trail.tolist()))
