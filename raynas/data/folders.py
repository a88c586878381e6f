"""A folder of class folders, or of `train`, `val` and `test` folders of them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from raynas.data.listing import SPLIT_WORDS, Listing, Reader, numbered
from raynas.data.splits import TRAIN
from raynas.errors import RaynasError

# Phone and camera formats are here so that one which cannot be read is an error, not a skip.
_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)


class Files(Reader):
    def __init__(self, root: Path, names: pa.Array) -> None:
        self._root, self._names = os.fsencode(root) + b"/", names  # a tenth of a list's memory

    def take(self, rows: np.ndarray) -> Iterator[str]:
        return (os.fsdecode(self._root + self._names[row].as_py()) for row in rows)

    def name(self, row: int) -> str:
        return self._names[row].as_py().decode(errors="replace")

    def prepare(self) -> None:
        os.stat(next(self.take(np.zeros(1, int))))

    def signature(self) -> bytes:
        digest = hashlib.sha256()
        for name in self._names:
            digest.update(b"%s %d" % (name.as_py(), os.stat(self._root + name.as_py()).st_size))
        return digest.digest()


def list_folder(root: Path) -> Listing:
    names, classes, splits, ignored = [], [], [], 0
    for part, split in _parts(root).items():
        if loose := [name for name in sorted(os.listdir(part)) if is_image(name)]:
            raise RaynasError(
                f"{part / loose[0]} has no class; put each image in its class's folder"
            )
        for folder in _subfolders(part):
            inside = list(files_within(folder, root))
            images = [os.fsencode(name) for name in inside if is_image(os.path.basename(name))]
            if not images and split == TRAIN:
                raise RaynasError(f"the class folder {folder} holds no images")
            if images:
                names.append(pa.array(images, pa.large_binary()))
                name = os.fsencode(folder.name).decode(errors="replace")
                classes.append(unicodedata.normalize("NFC", name))
                splits.append(split)
            ignored += len(inside) - len(images)
    counts, (labels, classes) = np.array([len(part) for part in names], int), numbered(classes)
    files = Files(root, pa.chunked_array(names, pa.large_binary()).combine_chunks())
    return Listing(files, labels.repeat(counts), classes, np.repeat(splits, counts), ignored)


def files_within(folder: Path, root: Path) -> Iterator[str]:
    """The names, from `root`, of the visible files at any depth."""
    prefix = f"{folder.relative_to(root).as_posix()}/".removeprefix("./")
    with os.scandir(folder) as entries:
        names = [e.name for e in entries if not e.is_dir() and not _is_hidden(e.name)]
    yield from (prefix + name for name in sorted(names))
    for subfolder in _subfolders(folder):
        yield from files_within(subfolder, root)


def _parts(root: Path) -> dict[Path, int]:
    """The folders that hold class folders, with the split of each."""
    kinds = {folder: SPLIT_WORDS.get(folder.name.lower()) for folder in _subfolders(root)}
    if not any(kind == TRAIN and _subfolders(folder) for folder, kind in kinds.items()):
        return {root: TRAIN}
    if others := [folder.name for folder, kind in kinds.items() if kind is None]:
        raise RaynasError(
            f"{root} has ready-made splits, and also {others[0]!r}, which is not train, val "
            "or test; move it away"
        )
    return {folder: kind for folder, kind in kinds.items() if kind is not None}


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not _is_hidden(name)


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(e.path) for e in entries if e.is_dir() and not _is_hidden(e.name))
