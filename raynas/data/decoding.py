"""From image files of any size and mode to one uint8 array."""

import io
import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from raynas.errors import RaynasError

DEFAULT_LONGEST_SIDE = 64
_CHUNK = 256


def decode_all(
    files: Sequence[Path | bytes], names: Sequence[str], size: tuple[int, int] | None
) -> np.ndarray:
    """[images, height, width, channels], with one channel only if every image is grey.

    The default size is the median image's, scaled down to DEFAULT_LONGEST_SIDE if it is larger.
    """
    if size is None:
        sample = np.unique(np.linspace(0, len(files) - 1, 33).astype(int))
        median = np.median([decode(files[i], names[i]).shape[:2] for i in sample], axis=0)
        scaled = median * min(1, DEFAULT_LONGEST_SIDE / median.max())
        size = (max(round(scaled[0]), 1), max(round(scaled[1]), 1))
    needed = len(files) * size[0] * size[1] * 3
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory / 4:  # the driver, the object store and a trainer each hold a copy
        raise RaynasError(
            f"{len(files):,} images of {size[0]}x{size[1]} take {needed / 1e9:.1f} GB, over a "
            f"quarter of {socket.gethostname()}'s {memory / 1e9:.0f} GB; lower data.size"
        )
    pixels = np.empty((len(files), *size, 3), np.uint8)

    def fill(start: int) -> int:
        channels = 1
        for i in range(start, min(start + _CHUNK, len(files))):
            pixels[i] = image = decode(files[i], names[i], size)
            channels = max(channels, image.shape[2])
        return channels

    # Pillow frees the interpreter only while it decodes, so threads slow small images down.
    threads = 1 if size[0] * size[1] <= 32 * 32 else os.cpu_count()
    with ThreadPoolExecutor(threads) as pool:
        channels = max(pool.map(fill, range(0, len(files), _CHUNK)))
    return np.ascontiguousarray(pixels[..., :channels])


def decode(file: Path | bytes, name: str, size: tuple[int, int] | None = None) -> np.ndarray:
    """[height, width, 1 or 3], upright, on white where it is transparent, stretched to `size`."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as opened:
            if size:
                opened.draft(None, (2 * max(size),) * 2)  # a JPEG can decode at a fraction
            ImageOps.exif_transpose(opened, in_place=True)
            image = _eight_bits(opened)
            if size:
                image = image.resize(size[::-1], Image.Resampling.BILINEAR)
            return np.atleast_3d(np.asarray(image))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RaynasError(f"cannot read the image {name}: {reason}; mend or remove it") from None


def _eight_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
            raise ValueError("32-bit pixels have no known range, so save it with 8 or 16 bits")
        return Image.fromarray(np.rint(values / 257).astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
