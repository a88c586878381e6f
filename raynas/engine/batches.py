"""Augmented training batches, made on the device. Each follows from the seed and its step alone."""

import numpy as np
import torch
from torch import Tensor

from raynas.data.dataset import Images
from raynas.engine.device import as_input
from raynas.seeds import stream


class Batches:
    def __init__(
        self, images: Images, size: int, shift: float, flip: bool, seed: int, device: torch.device
    ) -> None:
        self.size = min(size, len(images))
        self.per_epoch = len(images) // self.size
        self._pixels = torch.tensor(images.pixels, device=device)
        self._labels = torch.tensor(images.labels, device=device)
        self._reach = np.rint(shift * np.array(images.pixels.shape[1:3])).astype(int)
        self._flip, self._seed = flip, seed
        self._order = (-1, np.empty(0, int))

    def get(self, step: int, rank: int = 0, ranks: int = 1) -> tuple[Tensor, Tensor]:
        """One rank's share of a step's images and labels."""
        epoch, position = divmod(step, self.per_epoch)
        if self._order[0] != epoch:
            self._order = epoch, stream(self._seed, "order", epoch).permutation(len(self._labels))
        rng = stream(self._seed, "augmentation", step)
        samples = self._order[1][position * self.size :][: self.size]
        shifts = rng.integers(-self._reach, self._reach + 1, (self.size, 2))
        flips = rng.random(self.size) < self._flip / 2
        draws = np.column_stack([samples, shifts, flips])[rank::ranks]
        return self._gather(*torch.tensor(draws, device=self._pixels.device).T)

    def _gather(
        self, samples: Tensor, down: Tensor, right: Tensor, flips: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Shifted images repeat their edge pixels: a black border would be new to a white page."""
        _, height, width, channels = self._pixels.shape
        rows = (torch.arange(height, device=down.device) + down[:, None]).clamp(0, height - 1)
        columns = (torch.arange(width, device=down.device) + right[:, None]).clamp(0, width - 1)
        columns = torch.where(flips[:, None] > 0, columns.flip(1), columns)
        places = ((samples[:, None] * height + rows) * width)[:, :, None] + columns[:, None]
        pixels = self._pixels.view(-1, channels).index_select(0, places.view(-1))
        return as_input(pixels.view(-1, height, width, channels)), self._labels[samples]
