"""Identification: networks learn to classify identities, and are judged by matching embeddings."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raynas.biometrics.leave_one_out import leave_one_out
from raynas.biometrics.measures import cosine, measure
from raynas.data.images import Images
from raynas.data.protocols import Data, Split
from raynas.data.splits import TRAIN, VALIDATION
from raynas.networks.blocks import without_classifier
from raynas.scores import MetricInfo, Score, checkpoints
from raynas.tasks.classification import Classification
from raynas.tasks.tallies import mean_of
from raynas.tasks.task import Predict, Scoring, Task, as_score


class Identification(Classification):
    """Judged by `arr`, the rank-1 rate, or the equal error rate `eer`; the other breaks ties."""

    outputs = "embeddings"
    races = False  # an image's result depends on all of the others

    def __init__(self, identities: int, metric: str = "arr") -> None:
        super().__init__()
        self._identities = identities
        mode, perfect = ("max", 1) if metric == "arr" else ("min", 0)
        self.metric = MetricInfo(name=metric, mode=mode, perfect=perfect, fraction=True)  # type: ignore[arg-type]

    def scoring(self, count: int) -> Scoring:
        return _EachAgainstTheOthers(self, count)

    def guessing(self, count: int) -> Scoring:
        return super().guessing(count) if self.metric.name == "arr" else _Coin(self, count)

    def scoring_sets(
        self, data: Data, calibration: int, validation: int, rng: np.random.Generator
    ) -> tuple[Split, Split]:
        held_out = data.split(VALIDATION)
        assert isinstance(held_out, Images)
        return data.split(TRAIN).sample(calibration, rng), held_out.sample_classes(validation, rng)

    def test(
        self, predict: Predict, test: Split, other: Callable[[int], Split]
    ) -> tuple[Score, Score]:
        """The later session is matched against the whole of the first."""
        probes, identities = embedded(predict, test)
        templates, enrolled = embedded(predict, other(TRAIN), other(VALIDATION))
        measures = measure(cosine(probes, templates), identities.numpy(), enrolled.numpy())
        value = getattr(measures, self.metric.name).value
        guessing = self.guessing(len(identities))
        guessing.update(probes, identities)
        error = math.sqrt(value * (1 - value) / len(identities))
        return Score(self.metric.merit(value), error, 0), guessing.score()

    def deploy(self, network: nn.Module) -> nn.Module:
        return without_classifier(network, self._identities)


def embedded(predict: Predict, *splits: Split) -> tuple[Tensor, Tensor]:
    """Return the embeddings and the identities of the splits' images, on the CPU."""
    blocks = [(x.cpu(), y.cpu()) for split in splits for x, y in predict(split)]
    embeddings, identities = map(torch.cat, zip(*blocks, strict=True))
    return embeddings, identities


class _EachAgainstTheOthers(Scoring):
    def __init__(self, task: Task, count: int) -> None:
        super().__init__(task, count)
        self._blocks: list[tuple[Tensor, Tensor]] = []

    def update(self, output: Tensor, target: Tensor) -> None:
        self._blocks.append((output.flatten(1), target))

    def score(self) -> Score:
        embeddings, labels = (
            torch.cat(x).numpy(force=True) for x in zip(*self._blocks, strict=True)
        )
        if not np.isfinite(embeddings).all():
            return Score(-math.inf, 0, math.inf)
        found, errors, rate = leave_one_out(embeddings, labels)
        metric, ends = self._task.metric, checkpoints(len(found))
        if metric.name == "arr":
            return as_score(metric, mean_of(ends, found), float(rate))
        estimate = mean_of(ends, errors)._replace(value=float(rate))
        return as_score(metric, estimate, float(1 - found.mean()))


class _Coin(Scoring):
    """Accepting pairs at random has an equal error rate of a half."""

    def update(self, output: Any, target: Any) -> None:
        pass

    def score(self) -> Score:
        return Score(-0.5, 0, 0)
