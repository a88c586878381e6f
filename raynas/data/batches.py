"""Augmented training batches of images. Each follows from the seed and its step alone."""

import math
import socket
from typing import Any

import torch
from torch import Tensor

from raynas.data.augmentation import Augmentation, distorted, shifted
from raynas.data.decoding import Crop
from raynas.data.ordering import Order, Prefetcher
from raynas.data.protocols import Share
from raynas.data.streamed import Streamed
from raynas.errors import RaynasError
from raynas.machine import free_bytes
from raynas.seeds import stream

_WIDEST_CROP = math.log(4 / 3)


def image_and_target(pixels: Tensor, labels: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
    """Return the pixels without any mask, and the mask or else the labels."""
    return (pixels[..., :-1].contiguous(), pixels[..., -1].long()) if masked else (pixels, labels)


class ImageBatches:
    """Images in memory stay on the device, if there is room. Streamed ones are decoded ahead by
    other processes, as many as `loaders`.
    """

    def __init__(
        self,
        images: Any,
        size: int,
        augmentation: Augmentation,
        seed: int,
        device: torch.device,
        loaders: int | None = None,
    ) -> None:
        classes = images.labels if augmentation.balance else None
        self._order = Order(len(images), size, seed, classes)
        self._augmentation, self._seed, self._device = augmentation, seed, device
        self._labels, self._masked = torch.tensor(images.labels), images.masked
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
        loaders = loaders or (threads if device.type == "cuda" else math.ceil(threads / 8))
        self._decoder = Prefetcher(self._decode, loaders)

    def get(self, step: int, rank: int = 0, ranks: int = 1) -> Share:
        share, size = slice(rank, None, ranks), self._order.size
        rng = stream(self._seed, "augmentation", step)
        rows = torch.from_numpy(self._order.rows(step)[share].copy())
        pixels, places = self._pixels, rows
        if isinstance(pixels, Streamed):
            pixels = self._on_device(self._decoder.get(step, share))
            places = torch.arange(len(rows))
        pixels = shifted(pixels, places, self._augmentation, rng, size, share).to(self._device)
        labels = self._labels[rows].to(self._device, non_blocking=True)
        pixels, target = image_and_target(pixels, labels, self._masked)
        inputs = distorted(pixels, self._augmentation, rng, size, share)
        return Share(inputs, target, size, rows.numpy())

    def _decode(self, step: int, share: slice) -> Tensor:
        assert isinstance(self._pixels, Streamed)
        crops = None
        if self._augmentation.crop < 1:
            low, high = (self._augmentation.crop, -_WIDEST_CROP, 0, 0), (1, _WIDEST_CROP, 1, 1)
            draws = stream(self._seed, "crops", step).uniform(low, high, (self._order.size, 4))
            crops = [Crop(a, math.exp(b), *place) for a, b, *place in draws[share].tolist()]
        try:
            return torch.from_numpy(self._pixels[self._order.rows(step)[share]].decoded(crops))
        except RaynasError as error:
            raise RaynasError(f"on {socket.gethostname()}: {error}") from None

    def _on_device(self, pixels: Tensor) -> Tensor:
        # Pinned here, since the loader's thread for it could break a CUDA graph's capture.
        pinned = pixels.pin_memory() if self._device.type == "cuda" else pixels
        return pinned.to(self._device, non_blocking=True)
