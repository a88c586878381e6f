"""What every source of images is turned into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Item = Any  # a file's path or bytes, a Pillow image, or uint8 [height, width, channels]
Kind = Literal["classes", "numbers", "tags", "masks"]  # of targets


class Reader(Protocol):
    """A reader gives images by row. It travels to the trainers, so it holds no open file."""

    def take(self, rows: np.ndarray) -> Iterator[Item]:
        """Yield the images in these rows, which must ascend."""

    def name(self, row: int) -> str:
        return f"row {row}"

    def prepare(self) -> None:
        """Make it quick to take scattered rows on this machine."""
        return

    def signature(self) -> bytes:
        """Return bytes that change with the images, and are cheaper to get than the images."""


class Groups(NamedTuple):
    """Sets of images, such as a patient's, that must stay on one side of the split."""

    numbers: np.ndarray  # for each image, or -1 if it is in no group
    column: str | None = None  # that names them, unless they are folders
    folders: str = "the classes' subfolders"

    @property
    def origin(self) -> str:
        return f"the column {self.column!r}" if self.column else self.folders


@dataclass(frozen=True)
class Listing:
    """A source's images with their targets, before any image is decoded."""

    reader: Reader
    labels: np.ndarray  # as in `Images`
    classes: list[str]  # the names of the classes, outputs or tags
    splits: np.ndarray | None = None  # where the source comes split
    ignored: int = 0  # files that are not images
    sized: bool = False  # whether the images are arrays, whose size the user has chosen
    groups: Groups | None = None
    left_out: dict[str, int] = field(default_factory=dict)  # how many, by what they are
    objections: tuple[str, ...] = ()  # reasons not to start a new run; a stored one still reopens
    kind: Kind = "classes"
    masks: Reader | None = None
    label_column: str | None = None  # whose cells were taken for classes, though they may be none

    @property
    def class_indices(self) -> np.ndarray:
        """Return each image's class. Images with other targets all count as of one class."""
        return self.labels if self.kind == "classes" else np.zeros(len(self.labels), int)

    def target_text(self, row: int) -> str:
        """Return an image's class, numbers or tags as a message shows them."""
        target = self.labels[row]
        if self.kind == "numbers":
            return ", ".join(f"{number:g}" for number in target)
        if self.kind == "tags":
            return ", ".join(self.classes[tag] for tag in np.flatnonzero(target)) or "no tag"
        return self.classes[target]


def list_masked(images: Reader, masks: Reader, count: int) -> Listing:
    """Return a listing of images with masks. Its classes are known once the masks are read."""
    return Listing(images, np.zeros(count, np.int64), [], kind="masks", masks=masks)


def numbered(values: Any, names: Sequence[str] | None = None) -> tuple[np.ndarray, list[str]]:
    """Return labels and classes, in the order of the values. Integers may index `names`."""
    classes, labels = np.unique(values, return_inverse=True)
    if names and classes.dtype.kind in "iu" and set(classes.tolist()) <= set(range(len(names))):
        return labels, [str(names[index]) for index in classes]
    return labels, list(map(str, classes))


def as_text(value: Any) -> str:
    """Return a value as text, in which the float 3.0 is `3`."""
    label = as_label(value)
    return str(value if label is None else label)


def as_label(value: Any) -> int | str | None:
    """Return a value as an integer or a string, or None if it is neither."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | str) else None
