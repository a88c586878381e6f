"""From the label columns of tables about images to a listing."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raynas.data.cells import Cells, class_cells
from raynas.data.columns import Columns, among, grouped
from raynas.data.files import Files, named_files
from raynas.data.finding import Finder
from raynas.data.listing import Listing, list_masked, numbered
from raynas.data.naming import plain
from raynas.data.rows import Rows, find_mask, splits_by_folder
from raynas.data.splits import TRAIN
from raynas.data.targets import column_objections, list_values, named_columns, target_columns
from raynas.errors import RaynasError

_BY_CHANCE = 10  # so many held-out rows may have the same numbers or tags


class _Row(NamedTuple):
    """A row of a table that has labels."""

    rows: Rows
    number: int
    cells: tuple[str, ...]  # of the label columns

    @property
    def file(self) -> str:
        return self.rows.files[self.number] or ""


def list_tables(root: Path, tables: Sequence[Rows], columns: Columns) -> Listing:
    """Return the images that tables label. A table without labels only gives their split."""
    training = [rows for rows in tables if not rows.splits or TRAIN in rows.splits] or tables
    named = [rows for rows in training if named_columns(rows.candidates, columns)]
    main = named[0] if named else max(training, key=lambda rows: len(rows.free))
    names = target_columns(main.candidates, columns, main.table.file)
    labelled = [found for rows in tables if (found := _labelled(rows, names, columns))]
    _check(labelled, columns)
    entries = [entry for table in labelled for entry in table]
    splits = _splits(entries, tables)
    # In the order of their files, rows get the same splits however the table is sorted.
    order = sorted(range(len(entries)), key=lambda row: entries[row].file)
    shown = {TRAIN} | {s for s, entry in zip(splits, entries, strict=True) if any(entry.cells)}
    order = [row for row in order if splits[row] in shown]
    left_out = {"held-out rows without labels": len(entries) - len(order)}
    if columns.targets == "masks" and columns.skip_unlabelled:
        left_out["images without masks"] = sum(not entries[row].cells[0] for row in order)
        order = [row for row in order if entries[row].cells[0]]
    groups = [cell for table in labelled for cell in table[0].rows.groups]
    group_column = next((row.rows.group_column for row in entries if row.rows.group_column), None)
    return replace(
        _listing(root, [entries[row] for row in order], names, columns),
        splits=np.array(splits)[order],
        groups=grouped([groups[row] for row in order], group_column),
        left_out=left_out,
        objections=column_objections(main.candidates, names, columns, main.table.file),
    )


def _labelled(rows: Rows, names: list[str], columns: Columns) -> list[_Row]:
    """Return a table's rows with their labels, or none if it lacks the label columns."""
    found = among(rows.free, names)[: len(names)] or named_columns(rows.candidates, columns)
    if len(found) != len(names):
        return []
    cells = zip(*(rows.table.columns[name] for name in found), strict=True)
    return [_Row(rows, number, labels) for number, labels in enumerate(cells)]


def _splits(entries: list[_Row], tables: Sequence[Rows]) -> list[int]:
    """Return each row's split, as its own table, another table or its file's folder gives it."""
    listed = {
        file: split
        for rows in tables
        for file, split in zip(rows.files, rows.splits or (), strict=False)
    }
    splits = [
        entry.rows.splits[entry.number] if entry.rows.splits else listed.get(entry.file, TRAIN)
        for entry in entries
    ]
    if len(set(splits)) > 1:
        return splits
    files = [entry.file for entry in entries]
    labels = [entry.cells[0] for entry in entries]
    return splits_by_folder(files, labels) or [TRAIN] * len(files)


def _listing(root: Path, entries: list[_Row], names: list[str], columns: Columns) -> Listing:
    reader = named_files(root, (entry.file for entry in entries))
    if columns.targets == "masks":
        return list_masked(reader, _masks(root, entries), len(entries))
    cells = Cells(
        {name: [entry.cells[place] for entry in entries] for place, name in enumerate(names)},
        lambda row: entries[row].rows.table.place(entries[row].number),
        entries[0].rows.table.separator,
    )
    if not columns.reads_classes:
        return list_values(reader, cells, columns)
    return Listing(reader, *_classes(list(map(str, class_cells(cells)))), label_column=names[0])


def _masks(root: Path, entries: list[_Row]) -> Files:
    finder = Finder(root)
    found = (find_mask(entry.rows, entry.number, entry.cells[0], finder) for entry in entries)
    return named_files(root, list(found))


def _check(labelled: list[list[_Row]], columns: Columns) -> None:
    """Refuse rows whose file is not clear, two tables for one split, and placeholder labels."""
    seen: dict[tuple[Path, int], Path] = {}
    classes = {entry.cells for table in labelled for entry in table}
    by_chance = len(classes) if columns.reads_classes else _BY_CHANCE
    for table in labelled:
        rows = table[0].rows
        first = table[0].cells
        file = rows.table.file
        split = min(rows.splits or [TRAIN])
        if rows.faults and any(any(entry.cells) for entry in table):
            raise RaynasError(rows.faults[0])
        if (other := seen.setdefault((file.parent, split), file)) != file:
            raise RaynasError(f"{other} and {file} both hold labels; give one of them as the data")
        is_constant = any(first) and all(entry.cells == first for entry in table)
        if split != TRAIN and len(table) > by_chance and is_constant:
            raise RaynasError(
                f"every label in {file} is {','.join(first)!r}, as in a placeholder; move it away, "
                "or give the training table as the data"
            )


def _classes(cells: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return labels and classes. A whole number is one class however a spreadsheet shows it."""
    spelt = {cell: _label(cell) for cell in set(cells)}
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in spelt.values()):
        return numbered([int(spelt[cell]) for cell in cells])
    return numbered([spelt[cell] for cell in cells])


def _label(cell: str) -> str:
    """Return a cell in its plain spelling. 0.125 stays a fraction, and is not read as 125."""
    if re.fullmatch(r"0[.,]\d{3}", cell):
        return cell
    return "-" + plain(cell[1:]) if cell.startswith("-") else plain(cell)
