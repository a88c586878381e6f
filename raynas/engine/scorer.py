"""Scoring paths with a supernet's weights, each path with its own batch-norm statistics."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from raynas.data.dataset import Dataset, Images
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.calibration import Calibration, is_plain_sequence
from raynas.engine.device import (
    Arrays,
    Precision,
    as_input,
    autocast,
    choose_precision,
    to_tensors,
)
from raynas.engine.kernels import fast_kernels
from raynas.engine.metrics import Metric, Score, classification
from raynas.errors import RaynasError
from raynas.schema import Section
from raynas.seeds import stream
from raynas.space.space import Path
from raynas.supernet.supernet import Supernet, to_channels_last

_BLOCK_PIXELS = {"cpu": 2**16, "cuda": 2**24}


class ScoringSettings(Section):
    calibration_images: int = Field(default=500, ge=2)
    """The training images that give a path its batch-norm statistics, as one batch."""
    validation_images: PositiveInt = 1000
    """The size of the fixed subset of the validation split that scores every path."""
    block: PositiveInt | None = None
    """The validation images in one forward pass. Default: from the image size and the device."""
    cache_mb: NonNegativeInt = 1024
    """Each actor's memory for the outputs of layers that several paths share."""
    precision: Precision = "auto"
    """`fp32`, `bf16`, or `auto` for bf16 where it is faster."""

    def images(self, dataset: Dataset, seed: int) -> tuple[Images, Images]:
        """A run's fixed calibration batch and validation subset."""
        rng = stream(seed, "scoring images")
        return (
            dataset.split(TRAIN).sample(self.calibration_images, rng),
            dataset.split(VALIDATION).sample(self.validation_images, rng),
        )


def default_block(shape: tuple[int, int, int], device_type: str) -> int:
    return max(_BLOCK_PIXELS[device_type] // (shape[1] * shape[2]), 1)


@dataclass
class _Prefix:
    """What the first `depth` stages of a path make of each batch: calibration, then validation."""

    depth: int
    size: int = 0  # in bytes, once it is complete
    batches: list[Any] = field(default_factory=list)


class Scorer:
    """A score depends only on the weights, the path and the images; `supernet` is never changed."""

    def __init__(
        self,
        supernet: Supernet,
        calibration: Images,
        validation: Images,
        settings: ScoringSettings,
        device: torch.device,
        metric: Metric = classification,
    ) -> None:
        self.supernet = copy.deepcopy(supernet).eval().requires_grad_(False)
        to_channels_last(self.supernet.to(device))
        self._cache_mb, self._device, self._metric = settings.cache_mb, device, metric
        self.precision = choose_precision(settings.precision, supernet, device, training=False)
        self._stages, self._choices = _split_into_stages(self.supernet)
        self._calibration = Calibration(nn.ModuleList(self._stages))
        block = settings.block or default_block(supernet.shape, device.type)
        self._pixels = [
            torch.tensor(calibration.pixels, device=device),
            *torch.tensor(validation.pixels, device=device).split(block),
        ]
        self._labels = torch.tensor(validation.labels, device=device)

    def load(self, weights: Arrays) -> None:
        self.supernet.load_state_dict(to_tensors(weights))

    def score(self, paths: Sequence[Path]) -> list[Score]:
        """When memory runs out, the cache shrinks. The images never do: scores depend on them."""
        functions = [self.supernet.space.function(path) for path in paths]
        scores: dict[Path, Score] = {}
        while left := [p for p, f in zip(paths, functions, strict=True) if f not in scores]:
            try:
                for function, outputs in self._run_all(left):
                    scores[function] = self._metric(outputs, self._labels)
            except torch.OutOfMemoryError:
                if not self._cache_mb:
                    raise RaynasError(
                        "one path does not fit in memory; start again with a smaller "
                        "scoring.calibration_images, scoring.block or cluster.evaluators_per_gpu"
                    ) from None
                self._cache_mb //= 4
        return [scores[function] for function in functions]

    def outputs(self, path: Path) -> Tensor:
        """The path's outputs on the validation images. `self.supernet` keeps its statistics."""
        [(_, outputs)] = self._run_all([path])
        return outputs

    def _run_all(self, paths: Sequence[Path]) -> Iterator[tuple[Path, Tensor]]:
        """Walk the trie of the paths' stages depth first, running each function once."""
        functions = {self.supernet.space.function(path): path for path in paths}
        keys = {f: [[f[choice] for choice in stage] for stage in self._choices] for f in functions}
        order = sorted(functions, key=keys.__getitem__)
        shared = [_common_length(keys[a], keys[b]) for a, b in pairwise(order)]
        stack: list[_Prefix] = []
        with fast_kernels(self.supernet):
            for index, function in enumerate(order):
                while stack and stack[-1].depth > shared[index - 1]:
                    stack.pop()
                self.supernet.select(functions[function])
                forks = set(accumulate(shared[index:], min))  # where later paths leave this one
                yield function, self._run(stack, forks)

    def _run(self, stack: list[_Prefix], forks: set[int]) -> Tensor:
        """Finish the selected path from the top of the stack, and push its forks that fit."""
        start = stack[-1] if stack else None
        kept: dict[int, _Prefix] = {}
        room = self._cache_mb * 2**20 - sum(prefix.size for prefix in stack)
        scale = sum(map(len, self._pixels)) / len(self._pixels[0])

        def forward(batch: int) -> Tensor:
            nonlocal room
            # Cached tensors are only ever copied, because a stage may work in place.
            x = _copy(start.batches[batch]) if start else as_input(self._pixels[batch])
            for depth in range(start.depth + 1 if start else 1, len(self._stages) + 1):
                x = self._stages[depth - 1](x)
                if batch == 0 and depth in forks and (size := int(_bytes(x) * scale)) <= room:
                    kept[depth] = _Prefix(depth, size)
                    room -= size
                if depth in kept:
                    kept[depth].batches.append(_copy(x))
            return x

        with torch.inference_mode(), autocast(self._device, self.precision):
            with self._calibration.measuring():
                forward(0)
            outputs = torch.cat([forward(batch) for batch in range(1, len(self._pixels))])
        stack += kept.values()
        return outputs.float()


def _split_into_stages(supernet: Supernet) -> tuple[list[nn.Sequential], list[list[int]]]:
    """The network, cut before each layer with new choices, and each stage's new choices."""
    layers = [supernet.normalize, *_flatten(supernet.network)]
    norms = [m for layer in layers for m in layer.modules() if isinstance(m, _BatchNorm)]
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


def _copy(value: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, value)


def _bytes(value: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
