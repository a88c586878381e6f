"""Which columns hold the targets, and the listing that their cells make."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image

from raynas.data.ambiguity import about_flags, about_masks
from raynas.data.cells import Cells, are_flags, as_flag
from raynas.data.columns import FILE_NAMES, LABEL_NAMES, Columns, among, chosen
from raynas.data.listing import Listing, Reader
from raynas.data.naming import names_masks
from raynas.data.numbers import read_numbers
from raynas.data.tags import read_tags
from raynas.data.tree import is_image
from raynas.errors import RaynasError

Candidates = Mapping[str, Sequence[Any]]  # some cells of each column that may hold the targets

_SEEN = 20  # cells by which a column is known to hold masks


def named_columns(candidates: Candidates, columns: Columns) -> list[str]:
    """Return the columns that the settings name, or else the only one with a usual name."""
    header = list(candidates)
    if columns.names_labels:
        return among(header, columns.labels_among(header))
    if columns.targets == "masks":
        return (mask_columns(candidates) or list(filter(names_masks, header)))[:1]
    usual = ("tags", *LABEL_NAMES) if columns.targets == "tags" else LABEL_NAMES
    names = among(header, [columns.label]) or among(header, usual)
    return names if len(names) == 1 else []


def target_columns(candidates: Candidates, columns: Columns, source: object) -> list[str]:
    """Return the columns that hold the targets, or refuse a source where that is not clear."""
    header = list(candidates)
    if columns.names_labels:
        names = [chosen(n, header, "label_column", source) for n in columns.labels_among(header)]
        if len(names) > 1 and columns.targets == "masks":
            raise RaynasError(f"data.label_column={columns.label} must name one column of masks")
        return names
    if names := named_columns(candidates, columns):
        return names
    masks = mask_columns(candidates)
    if masks and not columns.targets:
        raise RaynasError(about_masks(f"the column {masks[0]!r} of {source}", columns))
    left = [name for name in header if name not in (*among(header, FILE_NAMES), *masks)]
    flags = flag_columns({name: candidates[name] for name in left})
    if len(flags) > 1 and (columns.targets in (None, "tags") or flags == left):
        return flags
    if not left:
        wanted = "mask" if columns.targets == "masks" else "label"
        raise RaynasError(f"{source} has no column of {wanted}s; add one named {wanted!r}")
    if len(left) > 1:
        several = ", or to several with commas" if columns.targets in ("numbers", "tags") else ""
        raise RaynasError(
            f"it is not clear which column of {source} holds the labels; set data.label_column to "
            f"one of {', '.join(left)}{several}"
        )
    return left


def mask_columns(candidates: Candidates) -> list[str]:
    """Return the columns that are named for masks, and hold images or the names of images."""
    return [
        name
        for name, values in candidates.items()
        if names_masks(name) and any(map(is_picture, values[:_SEEN]))
    ]


def flag_columns(candidates: Candidates) -> list[str]:
    """Return the columns that are mostly 0 and 1, so that a stray cell is reported as one."""
    return [
        name
        for name, values in candidates.items()
        if are_flags(values) or sum(as_flag(v) is not None for v in values) > 0.8 * len(values)
    ]


def column_objections(
    candidates: Candidates, names: Sequence[str], columns: Columns, source: object
) -> tuple[str, ...]:
    """Return the reasons to think that the columns were not meant as classes, if no task is set."""
    if columns.targets:
        return ()
    if len(names) > 1:
        return (about_flags(names, source, columns),)
    masks = [name for name in names if any(map(is_picture, candidates[name][:_SEEN]))]
    if not columns.names_labels:
        masks += mask_columns(candidates)
    return tuple(about_masks(f"the column {name!r} of {source}", columns) for name in masks)


def list_values(
    reader: Reader, cells: Cells, columns: Columns, names: Sequence[str] = ()
) -> Listing:
    """Return a listing whose targets are numbers or tags. Integer tags may index `names`."""
    if columns.targets == "numbers":
        return Listing(reader, *read_numbers(cells, columns), kind="numbers")
    return Listing(reader, *read_tags(cells, names), kind="tags")


def is_picture(value: Any) -> bool:
    """Tell whether a cell is an image, or the name of one."""
    if isinstance(value, str):
        return is_image(value)
    return isinstance(value, bytes | Image.Image) or getattr(value, "ndim", 0) > 1
