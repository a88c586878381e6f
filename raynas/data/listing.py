"""What every source of images is turned into."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

Item = Any  # a file's path or bytes, a Pillow image, or uint8 [height, width, channels]


class Reader(Protocol):
    """Gives images by row. It travels to the trainers, so it holds no open file."""

    def take(self, rows: np.ndarray) -> Iterator[Item]:
        """`rows` ascend."""

    def name(self, row: int) -> str:
        return f"row {row}"

    def prepare(self) -> None:
        """Make it quick to take scattered rows on this machine."""
        return

    def signature(self) -> bytes:
        """Something that changes with the images, and is cheaper than reading them."""


class Groups(NamedTuple):
    """Sets of images, such as a patient's, that must stay on one side of the split."""

    numbers: np.ndarray  # for each image, or -1 if it is in no group
    column: str | None = None  # that names them, unless they are folders

    @property
    def origin(self) -> str:
        return f"the column {self.column!r}" if self.column else "the classes' subfolders"


@dataclass(frozen=True)
class Listing:
    reader: Reader
    labels: np.ndarray  # indices of classes
    classes: list[str]
    splits: np.ndarray | None = None  # where the source comes split
    ignored: int = 0  # files that are not images
    sized: bool = False  # whether the images are arrays, whose size the user has chosen
    groups: Groups | None = None
    left_out: dict[str, int] = field(default_factory=dict)  # how many, by what they are
    objections: tuple[str, ...] = ()  # reasons not to start a new run; a stored one still reopens


def numbered(values: Any, names: Sequence[str] | None = None) -> tuple[np.ndarray, list[str]]:
    """Labels and classes, in the order of the values. Integers may be indices of `names`."""
    classes, labels = np.unique(values, return_inverse=True)
    if names and classes.dtype.kind in "iu" and set(classes.tolist()) <= set(range(len(names))):
        return labels, [str(names[index]) for index in classes]
    return labels, list(map(str, classes))


def as_label(value: Any) -> int | str | None:
    """None for a value that cannot name a class."""
    if getattr(value, "shape", None) in ((), (1,)):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | str) else None
