"""The one way to score a stand-alone network, and a trial training of one.

Finalists, the front, retrainings, Tune's trainables and the palmprint study all go through it.
"""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from raynas.data.protocols import Split
from raynas.engine.calibration import has_batch_norm
from raynas.engine.device import Arrays, to_arrays, to_tensors
from raynas.engine.speed import Speedups
from raynas.engine.trainer import Diverged, Trainer
from raynas.scores import Score
from raynas.seeds import stream
from raynas.supernet.inputs import call
from raynas.tasks.task import Predict, Task
from raynas.trees import gathered, in_fp32

_STOP_MARGIN = 1  # standard errors by which a training must be below the bar to be stopped


class Evaluation(NamedTuple):
    score: Score
    guessing: Score  # what could be scored without seeing the inputs
    predictions: tuple[Any, Any] | None  # the outputs and the targets, if they were asked for


@dataclass(frozen=True)
class Judge:
    """Scores networks in fp32, each with batch-norm statistics from the `calibration` examples.

    Attributes:
        parts: The batches into which those are dealt to save memory, and then averaged over.
    """

    task: Task
    calibration: Split
    block: int
    device: torch.device
    parts: int = 1

    def calibrate(self, network: nn.Module) -> Arrays:
        """Give the network its statistics, and return them."""
        if not has_batch_norm(network):
            return {}
        twin = copy.deepcopy(network).eval()
        speedups = Speedups(twin, self.device, inference=True)
        count = len(self.calibration)
        dealt = self.calibration[np.argsort(np.arange(count) % self.parts, kind="stable")]
        blocks = dealt.blocks(math.ceil(count / self.parts), self.device)
        with torch.inference_mode(), speedups.applied(), speedups.calibration.measuring():
            for block in islice(blocks, self.parts):
                call(twin, block.inputs())
        state = twin.state_dict()
        statistics = to_arrays(
            {n: state[n] for n in state if n.endswith(("running_mean", "running_var"))}
        )
        network.load_state_dict(to_tensors(statistics), strict=False)
        return statistics

    def predictor(self, network: nn.Module) -> Predict:
        """Return a function that runs a copy of the calibrated network, as deployed, on a split."""
        twin = self.task.deploy(copy.deepcopy(network).eval())
        return partial(self._predict, twin, Speedups(twin, self.device, inference=True))

    def evaluate(self, network: nn.Module, split: Split, keep: bool = False) -> Evaluation:
        """Return a calibrated network's score on a split, and with `keep` its predictions."""
        # A random order makes each eighth a fair sample, as a standard error needs.
        order = stream(0, "evaluation").permutation(len(split))
        blocks = self.predictor(network)(split[order])
        if not keep:
            return Evaluation(*self.task.judge(blocks, len(split)), None)
        kept = list(blocks)
        return Evaluation(*self.task.judge(iter(kept), len(split)), gathered(kept, order))

    def _predict(self, network: nn.Module, speedups: Speedups, split: Split) -> Iterator[Any]:
        for block in split.blocks(self.block, self.device):
            with torch.inference_mode(), speedups.applied():
                output = call(network, block.inputs())
            yield in_fp32(output), block.target


@dataclass(frozen=True)
class Trial:
    """One short stand-alone training."""

    score: Score  # on the whole validation split
    early: float  # its merit after a third of the steps
    stopped: bool  # there, because it was below the bar or had diverged
    weights: Arrays  # with the statistics


def train_alone(
    trainer: Trainer, judge: Judge, validation: Split, bar: float, keep: bool = False
) -> tuple[Trial, Evaluation]:
    """Train to the end, unless the merit after a third is clearly below `bar`."""
    merits = []
    for steps in (math.ceil(trainer.steps / 3), trainer.steps):
        stopped = False
        try:
            trainer.fit_until(steps)
        except Diverged:
            stopped = True
        judge.calibrate(trainer.network)
        evaluation = judge.evaluate(trainer.network, validation, keep)
        score = evaluation.score
        merits.append(score.merit)
        is_weak = score.merit + _STOP_MARGIN * score.standard_error < bar
        stopped |= not math.isfinite(score.loss) or (is_weak and trainer.step < trainer.steps)
        if stopped:
            break
    return Trial(score, merits[0], stopped, to_arrays(trainer.network.state_dict())), evaluation


def scoring_seconds(network: nn.Module, judge: Judge, validation: Split) -> float:
    """Return how long calibrating and evaluating a network takes, from a few blocks."""
    began = time.monotonic()
    judge.calibrate(network)
    predict, some = judge.predictor(network), validation[: 4 * judge.block]
    prepared = time.monotonic()
    for _ in predict(some):
        pass
    return prepared - began + (time.monotonic() - prepared) * len(validation) / len(some)
