"""Random changes to a batch, on its device. Draws are made for all ranks' images, and then shared
out, so an image is changed alike on any number of ranks.
"""

from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from raynas.schema import Section

_LUMA = (0.299, 0.587, 0.114)


class Augmentation(Section):
    shift: float = Field(default=0.125, ge=0, le=0.5)
    """The largest random shift of an image, as a share of its side."""
    flip: bool | Literal["auto"] = False
    """Mirror half of the images. Inside a model, `auto` does so if a trial finds it harmless."""
    crop: float = Field(default=1, gt=0, le=1)
    """The least share of an image's area that a random crop keeps. Below 1, images are streamed."""
    jitter: float = Field(default=0, ge=0, le=1)
    """The largest change of brightness, contrast and saturation, as a share."""
    cutout: float = Field(default=0, ge=0, lt=1)
    """The side of a random patch that is greyed out, as a share of the image's."""
    balance: bool | None = None
    """Draw all classes equally often. Default: if the metric is balanced accuracy."""


def as_input(pixels: Tensor) -> Tensor:
    """Return uint8 [images, height, width, channels] as a channels-last batch from 0 to 1."""
    return pixels.permute(0, 3, 1, 2).float().div_(255)


def shifted(
    pixels: Tensor,
    rows: Tensor,
    augmentation: Augmentation,
    rng: np.random.Generator,
    batch: int,
    share: slice,
) -> Tensor:
    """Return those rows of uint8 `pixels`, shifted and flipped.

    They repeat their edge pixels: a black border would be new to a white page.
    """
    _, height, width, channels = pixels.shape
    reach = np.rint(augmentation.shift * np.array([height, width])).astype(int)
    shifts = rng.integers(-reach, reach + 1, (batch, 2))[share]
    flips = (rng.random(batch) < (augmentation.flip is True) / 2)[share]
    if not reach.any():
        chosen = pixels.index_select(0, rows.to(pixels.device, non_blocking=True))
        mirror = torch.tensor(np.flatnonzero(flips)).to(pixels.device, non_blocking=True)
        return chosen.index_copy_(0, mirror, chosen.index_select(0, mirror).flip(2))
    draws = torch.tensor(np.column_stack([rows.numpy(), shifts, flips]))
    samples, down, right, mirrored = draws.to(pixels.device, non_blocking=True).T[..., None]
    lines = (torch.arange(height, device=pixels.device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=pixels.device) + right).clamp(0, width - 1)
    columns = torch.where(mirrored > 0, columns.flip(1), columns)
    places = ((samples * height + lines) * width)[:, :, None] + columns[:, None]
    return pixels.view(-1, channels).index_select(0, places.view(-1)).view(-1, *pixels.shape[1:])


def distorted(
    pixels: Tensor, augmentation: Augmentation, rng: np.random.Generator, batch: int, share: slice
) -> Tensor:
    """Return a network's input, with colour jitter and cutout."""
    images = as_input(pixels)

    def draw(count: int) -> Tensor:
        """Return [count, images, 1, 1, 1] numbers from 0 to 1."""
        draws = torch.tensor(rng.random((count, batch), np.float32)[:, share, None, None, None])
        return draws.to(images.device, non_blocking=True)

    if augmentation.jitter:
        brightness, contrast, saturation = 1 + augmentation.jitter * (2 * draw(3) - 1)
        luma = _LUMA if images.shape[1] == len(_LUMA) else (1,)
        grey = sum(weight * images[:, i : i + 1] for i, weight in enumerate(luma))
        assert isinstance(grey, Tensor)
        mean = grey.mean((2, 3), keepdim=True)
        # The three in turn come to one linear map of the pixel, its grey and the image's mean.
        rest = grey * (contrast * (1 - saturation)) + mean * (1 - contrast)
        images.mul_(contrast * saturation).add_(rest).mul_(brightness).clamp_(0, 1)
    if augmentation.cutout:
        rows, columns = (
            (torch.arange(side, device=images.device) + 0.5) / side for side in images.shape[2:]
        )
        down, across = draw(2)
        reach = augmentation.cutout / 2
        patch = ((rows[:, None] - down).abs() < reach) & ((columns - across).abs() < reach)
        images.masked_fill_(patch, 0.5)
    return images
