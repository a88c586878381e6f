"""From the path, name or id in a table's cell to the file that it means."""

import os
from functools import cache, cached_property
from pathlib import Path

from raynas.data.naming import is_container, names_masks, plain, spelling, split_of
from raynas.data.tree import Tree, is_image, scan


class Finder:
    """A finder looks for files under `root`, and names them from there."""

    def __init__(self, root: Path, tree: Tree | None = None) -> None:
        self.root = root
        self._tree = tree
        self._listing = cache(_names_by_spelling)
        self._split_of = cache(split_of)

    def at(self, folder: Path, path: str) -> str | None:
        """Return the file at a path from `folder`, as Windows or macOS would find it."""
        found = folder / path.replace("\\", "/")
        if not os.path.isfile(found):
            parts = found.parts[1:]
            found = Path(found.anchor)
            for part in parts:
                found /= self._listing(found).get(spelling(part), part)
        return os.path.relpath(found, self.root) if os.path.isfile(found) else None

    def search(self, folder: Path, cell: str, split: int, is_mask: bool = False) -> list[str]:
        """Return the images that a cell may mean, if it lacks their folder or their suffix.

        Of several, those beside the table are preferred, then those in a folder named for the
        row's split, then those in a folder with a name such as `images`. For a mask, a
        folder such as `masks` comes before all of these.
        """
        *folders, last = spelling(cell).replace("\\", "/").split("/")
        folders = [name for name in folders if name not in ("", ".", "..")]
        stem = os.path.splitext(last)[0] if is_image(last) else last
        ranked: dict[tuple[bool, ...], list[str]] = {}
        for name in self._by_stem.get(plain(stem), ()):
            *above, file = spelling(name).split("/")
            pairs = zip(reversed(above), reversed(folders), strict=False)
            if all(a == b for a, b in pairs) and (stem == last or file == last):
                parent = os.path.dirname(name)
                rank = (
                    is_mask and any(map(names_masks, above)),
                    f"{self.root}/{name}".startswith(f"{folder}/"),
                    self._split_of(parent) == split,
                    os.path.splitext(file)[0] == stem,
                    is_container(os.path.basename(parent)),
                )
                ranked.setdefault(rank, []).append(name)
        return ranked[max(ranked)] if ranked else []

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in (self._tree or scan(self.root)).image_names():
            stem = os.path.splitext(os.path.basename(name))[0]
            names.setdefault(plain(spelling(stem)), []).append(name)
        return names


def _names_by_spelling(folder: Path) -> dict[str, str]:
    """Return a folder's entries by their spelling, without the spellings that two share."""
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        names.setdefault(spelling(name), []).append(name)
    return {spelt: found[0] for spelt, found in names.items() if len(found) == 1}
