"""`Task`: a loss to train by and a metric to judge by."""

import copy
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from raynas.data.protocols import Data, Split
from raynas.data.splits import TRAIN, VALIDATION
from raynas.errors import RaynasError
from raynas.scores import MetricInfo, Mode, Score
from raynas.tasks.outputs import View, choose_view
from raynas.tasks.tallies import Estimate, Folded, Gathering, Kept, Tally, mean_of
from raynas.trees import count_of, main_output, map_tensors

Function = Callable[[Any, Any], Any]  # of an output and its target
Predict = Callable[[Split], Iterator[tuple[Any, Any]]]  # yields each block's output and target

_TEMPERATURE = 4


class Task:
    """What a network is trained and judged for.

        raynas.Task(loss=F.l1_loss, metric=torchmetrics.MeanAbsoluteError())

    Args:
        loss: From `(output, target)` to the mean loss of a batch.
        metric: A torchmetrics metric, or a function of `(output, target)` that returns one value
            for each example or one for all of them. Default: the loss.
        mode: "min" or "max", unless the metric has `higher_is_better`.
        name: What the output and the report call the metric. Default: its own name.
        example: A batch of inputs, by whose first example costs are counted. Default: from the
            validation data.
        split: From one of the loaders' batches to `(input, target)`, for batches of another form.

    Attributes:
        outputs: What a deployed network gives.
        recipe: The `training` settings that it prefers, where the user has given none.
        races: Whether a score can be predicted from part of the examples.
    """

    outputs = "outputs"
    recipe: dict[str, Any] = {"optimiser": "adamw", "ramp": 0.03}  # noqa: RUF012
    races = True

    def __init__(
        self,
        loss: Function,
        metric: Any = None,
        *,
        mode: Mode | None = None,
        name: str | None = None,
        example: Any = None,
        split: Callable[[Any], tuple[Any, Any]] | None = None,
    ) -> None:
        for role, function in {"loss": loss, "metric": loss if metric is None else metric}.items():
            if isinstance(function, type):
                raise RaynasError(f"the task's {role} is a class; pass {function.__name__}()")
            if not callable(function) and not _accumulates(function):
                raise RaynasError(f"the task's {role} is {function!r}, which cannot be called")
        self._loss = loss
        self._metric: Any = loss if metric is None else metric
        self.example, self.split = example, split
        self.metric = _described(self._metric, mode, name, is_the_loss=self._metric is loss)
        self._views: dict[tuple[str, type], View] = {}

    def loss(self, output: Any, target: Any) -> Tensor:
        """Return the mean loss of a batch."""
        loss = self._loss(self._viewed("loss", self._loss, output, target), target)
        if not isinstance(loss, Tensor):
            raise RaynasError(f"the task's loss returns a {type(loss).__name__}, not a tensor")
        return loss.mean() if loss.ndim else loss

    def training_loss(self, output: Any, target: Any, smoothing: float) -> Tensor:
        """Return the loss to train by. Only a classifier's has label `smoothing`."""
        return self.loss(output, target)

    def divergence(self, output: Any, taught: Tensor, target: Any) -> Tensor:
        """Return how far an output is from a teacher's, as a mean over the batch.

        Between logits of classes that is Hinton et al.'s softened Kullback-Leibler divergence.
        Between other outputs it is the squared error, as a share of the teacher's variance.
        """
        output = main_output(output)
        if (axis := _class_axis(output, target)) is None:
            return (output - taught).square().mean() / (taught.var(correction=0) + 1e-12)
        own, other = ((x / _TEMPERATURE).log_softmax(axis) for x in (output, taught))
        return _TEMPERATURE**2 * (other.exp() * (other - own)).sum(axis).mean()

    def scoring(self, count: int) -> "Scoring":
        """Return what takes in the outputs on `count` examples, and gives their score."""
        return Scoring(self, count)

    def tally(self, count: int, output: Any, target: Any) -> tuple[Tally, View]:
        """Return a tally of the metric for blocks like this one, and how it takes their outputs."""
        metric, device = self._metric, _device_of(output)
        if _accumulates(metric):

            def trial(output: Any, target: Any) -> None:
                Folded(count, metric, device).update(output, target)

            return Folded(count, metric, device), self._view("metric", trial, output, target)
        view = self._view("metric", metric, output, target)
        value = torch.as_tensor(metric(view(output, target), target))
        if value.ndim == 0:
            return Folded(count, Gathering(metric), device), view
        if len(value) != count_of(output):
            raise RaynasError(
                f"the task's metric returns {list(value.shape)} values for {count_of(output)} "
                "examples; return one value, or one for each example"
            )
        return Kept(count, partial(_for_each_example, metric), mean_of), view

    def try_metric(self, output: Any, target: Any) -> None:
        """Raise if the metric cannot take a block, or does not give one number for it."""
        tally, view = self.tally(count_of(output), output, target)
        try:
            tally.update(view(output, target), target)
            tally.estimate()
        except ValueError:  # a few examples may be too few for it
            pass
        except (RuntimeError, TypeError) as error:
            raise RaynasError(f"the task's metric must give one number: {error}") from error

    def guessing(self, count: int) -> "Scoring":
        """Return a scoring that gives what the network would score without seeing its inputs."""
        return _Mismatched(self, count)

    def scoring_sets(
        self, data: Data, calibration: int, validation: int, rng: np.random.Generator
    ) -> tuple[Split, Split]:
        """Return so many training examples for batch-norm statistics, and so many to score on."""
        statistics = data.split(TRAIN).sample(calibration, rng)
        return statistics, data.split(VALIDATION).sample(validation, rng)

    def test(
        self, predict: Predict, test: Split, other: Callable[[int], Split]
    ) -> tuple[Score, Score]:
        """Return a network's score on the test split, and the score of guessing there."""
        return self.judge(predict(test), len(test))

    def judge(self, blocks: Iterator[tuple[Any, Any]], count: int) -> tuple[Score, Score]:
        """Return the score of blocks of outputs and targets, and the score of guessing."""
        scoring, guessing = self.scoring(count), self.guessing(count)
        for output, target in blocks:
            scoring.update(output, target)
            guessing.update(output, target)
        return scoring.score(), guessing.score()

    def deploy(self, network: nn.Module) -> nn.Module:
        """Change a trained network into what is scored and exported, and return it."""
        return network

    def to(self, device: torch.device) -> Self:
        """Return a copy whose loss and metric have their own tensors on the device."""
        twin = copy.copy(self)
        twin._loss, twin._metric = (
            copy.deepcopy(part).to(device) if isinstance(part, nn.Module) else part
            for part in (self._loss, self._metric)
        )
        return twin

    def _view(self, role: str, function: Function, output: Any, target: Any) -> View:
        if (key := (role, type(output))) not in self._views:
            self._views[key] = choose_view(function, role, output, target)
        return self._views[key]

    def _viewed(self, role: str, function: Function, output: Any, target: Any) -> Any:
        return self._view(role, function, output, target)(output, target)


class Scoring:
    """One pass of a network over `count` examples."""

    def __init__(self, task: Task, count: int) -> None:
        self._task, self._count = task, count
        self._tally: tuple[Tally, View] | None = None
        self._losses: list[Tensor] = []
        self._seen = 0

    def update(self, output: Any, target: Any) -> None:
        size = count_of(output)
        self._seen += size
        self._losses.append(size * self._task.loss(output, target))
        if not self._losses[-1].is_cuda and not self._losses[-1].isfinite():
            return  # metrics may refuse NaN, and such a network is ruled out by its loss
        self._tally = self._tally or self._task.tally(self._count, output, target)
        tally, view = self._tally
        tally.update(view(output, target), target)

    def score(self) -> Score:
        """Return the score on the examples so far."""
        loss = torch.stack(self._losses).double().sum().item() / self._seen
        if not self._tally or not math.isfinite(loss):
            return Score(-math.inf, 0, math.inf)
        return as_score(self._task.metric, self._tally[0].estimate(), loss)


class _Mismatched(Scoring):
    """Pairs each target with the output for another example."""

    def update(self, output: Any, target: Any) -> None:
        super().update(map_tensors(lambda x: x.roll(1, 0) if x.ndim else x, output), target)


def as_score(metric: MetricInfo, estimate: Estimate, loss: float) -> Score:
    if not math.isfinite(estimate.value):
        return Score(-math.inf, 0, math.inf)
    running = tuple(metric.sign * value for value in estimate.running)
    return Score(metric.merit(estimate.value), estimate.standard_error, loss, running)


def _class_axis(output: Tensor, target: Any) -> int | None:
    """Return the axis of an output that whole-numbered targets index, if there is one."""
    if not isinstance(target, Tensor) or target.is_floating_point():
        return None
    axes = (axis for axis in (1, output.ndim - 1) if 0 < axis < output.ndim)
    return next(
        (a for a in axes if output.select(a, 0).shape == target.shape and output.shape[a] > 1), None
    )


def _for_each_example(metric: Function, output: Any, target: Any) -> tuple[Tensor]:
    values = torch.as_tensor(metric(output, target)).float()
    return (values.reshape(len(values), -1).mean(1),)


def _accumulates(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


def _device_of(output: Any) -> torch.device:
    return main_output(output).device


def _described(metric: Any, mode: str | None, name: str | None, is_the_loss: bool) -> MetricInfo:
    own_name = getattr(metric, "__name__", type(metric).__name__)
    own_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", own_name).lower()
    own_name = re.sub(r"^(binary|multiclass)_accuracy$", "accuracy", own_name)
    if own_name in ("<lambda>", "partial"):
        own_name = "loss" if is_the_loss else "score"
    higher = False if is_the_loss else getattr(metric, "higher_is_better", None)
    if mode is None and higher is None:
        raise RaynasError(
            f"the metric {own_name} does not say whether higher is better; give the task "
            'mode="min" or mode="max"'
        )
    if mode not in (None, "min", "max"):
        raise RaynasError(f'mode={mode!r} must be "min" or "max"')
    maximised = mode == "max" if mode else higher
    # Only torchmetrics's accuracy is known to be a fraction; a user's own may be a percentage.
    fraction = own_name == "accuracy" and higher is not None
    return MetricInfo(
        name=name or own_name,
        mode="max" if maximised else "min",
        perfect=1 if fraction and maximised else None,
        fraction=fraction,
    )
