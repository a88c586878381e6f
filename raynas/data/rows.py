"""The rows of a table about images, each with its file, split and group. No label is read here."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from raynas.data.columns import (
    FILE_NAMES,
    LABEL_NAMES,
    Columns,
    among,
    chosen,
    named_splits,
    split_column,
)
from raynas.data.finding import Finder
from raynas.data.naming import names_masks, spelling, split_of, splits_of, subject
from raynas.data.splits import TRAIN
from raynas.data.tables import Table, read_table
from raynas.data.tree import is_image
from raynas.errors import RaynasError

_TRIED = 20  # rows by which a column is known to name images


@dataclass(frozen=True)
class Rows:
    table: Table
    files: list[str | None]  # named from the finder's root
    splits: list[int] | None  # where a column or the table's own name gives them
    group_column: str | None
    free: list[str]  # the other columns, among which the targets are
    faults: list[str]  # of the rows whose file or split is not clear

    @property
    def candidates(self) -> dict[str, list[str]]:
        """Return the columns that may hold the targets."""
        return {name: self.table.columns[name] for name in self.free}

    @property
    def groups(self) -> list[str]:
        return self.table.columns.get(self.group_column or "", [""] * len(self.files))


def read_rows(file: Path, finder: Finder, columns: Columns, split: int | None = None) -> Rows:
    """Return a table's rows with their files. `split` is the one that the table's name says."""
    table = read_table(file, partial(_rate, columns))
    if not table.lines:
        raise RaynasError(f"{file} has no rows")
    header = list(table.columns)
    faults = []
    image = _file_column(table, finder, columns)
    group = columns.group_among(header, file)
    part = split_column(header, columns.label)
    named = named_splits(table.columns[part]) if part else None
    if part and named and None in named:
        row = named.index(None)
        faults.append(
            f"{table.place(row)} has the {part} {table.columns[part][row]!r}; write train, val "
            "or test there"
        )
    splits = [each or TRAIN for each in named or [split] * len(table.lines)]
    files: list[str | None] = []
    for row, cell in enumerate(table.columns[image]):
        found = _matches(finder, file.parent, cell, splits[row])
        files.append(found[0] if len(found) == 1 else None)
        if len(found) != 1 and not faults:
            faults.append(f"{table.place(row)} {_fault(cell, found, finder.root)}")
    free = [name for name in header if name not in (image, group, part if named else None)]
    return Rows(table, files, splits if named or split is not None else None, group, free, faults)


def find_mask(rows: Rows, row: int, cell: str, finder: Finder) -> str:
    """Return the mask file that a row's cell names."""
    split = rows.splits[row] if rows.splits else TRAIN
    folder = rows.table.file.parent
    image = rows.files[row]
    found = [file for file in [finder.at(folder, cell)] if file and file != image]
    if cell and not found:
        found = [file for file in finder.search(folder, cell, split, True) if file != image]
    if len(found) != 1:
        raise RaynasError(f"the mask on {rows.table.place(row)} {_fault(cell, found, finder.root)}")
    return found[0]


def splits_by_folder(files: Sequence[str], targets: Sequence[str]) -> list[int] | None:
    """Return the splits of files that lie in folders such as `train` and `test`.

    A folder that is named for its images' target is a class, and no split.
    """
    places = [
        "/".join(part for part in os.path.dirname(file).split("/") if spelling(part) != target)
        for file, target in zip(files, map(spelling, targets), strict=True)
    ]
    distinct = sorted(set(places))
    names = [
        next((part for part in place.split("/") if split_of(part) is not None), "")
        for place in distinct
    ]
    splits = dict(zip(distinct, splits_of(names), strict=True))
    if None in splits.values() or TRAIN not in splits.values():
        return None
    if len(set(map(subject, names)) - {frozenset()}) > 1:
        return None
    return [splits[place] or TRAIN for place in places]


def _rate(columns: Columns, names: Sequence[str]) -> int:
    kinds = ([columns.image, *FILE_NAMES], [*columns.labels_among(names), *LABEL_NAMES])
    return sum(bool(among(names, kind)) for kind in kinds)


def _file_column(table: Table, finder: Finder, columns: Columns) -> str:
    """Return the column of images. Whole file names are preferred to ids, then usual names."""
    header = list(table.columns)
    if columns.image != Columns().image:
        return chosen(columns.image, header, "image_column", table.file)
    step = max(len(table.lines) // _TRIED, 1)
    cells = {name: column[::step] for name, column in table.columns.items()}
    usual = among(header, FILE_NAMES)
    whole = [name for name in (*usual, *header) if any(map(is_image, cells[name]))]
    whole.sort(key=names_masks)
    first = [] if among(header[:1], [columns.label, *LABEL_NAMES]) else header[:1]
    for name in dict.fromkeys([*whole, *usual, *first]):
        if any(_matches(finder, table.file.parent, cell, TRAIN) for cell in cells[name]):
            return name
    if whole or usual:
        name = (whole or usual)[0]
        raise RaynasError(f"{table.place(0)} {_fault(cells[name][0], [], finder.root)}")
    raise RaynasError(
        f"no column of {table.file} names images in {finder.root}; set data.image_column to one "
        f"of {', '.join(header)}"
    )


def _matches(finder: Finder, folder: Path, cell: str, split: int) -> list[str]:
    """Return the files that a cell may mean."""
    if not cell:
        return []
    exact = finder.at(folder, cell) if is_image(cell) else None
    if exact:
        return [exact]
    if several := finder.search(folder, cell, split):
        return several
    exact = finder.at(folder, cell)
    return [exact] if exact else []


def _fault(cell: str, found: list[str], root: Path) -> str:
    if found:
        return f"names {cell}, which may be {found[0]} or {found[1]}; give its path and suffix"
    if not cell:
        return "names no file; give one, or remove the row"
    return f"names {cell}, which does not exist in {root}; add the image, or remove the row"
