"""From a mask of any size and mode to the class of each pixel."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import ExifTags, Image, ImageOps

from raynas.data.decoding import Crop, Size, opened, resized
from raynas.data.listing import Item, Reader
from raynas.errors import RaynasError

IGNORED = 255  # the class of a pixel that has none
_LEVELS = 2**16
_QUARTER_TURNS = {  # by the EXIF orientations that swap an image's sides
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Masks:
    """The masks of a reader's images, row by row."""

    reader: Reader
    values: tuple[str, ...]  # of each class, as `checked_values` takes them

    def decode(
        self, row: int, item: Item, image: Item, size: Size, part: Crop | float | None
    ) -> np.ndarray:
        """Return uint8 [height, width, 1] of classes, for the part of `image` that is decoded."""
        name = self.reader.name(row)
        by_colour = self.values[0].startswith("#")
        with opened(item, name) as mask:
            lined_up = aligned(mask, image, name)
            found = mask_values(resized(lined_up, size, part, Image.Resampling.NEAREST), by_colour)
        if by_colour:
            return _nearest(found, self.values)[..., None]
        if found.ndim == 3:
            found = found.max(2)
        return _lookup(self.values)[found][..., None]


def checked_values(values: tuple[str, ...]) -> tuple[str, ...]:
    """Return the classes of masks if they are all colours, or all values and ranges of values."""
    if not 2 <= len(values) <= IGNORED:
        raise ValueError(f"give from 2 to {IGNORED} classes")
    if all(re.fullmatch("#[0-9a-fA-F]{6}", value) for value in values):
        is_distinct = len({value.lower() for value in values}) == len(values)
    elif all(re.fullmatch(r"\d{1,5}(-\d{1,5})?", value) for value in values):
        levels = [level for value in values for level in range(_LEVELS)[_span(value)]]
        is_distinct = len(set(levels)) == len(levels) and all(
            range(_LEVELS)[_span(value)] for value in values
        )
    else:
        raise ValueError("give values or ranges, as in 0,1-255, or colours, as in #000000,#ff0000")
    if not is_distinct:
        raise ValueError("give each class values of its own, from 0 to 65535")
    return values


def aligned(mask: Image.Image, image: Item, name: str) -> Image.Image:
    """Return a mask as it lies on its upright image, or refuse one of another shape.

    A mask that has the shape of the image as it is stored is turned as the image is.
    """
    with opened(image, f"of {name}") as picture:
        width, height = picture.size
        turn = _QUARTER_TURNS.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
        if turn is not None and picture.format != "TIFF":  # Pillow gives a TIFF's upright size
            width, height = height, width
    mask = ImageOps.exif_transpose(mask)
    if _has_aspect(mask, width, height):
        return mask
    if turn is not None and _has_aspect(mask, height, width):
        return mask.transpose(turn)
    raise RaynasError(
        f"the mask {name} is {mask.width}x{mask.height}, but its image is {width}x{height}; give "
        "it the image's size"
    )


def mask_values(mask: Image.Image, by_colour: bool) -> np.ndarray:
    """Return a mask's grey levels or palette indices as [height, width], or else its RGB colours.

    With `by_colour` they are always colours. Transparent pixels are black.
    """
    if mask.mode.startswith(("I", "F")):
        values = np.asarray(mask)
        if values.min() < 0 or values.max() >= _LEVELS or (values % 1).any():
            raise ValueError("a mask's values must be whole numbers from 0 to 65535")
        return np.dstack([values] * 3).astype(int) if by_colour else values.astype(np.uint16)
    if not by_colour and (mask.mode == "L" or has_indices(mask)):
        return np.asarray(mask)
    if mask.mode in ("RGBA", "LA"):
        mask = Image.alpha_composite(Image.new("RGBA", mask.size, "black"), mask.convert("RGBA"))
    colours = np.asarray(mask.convert("RGBA"))[..., :3]
    return colours if by_colour or (colours != colours[..., :1]).any() else colours[..., 0]


def has_indices(mask: Image.Image) -> bool:
    """Tell whether a mask's palette indices are its values. A palette of greys only saves space."""
    if mask.mode != "P":
        return False
    palette = np.reshape(mask.getpalette() or [0, 0, 0], (-1, 3))
    return bool((palette != palette[:, :1]).any() or not palette.any())


def _has_aspect(mask: Image.Image, width: int, height: int) -> bool:
    """Tell whether scaling a mask can give this size, if each side is rounded to a pixel."""
    longest = max(width, height, *mask.size)
    return abs(mask.width * height - mask.height * width) < longest


def _span(value: str) -> slice:
    low, _, high = value.partition("-")
    return slice(int(low), int(high or low) + 1)


@cache
def _lookup(values: tuple[str, ...]) -> np.ndarray:
    classes = np.full(_LEVELS, IGNORED, np.uint8)
    for label, value in enumerate(values):
        classes[_span(value)] = label
    return classes


def _nearest(pixels: np.ndarray, values: tuple[str, ...]) -> np.ndarray:
    """Return the index of the colour that is nearest to each pixel."""
    colours = np.array([list(bytes.fromhex(value[1:])) for value in values], np.float32)
    distances = (colours**2).sum(1) - 2 * pixels.astype(np.float32) @ colours.T
    return distances.argmin(2).astype(np.uint8)
