"""A metric's value, standard error and running values, from outputs that arrive block by block."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from raynas.scores import CHECKPOINTS, checkpoints
from raynas.trees import can_join, count_of, joined, rows_of, tensors_in

_MOST_KEPT_BYTES = 2**30


class Estimate(NamedTuple):
    value: float
    standard_error: float
    running: tuple[float, ...]  # the value after each eighth of the examples that has been seen


class Tally(Protocol):
    """Follows one metric through one pass over the examples."""

    def update(self, output: Any, target: Any) -> None: ...

    def estimate(self) -> Estimate:
        """Return the estimate from the examples so far."""


class Accumulator(Protocol):
    """The interface of a torchmetrics metric."""

    def update(self, output: Any, target: Any) -> None: ...

    def compute(self) -> Any: ...

    def reset(self) -> None: ...


class Kept:
    """Keeps a few numbers for each example, from which `judge` works out an exact estimate.

    `keep` takes a block's output and target. `judge` takes the checkpoints that have been passed,
    and then an array for each tensor that `keep` returns.
    """

    def __init__(
        self, count: int, keep: Callable[..., tuple[Tensor, ...]], judge: Callable[..., Estimate]
    ) -> None:
        self._ends, self._keep, self._judge = checkpoints(count), keep, judge
        self._blocks: list[tuple[Tensor, ...]] = []

    def update(self, output: Any, target: Any) -> None:
        self._blocks.append(self._keep(output, target))

    def estimate(self) -> Estimate:
        arrays = [torch.cat(column).numpy(force=True) for column in zip(*self._blocks, strict=True)]
        return self._judge(self._ends[self._ends <= len(arrays[0])], *arrays)


def mean_of(ends: np.ndarray, values: np.ndarray) -> Estimate:
    """Return the estimate of a metric that is the mean of a value for each example."""
    values = values.astype(float)
    with np.errstate(invalid="ignore"):
        running = values.cumsum()[ends - 1] / ends
        error = values.std() / math.sqrt(len(values))
    return Estimate(float(values.mean()), float(error), tuple(running.tolist()))


class Folded:
    """Follows any accumulator. The standard error is from its values on each eighth alone."""

    def __init__(self, count: int, accumulator: Accumulator, device: torch.device) -> None:
        self._ends = checkpoints(count).tolist()
        self._whole = _fresh(accumulator, device)
        self._fold = _fresh(accumulator, device)
        self._folds: list[float] = []
        self._seen = 0

    def update(self, output: Any, target: Any) -> None:
        self._whole.update(output, target)
        count, start = count_of(output), 0
        while start < count and len(self._folds) < CHECKPOINTS:
            stop = min(count, self._ends[len(self._folds)] - self._seen)
            self._fold.update(*(rows_of(x, slice(start, stop), count) for x in (output, target)))
            start = stop
            while self._ends[len(self._folds) :][:1] == [self._seen + stop]:
                self._close_fold()
        self._seen += count

    def estimate(self) -> Estimate:
        folds = np.array(self._folds)
        known = np.isfinite(folds)
        with np.errstate(invalid="ignore"):
            running = np.where(known, folds, 0).cumsum() / known.cumsum()
        is_racing = 0 < len(folds) < CHECKPOINTS  # a race has no use for the exact value so far
        value = float(running[-1]) if is_racing else _computed(self._whole)
        # With too few folds to tell, the error is taken to be as large as the value.
        error = folds[known].std(ddof=1) / math.sqrt(known.sum()) if known.sum() > 1 else abs(value)
        return Estimate(value, float(error), tuple(running.tolist()))

    def _close_fold(self) -> None:
        index = len(self._folds)
        is_empty = index > 0 and self._ends[index] == self._ends[index - 1]
        try:
            self._folds.append(math.nan if is_empty else _computed(self._fold))
        except ValueError:  # as for the area under a ROC curve, on a fold with one class
            self._folds.append(math.nan)
        self._fold.reset()


class Gathering:
    """An accumulator for a function of all outputs and targets at once, such as an F1 score.

    Blocks that cannot be joined, or that fill more than a gigabyte together, are judged in parts,
    and the parts' values are averaged.
    """

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = function
        self.reset()

    def reset(self) -> None:
        self._blocks: list[tuple[Any, Any]] = []
        self._bytes = 0
        self._parts: list[tuple[float, int]] = []

    def update(self, output: Any, target: Any) -> None:
        block = output, target
        if self._blocks and (
            self._bytes > _MOST_KEPT_BYTES or not can_join(self._blocks[0], block)
        ):
            self._parts.append(self._judge_blocks())
            self._blocks, self._bytes = [], 0
        self._blocks.append(block)
        self._bytes += sum(x.nbytes for x in tensors_in(block))

    def compute(self) -> float:
        values, counts = zip(*self._parts, self._judge_blocks(), strict=True)
        return float(np.average(values, weights=counts))

    def _judge_blocks(self) -> tuple[float, int]:
        output, target = joined(self._blocks)
        return float(self._function(output, target)), count_of(output)


def _fresh(accumulator: Accumulator, device: torch.device) -> Accumulator:
    fresh = copy.deepcopy(accumulator)
    if isinstance(fresh, nn.Module):
        # torchmetrics would wait for the other trainers, which are scoring other paths.
        for part in fresh.to(device).modules():
            if hasattr(part, "distributed_available_fn"):
                vars(part)["distributed_available_fn"] = bool
    fresh.reset()
    return fresh


def _computed(accumulator: Accumulator) -> float:
    with warnings.catch_warnings(action="ignore"):  # such as of a class that a fold lacks
        value = accumulator.compute()
    if isinstance(value, Tensor) and value.numel() != 1:
        raise TypeError(f"it gives {list(value.shape)} values; have it average them")
    return float(value)
