"""One pass over all images, which decodes them and notes what tells them apart."""

import hashlib
import math
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from raynas.data.copies import THUMBNAIL, thumbnails
from raynas.data.decoding import Range, UnknownRangeError
from raynas.data.streamed import Streamed
from raynas.errors import RaynasError
from raynas.machine import total_memory

_BLOCK = 2**20  # bytes of pixels that are reduced to thumbnails at a time


class Survey(NamedTuple):
    pixels: np.ndarray | Streamed  # with one channel only if every image is grey
    digests: np.ndarray
    thumbnails: np.ndarray
    levels: Range | None


def survey_images(lazy: Streamed, streamed: bool | None) -> Survey:
    """Return a survey of every image. 16-bit images take a second pass, to find their range."""
    needed = np.prod(lazy.shape)
    memory = total_memory()
    fits = needed <= memory / 4  # the driver, the object store and a trainer each hold a copy
    if streamed is False and not fits:
        raise RaynasError(
            f"the images take {needed / 1e9:.1f} GB, over a quarter of this machine's "
            f"{memory / 1e9:.0f} GB; lower data.size, or leave data.stream out"
        )
    kept = bool(fits) and not streamed
    with suppress(UnknownRangeError):
        return _survey(lazy, kept)
    return _survey(replace(lazy, levels=lazy.find_range()), kept)


def _survey(lazy: Streamed, kept: bool) -> Survey:
    count = len(lazy.rows)
    step = max(_BLOCK // math.prod(lazy.shape[1:]), 1)
    pixels = np.empty((count if kept else step, *lazy.shape[1:]), np.uint8)
    digests = np.empty(count, "S16")
    thumbs = np.empty((count, THUMBNAIL), np.uint8)
    channels = 1
    images = lazy.each()
    for start in range(0, count, step):
        first = start if kept else 0  # Streamed images reuse one block of memory.
        block = pixels[first : first + min(step, count - start)]
        for place, image in enumerate(islice(images, len(block))):
            block[place] = image
            digests[start + place] = hashlib.sha256(block[place]).digest()[:16]
            channels = max(channels, image.shape[2])
        thumbs[start : start + step] = thumbnails(block)
    if kept:
        return Survey(np.ascontiguousarray(pixels[..., :channels]), digests, thumbs, lazy.levels)
    return Survey(replace(lazy, channels=channels), digests, thumbs, lazy.levels)
