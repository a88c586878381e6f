"""Classification, judged by accuracy or by balanced accuracy."""

import math
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional

from raynas.data.protocols import Data, Split
from raynas.data.splits import TRAIN, VALIDATION
from raynas.scores import MetricInfo, Score
from raynas.tasks.outputs import View
from raynas.tasks.tallies import Estimate, Kept, Tally, mean_of
from raynas.tasks.task import Scoring, Task
from raynas.trees import main_output

_SKEW = 2  # classes are skewed if the commonest has so many times the examples of the rarest


class Classification(Task):
    """With `balanced`, the metric is the mean of the classes' recalls."""

    outputs = "logits"

    def __init__(self, balanced: bool = False) -> None:
        super().__init__(functional.cross_entropy)
        self._balanced = balanced
        name = "balanced_accuracy" if balanced else "accuracy"
        self.metric = MetricInfo(name=name, mode="max", perfect=1, fraction=True)
        self.recipe = {"balance": balanced}

    def training_loss(self, output: Any, target: Tensor, smoothing: float) -> Tensor:
        return functional.cross_entropy(main_output(output), target, label_smoothing=smoothing)

    def tally(self, count: int, output: Any, target: Any) -> tuple[Tally, View]:
        return Kept(count, _hits, mean_recall if self._balanced else _accuracy), _logits

    def guessing(self, count: int) -> Scoring:
        return _CommonestClass(self, count)

    def scoring_sets(
        self, data: Data, calibration: int, validation: int, rng: np.random.Generator
    ) -> tuple[Split, Split]:
        if not self._balanced:
            return super().scoring_sets(data, calibration, validation, rng)
        counts = {TRAIN: calibration, VALIDATION: validation}
        first, second = (_evenly(data.split(kind), count, rng) for kind, count in counts.items())
        return first, second


class _CommonestClass(Scoring):
    def __init__(self, task: Task, count: int) -> None:
        super().__init__(task, count)
        self._labels: list[int] = []

    def update(self, output: Any, target: Tensor) -> None:
        self._labels += target.tolist()

    def score(self) -> Score:
        sizes = np.unique(self._labels, return_counts=True)[1]
        plain = self._task.metric.name == "accuracy"
        return Score(float(sizes.max() / sizes.sum() if plain else 1 / len(sizes)), 0, 0)


def is_skewed(labels: np.ndarray) -> bool:
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(sizes.max() >= _SKEW * sizes.min())


def mean_recall(ends: np.ndarray, hits: np.ndarray, labels: np.ndarray) -> Estimate:
    """Return the balanced accuracy, over the classes that `labels` has."""

    def recalls(count: int) -> tuple[np.ndarray, np.ndarray]:
        sizes = np.bincount(labels[:count])
        right = np.bincount(labels[:count], hits[:count])
        return right[sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]

    recall, sizes = recalls(len(labels))
    error = math.sqrt((recall * (1 - recall) / sizes).sum()) / len(recall)
    running = tuple(float(recalls(end)[0].mean()) for end in ends)
    return Estimate(float(recall.mean()), error, running)


def _accuracy(ends: np.ndarray, hits: np.ndarray, labels: np.ndarray) -> Estimate:
    return mean_of(ends, hits)


def _hits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return logits.argmax(1) == labels, labels


def _logits(output: Any, target: Any) -> Tensor:
    return main_output(output)


def _evenly(split: Split, count: int, rng: np.random.Generator) -> Split:
    """Return `count` examples, taken from the classes in turn for as long as each has any left."""
    labels = split.labels
    rows = rng.permutation(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    turn = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    chosen = np.sort(rows[np.lexsort((rng.random(len(rows)), turn))[:count]])
    return split[chosen].sample(count, rng)
