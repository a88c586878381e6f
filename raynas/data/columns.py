"""Which columns of a table hold the images, the labels, the groups and the splits."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from raynas.data.listing import Groups, Kind, as_text
from raynas.data.naming import plain, spelling, splits_of
from raynas.errors import RaynasError, suggest

# The usual names, as `key` gives them. An earlier one is preferred.
FILE_NAMES = (
    *("image", "filename", "file", "path", "filepath", "imagepath", "imagefile", "imagename"),
    *("imgpath", "imgname", "img", "fname", "filenames", "filepaths", "images", "imageid"),
    *("imgid", "idcode", "id"),
)
LABEL_NAMES = (
    *("label", "labels", "class", "classes", "classname", "classid", "labelname", "labelid"),
    *("category", "target", "species", "breed", "diagnosis"),
)
_GROUP_NAMES = tuple(
    name + ending
    for name in ("patient", "subject", "participant", "group", "lesion", "video")
    for ending in ("id", "")
    if name + ending not in ("subject", "lesion")  # these often describe what an image shows
)
_SPLIT_NAMES = ("split", "subset", "partition", "set", "dataset", "usage")


class Columns(NamedTuple):
    """What the settings say about a source's columns and how to read them."""

    image: str = "image"
    label: str = "label"
    group: str | None = None
    targets: Kind | None = None
    decimal: str | None = None
    skip_unlabelled: bool = False
    from_python: bool = False

    @property
    def names_labels(self) -> bool:
        """Tell whether `data.label_column` has been set."""
        return self.label != Columns().label

    @property
    def reads_classes(self) -> bool:
        return self.targets in (None, "classes")

    def labels_among(self, header: Sequence[str]) -> list[str]:
        """Return the names in `data.label_column`. A column's own name may hold a comma."""
        if self.label in header:
            return [self.label]
        return [name.strip() for name in self.label.split(",")]

    def group_among(self, header: Sequence[str], source: object) -> str | None:
        if self.group:
            return chosen(self.group, header, "group_column", source)
        taken = among(header, [self.image, *self.labels_among(header)])
        return next((name for name in among(header, _GROUP_NAMES) if name not in taken), None)


def key(name: str) -> str:
    """Return a column's name without its case and punctuation."""
    return re.sub(r"[\W_]", "", spelling(name))


def among(header: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """Return the header's columns that have the wanted names, in the order of those."""
    keys = list(map(key, header))
    return [n for name in map(key, wanted) for n, k in zip(header, keys, strict=True) if k == name]


def require(name: str, header: Sequence[str], setting: str, source: object) -> str:
    if name not in header:
        way_out = f": {suggest(name, header)}" if header else " only for a source with columns"
        raise RaynasError(f"{source} has no column {name!r}; set data.{setting}{way_out}")
    return name


def chosen(name: str, header: Sequence[str], setting: str, source: object) -> str:
    """Return the column that a setting names, whatever its case and punctuation."""
    return require(next(iter(among(header, [name])), name), header, setting, source)


def split_column(header: Sequence[str], label: str) -> str | None:
    return next((name for name in among(header, _SPLIT_NAMES) if key(name) != key(label)), None)


def named_splits(values: Sequence[Any]) -> list[int | None] | None:
    """Return the split that each cell names, or None if the column does not name two splits."""
    names = list(dict.fromkeys(map(str, values)))
    splits = dict(zip(names, splits_of(names), strict=True))
    if len(set(splits.values())) < 2:
        return None
    return [splits[str(value)] for value in values]


def grouped(values: Sequence[Any], column: str | None) -> Groups | None:
    """Return the groups that a column names. An image whose cell is empty is in no group."""
    if column is None:
        return None
    numbers = {"": -1, "none": -1, "nan": -1, "na": -1, "n/a": -1}
    texts = map(as_text, values)
    found = [numbers.setdefault(spelling(plain(text.strip())), len(numbers)) for text in texts]
    return Groups(np.array(found, int), column)
