"""LLDP and PalmNet: a code for every pixel, counted in blocks. Arguments are as in `codes`."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from raynas.biometrics.filters import SIDE, gabors, in_parts, responses
from raynas.biometrics.measures import Rows, Similarity

_TUNED_ON = 64  # the most templates on which PalmNet chooses its filters and codes
_VOCABULARY = 128  # the codes that PalmNet counts in each map


def lldp(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    """Return the similarity by LLDP (Luo et al., 2016), with Gabors and its third coding.

    That coding holds the brightest and the darkest direction.

    Histograms are compared by Hellinger's distance. It is within a factor of 2 of chi-square, and
    a matrix product, which leaves time to try nine shifts.
    """

    def encoded(images: Tensor) -> Tensor:
        x = responses(images, filters)
        return (12 * x.max(1).indices + x.min(1).indices).byte()

    def features(codes: Tensor) -> Tensor:
        return in_parts(lambda part: _block_histograms(part, 16, 144).sqrt_() / SIDE, codes, 64)

    filters = gabors(12)
    step = 2 * shift // 3
    own = in_parts(encoded, probes, 4)
    enrolled = features(in_parts(encoded, templates, 4))
    places = [(torch.arange(SIDE) + by).clamp(0, SIDE - 1) for by in {-step, 0, step}]

    def similarity(rows: np.ndarray, columns: Rows) -> np.ndarray:
        codes, others = own[rows], enrolled[columns].T
        best = others.new_zeros(len(rows), others.shape[1])
        for down, across in product(places, repeat=2):
            torch.maximum(best, features(codes[:, down][..., across]) @ others, out=best)
        return best.numpy(force=True)

    return similarity


def palmnet(probes: Tensor, templates: Tensor, shift: int) -> Similarity:
    """Return the similarity by PalmNet (Genovese et al., 2019), with Gabors in both stages.

    It has no search over shifts. Of each map's 2^15 codes, only those most frequent in the
    templates are counted. They make up most of a Euclidean distance.
    """
    sample = templates[:: len(templates) // _TUNED_ON + 1]
    bank = torch.cat([gabors(10, 0.11 * scale, 5.6179 / scale) for scale in (0.7, 1.4, 2)])
    wins = [responses(image, bank).abs().max(1).indices.flatten() for image in sample.split(1)]
    win_counts = torch.cat(wins).bincount(minlength=len(bank))
    tuned = win_counts.argsort(descending=True, stable=True)[:5]
    filters = torch.cat([gabors(10), bank[tuned.cpu()]])
    bits = 2.0 ** torch.arange(len(filters), device=probes.device)

    def encoded(image: Tensor) -> Tensor:
        """Return the code of each pixel, as [maps, 128, 128]."""
        maps = responses(image[None], filters)[0] / 16
        signs = (responses(maps, filters) > 0).flatten(2).float()
        return (bits @ signs).long().view_as(maps)

    frequencies = sum(_block_histograms(encoded(image), SIDE, 2 ** len(bits)) for image in sample)
    assert isinstance(frequencies, Tensor)
    by_frequency = frequencies.argsort(dim=1, descending=True, stable=True)
    ranks = by_frequency.argsort(1).clamp(max=_VOCABULARY)

    def features(images: Tensor) -> Tensor:
        words = ranks.gather(1, encoded(images[0]).flatten(1)).view(-1, SIDE, SIDE)
        counts = _block_histograms(words, 23, _VOCABULARY + 1).view(1, -1, _VOCABULARY + 1)
        return counts[..., :-1].flatten(1).short()

    own, enrolled = in_parts(features, probes, 1), in_parts(features, templates, 1)

    def similarity(rows: np.ndarray, columns: Rows) -> np.ndarray:
        left = own[rows].float()
        distances = [torch.cdist(left, part.float()) for part in enrolled[columns].split(512)]
        return -torch.cat(distances, 1).numpy(force=True)

    return similarity


def _block_histograms(codes: Tensor, block: int, kinds: int) -> Tensor:
    """Return the histograms of the whole blocks about the centre, as [maps, blocks x kinds]."""
    margin = SIDE % block // 2
    blocks = codes[:, margin:, margin:].unfold(1, block, block).unfold(2, block, block)
    blocks = blocks.reshape(len(codes), -1, block**2).long()
    counts = torch.zeros(*blocks.shape[:2], kinds, device=codes.device)
    return counts.scatter_add_(2, blocks, counts.new_ones(()).expand_as(blocks)).flatten(1)
