"""The visible files under a folder, without the runs and studies that raynas wrote there."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

# Phone and camera formats are here so that one which cannot be read is an error, not a skip.
_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_RECORDS = ("leases", "manifests", "requests")  # where runs and studies keep numbered JSON files


@dataclass(frozen=True, eq=False)
class Tree:
    """A folder. Its files are sorted, and are named from the folder where the scan began."""

    path: Path
    images: pa.Array  # of encoded names, which takes a tenth of a list's memory
    others: list[str]
    broken: list[str]  # the links among `others` that lead nowhere
    folders: list["Tree"]
    count: int  # of images at any depth
    holds_runs: bool

    @property
    def name(self) -> str:
        return os.fsencode(self.path.name).decode(errors="replace")

    @property
    def filled(self) -> list["Tree"]:
        """Return the subfolders that hold images."""
        return [folder for folder in self.folders if folder.count]

    def walk(self) -> Iterator["Tree"]:
        yield self
        for folder in self.folders:
            yield from folder.walk()

    def image_names(self) -> Iterator[str]:
        return (os.fsdecode(name) for tree in self.walk() for name in tree.images.to_pylist())

    def other_names(self) -> list[str]:
        return [name for tree in self.walk() for name in tree.others]

    def shards(self) -> list[str]:
        return [name for name in self.other_names() if name.lower().endswith(".parquet")]


def scan(path: Path, prefix: str = "") -> Tree:
    images = []
    others = []
    broken = []
    inside = []
    with os.scandir(path) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                inside.append(entry.name)
            elif is_image(entry.name):
                images.append(prefix + entry.name)
            else:
                others.append(prefix + entry.name)
                if entry.is_symlink() and not os.path.exists(entry):
                    broken.append(others[-1])
    visited = [scan(path / n, f"{prefix}{n}/") for n in sorted(inside) if not _is_run(path / n)]
    folders = [tree for tree in visited if not _is_only_for_runs(tree)]
    return Tree(
        path,
        pa.array(map(os.fsencode, sorted(images)), pa.large_binary()),
        sorted(others),
        sorted(broken),
        folders,
        len(images) + sum(folder.count for folder in folders),
        len(folders) < len(inside),
    )


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_run(path: Path) -> bool:
    """Tell whether a folder is a run or a study. A new one has only an empty `leases`."""
    for name in _RECORDS:
        records = os.path.join(path, name)
        if os.path.isdir(records):
            files = [file for file in os.listdir(records) if not _is_hidden(file)]
            numbered = any(re.fullmatch(r"\d{8}\.json", file) for file in files)
            if numbered and not any(map(is_image, files)):
                return True
            if not files and os.listdir(path) == ["leases"]:
                return True
    return False


def _is_only_for_runs(tree: Tree) -> bool:
    """Tell whether a folder holds runs, and perhaps logs and exports, but no data."""
    if tree.count or not (tree.holds_runs or tree.name == "runs"):
        return False
    return not tree.shards()
