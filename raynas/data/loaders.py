"""A user's own splits: `data={"train": ..., "validation": ..., "test": ...}`."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from raynas.data.batch_forms import Splitter
from raynas.data.examples import BatchStream, Examples, draw_epoch
from raynas.data.splits import SPLIT_NAMES, TEST, TRAIN, VALIDATION
from raynas.errors import RaynasError, suggest
from raynas.seeds import stream
from raynas.trees import count_of, shapes_of, tensors_in

_KEYS = {"train": TRAIN, "validation": VALIDATION, "val": VALIDATION, "valid": VALIDATION}
_KEYS["test"] = TEST
_MOST_BATCHES = 100_000  # in one pass over a stream, which may be endless
_DEFAULT_BATCH = 64
_CPU = torch.device("cpu")


def are_loaders(data: Any) -> bool:
    """Return whether a `data` argument holds splits, and not settings such as `{"test": 0.2}`."""
    if not isinstance(data, Mapping) or "source" in data:
        return False
    return any(key in _KEYS and not isinstance(x, int | float | str) for key, x in data.items())


class Loaders:
    """Each split is a `DataLoader`, a `Dataset`, a tuple of tensors, or an iterable of batches.

    Attributes:
        batch: The size of the train loader's batches, if it has its own.
    """

    def __init__(self, given: Mapping[str, Any], split: Splitter | None = None) -> None:
        for key in given.keys() - _KEYS.keys():
            raise RaynasError(f"data has no split {key!r}; {suggest(key, SPLIT_NAMES[:3])}")
        sources = {_KEYS[key]: source for key, source in given.items() if source is not None}
        if not sources.keys() >= {TRAIN, VALIDATION}:
            raise RaynasError(
                'data needs both "train" and "validation": networks are compared on examples that '
                "they were not trained on"
            )
        self._splits = {kind: _opened(SPLIT_NAMES[kind], x, split) for kind, x in sources.items()}
        self._splits.setdefault(TEST, Examples("test", [], np.arange(0)))
        self.batch = _batch_size(sources[TRAIN], self._splits[TRAIN])
        if len(self._splits[TRAIN]) < 2:
            raise RaynasError("the train data has one example, and training needs at least two")
        self._check_apart()

    @cached_property
    def classes(self) -> list[str]:
        """Names for the outputs that the targets call for, which takes a pass over them."""
        labels = np.concatenate([self._splits[kind].labels for kind in (TRAIN, VALIDATION)])
        if labels.dtype.kind == "f":
            return [str(index) for index in range(labels.shape[1] if labels.ndim > 1 else 1)]
        names = getattr(getattr(self._splits[TRAIN], "dataset", None), "classes", ())
        return list(map(str, names if len(names) > labels.max() else range(labels.max() + 1)))

    def split(self, split: int) -> Examples | BatchStream:
        return self._splits[split]

    def first_batches(self, split: int) -> list[tuple[Any, Any]]:
        """Return the input and the target of a few small batches, the same ones each time."""
        return [(b.stored, b.target) for b in islice(self._splits[split].blocks(4, _CPU), 8)]

    def fingerprint(self) -> str:
        """The splits' sizes count, and so do their first examples if those are repeatable."""
        digest = hashlib.sha256()
        for kind, split in sorted(self._splits.items()):
            first, again = (_digest(self.first_batches(kind)) for _ in range(2))
            digest.update(f"{len(split)} {first if first == again else ''} ".encode())
        return digest.hexdigest()

    def describe(self) -> str:
        train, validation, test = (len(self._splits[kind]) for kind in (TRAIN, VALIDATION, TEST))
        inputs, _ = self.first_batches(VALIDATION)[0]
        shapes = ", ".join("x".join(map(str, shape)) or "a scalar" for shape in shapes_of(inputs))
        return (
            f"{train:,} training, {validation:,} validation and {test:,} test examples, with "
            f"inputs of {shapes}"
        )

    def settled(self) -> dict[str, Any]:
        return {}

    def split_table(self) -> pa.Table:
        kinds = [(row, kind) for kind, x in sorted(self._splits.items()) for row in range(len(x))]
        names = [f"row {row}" for row, _ in kinds]
        return pa.table({"name": names, "split": [SPLIT_NAMES[kind] for _, kind in kinds]})

    def _check_apart(self) -> None:
        """Refuse splits that take the same rows of one data set, or that are one stream."""
        origins = {kind: _origin(split) for kind, split in self._splits.items() if len(split)}
        for first, second in ((TRAIN, VALIDATION), (TRAIN, TEST), (VALIDATION, TEST)):
            if second in origins and origins[first][0] == origins[second][0]:
                shared = np.intersect1d(origins[first][1], origins[second][1])
                if len(shared):
                    raise RaynasError(
                        f"the {SPLIT_NAMES[first]} and {SPLIT_NAMES[second]} data share "
                        f"{len(shared):,} examples, so scores would be too high; split the data "
                        "set first, as with torch.utils.data.random_split"
                    )


def _opened(name: str, source: Any, split: Splitter | None) -> Examples | BatchStream:
    if isinstance(source, Iterator):
        raise RaynasError(f"the {name} data can be read only once; pass a Dataset or a DataLoader")
    if isinstance(source, tuple) and all(isinstance(x, Tensor | np.ndarray) for x in source):
        if len(set(map(len, source))) > 1:
            raise RaynasError(f"the {name} data's arrays have {list(map(len, source))} rows")
        source = TensorDataset(*map(_as_tensor, source))
    if isinstance(source, IterableDataset):
        source = DataLoader(source, _DEFAULT_BATCH)
    opened: Examples | BatchStream
    is_plain = not isinstance(source, str | Mapping | Tensor | np.ndarray)
    if isinstance(source, DataLoader):
        streams = isinstance(source.dataset, IterableDataset) or source.batch_sampler is None
        opened = _streamed(name, source, split) if streams else _indexed(name, source, split)
    elif is_plain and hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        opened = Examples(name, source, np.arange(len(source)), split=split)
    elif is_plain and isinstance(source, Iterable):
        opened = _streamed(name, source, split)
    else:
        kind = type(source).__name__
        raise RaynasError(f"the {name} data is a {kind}, not a Dataset or a DataLoader")
    if not len(opened):
        raise RaynasError(f"the {name} data is empty")
    return opened


def _as_tensor(array: Any) -> Tensor:
    """NumPy's default float is 64 bits wide, and that of torch's layers 32."""
    is_default = isinstance(array, np.ndarray) and array.dtype == np.float64
    return torch.as_tensor(array, dtype=torch.float32 if is_default else None)


def _indexed(name: str, loader: DataLoader, split: Splitter | None) -> Examples:
    sampler: Any = loader.sampler if loader.batch_size else loader.batch_sampler
    size = len(loader.dataset)  # type: ignore[arg-type]
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    if (shuffles or type(sampler) is SequentialSampler) and len(sampler) == size:
        sampler, rows = None, np.arange(size)
    else:
        rows = np.sort(np.hstack([[], *draw_epoch(sampler, name, stream(0, "rows"))]).astype(int))
    examples = Examples(name, loader.dataset, rows, loader.collate_fn, split, sampler)
    return replace(examples, workers=loader.num_workers, initialise_worker=loader.worker_init_fn)


def _streamed(name: str, source: Iterable[Any], split: Splitter | None) -> BatchStream:
    unmeasured = BatchStream(name, source, (), split)
    sizes = tuple(count_of(x) for x, _ in islice(unmeasured.read(0), _MOST_BATCHES + 1))
    if len(sizes) > _MOST_BATCHES:
        raise RaynasError(
            f"the {name} data yields more than {_MOST_BATCHES:,} batches; make one pass over it "
            "end sooner, or use a map-style Dataset"
        )
    return replace(unmeasured, sizes=sizes)


def _batch_size(source: Any, split: Examples | BatchStream) -> int | None:
    if isinstance(split, BatchStream):
        return max(len(split) // len(split.sizes), 2)
    if not isinstance(source, DataLoader):
        return None
    batches = source.batch_size or len(draw_epoch(split.sampler, "train", stream(0, "rows")))
    return max(source.batch_size or len(split) // batches, 2)


def _origin(split: Examples | BatchStream) -> tuple[object, np.ndarray]:
    """Return what identifies the data set behind any subsets, and the split's rows in it."""
    if isinstance(split, BatchStream):
        return id(split.source), np.arange(len(split))
    dataset, rows = split.dataset, split.rows
    while isinstance(dataset, Subset):
        rows = np.asarray(dataset.indices)[rows]
        dataset = dataset.dataset
    if type(dataset) is TensorDataset:
        return [(x.data_ptr(), x.stride()) for x in dataset.tensors], rows
    return id(dataset), rows


def _digest(batches: Any) -> str:
    """Values are rounded, since another processor may round a transform's results differently."""
    digest = hashlib.sha256()
    for x in tensors_in(batches):
        # Weighted by place, so that the same values in another order give another digest.
        values = (x if x.dtype == torch.bool else x.abs()).double().flatten()
        size = (values * torch.linspace(1, 2, len(values))).mean().item()
        digest.update(f"{list(x.shape)} {x.dtype} {size:.3g}".encode())
    return digest.hexdigest()
