"""One pass over all masks, which finds the values or colours that are their classes."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from raynas.data.decoding import opened
from raynas.data.listing import Item, Reader
from raynas.data.masks import IGNORED, aligned, has_indices, mask_values
from raynas.data.streamed import Streamed
from raynas.errors import RaynasError

_WHITE = 255
_MID_GREYS = range(32, 224)
_FEW = 8  # so many values are taken for classes, however thin their regions are


@dataclass
class _Tally:
    """What some masks hold. A colour counts as the number 0xRRGGBB."""

    pixels: Counter[int] = field(default_factory=Counter)
    inner: Counter[int] = field(default_factory=Counter)  # pixels that equal their four neighbours
    palette: set[tuple[int, bytes]] = field(default_factory=set)  # indices in use, with colours
    has_colour: bool = False
    has_jpeg: bool = False
    has_one_and_white: bool = False  # within a single mask

    def add(self, other: "_Tally") -> None:
        self.pixels.update(other.pixels)
        self.inner.update(other.inner)
        self.palette |= other.palette
        self.has_colour |= other.has_colour
        self.has_jpeg |= other.has_jpeg
        self.has_one_and_white |= other.has_one_and_white


def find_mask_values(images: Streamed, masks: Reader) -> tuple[str, ...]:
    """Return the value, range of values or colour of each class, as `data.mask_values` has them."""
    tally = _tally_all(images, masks, by_colour=False)
    # Where one index has two colours, each file has a palette of its own.
    by_colour = tally.has_colour or len(dict(tally.palette)) < len(tally.palette)
    if by_colour:
        tally = _tally_all(images, masks, by_colour=True)
    elif _is_blurred_binary(tally):
        return "0-127", "128-255"
    values = sorted(tally.pixels)
    if values == [0, 1, _WHITE] and not tally.has_one_and_white:
        return "0", "1-255"
    if not by_colour and _ends_with_void(values):
        values.pop()
    name = "#{:06x}".format if by_colour else str
    if len(values) < 2:
        raise RaynasError(
            f"every pixel of every mask, such as {masks.name(0)}, is {name(values[0])}; there "
            "must be at least 2 classes"
        )
    is_smeared = len(values) > _FEW and len(tally.inner) < len(values) / 2
    if len(values) > IGNORED or is_smeared or (tally.has_jpeg and len(values) > 2):
        commonest = ", ".join(name(value) for value, _ in tally.pixels.most_common(4))
        example = "#000000,#ff0000" if by_colour else "0,1-65535"
        raise RaynasError(
            f"the masks have {len(values):,} different values, as if they were blurred or saved as "
            f"JPEG; the commonest are {commonest}. List the classes, as in "
            f"data.mask_values={example}"
        )
    return tuple(map(name, values))


def _tally_all(images: Streamed, masks: Reader, by_colour: bool) -> _Tally:
    def tally_one(row: int, image: Item, item: Item) -> _Tally:
        return _tally(item, image, masks.name(row), by_colour)

    total = _Tally()
    for tally in images.map(tally_one, masks):
        total.add(tally)
        if total.has_colour and not by_colour:
            break
    return total


def _tally(item: Item, image: Item, name: str, by_colour: bool) -> _Tally:
    with opened(item, name) as mask:
        values = mask_values(aligned(mask, image, name), by_colour)
        tally = _Tally(has_colour=values.ndim == 3, has_jpeg=mask.format == "JPEG")
        palette = bytes(mask.getpalette() or ()) if has_indices(mask) else b""
    if tally.has_colour:
        values = values @ np.array([2**16, 2**8, 1], np.int32)
    centre = values[1:-1, 1:-1]
    neighbours = values[:-2, 1:-1], values[2:, 1:-1], values[1:-1, :-2], values[1:-1, 2:]
    tally.pixels = _counted(values)
    tally.inner = _counted(centre[np.all([centre == other for other in neighbours], 0)])
    tally.has_one_and_white = 1 in tally.pixels and _WHITE in tally.pixels
    if palette and not by_colour:
        tally.palette = {(index, palette[3 * index : 3 * index + 3]) for index in tally.pixels}
    return tally


def _counted(values: np.ndarray) -> Counter[int]:
    found, counts = np.unique(values, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def _is_blurred_binary(tally: _Tally) -> bool:
    """Tell whether the masks are black and white, with greys only at the edges of regions."""
    bright = [value for value in tally.pixels if value > _WHITE // 2]
    if tally.palette or len(tally.pixels) <= 3 or len(bright) < 2 or max(bright) > _WHITE:
        return False
    inner = sum(tally.inner[grey] for grey in _MID_GREYS)
    return inner <= 0.05 * sum(tally.pixels[grey] for grey in _MID_GREYS)


def _ends_with_void(values: list[int]) -> bool:
    """Tell whether 255 follows class indices, as in Pascal VOC, and not greys such as 0 and 128."""
    return len(values) > 2 and values[-1] == _WHITE and values[-2] < max(2 * len(values), 64)
