"""A split of a user's own: a map-style `Dataset`, or anything that yields whole batches."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from raynas.data.augmentation import Augmentation
from raynas.data.batch_forms import Splitter, input_and_target, running_user_code
from raynas.data.ordering import Order, Prefetcher
from raynas.data.protocols import Batches, Block, Share
from raynas.errors import RaynasError
from raynas.seeds import stream
from raynas.trees import can_join, count_of, joined, map_tensors, rows_of, tensors_in, to_device

_CPU = torch.device("cpu")
_copied = partial(map_tensors, torch.clone)


def _block(batch: tuple[Any, Any], device: torch.device) -> Block:
    inputs, target = to_device(batch, device)
    return Block(inputs, target, _copied)


class _UserSplit:
    def blocks(self, size: int, device: torch.device) -> Iterator[Block]:
        raise NotImplementedError

    @cached_property
    def labels(self) -> np.ndarray:
        """All targets, which takes one pass over the examples."""
        return torch.cat([tensors_in(b.target)[0] for b in self.blocks(256, _CPU)]).numpy()


@dataclass(frozen=True)
class Examples(_UserSplit):
    """Some `rows` of a map-style data set.

    Attributes:
        sampler: The loader's own, if it does more than shuffle. It yields rows or lists of rows.
        workers: The processes that load training batches ahead.
    """

    name: str
    dataset: Any
    rows: np.ndarray
    collate: Callable[[Any], Any] = default_collate
    split: Splitter | None = None
    sampler: Any = None
    workers: int = 0
    initialise_worker: Any = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows], sampler=None)

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        rows = self.rows[np.sort(rng.permutation(len(self))[:count])]
        with running_user_code(self.name, rng):
            # Copies, since a view would take the whole of its tensor along to the actors.
            if self._is_plain_tensors:
                held: Any = TensorDataset(*self.dataset[torch.tensor(rows)])
            else:
                held = [_copied(example) for example in self._fetch(rows)]
        return replace(self, dataset=held, rows=np.arange(len(rows)), sampler=None, workers=0)

    def blocks(self, size: int, device: torch.device) -> Iterator[Block]:
        for start in range(0, len(self), size):
            batch = self.load(self.rows[start : start + size], stream(0, "block", start))
            yield _block(batch, device)

    def batches(
        self, size: int, augmentation: Augmentation, seed: int, device: torch.device
    ) -> Batches:
        return _ExampleBatches(self, size, bool(augmentation.balance), seed, device)

    def load(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[Any, Any]:
        """Return the input and the target of a batch of the data set's rows."""
        with running_user_code(self.name, rng):
            if self._is_plain_tensors:
                return input_and_target(self.dataset[torch.tensor(rows)], self.split)
            return input_and_target(self.collate(self._fetch(rows)), self.split)

    @property
    def _is_plain_tensors(self) -> bool:
        return type(self.dataset) is TensorDataset and self.collate is default_collate

    def _fetch(self, rows: np.ndarray) -> list[Any]:
        if several := getattr(self.dataset, "__getitems__", None):
            return several(rows.tolist())
        return [self.dataset[row] for row in rows.tolist()]


def draw_epoch(sampler: Any, name: str, rng: np.random.Generator) -> list[Any]:
    """Return what a sampler yields in one epoch. Its randomness comes from `rng` alone."""
    sampler = _reseeded(sampler, int(rng.integers(2**31)))
    with running_user_code(name, rng):
        return list(sampler)


def _reseeded(sampler: Any, seed: int) -> Any:
    """Return a copy of a sampler, or of a loader, with `seed` for its generators and epoch."""
    sampler = copy.copy(sampler)
    if isinstance(getattr(sampler, "generator", None), torch.Generator):
        vars(sampler)["generator"] = torch.Generator().manual_seed(seed)
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(seed)
    for name in ("sampler", "batch_sampler"):
        if getattr(sampler, "__dict__", {}).get(name) is not None:
            vars(sampler)[name] = _reseeded(vars(sampler)[name], seed)
    return sampler


class _SamplerOrder(Order):
    def __init__(self, examples: Examples, size: int, seed: int) -> None:
        super().__init__(len(examples), size, seed)
        self._examples = examples

    def _draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        drawn = draw_epoch(self._examples.sampler, self._examples.name, rng)
        if np.ndim(drawn[0]) == 0:
            return self._cut(np.array(drawn))
        # Batch norm cannot train on one example, so such a batch has it twice.
        return [np.resize(rows, max(len(rows), 2)) for rows in drawn]


class _ExampleBatches:
    def __init__(
        self, examples: Examples, size: int, balance: bool, seed: int, device: torch.device
    ) -> None:
        self._examples, self._seed, self._device = examples, seed, device
        if examples.sampler is None:
            self._order = Order(len(examples), size, seed, examples.labels if balance else None)
        else:
            self._order = _SamplerOrder(examples, size, seed)
        self._places = np.full(len(examples.dataset), -1)  # a sampler may reach beyond the rows
        self._places[examples.rows] = np.arange(len(examples))
        self._loader = Prefetcher(self._load, examples.workers, examples.initialise_worker)

    def get(self, step: int, rank: int = 0, ranks: int = 1) -> Share:
        inputs, target, total, rows = self._loader.get(step, slice(rank, None, ranks))
        places = self._places[np.asarray(rows)]
        inputs, target = to_device((inputs, target), self._device)
        return Share(inputs, target, total, places if (places >= 0).all() else None)

    def _load(self, step: int, share: slice) -> tuple[Any, Any, int, np.ndarray]:
        rows = self._order.rows(step)
        rows = self._examples.rows[rows] if self._examples.sampler is None else rows
        rows = np.resize(rows, max(len(rows), 2 * share.step))  # two for every rank, at least
        rng = stream(self._seed, f"transforms of rank {share.start}", step)
        return *self._examples.load(rows[share], rng), len(rows), rows[share]


@dataclass(frozen=True)
class BatchStream(_UserSplit):
    """Batches that can only be read in their own order, such as an `IterableDataset`'s.

    Attributes:
        sizes: The examples in each batch of one pass.
    """

    name: str
    source: Iterable[Any]
    sizes: tuple[int, ...]
    split: Splitter | None = None

    def __len__(self) -> int:
        return sum(self.sizes)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        """Their order cannot change, so this only serves requests for all of the examples."""
        return self

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        order = rng.permutation(len(self.sizes))
        enough = np.searchsorted(np.cumsum(np.take(self.sizes, order)), count) + 1
        places = {index: place for place, index in enumerate(order[:enough].tolist())}
        held = {places[i]: _copied(batch) for i, batch in enumerate(self.read(0)) if i in places}
        batches = [held[place] for place in sorted(held)]
        sizes = tuple(count_of(inputs) for inputs, _ in batches)
        return replace(self, source=batches, sizes=sizes, split=tuple)

    def blocks(self, size: int, device: torch.device) -> Iterator[Block]:
        group: list[tuple[Any, Any]] = []
        for batch in self.read(0):
            held = sum(count_of(inputs) for inputs, _ in group)
            if group and (held + count_of(batch[0]) > size or not can_join(group[0], batch)):
                yield _block(joined(group), device)
                group = []
            group.append(batch)
        yield _block(joined(group), device)

    def batches(
        self, size: int, augmentation: Augmentation, seed: int, device: torch.device
    ) -> Batches:
        return _StreamBatches(self, max(len(self) // size, 1), seed, device)

    def read(self, seed: int) -> Iterator[tuple[Any, Any]]:
        """Yield the input and the target of each batch of one pass."""
        rng, end = stream(seed, "pass"), object()
        with running_user_code(self.name, rng):
            batches = iter(_reseeded(self.source, seed))
        while True:
            with running_user_code(self.name, rng):
                if (batch := next(batches, end)) is end:
                    return
                batch = input_and_target(batch, self.split)
            yield batch


class _StreamBatches:
    """Every rank reads the whole stream. To resume, it reads its epoch again up to the step."""

    def __init__(
        self, source: BatchStream, per_epoch: int, seed: int, device: torch.device
    ) -> None:
        self._source, self._per_epoch, self._seed, self._device = source, per_epoch, seed, device
        self._step, self._coming = -2, iter(list[tuple[Any, Any]]())

    def get(self, step: int, rank: int = 0, ranks: int = 1) -> Share:
        epoch, position = divmod(step, self._per_epoch)
        if step != self._step:
            if step != self._step + 1 or not position:
                self._coming = islice(self._epoch(epoch, 2 * ranks), position, None)
            self._step, self._batch = step, next(self._coming)
        total = count_of(self._batch[0])
        inputs, target = (rows_of(part, slice(rank, None, ranks), total) for part in self._batch)
        inputs, target = to_device(_copied((inputs, target)), self._device)
        return Share(inputs, target, total)

    def _epoch(self, epoch: int, fewest: int) -> Iterator[tuple[Any, Any]]:
        """Yield the batches that have at least `fewest` examples, pass after pass."""
        rng = stream(self._seed, "order", epoch)
        while True:
            batches = self._source.read(int(rng.integers(2**31)))
            usable = (batch for batch in batches if count_of(batch[0]) >= fewest)
            if (first := next(usable, None)) is None:
                raise RaynasError(f"the train data has no batch of {fewest} or more examples")
            yield first
            yield from usable
