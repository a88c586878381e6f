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
from raynas.data.masks import Masks
from raynas.errors import RaynasError
from raynas.machine import usable_cores

_SHARE = 32  # images that a thread decodes at a time

T = TypeVar("T")


@dataclass(frozen=True)
class Streamed:
    """A stand-in for uint8 [images, height, width, channels]. `np.asarray` decodes it."""

    reader: Reader
    rows: np.ndarray
    size: Size
    centre: float | None
    channels: int = 3  # of the images alone
    levels: Range | None = FULL_RANGE  # None if the set is not known to have 16-bit images
    masks: Masks | None = None  # whose classes are a further, last channel

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.rows), *self.size, self.channels + (1 if self.masks else 0)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self.decoded()

    def prepare(self) -> None:
        """Make it quick to decode scattered images. Each machine must call this first."""
        try:
            self.reader.prepare()
            if self.masks:
                self.masks.reader.prepare()
        except OSError as error:
            raise RaynasError(
                f"{socket.gethostname()} cannot stream the images: {error}; every trainer needs "
                "them at the same path"
            ) from None

    def decoded(self, crops: Sequence[Crop] | None = None) -> np.ndarray:
        """Return the pixels, with each image and its mask cut to its crop if there are crops."""
        pixels = np.empty(self.shape, np.uint8)
        order = np.argsort(self.rows)
        rows = self.rows[order]
        masks = self.masks.reader.take(rows) if self.masks else iter(())
        for place, row, item in zip(order, rows, self.reader.take(rows), strict=True):
            crop = crops[place] if crops else None
            pixels[place, ..., : self.channels] = self._decode(row, item, crop)
            if self.masks:
                mask = self.masks.decode(row, next(masks), item, self.size, crop or self.centre)
                pixels[place, ..., self.channels :] = mask
        return pixels

    def each(self) -> Iterator[np.ndarray]:
        """Yield each image with its own number of channels, and without its mask."""
        return self.map(self._decode)

    def each_mask(self, masks: Masks) -> Iterator[np.ndarray]:
        """Yield the classes of each image's pixels, as [height, width, 1]."""

        def decode_mask(row: int, image: Item, mask: Item) -> np.ndarray:
            return masks.decode(row, mask, image, self.size, self.centre)

        return self.map(decode_mask, masks.reader)

    def find_range(self) -> Range:
        """Return the lowest and the highest value in all 16-bit images."""
        high, low = FULL_RANGE
        for found in self.map(lambda row, item: extremes(item, self.reader.name(row))):
            if found:
                low, high = min(low, found[0]), max(high, found[1])
        return (low, high) if low < high else FULL_RANGE

    def map(self, work: Callable[..., T], *others: Reader) -> Iterator[T]:
        """Yield `work(row, image, ...)` for each row, computed on all cores. `rows` must ascend.

        The item of each of the `others` in that row is a further argument.
        """

        def decode_share(share: list[tuple[Any, ...]]) -> list[T]:
            return [work(*entry) for entry in share]

        # Pillow frees the interpreter only while it decodes, so threads slow small images down.
        threads = 1 if self.size[0] * self.size[1] <= 32 * 32 else usable_cores()
        items = [reader.take(self.rows) for reader in (self.reader, *others)]
        entries = zip(self.rows, *items, strict=True)
        shares = iter(lambda: list(islice(entries, _SHARE)), [])
        with ThreadPoolExecutor(threads) as pool:
            while window := list(islice(shares, 4 * threads)):
                for images in pool.map(decode_share, window):
                    yield from images

    def _decode(self, row: int, item: Item, crop: Crop | None = None) -> np.ndarray:
        return decode(item, self.reader.name(row), self.size, crop or self.centre, self.levels)
