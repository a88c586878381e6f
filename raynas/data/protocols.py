"""What training and scoring need of data, whether it is raynas's images or a user's loaders."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import torch

from raynas.data.augmentation import Augmentation


class Block(NamedTuple):
    """Examples that are scored together, in the compact form in which they are kept."""

    stored: Any
    target: Any
    unpack: Callable[[Any], Any]

    def inputs(self) -> Any:
        """Return the network's input as new tensors, which it is free to change."""
        return self.unpack(self.stored)


class Share(NamedTuple):
    """One rank's part of a training batch, which has `total` examples over all ranks.

    `rows` are its examples' places in the split, where those are known.
    """

    inputs: Any
    target: Any
    total: int
    rows: np.ndarray | None = None


class Batches(Protocol):
    """Training batches. Each follows from the seed and its step, and not from the ones before."""

    def get(self, step: int, rank: int = 0, ranks: int = 1) -> Share: ...


class Split(Protocol):
    """The examples of one split. It travels to the actors."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray | slice) -> "Split": ...

    @property
    def labels(self) -> np.ndarray:
        """Each example's class, if the targets are classes."""

    def sample(self, count: int, rng: np.random.Generator) -> "Split":
        """Return at most `count` of the examples, in memory and with no randomness left."""

    def blocks(self, size: int, device: torch.device) -> Iterator[Block]:
        """Yield all examples in order, about `size` at a time, without augmentation by raynas."""

    def batches(
        self, size: int, augmentation: Augmentation, seed: int, device: torch.device
    ) -> Batches: ...


class Data(Protocol):
    """A run's data, checked and split."""

    @property
    def classes(self) -> list[str]:
        """The name of each of a network's outputs, if they are known."""

    def split(self, split: int) -> Split: ...

    def fingerprint(self) -> str:
        """Return a hash by which a resumed run notices that the data has changed."""

    def describe(self) -> str: ...

    def settled(self) -> dict[str, Any]:
        """Return the `data` settings that were decided while it was loaded."""

    def split_table(self) -> pa.Table:
        """Return each example's `name` and `split`."""
