"""What a path holds: class folders, tables of labels or Parquet."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from raynas.data.ambiguity import about_masks
from raynas.data.columns import Columns, grouped
from raynas.data.finding import Finder
from raynas.data.folders import AS_CLASSES, list_folder
from raynas.data.labelled import list_tables
from raynas.data.labels import without_rows
from raynas.data.listing import Listing
from raynas.data.mask_folders import list_mask_folders, paired_masks
from raynas.data.naming import are_batches, is_container, split_of, splits_of, words
from raynas.data.rows import Rows, read_rows
from raynas.data.shards import list_shards
from raynas.data.splits import TRAIN
from raynas.data.tables import is_table
from raynas.data.targets import mask_columns, named_columns
from raynas.data.tree import Tree, scan
from raynas.errors import RaynasError

_ARCHIVES = (".zip", ".tar", ".tgz", ".tbz2", ".txz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_TABLE_FOLDERS = ("annotations", "labels", "meta", "metadata", "splits", "csv")


def list_path(path: Path, columns: Columns, cache: str, literal: bool) -> Listing:
    """Return the images in a folder, a table or Parquet, which is unpacked into `cache`."""
    if path.is_dir():
        tree = scan(path)
        try:
            listing = _list_files(tree, columns, literal)
            if listing.kind != "classes" or len(listing.classes) > 1:
                return listing
        except RaynasError:
            if not tree.shards():
                _refuse_archives(tree)
                raise
        if tree.shards():
            return list_shards(path, tree.shards(), columns, cache, literal)
        _refuse_archives(tree)
        return listing
    _refuse_packed(path)
    if is_table(path.name):
        root = path.parents[1] if path.parent.name.lower() in _TABLE_FOLDERS else path.parent
        return list_tables(root, [read_rows(path, Finder(root), columns)], columns)
    return list_shards(path.parent, [path.name], columns, cache, literal)


def _refuse_packed(file: Path) -> None:
    if file.name.lower().endswith(_ARCHIVES):
        raise RaynasError(f"{file} is an archive; unpack it, and give the folder as the data")
    if file.name.lower().endswith(_WORKBOOKS):
        raise RaynasError(f"{file} is a workbook; save it as 'CSV UTF-8', and give that file")


def _refuse_archives(tree: Tree) -> None:
    for name in () if tree.count else tree.other_names():
        if name.lower().endswith(_ARCHIVES):
            _refuse_packed(tree.path / name)


def _list_files(tree: Tree, columns: Columns, literal: bool) -> Listing:
    """Return a folder's image files. Masks among them need a task, or else are left out."""
    if columns.targets == "masks":
        tables = [] if literal else _tables(tree, columns)[0]
        if any(columns.names_labels or mask_columns(rows.candidates) for rows in tables):
            return list_tables(tree.path, tables, columns)
        return list_mask_folders(tree, columns.skip_unlabelled)
    masks = paired_masks(tree)
    objections = []
    if masks and not (columns.targets or columns.names_labels):
        objections.append(about_masks(f"{tree.path}, with files such as {masks[0]},", columns))
    try:
        listing = list_folder(tree, True) if literal else _list_tree(tree, columns)
    except RaynasError:
        if objections:
            raise RaynasError(objections[0]) from None
        raise
    if masks and columns.targets and listing.kind == "classes":
        is_mask = np.isin(list(map(listing.reader.name, range(len(listing.labels)))), masks)
        if set(listing.labels[~is_mask]) == set(listing.labels):
            listing = without_rows(listing, is_mask, "masks")
    return replace(listing, objections=(*objections, *listing.objections))


def _list_tree(tree: Tree, columns: Columns) -> Listing:
    """Return the images in class folders if there are any, or else those that tables name."""
    tables, errors = _tables(tree, columns)
    try:
        folders = list_folder(tree, False)
    except RaynasError:
        if not (tables or errors):
            raise
    else:
        if not (tables or errors):
            return folders
        labelled = any(named_columns(rows.candidates, columns) for rows in tables)
        are_classes = len(folders.classes) > 1 and not _are_storage(folders, tables)
        if are_classes and (columns.reads_classes or not any(rows.free for rows in tables)):
            listing = _with_tables(folders, tables, columns)
            if not (labelled and listing.objections and columns.names_labels):
                return listing
    for file, error in errors.items():
        if not tables or split_of(file.stem) is not None:
            raise error
    listing = list_tables(tree.path, tables, columns)
    used = len(set(map(listing.reader.name, range(len(listing.labels)))))
    unlisted = tree.count - used - sum(listing.left_out.values())
    left_out = listing.left_out | {"images that no table labels": max(unlisted, 0)}
    return replace(listing, left_out=left_out)


def _are_storage(folders: Listing, tables: list[Rows]) -> bool:
    """Tell whether what looks like class folders only holds the tables' images."""
    named = {file for rows in tables for file in rows.files}
    used = {label for row, label in enumerate(folders.labels) if folders.reader.name(row) in named}
    contained = bool(used) and all(is_container(folders.classes[label]) for label in used)
    return contained or are_batches(folders.classes)


def _tables(tree: Tree, columns: Columns) -> tuple[list[Rows], dict[Path, RaynasError]]:
    """Return the tables that name images, and why each of the others cannot be used."""
    names = [
        name
        for name in _beside_images(tree)
        if is_table(name) and not any("submi" in word for word in words(os.path.basename(name)))
    ]
    finder = Finder(tree.path, tree)
    tables = []
    errors = {}
    shared = os.path.commonpath([os.path.dirname(name) for name in names] or [""])
    splits = splits_of([name.removeprefix(shared) for name in names])
    for name, split in zip(names, splits, strict=True):
        try:
            tables.append(read_rows(tree.path / name, finder, columns, split))
        except RaynasError as error:
            errors[tree.path / name] = error
    return tables, errors


def _beside_images(tree: Tree) -> list[str]:
    """Return the files that are not images, apart from those within what may be class folders."""
    names = list(tree.others)
    for folder in tree.folders:
        is_part = is_container(folder.name) or split_of(folder.name) is not None
        if is_part or folder.count in (0, tree.count):
            names += _beside_images(folder)
    return names


def _with_tables(folders: Listing, tables: list[Rows], columns: Columns) -> Listing:
    """Return class folders with the groups and splits of tables, whose labels must agree."""
    places = {folders.reader.name(row): row for row in range(len(folders.labels))}
    members = np.full(len(places), "", object)
    splits = np.full(len(places), TRAIN)
    objections = []
    group_column = None
    for rows in tables:
        known = [row for row, file in enumerate(rows.files) if file in places]
        here = [places[rows.files[row] or ""] for row in known]
        if rows.group_column:
            members[here] = np.array(rows.groups, object)[known]
            group_column = rows.group_column
        if rows.splits:
            splits[here] = np.array(rows.splits)[known]
        for column in named_columns(rows.candidates, columns):
            cells = np.array(rows.table.columns[column], object)[known]
            pairs = {pair for pair in zip(cells, folders.labels[here], strict=True) if pair[0]}
            if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
                objections.append(
                    f"the labels in {rows.table.file} disagree with the folders beside it; give "
                    f"that file as the data, or {AS_CLASSES}"
                )
    is_split = folders.splits is not None and (folders.splits != TRAIN).any()
    return replace(
        folders,
        splits=folders.splits if is_split or TRAIN not in splits else splits,
        groups=grouped(members.tolist(), group_column) or folders.groups,
        objections=(*folders.objections, *objections),
    )
