"""The targets as a source gives them, before they are read as classes, numbers or tags."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from raynas.data.listing import as_label

_MISSING = {"", "?", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "null", "NULL"}
_MISSING |= {"unlabeled", "unlabelled", "Unlabeled", "Unlabelled"}
_MISSING |= {"#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}  # spreadsheets' errors
_FLAGS = {
    **dict.fromkeys(["1", "1.0", "1,0", "1.00", "1,00", "true", "yes"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "0.00", "0,00", "false", "no"], False),
}


class Cells(NamedTuple):
    """Columns with a value for each image: text, a number, a list or None."""

    columns: dict[str, list[Any]]
    place: Callable[[int], str]  # names a row in a message
    separator: str = ","  # of the table that they come from


def is_missing(value: Any) -> bool:
    """Tell whether a cell is empty, or holds a mark such as `NaN` or `N/A`."""
    return value is None or (isinstance(value, str | float) and str(value).strip() in _MISSING)


def as_flag(value: Any) -> bool | None:
    """Return what a cell such as `1` or `false` says, or None if it is neither yes nor no."""
    return _FLAGS.get(str(value).lower()) if isinstance(value, str | int | float) else None


def are_flags(values: Sequence[Any]) -> bool:
    """Tell whether a column has a 0 or a 1, and nothing else but empty cells."""
    return {as_flag(value) for value in values if not is_missing(value)} in (
        {False},
        {True},
        {False, True},
    )


def class_cells(cells: Cells) -> list[int | str | None]:
    """Return each row's class as an integer or a text, or None where the cell is null or NaN.

    The class of a row of 0/1 columns is the name of each column that is 1.
    """
    rows = zip(*cells.columns.values(), strict=True)
    if len(cells.columns) == 1:
        return [_as_class(value) for (value,) in rows]
    if not all(map(are_flags, cells.columns.values())):
        return ["+".join(map(str, row)) for row in rows]
    return [
        "+".join(name for name, value in zip(cells.columns, row, strict=True) if as_flag(value))
        for row in rows
    ]


def spread(cells: Cells) -> Cells:
    """Return a column of lists that have one length as a column for each place in them."""
    [(name, values), *others] = cells.columns.items()
    lengths = {len(value) if isinstance(value, list) else 0 for value in values}
    if others or len(lengths) > 1 or 0 in lengths:
        return cells
    columns = [list(column) for column in zip(*values, strict=True)]
    if len(columns) == 1:
        return cells._replace(columns={name: columns[0]})
    digits = len(str(len(columns) - 1))  # so that the names sort in the lists' order
    return cells._replace(columns={f"{name}{i:0{digits}}": c for i, c in enumerate(columns)})


def _as_class(value: Any) -> int | str | None:
    if value is None or value != value:
        return None
    label = as_label(value)
    return str(value) if label is None else label
