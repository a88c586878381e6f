"""A data set in memory, and the settings that describe it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from raynas.data.decoding import decode_all
from raynas.data.sources import DIGITS, list_images
from raynas.data.splits import DUPLICATE, TEST, TRAIN, VALIDATION, assign_splits
from raynas.errors import RaynasError
from raynas.schema import Section
from raynas.seeds import stream

Side = Annotated[int, Field(ge=1, le=2048)]


class DataSettings(Section):
    source: str = Field(min_length=1)
    """A folder of class folders, a Parquet file, or `digits`."""
    size: tuple[Side, Side] | None = None
    """Height and width, or one number for both. Default: the median image's, at most 64 long."""
    validation: float = Field(default=0.15, gt=0, lt=1)
    """The share of each class that scores paths, unless the folder has its own `val`."""
    test: float = Field(default=0.15, ge=0, lt=1)
    """The share of each class that the search never sees, unless the folder has its own `test`."""
    image_column: str = "image"
    """The Parquet column of encoded image files."""
    label_column: str = "label"
    """The Parquet column of integer or string labels."""

    @field_validator("source")
    @classmethod
    def _absolute(cls, source: str) -> str:
        return source if source == DIGITS else str(Path(source).expanduser().absolute())

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: Any) -> Any:
        if isinstance(size, int | str):
            sides = str(size).lower().split("x")
            return sides * 2 if len(sides) == 1 else sides
        return size

    @model_validator(mode="after")
    def _leave_training_images(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self


@dataclass(frozen=True)
class Images:
    pixels: np.ndarray  # [images, height, width, channels], uint8
    labels: np.ndarray  # [images], indices of classes

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "Images":
        return Images(self.pixels[rows], self.labels[rows])

    def sample(self, count: int, rng: np.random.Generator) -> "Images":
        """At most `count` of the images, with the classes in proportion."""
        shuffled = rng.permutation(len(self))
        by_class = shuffled[np.argsort(self.labels[shuffled], kind="stable")]
        return self[
            by_class[np.linspace(0, len(self) - 1, min(count, len(self))).round().astype(int)]
        ]


@dataclass(frozen=True)
class Dataset:
    images: Images
    classes: list[str]
    names: list[str]
    splits: np.ndarray
    ignored: int

    @property
    def shape(self) -> tuple[int, int, int]:
        _, height, width, channels = self.images.pixels.shape
        return channels, height, width

    def split(self, split: int) -> Images:
        return self.images[self.splits == split]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.images.pixels.data)
        digest.update(np.stack([self.images.labels, self.splits]).astype("<i8").data)
        return digest.hexdigest()

    def describe(self) -> str:
        counts = np.bincount(self.splits, minlength=DUPLICATE + 1)
        text = (
            f"{counts[TRAIN]:,} training, {counts[VALIDATION]:,} validation and {counts[TEST]:,} "
            f"test images of {'x'.join(map(str, self.shape))} in {len(self.classes):,} classes"
        )
        left_out = {"duplicates": counts[DUPLICATE], "files that are not images": self.ignored}
        return text + "".join(f"; {what} left out: {n:,}" for what, n in left_out.items() if n)


def load_dataset(settings: DataSettings, seed: int) -> Dataset:
    listing = list_images(settings.source, settings.image_column, settings.label_column)
    classes, labels = np.unique(listing.labels, return_inverse=True)
    if len(classes) < 2:
        raise RaynasError(
            f"a search needs at least 2 classes; {settings.source} has {len(classes)}"
        )
    given = np.array(listing.splits or [TRAIN] * len(labels))
    if untrained := sorted(set(labels) - set(labels[given == TRAIN])):
        raise RaynasError(f"class '{classes[untrained[0]]}' has held-out images but none in train")
    if not isinstance(listing.images, np.ndarray):
        pixels = decode_all(listing.images, listing.names, settings.size)
    elif settings.size in (None, listing.images.shape[1:3]):
        pixels = listing.images
    else:
        raise RaynasError(f"data.size does not apply to {settings.source}; leave it out")

    fractions = {VALIDATION: settings.validation, TEST: settings.test}
    splits = assign_splits(pixels, labels, given, fractions, stream(seed, "splits"))
    dataset = Dataset(
        Images(pixels, labels), list(map(str, classes)), listing.names, splits, listing.ignored
    )
    if (splits == TRAIN).sum() < 2 or VALIDATION not in splits:
        raise RaynasError(f"{settings.source} has too few distinct images: {dataset.describe()}")
    return dataset
