"""Which examples a training step takes, and loading them ahead of it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset

from raynas.errors import RaynasError
from raynas.seeds import stream


class Order:
    """Shuffles `count` examples anew for each epoch, and leaves out the last partial batch.

    With `labels`, an epoch has equally many examples of each class, and repeats the rare ones.
    """

    def __init__(self, count: int, size: int, seed: int, labels: np.ndarray | None = None) -> None:
        self.size = min(size, count)
        self._count = count
        self._seed = seed
        self._labels = labels
        self._epoch, self._batches = -1, list[np.ndarray]()

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self._count // self.size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._batches = self._draw(stream(self._seed, "order", epoch))
        return self._batches[position % len(self._batches)]

    def _draw(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return one epoch's batches."""
        rows = rng.permutation(self._count)
        if self._labels is not None:
            rows = rows[np.argsort(self._labels[rows], kind="stable")]
            _, starts, sizes = np.unique(self._labels[rows], return_index=True, return_counts=True)
            turn = np.arange(self._count) // len(sizes)
            kind = np.resize(rng.permutation(len(sizes)), self._count)
            rows = rng.permutation(rows[starts[kind] + turn % sizes[kind]])
        return self._cut(rows)

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        whole = max(len(rows) // self.size, 1)
        return [rows[index * self.size :][: self.size] for index in range(whole)]


class Prefetcher:
    """Calls `load(step, share)` for the coming steps, in `workers` other processes."""

    def __init__(
        self, load: Callable[[int, slice], Any], workers: int, initialise: Any = None
    ) -> None:
        self._load, self._workers, self._initialise = load, workers, initialise
        self._last: tuple[int, slice, Any] | None = None
        self._coming: Iterator[Any] = iter(())

    def get(self, step: int, share: slice) -> Any:
        if not self._workers:
            return self._load(step, share)
        if self._last and self._last[:2] == (step, share):  # a second-order step reads it again
            return self._last[2]
        if not self._last or self._last[:2] != (step - 1, share):
            loader = DataLoader(
                _Steps(self._load, share),
                batch_size=None,
                sampler=range(step, 2**62),
                num_workers=self._workers,
                collate_fn=_as_it_is,
                worker_init_fn=self._initialise,
                multiprocessing_context="fork",
            )
            self._coming = iter(loader)
        if isinstance(batch := next(self._coming), RaynasError):
            raise batch
        self._last = step, share, batch
        return batch


class _Steps(Dataset):
    def __init__(self, load: Callable[[int, slice], Any], share: slice) -> None:
        self._load, self._share = load, share

    def __getitem__(self, step: int) -> Any:
        try:
            return self._load(step, self._share)
        except RaynasError as error:  # the loader would bury the message in a traceback
            return error


def _as_it_is(batch: Any) -> Any:
    return batch
