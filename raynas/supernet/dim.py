"""`Dim`: a size to search, and the axes whose length follows from such sizes."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raynas.errors import RaynasError

FIXED = -1  # the owner of an entry that every path keeps


class Dim:
    """A width or a kernel size to search, for the layers of `raynas.sliced`.

        width = Dim(16, 24, 32)
        nn.Sequential(sliced.Conv2d(3, width, 3), sliced.BatchNorm2d(width))

    Layers that share a `Dim` take the same value. `4 * width` is a multiple of it, and `a + b` the
    width of a concatenation. It is named by its `key`, or by the first layer that uses it. Those
    with one key are tied.

    Attributes:
        value: What the selected path takes, for a `forward` that needs it.
    """

    def __init__(self, *values: int, key: str | None = None) -> None:
        if not values or not all(isinstance(v, Integral) and v > 0 for v in values):
            raise RaynasError(f"a Dim takes positive whole numbers, as in Dim(16, 32): {values}")
        self.values, self.key = tuple(sorted(set(map(int, values)))), key
        self.names = tuple(map(str, self.values))
        self.value = self.values[-1]

    def __mul__(self, times: int) -> "Extent":
        return Extent.of(self) * times

    def __add__(self, other: "Size") -> "Extent":
        return Extent.of(self) + other

    def __radd__(self, other: "Size") -> "Extent":
        return Extent.of(other) + self

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"Dim({', '.join(self.names)})"


class Switch(Dim):
    """Whether a residual block runs."""

    def __init__(self, key: str) -> None:
        super().__init__(1, key=key)
        self.values, self.names = (0, 1), ("skip", "keep")


class Extent:
    """Which entries of an axis a path keeps: entry i, while `ranks[i]` is below its owner's value.

    Attributes:
        owners: For each entry, the place of its owner in `dims`, or FIXED.
    """

    def __init__(self, dims: Sequence[Dim], owners: np.ndarray, ranks: np.ndarray) -> None:
        self.dims, self.owners, self.ranks = tuple(dims), owners, ranks
        self._known: dict[tuple[int, ...], slice | np.ndarray] = {}

    @classmethod
    def of(cls, size: "Size") -> "Extent":
        if isinstance(size, Extent):
            return size
        if isinstance(size, Dim):
            return cls.ranked(size, np.arange(size.values[-1]))
        return cls((), np.full(size, FIXED), np.zeros(size, int))

    @classmethod
    def ranked(cls, dim: Dim, ranks: np.ndarray) -> "Extent":
        return cls([dim], np.zeros(len(ranks), int), ranks)

    def __len__(self) -> int:
        """Return the length of the whole axis."""
        return len(self.owners)

    def __mul__(self, times: int) -> "Extent":
        """Return the axis with each entry repeated, as flattening a feature map does."""
        if not isinstance(times, Integral) or times < 1:
            raise RaynasError(f"a Dim can be multiplied by a positive whole number, not {times!r}")
        return Extent(self.dims, self.owners.repeat(times), self.ranks.repeat(times))

    def __add__(self, other: "Size") -> "Extent":
        other = Extent.of(other)
        dims = list(dict.fromkeys([*self.dims, *other.dims]))
        places = np.array([*map(dims.index, other.dims), FIXED])
        owners = np.append(self.owners, places[other.owners])
        return Extent(dims, owners, np.append(self.ranks, other.ranks))

    def __radd__(self, other: "Size") -> "Extent":
        return Extent.of(other) + self

    __rmul__ = __mul__

    def index(self, values: tuple[int, ...] | None = None) -> slice | np.ndarray:
        """Return the entries that are kept: a slice, if they lie together."""
        values = values or tuple(dim.value for dim in self.dims)
        if values not in self._known:
            if len(self._known) > 64:  # a long concatenation has countless combinations
                self._known.clear()
            kept = np.flatnonzero(self.ranks < np.array([*values, 1])[self.owners])
            first, end = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
            self._known[values] = slice(first, end) if end - first == len(kept) else kept
        return self._known[values]

    @property
    def size(self) -> int:
        """The number of entries that are kept."""
        index = self.index()
        return index.stop - index.start if isinstance(index, slice) else len(index)

    def sizes(self) -> dict[Dim | None, tuple[int, ...]]:
        """Return the parts of `size`: for each of a Dim's values, and under None the fixed part."""
        parts: dict[Dim | None, tuple[int, ...]] = {}
        if fixed := int((self.owners == FIXED).sum()):
            parts[None] = (fixed,)
        for place, dim in enumerate(self.dims):
            ranks = np.sort(self.ranks[self.owners == place])
            parts[dim] = tuple(np.searchsorted(ranks, dim.values).tolist())
        return parts


Size = int | Dim | Extent
Cut = dict[int, Extent]  # a tensor's axes that are sliced
Region = tuple[Any, ...]  # an index into a tensor


def is_narrowed(cut: Cut) -> bool:
    return any(extent.size < len(extent) for extent in cut.values())


def region(cut: Cut, tensor: Tensor) -> Region:
    """Return the index of the entries that the selected path keeps."""
    indices: list[Any] = [slice(None)] * (max(cut) + 1)
    for axis, extent in cut.items():
        indices[axis] = extent.index()
    if sum(isinstance(index, np.ndarray) for index in indices) > 1:
        indices = list(np.ix_(*map(lambda n, i: np.arange(n)[i], tensor.shape, indices)))
    return tuple(
        i if isinstance(i, slice) else torch.as_tensor(i, device=tensor.device) for i in indices
    )
