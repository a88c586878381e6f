"""From an image of any size and mode to uint8 pixels of one size."""

import io
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from raynas.data.listing import Item
from raynas.errors import RaynasError

Size = tuple[int, int]  # height and width
Range = tuple[int, int]  # the 16-bit values of black and white
FULL_RANGE = (0, 2**16 - 1)
MOST_PIXELS = 89 * 10**6  # above this, Pillow warns of a decompression bomb


class Crop(NamedTuple):
    """A random part of an image."""

    area: float  # as a share of the image's
    aspect: float  # as a multiple of the result's
    across: float  # where it lies, from 0 to 1
    down: float


class UnknownRangeError(RaynasError):
    """A 16-bit image was met before the set's range was known."""


def decode(
    item: Item,
    name: str,
    size: Size | None = None,
    part: Crop | float | None = None,
    levels: Range | None = FULL_RANGE,
) -> np.ndarray:
    """Return uint8 [height, width, 1 or 3], upright, resized and laid on white.

    `part` is a crop, or the share of the shorter side to keep about the centre. `levels` are the
    values of a 16-bit image that become 0 and 255.
    """
    if isinstance(item, np.ndarray):
        if part is None and size in (None, item.shape[:2]):
            return item
        item = _from_array(item)
    with opened(item, name) as image:
        # Pillow itself reduces 16-bit colour from the full range.
        if _is_deep_grey(image) or (levels != FULL_RANGE and _is_deep_colour(image, item)):
            if levels is None:
                raise UnknownRangeError(f"{name} has 16 bits; set data.range, as in 0,4095")
            return _pixels(_scaled(_deep_values(image, item), levels), size, part)
        if image is item:
            return _pixels(ImageOps.exif_transpose(image), size, part)
        if size:  # a JPEG can decode at a fraction of its size
            spare = part.area**-0.5 if isinstance(part, Crop) else 2
            image.draft(None, (math.ceil(spare * max(size)),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        return _pixels(image, size, part)


def extremes(item: Item, name: str) -> Range | None:
    """Return a 16-bit image's lowest and highest value. Other images are not decoded."""
    if isinstance(item, np.ndarray):
        return None
    with opened(item, name) as image:
        if not (_is_deep_grey(image) or _is_deep_colour(image, item)):
            return None
        values = np.atleast_3d(_deep_values(image, item))[..., :3]
        return int(values.min()), int(values.max())


@contextmanager
def opened(item: Item, name: str) -> Iterator[Image.Image]:
    """Open an image, and name it in any error that decoding it raises."""
    try:
        if isinstance(item, Image.Image | np.ndarray):
            yield item if isinstance(item, Image.Image) else _from_array(item)
            return
        with _open(item) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has more than {MOST_PIXELS // 10**6} million pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "not a known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise RaynasError(f"cannot read the image {name}: {reason}; mend or remove it") from None


def _from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _open(item: str | bytes) -> Any:
    return Image.open(io.BytesIO(item) if isinstance(item, bytes) else item)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Any, item: Item) -> bool:
    if image is item or image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    return bool(re.fullmatch("RGB[AX]?;16[BLN]", _raw_mode(image.tile[0])))


def _raw_mode(tile: Any) -> str:
    return tile.args if isinstance(tile.args, str) else tile.args[0]


def _deep_values(image: Image.Image, item: Item) -> np.ndarray:
    values = np.asarray(ImageOps.exif_transpose(image))
    if not _is_deep_grey(image):
        return values.astype(np.uint16) * 256 + _low_bytes(item)
    if image.mode == "F" or values.min() < 0 or values.max() >= 2**16:
        raise ValueError("32-bit pixels have no known range, so save it with 8 or 16 bits")
    return values


def _low_bytes(item: str | bytes) -> np.ndarray:
    """Return the low bytes of 16-bit colour, which Pillow keeps if the byte order is swapped."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with _open(item) as image:
        for index, tile in enumerate(image.tile):
            mode = _raw_mode(tile)[:-1] + opposite[_raw_mode(tile)[-1]]
            args = mode if isinstance(tile.args, str) else (mode, *tile.args[1:])
            image.tile[index] = tile._replace(args=args)
        return np.asarray(ImageOps.exif_transpose(image))


def _scaled(values: np.ndarray, levels: Range) -> Image.Image:
    low, high = levels
    scaled = (values.astype(float) - low) / ((high - low) / 255)
    if values.ndim == 3:
        scaled[..., 3:] = values[..., 3:] / 257  # opacity always has the full range
    return Image.fromarray(np.rint(scaled).clip(0, 255).astype(np.uint8))


def _pixels(image: Image.Image, size: Size | None, part: Crop | float | None) -> np.ndarray:
    image = _opaque(image)
    if size:
        image = resized(image, size, part, Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def resized(
    image: Image.Image, size: Size, part: Crop | float | None, resampling: Image.Resampling
) -> Image.Image:
    """Return a part of an image, as `decode` takes it, at this size."""
    box = _box(image.size, size[1] / size[0], part) if part else None
    return image.resize(size[::-1], resampling, box)


def _box(
    whole: tuple[int, int], aspect: float, part: Crop | float
) -> tuple[float, float, float, float]:
    if isinstance(part, Crop):
        aspect *= part.aspect
        across, down = part.across, part.down
        height = math.sqrt(part.area * math.prod(whole) / aspect)
        height = min(height, whole[1], whole[0] / aspect)
    else:
        across = down = 0.5
        height = part * min(whole[1], whole[0] / aspect)
    width = min(height * aspect, whole[0])
    left, top = across * (whole[0] - width), down * (whole[1] - height)
    return left, top, min(left + width, whole[0]), min(top + height, whole[1])


def _opaque(image: Image.Image) -> Image.Image:
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)
