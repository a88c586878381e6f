"""Labelled images whose pixels are in memory, or are decoded when they are asked for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from raynas.data.streamed import Streamed

IGNORED = 255  # in a mask, a pixel that belongs to no class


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

    def _in_memory(self, rows: np.ndarray) -> Self:
        return replace(self, pixels=np.asarray(self.pixels[rows]), labels=self.labels[rows])
