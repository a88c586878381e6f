"""Augmented training batches. Each follows from the seed and its step alone."""

import math
import socket
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from raynas.data.decoding import Crop
from raynas.data.images import Images
from raynas.data.streamed import Streamed
from raynas.engine.augmentation import Augmentation, distorted, shifted
from raynas.engine.memory import free_bytes
from raynas.errors import RaynasError
from raynas.seeds import stream

_WIDEST_CROP = math.log(4 / 3)


class _Order:
    """With `labels`, an epoch has equally many images of each class, repeating the rare ones."""

    def __init__(self, images: int, size: int, seed: int, labels: np.ndarray | None = None) -> None:
        self.images, self.size, self.seed, self._labels = images, min(size, images), seed, labels
        self.per_epoch = images // self.size
        self._epoch, self._rows = -1, np.empty(0, int)

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._rows = self._shuffled(stream(self.seed, "order", epoch))
        return self._rows[position * self.size :][: self.size]

    def _shuffled(self, rng: np.random.Generator) -> np.ndarray:
        rows = rng.permutation(self.images)
        if self._labels is None:
            return rows
        rows = rows[np.argsort(self._labels[rows], kind="stable")]
        _, starts, sizes = np.unique(self._labels[rows], return_index=True, return_counts=True)
        turn = np.arange(self.images) // len(sizes)
        kind = np.resize(rng.permutation(len(sizes)), self.images)
        return rng.permutation(rows[starts[kind] + turn % sizes[kind]])


class _Shares(Dataset):
    """One rank's decoded images, by step."""

    def __init__(self, pixels: Streamed, order: _Order, least_area: float, share: slice) -> None:
        self._pixels, self._order, self._least_area, self._share = pixels, order, least_area, share

    def __getitem__(self, step: int) -> Tensor | RaynasError:
        crops = None
        if self._least_area < 1:
            low, high = (self._least_area, -_WIDEST_CROP, 0, 0), (1, _WIDEST_CROP, 1, 1)
            draws = stream(self._order.seed, "crops", step).uniform(
                low, high, (self._order.size, 4)
            )
            crops = [Crop(a, math.exp(b), *place) for a, b, *place in draws[self._share].tolist()]
        try:
            return torch.from_numpy(
                self._pixels[self._order.rows(step)[self._share]].decoded(crops)
            )
        except RaynasError as error:  # the loader would bury the message in a traceback
            return RaynasError(f"on {socket.gethostname()}: {error}")


class Batches:
    """Images in memory stay on the device, if there is room. Streamed ones are decoded ahead by
    other processes, as many as `loaders`.
    """

    def __init__(
        self,
        images: Images,
        size: int,
        augmentation: Augmentation,
        seed: int,
        device: torch.device,
        loaders: int | None = None,
    ) -> None:
        self._order = _Order(
            len(images), size, seed, images.labels if augmentation.balance else None
        )
        self.size, self.per_epoch = self._order.size, self._order.per_epoch
        self._augmentation, self._seed, self._device = augmentation, seed, device
        self._labels = torch.tensor(images.labels)
        self._pixels: Tensor | Streamed
        if isinstance(images.pixels, Streamed):
            self._pixels = images.pixels
            self._pixels.prepare()
        elif augmentation.crop < 1:
            raise RaynasError("training.crop cuts from the original images; set data.stream=true")
        else:
            fits = images.pixels.nbytes <= free_bytes(device) / 4
            self._pixels = torch.tensor(images.pixels, device=device if fits else "cpu")
        # A CPU trains on an image ten times as long as it takes to decode one.
        threads = torch.get_num_threads()
        self._loaders = loaders or (threads if device.type == "cuda" else math.ceil(threads / 8))
        self._expected: tuple[int, slice] | None = None
        self._ahead: Iterator[Tensor | RaynasError] = iter(())

    def get(self, step: int, rank: int = 0, ranks: int = 1) -> tuple[Tensor, Tensor]:
        """One rank's share of a step's images and labels."""
        share, rng = slice(rank, None, ranks), stream(self._seed, "augmentation", step)
        rows = torch.from_numpy(self._order.rows(step)[share].copy())
        pixels, places = self._pixels, rows
        if isinstance(pixels, Streamed):
            pixels, places = self._streamed(pixels, step, share), torch.arange(len(rows))
        pixels = shifted(pixels, places, self._augmentation, rng, self.size, share)
        images = distorted(pixels.to(self._device), self._augmentation, rng, self.size, share)
        return images, self._labels[rows].to(self._device, non_blocking=True)

    def _streamed(self, pixels: Streamed, step: int, share: slice) -> Tensor:
        if self._expected == (step + 1, share):  # a second-order step reads its batch again
            return self._last
        if self._expected != (step, share):
            loader = DataLoader(
                _Shares(pixels, self._order, self._augmentation.crop, share),
                batch_size=None,
                sampler=range(step, 2**62),
                num_workers=self._loaders,
                multiprocessing_context="fork",
            )
            self._ahead = iter(loader)
        self._expected = step + 1, share
        if isinstance(batch := next(self._ahead), RaynasError):
            raise batch
        # Pinned here, since the loader's thread for it could break a CUDA graph's capture.
        pinned = batch.pin_memory() if self._device.type == "cuda" else batch
        self._last: Tensor = pinned.to(self._device, non_blocking=True)
        return self._last
