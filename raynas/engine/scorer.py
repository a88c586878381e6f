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
from raynas.engine.calibration import has_batch_norm, is_plain_sequence
from raynas.engine.device import Arrays, autocast, choose_precision, to_tensors
from raynas.engine.faults import blaming
from raynas.engine.objectives import Objective, objective_values
from raynas.engine.racing import Race
from raynas.engine.speed import EngineSettings, Speedups
from raynas.errors import RaynasError
from raynas.private.torch import BatchNorm
from raynas.scores import Score
from raynas.space.space import SpacePath
from raynas.supernet.inputs import Example, call
from raynas.supernet.supernet import Supernet
from raynas.tasks.classification import Classification
from raynas.tasks.task import Task
from raynas.trees import gathered, in_fp32, map_tensors, tensors_in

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


def default_block(example: Example, device_type: str) -> int:
    """Return how many examples to score at once, so that a CPU's cache or a GPU is filled."""
    first = tensors_in(example.blank(1))[0]
    pixels = first[0, 0].numel() if first.ndim > 2 else first.numel()
    pixels *= 1 if first.is_floating_point() else _TOKEN
    return max(_BLOCK_PIXELS[device_type] // pixels, _SMALLEST_BLOCK)


@dataclass
class _Prefix:
    """What the first `depth` stages of a path make of each block: calibration, then validation.

    It holds as many blocks as any of its paths has needed.
    """

    depth: int
    size: int  # in bytes, once it is complete
    blocks: list[Any] = field(default_factory=list)


class Scorer:
    """A score depends only on the weights, the path and the data; `supernet` is never changed."""

    def __init__(
        self,
        supernet: Supernet,
        calibration: Split,
        validation: Split,
        settings: ScoringSettings,
        device: torch.device,
        task: Task | None = None,
    ) -> None:
        self._task, self._source = (task or Classification()).to(device), supernet
        self.supernet = copy.deepcopy(supernet).eval().requires_grad_(False)
        self._task.deploy(self.supernet)
        self._device, self._cache_mb = device, settings.cache_mb
        self.precision = choose_precision(settings.precision, device)
        self._stages, self._choices = _split_into_stages(self.supernet)
        stages = nn.ModuleList(self._stages)
        self.speedups = Speedups(
            self.supernet, device, settings, supernet.example, inference=True, stages=stages
        )

        # Any first part of this order is spread evenly over the examples, and so over the classes.
        self._order = np.argsort(np.arange(len(validation)) * _GOLDEN % 1)
        size = settings.block or default_block(supernet.example, device.type)
        self._blocks = list(validation[self._order].blocks(size, device))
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
        left = len(self._blocks) - self._calibrates
        for output, target in blocks:
            scoring.update(output, target)
            left -= 1
            if race and left:
                score = scoring.score()
                if verdict := race.verdict(self.supernet.space.canonical(path), score.running):
                    return Score(*verdict, score.loss, score.running)
        return scoring.score()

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
        keys = {p: [[p[choice] for choice in stage] for stage in self._choices] for p in twins}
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
        # Cached tensors are only ever copied, because a stage may work in place.
        x = map_tensors(torch.clone, start.blocks[index]) if start else self._blocks[index].inputs()
        for depth in range(start.depth + 1 if start else 1, len(self._stages) + 1):
            x = self._stages[depth - 1](x)
            if index == 0 and depth in forks:
                size = int(sum(tensor.nbytes for tensor in tensors_in(x)) * self._blocks_over_first)
                if size + sum(prefix.size for prefix in stack) <= self._cache_mb * 2**20:
                    stack.append(_Prefix(depth, size))
            for prefix in stack:
                if prefix.depth == depth:
                    prefix.blocks.append(map_tensors(torch.clone, x))
        return x


class _Calling(nn.Module):
    """Lets a network with several arguments stand in an `nn.Sequential`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Any) -> Any:
        return call(self.network, inputs)


def _split_into_stages(supernet: Supernet) -> tuple[list[nn.Sequential], list[list[int]]]:
    """Return the network cut before each layer with new choices, and each stage's new choices."""
    layers: list[nn.Module] = []
    for part in supernet.parts().values():
        layers += (
            _flatten(part) if supernet.normalize or is_plain_sequence(part) else [_Calling(part)]
        )
    norms = [m for layer in layers for m in layer.modules() if isinstance(m, BatchNorm)]
    if len(set(norms)) < len(norms):  # a later layer would change a cached one's statistics
        return [nn.Sequential(*layers)], [supernet.choices_in(supernet)]
    stages: list[nn.Sequential] = [nn.Sequential()]
    choices: list[list[int]] = [[]]
    met: set[int] = set()
    for layer in layers:
        if new := [choice for choice in supernet.choices_in(layer) if choice not in met]:
            stages.append(nn.Sequential())
            choices.append(new)
            met.update(new)
        stages[-1].append(layer)
    return stages, choices


def _flatten(module: nn.Module) -> list[nn.Module]:
    if not is_plain_sequence(module):
        return [module]
    return [layer for child in module for layer in _flatten(child)]


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return next(i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)
