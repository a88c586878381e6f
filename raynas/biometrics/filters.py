"""Banks of line filters for 128x128 palm regions. A dark line gives the smallest response."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

SIDE, WINDOW = 128, 35
_PADDED = (SIDE + WINDOW - 1,) * 2


def axes(directions: int, turn: float = math.pi, window: int = WINDOW) -> tuple[Tensor, Tensor]:
    """[directions, window, window]: the distance across a line, and along it."""
    angles = torch.arange(directions)[:, None, None] * turn / directions
    x = torch.arange(window) - (window - 1) / 2
    return x * angles.cos() + x[:, None] * angles.sin(), x[
        :, None
    ] * angles.cos() - x * angles.sin()


def gabors(
    directions: int, frequency: float = 0.11, sigma: float = 5.6179, stretch: float = 1
) -> Tensor:
    """Real ones. The defaults are those of LLDP and PalmNet."""
    across, along = axes(directions)
    envelope = torch.exp(-(across**2 + (along / stretch) ** 2) / (2 * sigma**2))
    wave = torch.cos(2 * math.pi * frequency * across)
    return envelope * (wave - math.exp(-2 * (math.pi * frequency * sigma) ** 2))


def responses(images: Tensor, filters: Tensor) -> Tensor:
    """[images, filters, 128, 128] from [images, 128, 128], by FFT. The filters lose their mean.

    The responses are rounded, so that the transform's noise gives a flat area no direction.
    """
    filters = filters - filters.mean((1, 2), keepdim=True)
    filters = (16 * filters / filters.norm(dim=(1, 2), keepdim=True)).to(images.device)
    padded = functional.pad(images[:, None].float(), [WINDOW // 2] * 4, "replicate")
    padded -= padded.mean((2, 3), keepdim=True)
    product = torch.fft.rfft2(padded) * torch.fft.rfft2(filters, _PADDED).conj()
    return torch.fft.irfft2(product, _PADDED)[..., :SIDE, :SIDE].round()


def in_parts(function: Callable[[Tensor], Tensor], images: Tensor, size: int) -> Tensor:
    """Into one tensor: many small results between large temporaries would fragment the heap."""
    first = function(images[:size])
    result = first.new_empty(len(images), *first.shape[1:])
    for start in range(0, len(images), size):
        result[start : start + size] = function(images[start : start + size]) if start else first
    return result
