"""Banks of line filters for 128x128 palm regions. A dark line gives the smallest response."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

SIDE = 128  # pixels of an image
WINDOW = 35  # pixels of a filter
_PADDED = (SIDE + WINDOW - 1,) * 2


def axes(directions: int, turn: float = math.pi, window: int = WINDOW) -> tuple[Tensor, Tensor]:
    """Return the distances across a line and along it, each [directions, window, window]."""
    angles = torch.arange(directions)[:, None, None] * turn / directions
    x = torch.arange(window) - (window - 1) / 2
    y = x[:, None]
    across = x * angles.cos() + y * angles.sin()
    along = y * angles.cos() - x * angles.sin()
    return across, along


def gabors(
    directions: int, frequency: float = 0.11, sigma: float = 5.6179, stretch: float = 1
) -> Tensor:
    """Return real Gabor filters. The defaults are those of LLDP and PalmNet."""
    across, along = axes(directions)
    envelope = torch.exp(-(across**2 + (along / stretch) ** 2) / (2 * sigma**2))
    wave = torch.cos(2 * math.pi * frequency * across)
    return envelope * (wave - math.exp(-2 * (math.pi * frequency * sigma) ** 2))


def responses(images: Tensor, filters: Tensor) -> Tensor:
    """Return the responses, [images, filters, 128, 128], of images [images, 128, 128], by FFT.

    The filters lose their mean. The responses are rounded, so that the transform's noise gives a
    flat area no direction.
    """
    filters = filters - filters.mean((1, 2), keepdim=True)
    filters = (16 * filters / filters.norm(dim=(1, 2), keepdim=True)).to(images.device)
    padded = functional.pad(images[:, None].float(), [WINDOW // 2] * 4, "replicate")
    padded -= padded.mean((2, 3), keepdim=True)
    product = torch.fft.rfft2(padded) * torch.fft.rfft2(filters, _PADDED).conj()
    return torch.fft.irfft2(product, _PADDED)[..., :SIDE, :SIDE].round()


def in_parts(function: Callable[[Tensor], Tensor], images: Tensor, size: int) -> Tensor:
    """Return `function` of the images, computed `size` images at a time.

    It fills one tensor: many small results between large temporaries would fragment the heap.
    """
    first = function(images[:size])
    result = first.new_empty(len(images), *first.shape[1:])
    result[:size] = first
    for start in range(size, len(images), size):
        result[start : start + size] = function(images[start : start + size])
    return result
