"""Finding the labelled images in a folder, a Parquet file or scikit-learn's digits."""

import os
import unicodedata
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raynas.data.splits import TEST, TRAIN, VALIDATION
from raynas.errors import RaynasError, suggest

DIGITS = "digits"
# Phone and camera formats are here so that one which cannot be read is an error, not a skip.
_SUFFIXES = (
    ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
)
_SPLIT_FOLDERS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}


@dataclass(frozen=True)
class Listing:
    images: list[Path] | list[bytes] | np.ndarray  # files, their contents, or decoded pixels
    labels: list[str] | list[int]
    names: list[str]  # a file's path within the folder, or a row's number
    splits: list[int] | None = None  # where the source comes split
    ignored: int = 0  # files that are not images


def list_images(source: str, image_column: str, label_column: str) -> Listing:
    if source == DIGITS:
        return _digits()
    if Path(source).is_dir():
        return _folder(Path(source))
    if Path(source).is_file():
        return _parquet(source, image_column, label_column)
    raise RaynasError(
        f"data={source} does not exist; give a folder of class folders, a Parquet file or 'digits'"
    )


def _digits() -> Listing:
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    pixels = np.rint(digits.images[..., None] * (255 / 16)).astype(np.uint8)
    return Listing(pixels, digits.target.tolist(), [f"row {i}" for i in range(len(pixels))])


def _folder(root: Path) -> Listing:
    folders = _subfolders(root)
    kinds = [_SPLIT_FOLDERS.get(folder.name.lower()) for folder in folders]
    parts = {root: TRAIN}
    if any(kind == TRAIN and _subfolders(f) for f, kind in zip(folders, kinds, strict=True)):
        parts = {f: kind for f, kind in zip(folders, kinds, strict=True) if kind is not None}
        if others := [folder.name for folder in folders if folder not in parts]:
            raise RaynasError(
                f"{root} has ready-made splits, and also {others[0]!r}, which is not train, val "
                "or test; move it away"
            )
    files, labels, splits, ignored = [], [], [], 0
    for part, split in parts.items():
        if loose := [file for file in sorted(part.iterdir()) if _is_image(file)]:
            raise RaynasError(f"{loose[0]} has no class; put each image in its class's folder")
        for folder in _subfolders(part):
            inside = _files(folder)
            images = [file for file in inside if _is_image(file)]
            if not images and split == TRAIN:
                raise RaynasError(f"the class folder {folder} holds no images")
            files += images
            labels += [unicodedata.normalize("NFC", folder.name)] * len(images)
            splits += [split] * len(images)
            ignored += len(inside) - len(images)
    return Listing(files, labels, [f.relative_to(root).as_posix() for f in files], splits, ignored)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES.split() and not _is_hidden(file.name)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _files(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        files = [Path(e.path) for e in entries if not e.is_dir() and not _is_hidden(e.name)]
    nested = [file for subfolder in _subfolders(folder) for file in _files(subfolder)]
    return sorted(files, key=str) + nested


def _parquet(file: str, image_column: str, label_column: str) -> Listing:
    try:
        parquet = pq.ParquetFile(file)
        columns = parquet.schema_arrow.names
        for setting, name in (("image_column", image_column), ("label_column", label_column)):
            if name not in columns:
                raise RaynasError(
                    f"{file} has no column {name!r}; set data.{setting}: {suggest(name, columns)}"
                )
        table = parquet.read([image_column, label_column])
    except pa.ArrowException as error:
        raise RaynasError(f"data={file} is neither a folder nor Parquet: {error}") from None
    images, labels = table[image_column].to_pylist(), table[label_column].to_pylist()
    images = [i.get("bytes") if isinstance(i, dict) else i for i in images]  # Hugging Face's layout
    labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        if not isinstance(image, bytes):
            raise RaynasError(f"row {row} of {file}: {image_column!r} is not an image file's bytes")
        if not isinstance(label, int | str):
            raise RaynasError(
                f"row {row} of {file}: {label_column!r} is {label}, not an integer or a string"
            )
    return Listing(images, labels, [f"row {i}" for i in range(len(images))])
