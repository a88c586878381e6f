"""Labelled images whose pixels are in memory, or are decoded when they are asked for."""

import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np

from raynas.data.decoding import Crop, Size, decode
from raynas.data.listing import Item, Reader
from raynas.errors import RaynasError
from raynas.machine import usable_cores

_SHARE = 32  # images that a thread decodes at a time


@dataclass(frozen=True)
class Streamed:
    """Stands in for a uint8 [images, height, width, channels] array; `np.asarray` decodes it."""

    reader: Reader
    rows: np.ndarray
    size: Size
    centre: float | None
    channels: int = 3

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

        def decode_share(share: list[tuple[int, Item]]) -> list[np.ndarray]:
            return [self._decode(*entry) for entry in share]

        # Pillow frees the interpreter only while it decodes, so threads slow small images down.
        threads = 1 if self.size[0] * self.size[1] <= 32 * 32 else usable_cores()
        entries = zip(self.rows, self.reader.take(self.rows), strict=True)
        shares = iter(lambda: list(islice(entries, _SHARE)), [])
        with ThreadPoolExecutor(threads) as pool:
            while window := list(islice(shares, 4 * threads)):
                for images in pool.map(decode_share, window):
                    yield from images

    def _decode(self, row: int, item: Item, crop: Crop | None = None) -> np.ndarray:
        return decode(item, self.reader.name(row), self.size, crop or self.centre)


@dataclass(frozen=True)
class Images:
    pixels: np.ndarray | Streamed  # [images, height, width, channels], uint8
    labels: np.ndarray  # [images], indices of classes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    def sample(self, count: int, rng: np.random.Generator) -> "Images":
        """At most `count` of the images, in memory, with the classes in proportion."""
        shuffled = rng.permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        rows = by_class[np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)]
        return Images(np.asarray(self.pixels[rows]), self.labels[rows])

    def sample_classes(self, count: int, rng: np.random.Generator) -> "Images":
        """Likewise, but all images of some classes, so that each has its mates."""
        places = rng.permutation(self.labels.max() + 1)[self.labels]
        rows = np.argsort(places, kind="stable")[: max(count, np.bincount(places).max() + 2)]
        return Images(np.asarray(self.pixels[rows]), self.labels[rows])
