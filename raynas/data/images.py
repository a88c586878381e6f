"""Labelled images whose pixels are in memory, or are decoded when they are asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from raynas.data.augmentation import Augmentation, as_input
from raynas.data.batches import ImageBatches, image_and_target
from raynas.data.protocols import Block
from raynas.data.streamed import Streamed


@dataclass(frozen=True)
class Images:
    """Images with a target for each.

    Attributes:
        pixels: [images, height, width, channels] of uint8.
        labels: [images] indices of classes, or [images, outputs] of float32 numbers or tags.
        masked: Whether the last channel of `pixels` is the target, with each pixel's class. It is
            then shifted, flipped and cropped with its image, and `labels` are all zero.
    """

    pixels: np.ndarray | Streamed
    labels: np.ndarray
    masked: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        return replace(self, pixels=self.pixels[rows], labels=self.labels[rows])

    def joined(self, other: Self) -> Self:
        """Return these images, and then the others of the same data set."""
        own, pixels = self.pixels, other.pixels
        if isinstance(own, Streamed) and isinstance(pixels, Streamed):
            pixels = replace(own, rows=np.concatenate([own.rows, pixels.rows]))
        else:
            pixels = np.concatenate([own, pixels])
        return replace(self, pixels=pixels, labels=np.concatenate([self.labels, other.labels]))

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        """Return at most `count` of the images, in memory, with the classes in proportion."""
        shuffled = rng.permutation(len(self))
        strata = self.labels.reshape(len(self), -1)[shuffled, 0]
        by_class = shuffled[np.argsort(strata, kind="stable")]
        places = np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)
        return self._in_memory(by_class[places])

    def sample_classes(self, count: int, rng: np.random.Generator) -> Self:
        """Return about `count` images of a few whole classes, so that each has its mates."""
        places = rng.permutation(self.labels.max() + 1)[self.labels]
        count = max(count, np.bincount(places).max() + 2)
        return self._in_memory(np.argsort(places, kind="stable")[:count])

    def blocks(self, size: int, device: torch.device) -> Iterator[Block]:
        if isinstance(self.pixels, Streamed):
            self.pixels.prepare()
        for start in range(0, len(self), size):
            some = self[start : start + size]
            pixels, labels = (
                torch.tensor(np.asarray(x), device=device) for x in (some.pixels, some.labels)
            )
            yield Block(*image_and_target(pixels, labels, self.masked), as_input)

    def batches(
        self, size: int, augmentation: Augmentation, seed: int, device: torch.device
    ) -> ImageBatches:
        return ImageBatches(self, size, augmentation, seed, device)

    def _in_memory(self, rows: np.ndarray) -> Self:
        return replace(self, pixels=np.asarray(self.pixels[rows]), labels=self.labels[rows])
