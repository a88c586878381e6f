"""Scoring paths with a supernet's weights, each path with its own batch-norm statistics."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from raynas.data.dataset import Dataset
from raynas.data.images import Images
from raynas.data.splits import TRAIN, VALIDATION
from raynas.engine.acceleration import Accelerator, EngineSettings
from raynas.engine.calibration import Calibration, is_plain_sequence
from raynas.engine.device import Arrays, as_input, autocast, choose_precision, to_tensors
from raynas.engine.faults import blaming
from raynas.engine.metrics import METRICS, Metric, Score, classification, hits, marks
from raynas.engine.objectives import Objective, own_values
from raynas.engine.racing import Race, Verdict
from raynas.errors import RaynasError
from raynas.networks.blocks import without_classifier
from raynas.seeds import stream
from raynas.space.space import SpacePath
from raynas.supernet.supernet import Supernet, to_channels_last

_BLOCK_PIXELS = {"cpu": 2**16, "cuda": 2**24}
_SMALLEST_BLOCK = 8  # images; with fewer, Python's time for each layer shows
_GOLDEN = (5**0.5 - 1) / 2


class ScoringSettings(EngineSettings):
    metric: Literal["auto", "accuracy", "balanced_accuracy", "arr", "eer"] = "auto"
    """`accuracy`, or `balanced_accuracy` on skewed classes. With `data.layout`, `arr` or `eer`."""
    calibration_images: int = Field(default=500, ge=2)
    """The training images that give a path its batch-norm statistics, as one batch."""
    validation_images: PositiveInt = 1000
    """The size of the fixed subset of the validation split that scores every path."""
    block: PositiveInt | None = None
    """The most validation images in one pass. Default: by the image size, device and memory."""
    cache_mb: NonNegativeInt = 1024
    """Each actor's memory for the outputs of layers that several paths share."""

    @property
    def matches(self) -> bool:
        """Whether networks are judged by matching their embeddings, not by their classes."""
        return self.metric in ("arr", "eer")

    @property
    def title(self) -> str:
        return {"arr": "ARR", "eer": "1 - EER"}.get(self.metric, self.metric.replace("_", " "))

    def images(self, dataset: Dataset, seed: int) -> tuple[Images, Images]:
        """A run's fixed calibration batch and validation subset."""
        rng = stream(seed, "scoring images")
        training, validation = dataset.split(TRAIN), dataset.split(VALIDATION)
        if self.metric == "balanced_accuracy":  # a rare class counts as much as a common one
            training = training[_evenly(training.labels, self.calibration_images, rng)]
            validation = validation[_evenly(validation.labels, self.validation_images, rng)]
        sample = Images.sample_classes if self.matches else Images.sample
        return (
            training.sample(self.calibration_images, rng),
            sample(validation, self.validation_images, rng),
        )


def _evenly(labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `count` rows, taken from the classes in turn for as long as each has any left."""
    rows = rng.permutation(len(labels))
    rows = rows[np.argsort(labels[rows], kind="stable")]
    turn = np.arange(len(rows)) - np.searchsorted(labels[rows], labels[rows])
    return np.sort(rows[np.lexsort((rng.random(len(rows)), turn))[:count]])


def default_block(shape: tuple[int, int, int], device_type: str) -> int:
    return max(_BLOCK_PIXELS[device_type] // (shape[1] * shape[2]), _SMALLEST_BLOCK)


@dataclass
class _Prefix:
    """What the first `depth` stages of a path make of each batch: calibration, then validation.

    It holds as many batches as any of its paths has needed.
    """

    depth: int
    size: int  # in bytes, once it is complete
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
        metric: Metric | None = None,
    ) -> None:
        self.supernet = copy.deepcopy(supernet).eval().requires_grad_(False)
        to_channels_last(self.supernet.to(device))
        self._source, self._cache_mb = supernet, settings.cache_mb
        self._device, self._metric = device, metric or METRICS.get(settings.metric, classification)
        if settings.matches:
            without_classifier(self.supernet, supernet.output_shape[0])
        self.precision = choose_precision(settings.precision, device)
        self.accelerator = Accelerator(self.supernet, supernet.shape, settings, device)
        self._stages, self._choices = _split_into_stages(self.supernet)
        stages = nn.ModuleList(self._stages)
        self._calibration = Calibration(stages, self.accelerator.active)
        self.accelerator.take_over(stages, lambda: self._calibration.is_measuring)

        # Any first part of this order is spread evenly over the images, and so over the classes.
        order = np.argsort(np.arange(len(validation)) * _GOLDEN % 1)
        block = settings.block or default_block(supernet.shape, device.type)
        self._pixels = [
            torch.tensor(calibration.pixels, device=device),
            *torch.tensor(validation.pixels[order], device=device).split(block),
        ]
        self._labels = torch.tensor(validation.labels[order], device=device)
        self._as_given = torch.tensor(np.argsort(order), device=device)
        self._marks = marks(len(validation))

    def load(self, weights: Arrays) -> None:
        self.supernet.load_state_dict(to_tensors(weights))

    def score(
        self,
        paths: Sequence[SpacePath],
        race: Race | None = None,
        objectives: Mapping[str, Objective] | None = None,
    ) -> list[Score]:
        """When memory runs out, the cache shrinks. The images never do: scores depend on them."""
        scores: dict[SpacePath, Score] = {}
        while left := [path for path in paths if path not in scores]:
            try:
                for twins, outputs, verdict in self._run_all(left, race):
                    score = self._metric(outputs, self._labels[: len(outputs)])
                    score = Score(
                        *(verdict or score[:2]), score.loss, score.trail or self._trail(outputs)
                    )
                    for path in twins:
                        own = self._own(objectives, path, outputs) if objectives else ()
                        scores[path] = score._replace(own=own)
            except torch.OutOfMemoryError:
                if not self._cache_mb:
                    raise RaynasError(
                        "one path does not fit in memory; start again with a smaller "
                        "scoring.calibration_images, scoring.block or cluster.evaluators_per_gpu"
                    ) from None
                self._cache_mb //= 4
        return [scores[path] for path in paths]

    def outputs(self, path: SpacePath) -> Tensor:
        """The path's outputs on the validation images. `self.supernet` keeps its statistics."""
        [(_, outputs, _)] = self._run_all([path], None)
        return outputs[self._as_given]

    def _trail(self, outputs: Tensor) -> tuple[float, ...]:
        ends = self._marks[self._marks <= len(outputs)]
        counts = hits(outputs, self._labels[: len(outputs)]).cumsum(0).numpy(force=True)
        return tuple((counts[ends - 1] / ends).tolist())

    def _own(
        self, objectives: Mapping[str, Objective], path: SpacePath, outputs: Tensor
    ) -> tuple[float, ...]:
        return own_values(
            objectives,
            partial(self._source.extract, path, self.supernet),
            architecture=self.supernet.space.architecture(path),
            logits=outputs[self._as_given].cpu(),
            labels=self._labels[self._as_given].cpu(),
            **self.supernet.space.cost(path),
        )

    def _run_all(
        self, paths: Sequence[SpacePath], race: Race | None
    ) -> Iterator[tuple[list[SpacePath], Tensor, Verdict | None]]:
        """Walk the trie of the paths' stages depth first, running each function once.

        Gives the function's paths, its outputs, and the race's verdict if that cut them short.
        """
        functions = defaultdict(list)
        for path in paths:
            functions[self.supernet.space.canonical(path)].append(path)
        keys = {f: [[f[choice] for choice in stage] for stage in self._choices] for f in functions}
        order = sorted(functions, key=keys.__getitem__)
        shared = [_common_length(keys[a], keys[b]) for a, b in pairwise(order)]
        stack: list[_Prefix] = []
        with self.accelerator.applied():
            for index, function in enumerate(order):
                while stack and stack[-1].depth > shared[index - 1]:
                    stack.pop()
                self.supernet.select(functions[function][0])
                forks = set(accumulate(shared[index:], min))  # where later paths leave this one
                judge = partial(race.verdict, function) if race else None
                with blaming(self.supernet, partial(self._name_of, functions[function][0])):
                    outputs, verdict = self._run(stack, forks, judge)
                yield functions[function], outputs, verdict

    def _name_of(self, path: SpacePath) -> str:
        return f"the path {self.supernet.space.architecture(path)}"

    def _run(
        self, stack: list[_Prefix], forks: set[int], judge: Callable[..., Any] | None
    ) -> tuple[Tensor, Verdict | None]:
        outputs, verdict = [], None
        with torch.inference_mode(), autocast(self._device, self.precision):
            with self._calibration.measuring():
                self._forward(stack, forks, 0)
            for batch in range(1, len(self._pixels)):
                outputs.append(self._forward(stack, forks, batch).float())
                last = batch == len(self._pixels) - 1
                if judge and not last and (verdict := judge(self._trail(torch.cat(outputs)))):
                    break
        return torch.cat(outputs), verdict

    def _forward(self, stack: list[_Prefix], forks: set[int], batch: int) -> Tensor:
        """Finish a batch from the deepest prefix that has it. The first pushes forks that fit."""
        start = next((p for p in reversed(stack) if batch < len(p.batches)), None)
        # Cached tensors are only ever copied, because a stage may work in place.
        x = _copy(start.batches[batch]) if start else as_input(self._pixels[batch])
        for depth in range(start.depth + 1 if start else 1, len(self._stages) + 1):
            x = self._stages[depth - 1](x)
            if batch == 0 and depth in forks:
                size = _bytes(x) * sum(map(len, self._pixels)) // len(self._pixels[0])
                if size + sum(prefix.size for prefix in stack) <= self._cache_mb * 2**20:
                    stack.append(_Prefix(depth, size))
            for prefix in stack:
                if prefix.depth == depth:
                    prefix.batches.append(_copy(x))
        return x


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
