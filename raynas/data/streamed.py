"""Pixels that are decoded when they are asked for."""

import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self, TypeVar

import numpy as np

from raynas.data.decoding import FULL_RANGE, Crop, Range, Size, decode, extremes
from raynas.data.listing import Item, Reader
from raynas.errors import RaynasError
from raynas.machine import usable_cores

_SHARE = 32  # images that a thread decodes at a time

T = TypeVar("T")


@dataclass(frozen=True)
class Streamed:
    """Stands in for a uint8 [images, height, width, channels] array; `np.asarray` decodes it."""

    reader: Reader
    rows: np.ndarray
    size: Size
    centre: float | None
    channels: int = 3
    levels: Range | None = FULL_RANGE  # None if the set is not known to have 16-bit images

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.rows), *self.size, self.channels

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.decoded()

    def prepare(self) -> None:
        """To be called on each machine before it decodes scattered images."""
        try:
            self.reader.prepare()
        except OSError as error:
            raise RaynasError(
                f"{socket.gethostname()} cannot stream the images: {error}; every trainer needs "
                "them at the same path"
            ) from None

    def decoded(self, crops: Sequence[Crop] | None = None) -> np.ndarray:
        pixels, order = np.empty(self.shape, np.uint8), np.argsort(self.rows)
        for place, item in zip(order, self.reader.take(self.rows[order]), strict=True):
            pixels[place] = self._decode(self.rows[place], item, crops[place] if crops else None)
        return pixels

    def each(self) -> Iterator[np.ndarray]:
        """The images in turn, with their own channels, decoded on all cores. `rows` must ascend."""
        return self._map(self._decode)

    def find_range(self) -> Range:
        """Return the lowest and the highest value in all 16-bit images."""
        high, low = FULL_RANGE
        for found in self._map(lambda row, item: extremes(item, self.reader.name(row))):
            if found:
                low, high = min(low, found[0]), max(high, found[1])
        return (low, high) if low < high else FULL_RANGE

    def _map(self, work: Callable[[int, Item], T]) -> Iterator[T]:
        def decode_share(share: list[tuple[int, Item]]) -> list[T]:
            return [work(*entry) for entry in share]

        # Pillow frees the interpreter only while it decodes, so threads slow small images down.
        threads = 1 if self.size[0] * self.size[1] <= 32 * 32 else usable_cores()
        entries = zip(self.rows, self.reader.take(self.rows), strict=True)
        shares = iter(lambda: list(islice(entries, _SHARE)), [])
        with ThreadPoolExecutor(threads) as pool:
            while window := list(islice(shares, 4 * threads)):
                for images in pool.map(decode_share, window):
                    yield from images

    def _decode(self, row: int, item: Item, crop: Crop | None = None) -> np.ndarray:
        return decode(item, self.reader.name(row), self.size, crop or self.centre, self.levels)
