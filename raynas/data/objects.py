"""Images that a program passes: a pair of arrays, or a torch `Dataset`."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset

from raynas.data.ambiguity import about_masks
from raynas.data.cells import Cells, class_cells
from raynas.data.columns import Columns, grouped
from raynas.data.listing import Item, Listing, Reader, list_masked, numbered
from raynas.data.masks import IGNORED
from raynas.data.targets import (
    column_objections,
    is_picture,
    list_values,
    mask_columns,
    named_columns,
)
from raynas.errors import RaynasError

_CHANNELS = (1, 3)
_SAMPLE = 64  # images that stand for all in a signature


class Indexed(Reader):
    """An array of images, or with `key` a data set, each of whose examples has its image there."""

    def __init__(self, examples: Any, key: int | str | None = None) -> None:
        self.examples = examples
        self._key = key

    def take(self, rows: np.ndarray) -> Iterator[Item]:
        for row in rows.tolist():
            image = self.examples[row] if self._key is None else self.examples[row][self._key]
            yield image if isinstance(image, Image.Image | bytes) else self._pixels(image)

    def signature(self) -> bytes:
        digest = hashlib.sha256()
        for image in self.take(np.linspace(0, len(self.examples) - 1, _SAMPLE).astype(int)):
            digest.update(image if isinstance(image, bytes) else image.tobytes())
        return digest.digest()

    def _pixels(self, image: Any) -> np.ndarray:
        return _as_pixels(image)


class _IndexedMasks(Indexed):
    """Masks that may be class indices of any dtype, in which a negative one marks no class."""

    def _pixels(self, image: Any) -> np.ndarray:
        values = image.numpy(force=True) if isinstance(image, torch.Tensor) else np.asarray(image)
        if values.dtype.kind == "b" or not (values % 1).any():
            values = np.where(values < 0, IGNORED, values.astype(int))
        return _as_pixels(torch.from_numpy(values) if isinstance(image, torch.Tensor) else values)


def list_arrays(images: Any, values: Any, columns: Columns, names: Sequence[str] = ()) -> Listing:
    """Return the images of an array with their targets. Integer classes may index `names`."""
    if len(images) != len(values) or not len(images):
        raise RaynasError(f"the data has {len(images):,} images and {len(values):,} labels")
    sized = not isinstance(images[0], Image.Image | bytes)
    if columns.targets == "masks":
        listing = list_masked(Indexed(images), _IndexedMasks(values), len(images))
    else:
        # A data frame gives its rows only as an array.
        rows = values.to_numpy() if hasattr(values, "to_numpy") else values
        cells = [_cell(value, row, columns) for row, value in enumerate(rows)]
        listing = _listing(Indexed(images), {"label": cells}, columns, names)
    return replace(listing, sized=sized)


def list_torch(dataset: Any, columns: Columns) -> Listing:
    """Return the images of a data set whose examples are (image, target) or mappings."""
    names = getattr(dataset, "classes", None) or ()
    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)
    if not len(dataset):
        raise RaynasError("the data set is empty")
    example = dataset[0]
    image, targets = _keys(example, columns)
    reader = Indexed(dataset, image)
    if reader.signature() != reader.signature():
        raise RaynasError(
            "the data set gives another image each time; remove its random transforms, and set "
            "training.shift, flip, crop or jitter"
        )
    names_of_keys = list(map(str, example)) if isinstance(example, Mapping) else []
    group = columns.group_among(names_of_keys, "the data set")
    has_masks = columns.targets == "masks"
    cells: dict[str, list[Any]] = {} if has_masks else {name: [] for name in targets}
    members = []
    for row in range(len(dataset) if cells or group else 0):
        entry = dataset[row]
        for name, column in cells.items():
            column.append(_cell(entry[targets[name]], row, columns))
        members.append(entry[group] if group else None)
    if has_masks:
        listing = list_masked(reader, _IndexedMasks(dataset, *targets.values()), len(dataset))
    else:
        listing = _listing(reader, cells, columns, names)
    candidates = {name: [example[name]] for name in names_of_keys if name != image} | cells
    return replace(
        listing,
        sized=not isinstance(example[image], Image.Image | bytes),
        groups=grouped(members, group),
        objections=column_objections(candidates, list(targets), columns, "the data set"),
    )


def _keys(example: Any, columns: Columns) -> tuple[Any, dict[str, Any]]:
    """Return where an example has its image, and where it has each target, by that one's name."""
    if isinstance(example, tuple | list) and len(example) > 1:
        return 0, {"label": 1}
    if isinstance(example, Mapping) and columns.image in example:
        candidates = {str(key): [value] for key, value in example.items() if key != columns.image}
        names = named_columns(candidates, columns) or mask_columns(candidates)[:1]
        if len(names) == len(columns.labels_among(list(candidates))):
            return columns.image, {name: name for name in names}
    raise RaynasError(
        f"a data set's examples must be (image, label), or have {columns.image!r} and "
        f"{columns.label!r}; arrays are given as (images, labels)"
    )


def _cell(value: Any, row: int, columns: Columns) -> Any:
    """Return a target as a Python number, text or list."""
    if getattr(value, "shape", None) == (1,) and columns.targets != "tags":
        value = value[0]
    if is_picture(value) and not isinstance(value, str):
        if not columns.targets:
            raise RaynasError(about_masks(f"label {row}", columns))
        raise RaynasError(f'label {row} is an image, which needs task="segmentation"')
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        items = [item.tolist() if hasattr(item, "tolist") else item for item in value]
        return sorted(items) if isinstance(value, set) else items
    if columns.reads_classes and (not isinstance(value, int | float | str) or value != value):
        raise RaynasError(f"label {row} is {value!r}, not an integer or a string")
    return value


def _listing(
    reader: Reader, values: dict[str, list[Any]], columns: Columns, names: Sequence[str]
) -> Listing:
    cells = Cells(values, "example {}".format)
    if not columns.reads_classes:
        return list_values(reader, cells, columns, names)
    labels = np.array(class_cells(cells))
    are_named = len(names) > 0 and labels.dtype.kind == "i"
    label_column = None if are_named else next(iter(values))
    return Listing(reader, *numbered(labels, names), label_column=label_column)


def _as_pixels(image: Any) -> np.ndarray:
    """Return uint8 [height, width, channels]. If in doubt, a tensor's channels come first."""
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
