"""From an image of any size and mode to uint8 pixels of one size."""

import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from raynas.data.listing import Item
from raynas.errors import RaynasError

Size = tuple[int, int]  # height and width
MOST_PIXELS = 89 * 10**6  # above this, Pillow warns of a decompression bomb


class Crop(NamedTuple):
    """A random part of an image."""

    area: float  # as a share of the image's
    aspect: float  # as a multiple of the result's
    across: float  # where it lies, from 0 to 1
    down: float


def decode(
    item: Item, name: str, size: Size | None = None, part: Crop | float | None = None
) -> np.ndarray:
    """[height, width, 1 or 3], upright, on white where it is transparent, and resized.

    `part` is a crop, or the share of the shorter side to keep about the centre.
    """
    if isinstance(item, np.ndarray):
        if part is None and size in (None, item.shape[:2]):
            return item
        item = Image.fromarray(item[..., 0] if item.shape[2] == 1 else item)
    try:
        if isinstance(item, Image.Image):
            return _resized(ImageOps.exif_transpose(item), size, part)
        with Image.open(io.BytesIO(item) if isinstance(item, bytes) else item) as opened:
            if opened.width * opened.height > MOST_PIXELS:
                raise ValueError(f"it has more than {MOST_PIXELS // 10**6} million pixels")
            if size:  # a JPEG can decode at a fraction of its size
                spare = part.area**-0.5 if isinstance(part, Crop) else 2
                opened.draft(None, (math.ceil(spare * max(size)),) * 2)
            ImageOps.exif_transpose(opened, in_place=True)
            return _resized(opened, size, part)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RaynasError(f"cannot read the image {name}: {reason}; mend or remove it") from None


def _resized(image: Image.Image, size: Size | None, part: Crop | float | None) -> np.ndarray:
    image = _eight_bits(image)
    if size:
        box = _box(image.size, size[1] / size[0], part) if part else None
        image = image.resize(size[::-1], Image.Resampling.BILINEAR, box)
    return np.atleast_3d(np.asarray(image))


def _box(
    whole: tuple[int, int], aspect: float, part: Crop | float
) -> tuple[float, float, float, float]:
    if isinstance(part, Crop):
        aspect *= part.aspect
        height, across, down = math.sqrt(part.area * math.prod(whole) / aspect), *part[2:]
        height = min(height, whole[1], whole[0] / aspect)
    else:
        height, across, down = part * min(whole[1], whole[0] / aspect), 0.5, 0.5
    width = min(height * aspect, whole[0])
    left, top = across * (whole[0] - width), down * (whole[1] - height)
    return left, top, min(left + width, whole[0]), min(top + height, whole[1])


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
