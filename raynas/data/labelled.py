"""From the label column of tables about images to classes."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from raynas.data.columns import FILE_NAMES, LABEL_NAMES, Columns, among, chosen, grouped
from raynas.data.files import named_files
from raynas.data.listing import Listing, numbered
from raynas.data.naming import plain
from raynas.data.rows import Rows, splits_by_folder
from raynas.data.splits import TRAIN
from raynas.errors import RaynasError


def named_label_column(rows: Rows, columns: Columns) -> str | None:
    """Return the column that the settings name, or else the only one with a usual name."""
    names = among(rows.free, [columns.label])
    if not names and columns.label == Columns().label:
        names = among(rows.free, LABEL_NAMES)
    return names[0] if len(names) == 1 else None


def list_tables(root: Path, tables: Sequence[Rows], columns: Columns) -> Listing:
    """List the images that tables label. A table without labels only gives their split."""
    labelled = _labelled(tables, columns)
    _check(labelled)
    files = [file or "" for rows, _ in labelled for file in rows.files]
    cells = [cell for _, labels in labelled for cell in labels]
    listed = {
        file: split
        for rows in tables
        for file, split in zip(rows.files, rows.splits or (), strict=False)
    }
    splits = [
        rows.splits[row] if rows.splits else listed.get(file, TRAIN)
        for rows, _ in labelled
        for row, file in enumerate(rows.files)
    ]
    if len(set(splits)) == 1:
        splits = splits_by_folder(files, cells) or [TRAIN] * len(files)
    # In the order of their files, rows get the same splits however the table is sorted.
    order = sorted(range(len(files)), key=files.__getitem__)
    hidden = set(splits) - {TRAIN} - {s for s, cell in zip(splits, cells, strict=True) if cell}
    order = [row for row in order if splits[row] not in hidden]
    groups = [cell for rows, _ in labelled for cell in rows.groups]
    group_column = next((rows.group_column for rows, _ in labelled if rows.group_column), None)
    return Listing(
        named_files(root, (files[row] for row in order)),
        *_classes([cells[row] for row in order]),
        np.array(splits)[order],
        groups=grouped([groups[row] for row in order], group_column),
        left_out={"held-out rows without labels": len(files) - len(order)},
    )


def _labelled(tables: Sequence[Rows], columns: Columns) -> list[tuple[Rows, list[str]]]:
    """Return the tables that have labels, each with its label column."""
    training = [rows for rows in tables if not rows.splits or TRAIN in rows.splits] or tables
    named = [name for rows in training if (name := named_label_column(rows, columns))]
    name = named[0] if named else _only_column(max(training, key=lambda r: len(r.free)), columns)
    found = [
        (rows, next(iter(among(rows.free, [name])), None) or named_label_column(rows, columns))
        for rows in tables
    ]
    return [(rows, rows.table.columns[column]) for rows, column in found if column]


def _only_column(rows: Rows, columns: Columns) -> str:
    file = rows.table.file
    if columns.label != Columns().label:
        return chosen(columns.label, rows.free, "label_column", file)
    ids = among(rows.free, FILE_NAMES)
    if not (left := [name for name in rows.free if name not in ids]):
        raise RaynasError(f"{file} has no column of labels; add one named 'label'")
    if len(left) > 1:
        raise RaynasError(
            f"it is not clear which column of {file} holds the labels; set data.label_column to "
            f"one of {', '.join(left)}"
        )
    return left[0]


def _check(labelled: list[tuple[Rows, list[str]]]) -> None:
    seen: dict[tuple[Path, int], Path] = {}
    classes = {cell for _, labels in labelled for cell in labels}
    for rows, labels in labelled:
        file, split = rows.table.file, min(rows.splits or [TRAIN])
        if rows.faults and any(labels):
            raise RaynasError(rows.faults[0])
        if (other := seen.setdefault((file.parent, split), file)) != file:
            raise RaynasError(f"{other} and {file} both hold labels; give one of them as the data")
        if split != TRAIN and len(labels) > len(classes) and set(labels) == {labels[0]} != {""}:
            raise RaynasError(
                f"every label in {file} is {labels[0]!r}, as in a placeholder; move it away, or "
                "give the training table as the data"
            )


def _classes(cells: list[str]) -> tuple[np.ndarray, list[str]]:
    """Whole numbers are one class however a spreadsheet shows them, and sort as numbers."""
    spelt = {cell: _label(cell) for cell in set(cells)}
    if all(re.fullmatch(r"-?\d{1,18}", label) for label in spelt.values()):
        return numbered([int(spelt[cell]) for cell in cells])
    return numbered([spelt[cell] for cell in cells])


def _label(cell: str) -> str:
    """A cell such as 0.125 is a fraction, though it looks like a number with a separator."""
    if re.fullmatch(r"0[.,]\d{3}", cell):
        return cell
    return "-" + plain(cell[1:]) if cell.startswith("-") else plain(cell)
