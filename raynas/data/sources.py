"""The `data` settings, and the kind of source that they name."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from raynas.data.folders import files_within, list_folder
from raynas.data.listing import Listing
from raynas.data.manifests import SUFFIXES
from raynas.data.objects import list_arrays, list_torch
from raynas.data.public import DIGITS, TORCHVISION, list_digits, list_torchvision
from raynas.data.sessions import HALVES, MANIFEST, checked_layout, in_halves, list_database
from raynas.data.shards import list_shards
from raynas.errors import RaynasError
from raynas.schema import Section

PASSED = "<passed from Python>"
KINDS = f"a folder of class folders, Parquet, or one of {', '.join([DIGITS, *TORCHVISION])}"

Side = Annotated[int, Field(ge=1, le=2048)]


class DataSettings(Section):
    source: str = Field(min_length=1)
    """Class folders, Parquet, `digits`, `cifar10`, `cifar100` or `fashion-mnist`."""
    layout: str | None = None
    """Of a palm database: `tongji`, `polyu2`, `polyu-ms`, `polyu-3d`, `halves` or a pattern."""
    size: tuple[Side, Side] | None = None
    """Height and width, or one number for both. Default: the median image's, at most 64 long."""
    centre: float | None = Field(default=None, gt=0, le=1)
    """Keep this share of the shorter side, about the centre. Default: stretch the whole image."""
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
    """The Parquet column of encoded image files."""
    label_column: str = "label"
    """The Parquet column of integer or string labels."""

    @field_validator("source")
    @classmethod
    def _located(cls, source: str) -> str:
        named = source in TORCHVISION and not Path(source).exists()
        return source if named or source in (DIGITS, PASSED) else _absolute(source)

    @model_validator(mode="before")
    @classmethod
    def _csv_is_a_manifest(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("source")).lower().endswith(SUFFIXES):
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

    @model_validator(mode="after")
    def _leave_training_images(self) -> Self:
        if self.validation + self.test >= 1:
            raise ValueError("validation and test must add up to less than 1")
        return self


def list_images(settings: DataSettings, passed: Any = None) -> Listing:
    """`passed` is the program's arrays or data set, if the source is that."""
    if settings.layout == HALVES:
        return in_halves(_list_classes(settings, passed))
    if settings.layout:
        return list_database(Path(settings.source), settings.layout)
    return _list_classes(settings, passed)


def _list_classes(settings: DataSettings, passed: Any) -> Listing:
    source, columns = settings.source, (settings.image_column, settings.label_column)
    if source == PASSED:
        if passed is None:
            raise RaynasError("the run's images were passed from Python; pass them again, as data=")
        if isinstance(passed, tuple | list) and len(passed) == 2:
            return list_arrays(*passed)
        if not hasattr(passed, "__getitem__"):
            raise RaynasError(f"data is {type(passed).__name__}, not (images, labels) or a Dataset")
        return list_torch(passed, *columns)
    if source == DIGITS:
        return list_digits()
    if source in TORCHVISION:
        return list_torchvision(source, Path(settings.root).expanduser())
    path = Path(source)
    if path.is_file():
        return list_shards(path.parent, [path.name], *columns, settings.root)
    if not path.is_dir():
        raise RaynasError(f"data={source} does not exist; give {KINDS}")
    try:
        return _list_directory(path, settings)
    except OSError as error:
        raise RaynasError(f"cannot read {error.filename}: {error.strerror}") from None


def _list_directory(path: Path, settings: DataSettings) -> Listing:
    """Class folders, unless it holds Parquet files and no class folder of images."""
    try:
        listing = list_folder(path)
        if listing.classes or not (shards := _shards(path)):
            return listing
    except RaynasError:
        if not (shards := _shards(path)):
            raise
    return list_shards(path, shards, settings.image_column, settings.label_column, settings.root)


def _shards(path: Path) -> list[str]:
    return [name for name in files_within(path, path) if name.lower().endswith(".parquet")]


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
