"""Scoring paths with a supernet's weights, each path with its own batch-norm statistics."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from raynas.data.protocols import Split
from raynas.engine.calibration import has_batch_norm
from raynas.engine.device import Arrays, autocast, choose_precision, to_tensors
from raynas.engine.distillation import Teacher
from raynas.engine.faults import blaming
from raynas.engine.objectives import Objective, objective_values
from raynas.engine.prefixes import Chain, Replay, Stages
from raynas.engine.racing import Race
from raynas.engine.speed import EngineSettings, Speedups
from raynas.engine.wiring import Wiring
from raynas.errors import RaynasError
from raynas.scores import Score
from raynas.space.space import SpacePath
from raynas.supernet.inputs import Example
from raynas.supernet.supernet import Supernet, may_run_other_code
from raynas.tasks.classification import Classification
from raynas.tasks.task import Task
from raynas.trees import count_of, gathered, in_fp32, tensors_in

_BLOCK_PIXELS = {"cpu": 2**16, "cuda": 2**24}
_SMALLEST_BLOCK = 8  # examples; with fewer, Python's time for each layer shows
_TOKEN = 32  # pixels that an integer input counts for, since it is embedded
_GOLDEN = (5**0.5 - 1) / 2


class ScoringSettings(EngineSettings):
    metric: Literal["auto", "accuracy", "balanced_accuracy", "arr", "eer"] = "auto"
    """`accuracy`, or `balanced_accuracy` on skewed classes. With `data.layout`, `arr` or `eer`."""
    calibration_images: int = Field(default=500, ge=2)
    """The training examples that give a path its batch-norm statistics, as one batch."""
    validation_images: PositiveInt = 1000
    """The size of the fixed subset of the validation split that scores every path."""
    block: PositiveInt | None = None
    """The most validation examples in one pass. Default: by their size, the device and memory."""
    cache_mb: NonNegativeInt = 1024
    """Each actor's memory for the outputs of layers that several paths share."""


def default_block(example: Example, device_type: str, resized: bool = False) -> int:
    """Return how many examples to score at once, so that a CPU's cache or a GPU is filled.

    Images that are `resized` by each path are taken to have half of their side.
    """
    first = tensors_in(example.blank(1))[0]
    pixels = first[0, 0].numel() if first.ndim > 2 else first.numel()
    pixels *= 1 if first.is_floating_point() else _TOKEN
    return max(_BLOCK_PIXELS[device_type] // pixels, _SMALLEST_BLOCK) * (4 if resized else 1)


@dataclass
class _Prefix:
    """What the first `depth` stages of a path make of each block: calibration, then validation.

    It holds as many blocks as any of its paths has needed.
    """

    depth: int
    size: int  # in bytes, once it is complete
    blocks: list[Any] = field(default_factory=list)


class Scorer:
    """A score depends only on the weights, the path and the data; `supernet` is never changed.

    With a `teacher`, a score also has the path's divergence from it.
    """

    def __init__(
        self,
        supernet: Supernet,
        calibration: Split,
        validation: Split,
        settings: ScoringSettings,
        device: torch.device,
        task: Task | None = None,
        teacher: Teacher | None = None,
    ) -> None:
        self._task, self._source = (task or Classification()).to(device), supernet
        self.supernet = copy.deepcopy(supernet).eval().requires_grad_(False)
        self._task.deploy(self.supernet)
        self._device, self._cache_mb = device, settings.cache_mb
        self.precision = choose_precision(settings.precision, device)
        chain, wiring = Chain(self.supernet), None
        self._stages: Stages = chain
        if supernet.work or (settings.is_eager and may_run_other_code(supernet.network)):
            wiring = Wiring(self.supernet, supernet.example)
            replay = Replay(self.supernet, wiring)
            self._stages = replay if len(replay.choices) > len(chain.choices) else chain
        self.speedups = Speedups(
            *(self.supernet, device, settings, supernet.example),
            inference=True,
            stages=chain.stages if self._stages is chain else None,
            wiring=wiring,
        )

        # Any first part of this order is spread evenly over the examples, and so over the classes.
        self._order = np.argsort(np.arange(len(validation)) * _GOLDEN % 1)
        size = settings.block or default_block(supernet.example, device.type, bool(supernet.resize))
        self._blocks = list(validation[self._order].blocks(size, device))
        self._taught = [teacher(block.inputs()) for block in self._blocks] if teacher else []
        self._calibrates = has_batch_norm(supernet)
        if self._calibrates:
            self._blocks.insert(0, next(calibration.blocks(len(calibration), device)))
        # The examples of all blocks, as a multiple of the first's.
        sizes = [len(tensors_in(block.stored)[0]) for block in self._blocks]
        self._blocks_over_first = sum(sizes) / sizes[0]

    def load(self, weights: Arrays) -> None:
        self.supernet.load_state_dict(to_tensors(weights))

    def score(
        self,
        paths: Sequence[SpacePath],
        race: Race | None = None,
        objectives: Mapping[str, Objective] | None = None,
    ) -> list[Score]:
        """Return each path's score. If memory runs out, the cache shrinks; no score changes."""
        scores: dict[SpacePath, Score] = {}
        while left := [path for path in paths if path not in scores]:
            try:
                for twins, blocks in self._walk(left):
                    if objectives:
                        scores |= self._with_objectives(twins, list(blocks), objectives)
                    else:
                        scores |= dict.fromkeys(twins, self._judge(twins[0], blocks, race))
            except torch.OutOfMemoryError:
                if not self._cache_mb:
                    raise RaynasError(
                        "one path does not fit in memory; start again with a smaller "
                        "scoring.calibration_images, scoring.block or cluster.evaluators_per_gpu"
                    ) from None
                self._cache_mb //= 4
        return [scores[path] for path in paths]

    def outputs(self, path: SpacePath) -> Any:
        """Return the path's outputs on the validation examples, in their order."""
        [outputs] = [gathered(list(blocks), self._order)[0] for _, blocks in self._walk([path])]
        return outputs

    def extract(self, path: SpacePath) -> nn.Module:
        """Return the path as a network of its own, with the weights that were loaded last."""
        return self._source.extract(path, self.supernet)

    def _judge(self, path: SpacePath, blocks: Iterator[Any], race: Race | None) -> Score:
        scoring = self._task.scoring(len(self._order))
        left, divergence = len(self._blocks) - self._calibrates, None
        for index, (output, target) in enumerate(blocks):
            scoring.update(output, target)
            if self._taught:
                own = self._task.divergence(output, self._taught[index], target)
                divergence = (divergence or 0) + count_of(output) * float(own) / len(self._order)
            left -= 1
            if race and left:
                score = scoring.score()
                if verdict := race.verdict(self.supernet.space.canonical(path), score.running):
                    return Score(*verdict, score.loss, score.running)
        return scoring.score()._replace(divergence=divergence)

    def _with_objectives(
        self, twins: list[SpacePath], blocks: list[Any], objectives: Mapping[str, Objective]
    ) -> dict[SpacePath, Score]:
        score, space = self._judge(twins[0], iter(blocks), None), self.supernet.space
        outputs, targets = gathered(blocks, self._order)
        scores = {}
        for path in twins:
            facts = {"architecture": space.architecture(path), **space.cost(path)}
            module = partial(self.extract, path)
            values = objective_values(objectives, module, outputs=outputs, targets=targets, **facts)
            scores[path] = score._replace(objectives=values)
        return scores

    def _walk(self, paths: Sequence[SpacePath]) -> Iterator[tuple[list[SpacePath], Iterator[Any]]]:
        """Walk the trie of the paths' stages depth first.

        Yield each set of paths that compute the same, with their blocks' outputs and targets.
        """
        twins = defaultdict(list)
        for path in paths:
            twins[self.supernet.space.canonical(path)].append(path)
        keys = {p: [[p[c] for c in stage] for stage in self._stages.choices] for p in twins}
        order = sorted(twins, key=keys.__getitem__)
        shared = [_common_length(keys[a], keys[b]) for a, b in pairwise(order)]
        stack: list[_Prefix] = []
        with self.speedups.applied():
            for index, canonical in enumerate(order):
                while stack and stack[-1].depth > shared[index - 1]:
                    stack.pop()
                forks = set(accumulate(shared[index:], min))  # where later paths leave this one
                yield twins[canonical], self._run(twins[canonical][0], stack, forks)

    def _run(self, path: SpacePath, stack: list[_Prefix], forks: set[int]) -> Iterator[Any]:
        self.supernet.select(path)
        for index, block in enumerate(self._blocks):
            measures = self._calibrates and index == 0
            with (
                blaming(
                    self.supernet, lambda: f"the path {self.supernet.space.architecture(path)}"
                ),
                torch.inference_mode(),
                autocast(self._device, self.precision),
                self.speedups.calibration.measuring() if measures else nullcontext(),
            ):
                output = self._forward(stack, forks, index)
            if not measures:
                yield in_fp32(output), block.target

    def _forward(self, stack: list[_Prefix], forks: set[int], index: int) -> Any:
        """Finish a block from the deepest prefix that has it. The first pushes forks that fit."""
        start = next((p for p in reversed(stack) if index < len(p.blocks)), None)
        depth, state = (start.depth, start.blocks[index]) if start else (0, None)
        kept = forks if index == 0 else {prefix.depth for prefix in stack}
        output, states = self._stages.run(self._blocks[index].inputs, depth, state, kept)
        for depth, state in states.items():
            if index == 0:
                held = sum(tensor.untyped_storage().nbytes() for tensor in tensors_in(state))
                size = int(held * self._blocks_over_first)
                if size + sum(prefix.size for prefix in stack) <= self._cache_mb * 2**20:
                    stack.append(_Prefix(depth, size))
            for prefix in stack:
                if prefix.depth == depth:
                    prefix.blocks.append(state)
        return output


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next(i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)
