"""Competitive Code, Ordinal Code and RLOC: a code for every fourth pixel, matched over shifts.

Codes are written as vectors whose dot product counts their agreement, so that all pairs at one
shift are one matrix product. Each function takes uint8 [images, 128, 128] and a shift in pixels.
"""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raynas.biometrics.filters import WINDOW, axes, gabors, in_parts, responses
from raynas.biometrics.measures import Rows, Similarity
from raynas.private.torch import cpu_has_vnni, multiply_int8

_STEP = 4  # pixels between codes


def orientations(images: Tensor) -> Tensor:
    """Return Competitive Code's orientations, from 0 to 5 (Kong and Zhang, 2004).

    The Gabor filters have omega = 0.5 and kappa = 2.
    """
    return _sampled(images, gabors(6, 0.5 / (2 * math.pi), 4, 2), lambda x: x.min(1).indices.char())


def competitive_code(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    """Return the similarity of one minus the angular distance, a Hamming distance of three bits."""

    def bits(images: Tensor) -> Tensor:
        offsets = images.new_tensor([0, 1, 2]).char()[:, None, None]
        turned = orientations(images)[:, None] - offsets
        return _signs(turned % 6 < 3)

    return _hamming(bits(probes), bits(templates), shift)


def ordinal_code(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    """Return the similarity by Ordinal Code (Sun et al., 2005).

    A bit says which of two crossed, long Gaussians covers the brighter pixels.
    """
    across, along = axes(3, math.pi / 2)
    filters = torch.exp(-((along / 9) ** 2) - (across / 3) ** 2)
    filters -= torch.exp(-((across / 9) ** 2) - (along / 3) ** 2)

    def bits(images: Tensor) -> Tensor:
        return _sampled(images, filters, lambda x: _signs(x > 0))

    return _hamming(bits(probes), bits(templates), shift)


def rloc(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    """Return the similarity by RLOC (Jia et al., 2008).

    A code is the darkest of six lines, and is matched anywhere in a cross of five codes.
    """
    lines = (axes(6, window=16)[0].abs() <= 2).float()
    before = (WINDOW - 16) // 2
    filters = functional.pad(lines / lines.sum((1, 2), keepdim=True), [before, before + 1] * 2)
    filters[:, before : before + 16, before : before + 16] -= 1 / 16**2

    def darkest(response: Tensor) -> Tensor:
        direction = response.min(1, keepdim=True).indices
        return torch.zeros_like(response).scatter(1, direction, 1).char()

    def encoded(images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the one-hot codes, and their union over each cross of five."""
        hot = _sampled(images, filters, darkest)
        near = functional.pad(hot, [1] * 4)
        sides = near[..., 1:-1, :-2] | near[..., 1:-1, 2:]
        return hot, hot | sides | near[..., :-2, 1:-1] | near[..., 2:, 1:-1]

    own, own_cross = encoded(probes)
    other, other_cross = encoded(templates)
    reach = max(shift - _STEP, 0)  # the cross goes one code further
    there = _best_shift(own, other_cross, reach)
    back = _best_shift(own_cross, other, reach)
    return lambda rows, columns: np.maximum(there(rows, columns), back(rows, columns))


def _sampled(images: Tensor, filters: Tensor, code: Callable[[Tensor], Tensor]) -> Tensor:
    grid = slice(_STEP // 2, None, _STEP)
    return in_parts(lambda part: code(responses(part, filters)[..., grid, grid]), images, 8)


def _signs(bits: Tensor) -> Tensor:
    return 2 * bits.char() - 1


def _hamming(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    agreement = _best_shift(probes, templates, shift)
    return lambda rows, columns: (1 + agreement(rows, columns) / probes.shape[1]) / 2


def _best_shift(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    """Return the similarity at the best shift: the mean dot product of the codes that overlap."""
    # With VNNI, products of bytes are five times as fast as of floats, and as exact.
    as_bytes = probes.is_cpu and cpu_has_vnni()
    kind, multiply = (torch.int8, multiply_int8) if as_bytes else (torch.float32, torch.mm)
    reach = shift // _STEP
    side = probes.shape[-1]
    enrolled = templates.flatten(1).to(kind)

    def similarity(rows: np.ndarray, columns: Rows) -> np.ndarray:
        padded = functional.pad(probes[rows].to(kind), [reach] * 4)
        others = enrolled[columns].T
        best = padded.new_full((len(rows), others.shape[1]), -math.inf, dtype=torch.float32)
        for down, across in product(range(2 * reach + 1), repeat=2):
            moved = padded[..., down : down + side, across : across + side].flatten(1)
            overlap = (side - abs(down - reach)) * (side - abs(across - reach))
            torch.maximum(best, multiply(moved, others) / overlap, out=best)
        return best.numpy(force=True)

    return similarity
