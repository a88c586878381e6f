"""The `data` settings, and the kind of source that they name."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raynas.data.ambiguity import about_classes
from raynas.data.cells import Cells
from raynas.data.columns import Columns
from raynas.data.discovery import list_path
from raynas.data.labels import with_plain_labels
from raynas.data.listing import Kind, Listing
from raynas.data.manifests import is_manifest
from raynas.data.masks import checked_values
from raynas.data.objects import list_arrays, list_torch
from raynas.data.public import DIGITS, TORCHVISION, list_digits, list_torchvision
from raynas.data.sessions import HALVES, MANIFEST, checked_layout, in_halves, list_database
from raynas.data.targets import list_values
from raynas.errors import RaynasError
from raynas.schema import Section

PASSED = "<passed from Python>"
KINDS = (
    f"a folder of class folders, a CSV file, Parquet, or one of {', '.join([DIGITS, *TORCHVISION])}"
)

Side = Annotated[int, Field(ge=1, le=2048)]
Level = Annotated[int, Field(ge=0, lt=2**16)]


class DataSettings(Section):
    source: str = Field(min_length=1)
    """Class folders, a CSV file, Parquet, `digits`, `cifar10`, `cifar100` or `fashion-mnist`."""
    targets: Kind | None = None
    """`classes`, `numbers`, `tags` or `masks`, as the task says. Default: unmistakable classes."""
    layout: str | None = None
    """Of a palm database: `tongji`, `polyu2`, `polyu-ms`, `polyu-3d`, `halves` or a pattern."""
    size: tuple[Side, Side] | None = None
    """Height and width, or one number for both. Default: the median image's, at most 64 long."""
    centre: float | None = Field(default=None, gt=0, le=1)
    """Keep this share of the shorter side, about the centre. Default: stretch the whole image."""
    range: tuple[Level, Level] | None = None
    """The values of 16-bit images that become black and white. Default: the set's extremes."""
    validation: float = Field(default=0.15, gt=0, lt=1)
    """The share of each class that scores paths, unless the source has its own `val`."""
    test: float = Field(default=0.15, ge=0, lt=1)
    """The share of each class that the search never sees, unless the source has its own `test`."""
    val_is_test: bool = False
    """Keep the source's `val` for testing, and validate on training images, as on ImageNet."""
    stream: bool | None = None
    """Decode images as they are needed. Default: if they would fill a quarter of the memory."""
    root: str = Field(default="~/.cache/raynas", min_length=1)
    """Where the named data sets are looked for and downloaded, and streamed Parquet unpacked."""
    image_column: str = "image"
    """The column of a table's file names, or of Parquet's encoded image files."""
    label_column: str = "label"
    """The column of labels or masks. Numbers and tags may be in several, joined by commas."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of a table's numbers, `point` or `comma`. Default: the one that fits."""
    mask_values: tuple[str, ...] | None = None
    """Each class's value, range or colour in the masks, as in `0,1-255`. Default: those found."""
    group_column: str | None = None
    """The column whose equal values stay in one split. Default: one such as `patient_id`."""
    groups: bool = True
    """Keep each subfolder of a class, or each value of the group column, in one split."""
    copies: bool = True
    """Keep resized and re-encoded copies of an image in one split."""
    conflicts: float = Field(default=0.01, ge=0, le=1)
    """The largest share of images that may be left out for having two labels. More are refused."""
    unlabelled: Literal["skip", "keep"] | None = None
    """`skip` images whose label is `-1` or empty, or `keep` it as a class. Default: refuse."""
    spellings: Literal["merge", "keep"] | None = None
    """`merge` classes such as `Cat` and `cat`, or `keep` them apart. Default: refuse."""
    literal: bool = False
    """Take subfolders as classes, and know splits only by the names `train`, `val` and `test`."""

    @field_validator("source")
    @classmethod
    def _located(cls, source: str) -> str:
        named = source in TORCHVISION and not Path(source).exists()
        return source if named or source in (DIGITS, PASSED) else _absolute(source)

    @model_validator(mode="before")
    @classmethod
    def _recognise_a_manifest(cls, values: Any) -> Any:
        if isinstance(values, dict) and is_manifest(Path(_absolute(str(values.get("source"))))):
            return values | {"layout": MANIFEST}
        return values

    @field_validator("layout")
    @classmethod
    def _known_layout(cls, layout: str | None) -> str | None:
        return layout and checked_layout(layout)

    @field_validator("root")
    @classmethod
    def _each_user_s_home(cls, root: str) -> str:
        return root if root.startswith("~") else _absolute(root)

    @field_validator("size", mode="before")
    @classmethod
    def _square(cls, size: Any) -> Any:
        if isinstance(size, int | str):
            sides = str(size).lower().split("x")
            return sides * 2 if len(sides) == 1 else sides
        return size

    @field_validator("range", mode="before")
    @classmethod
    def _pair(cls, levels: Any) -> Any:
        return levels.split(",") if isinstance(levels, str) else levels

    @field_validator("range")
    @classmethod
    def _black_below_white(cls, levels: tuple[int, int] | None) -> tuple[int, int] | None:
        if levels and levels[0] >= levels[1]:
            raise ValueError("give the lower value first, as in 0,4095")
        return levels

    @field_validator("label_column", mode="before")
    @classmethod
    def _joined(cls, names: Any) -> Any:
        return ",".join(map(str, names)) if isinstance(names, list | tuple) else names

    @field_validator("mask_values", mode="before")
    @classmethod
    def _mask_classes(cls, values: Any) -> Any:
        values = values.split(",") if isinstance(values, str) else values
        if not isinstance(values, list | tuple):
            return values
        return checked_values(tuple(str(value).strip() for value in values))

    @model_validator(mode="after")
    def _identities_are_classes(self) -> Self:
        if self.layout and self.targets not in (None, "classes"):
            raise ValueError(f"a database with a layout has identities, and no {self.targets}")
        return self

    @model_validator(mode="after")
    def _leave_training_images(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self


def preprocessing(settings: DataSettings, channels: int) -> dict[str, Any]:
    """Return how an image becomes a network's input, from the settings stored with a run."""
    return {
        "mode": "RGB" if channels == 3 else "L",
        "range": settings.range,
        "centre": settings.centre,
        "size": settings.size,
        "resampling": "bilinear",
        "divide_by": 255,
    }


def list_images(settings: DataSettings, passed: Any = None) -> Listing:
    """Return a source's images and targets. `passed` is the program's arrays or data set."""
    if settings.layout and settings.layout != HALVES:
        return list_database(Path(settings.source), settings.layout)
    columns = Columns(
        settings.image_column,
        settings.label_column,
        settings.group_column,
        targets="classes" if settings.layout else settings.targets,
        decimal=settings.decimal,
        skip_unlabelled=settings.unlabelled == "skip",
        from_python=settings.source == PASSED,
    )
    listing = _list_source(settings, columns, passed)
    if listing.kind == "classes" and not columns.reads_classes:
        listing = _from_class_names(listing, columns, settings.source)
    if not columns.targets and listing.label_column:
        objection = about_classes(listing, columns)
        if objection:
            listing = replace(listing, objections=(*listing.objections, objection))
    listing = with_plain_labels(listing, settings.unlabelled, settings.spellings)
    return in_halves(listing) if settings.layout else listing


def _from_class_names(listing: Listing, columns: Columns, source: str) -> Listing:
    """Return the listing with its classes' names, such as folders' names, as numbers or tags."""
    if columns.targets == "masks":
        raise RaynasError(f"{source} has classes and no masks; give --task classification")
    names = [listing.classes[label] for label in listing.labels]
    read = list_values(listing.reader, Cells({"label": names}, listing.reader.name), columns)
    return replace(listing, labels=read.labels, classes=read.classes, kind=read.kind)


def _list_source(settings: DataSettings, columns: Columns, passed: Any) -> Listing:
    source = settings.source
    if source == PASSED:
        if passed is None:
            raise RaynasError("the run's images were passed from Python; pass them again, as data=")
        if isinstance(passed, tuple | list) and len(passed) == 2:
            return list_arrays(passed[0], passed[1], columns)
        if not hasattr(passed, "__getitem__"):
            raise RaynasError(f"data is {type(passed).__name__}, not (images, labels) or a Dataset")
        return list_torch(passed, columns)
    if source == DIGITS:
        return list_digits()
    if source in TORCHVISION:
        return list_torchvision(source, Path(settings.root).expanduser())
    if not (path := Path(source)).exists():
        raise RaynasError(f"data={source} does not exist; give {KINDS}")
    try:
        return list_path(path, columns, settings.root, settings.literal)
    except OSError as error:
        raise RaynasError(f"cannot read {error.filename}: {error.strerror}") from None


def _absolute(path: str) -> str:
    return str(Path(os.path.expanduser(path)).absolute())
