"""Images that a program passes: a pair of arrays, or a torch `Dataset`."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from raynas.data.columns import Columns, grouped
from raynas.data.listing import Item, Listing, Reader, as_label, numbered
from raynas.errors import RaynasError

_CHANNELS = (1, 3)
_SAMPLE = 64  # images that stand for all in a signature


class Indexed(Reader):
    """An array of images, or with `key` a data set, each of whose examples has its image there."""

    def __init__(self, examples: Any, key: int | str | None = None) -> None:
        self.examples, self._key = examples, key

    def take(self, rows: np.ndarray) -> Iterator[Item]:
        for row in rows.tolist():
            image = self.examples[row] if self._key is None else self.examples[row][self._key]
            yield image if isinstance(image, Image.Image | bytes) else _as_pixels(image)

    def signature(self) -> bytes:
        digest = hashlib.sha256()
        for image in self.take(np.linspace(0, len(self.examples) - 1, _SAMPLE).astype(int)):
            digest.update(image if isinstance(image, bytes) else image.tobytes())
        return digest.digest()


def list_arrays(
    images: Any, values: Any, names: Sequence[str] | None = None, splits: np.ndarray | None = None
) -> Listing:
    if len(images) != len(values) or not len(images):
        raise RaynasError(f"the data has {len(images):,} images and {len(values):,} labels")
    labels = [_label(value, row) for row, value in enumerate(values)]
    sized = not isinstance(images[0], Image.Image | bytes)
    return Listing(Indexed(images), *numbered(labels, names), splits, sized=sized)


def list_torch(dataset: Any, columns: Columns) -> Listing:
    """Its examples are (image, label), or mappings with these columns."""
    names = getattr(dataset, "classes", None)
    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)
    if not len(dataset):
        raise RaynasError("the data set is empty")
    example = dataset[0]
    keys: tuple[Any, Any] = (columns.image, columns.label)
    if isinstance(example, tuple | list) and len(example) > 1:
        keys = (0, 1)
    elif not isinstance(example, Mapping) or not example.keys() >= set(keys):
        raise RaynasError(
            f"a data set's examples must be (image, label), or have {columns.image!r} and "
            f"{columns.label!r}; arrays are given as (images, labels)"
        )
    reader = Indexed(dataset, keys[0])
    if reader.signature() != reader.signature():
        raise RaynasError(
            "the data set gives another image each time; remove its random transforms, and set "
            "training.shift, flip, crop or jitter"
        )
    names_of_keys = list(map(str, example)) if isinstance(example, Mapping) else []
    group = columns.group_among(names_of_keys, "the data set")
    labels, members = [], []
    for row in range(len(dataset)):
        labels.append(_label((entry := dataset[row])[keys[1]], row))
        members.append(entry[group] if group else None)
    sized = not isinstance(example[keys[0]], Image.Image | bytes)
    return Listing(reader, *numbered(labels, names), sized=sized, groups=grouped(members, group))


def _label(value: Any, row: int) -> int | str:
    if (label := as_label(value)) is None:
        raise RaynasError(f"label {row} is {value!r}, not an integer or a string")
    return label


def _as_pixels(image: Any) -> np.ndarray:
    """uint8 [height, width, channels]. Where both ends could be channels, a tensor's come first."""
    is_tensor = isinstance(image, torch.Tensor)
    pixels = image.numpy(force=True) if is_tensor else np.asarray(image)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim != 3 or not (len(pixels) in _CHANNELS or pixels.shape[2] in _CHANNELS):
        raise RaynasError(
            f"an image has shape {pixels.shape}; give [height, width], with 1 or 3 channels "
            "before or after"
        )
    elif len(pixels) in _CHANNELS and (is_tensor or pixels.shape[2] not in _CHANNELS):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.dtype == np.uint8:
        return pixels
    top = 1 if pixels.dtype.kind in "fb" else 255
    if pixels.dtype.kind not in "fbiu" or not (pixels.min() >= 0 and pixels.max() <= top):
        raise RaynasError(
            f"an image has {pixels.dtype} values outside 0 to {top}; give integers from 0 to 255 "
            "or floats from 0 to 1, not normalised"
        )
    return np.rint(pixels * (255 / top)).astype(np.uint8)
