"""Targets for regression, from numbers or from text as spreadsheets write it."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

import numpy as np

from raynas.data.cells import Cells, is_missing, spread
from raynas.data.columns import Columns
from raynas.errors import RaynasError

_QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[A-Z]{0,2}[$€£¥₹]|[A-Z]{3} )? ?"
    r"(?P<number>[-+]?[.,]?\d(?:[\d.,' ]*\d)?\.?(?:[eE][-+]?\d+)?) ?"
    r"(?P<unit>(?:[^\W\d]|[%°$€£¥₹])(?:[^\W\d]|[ /.]|[23]$)*)?"
)
_MARKS = {"point": (".", ",' "), "comma": (",", ".' ")}  # the decimal mark, and the thousands'
_TYPOGRAPHY = str.maketrans({"\N{MINUS SIGN}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_LARGEST = float(np.finfo(np.float32).max)


def read_numbers(cells: Cells, columns: Columns) -> tuple[np.ndarray, list[str]]:
    """Return float32 [rows, outputs] and the outputs' names. A cell that is skipped is NaN."""
    cells = spread(cells)
    outputs = [_column(cells, name, columns) for name in cells.columns]
    return np.array(outputs, np.float32).T.copy(), list(cells.columns)


def _column(cells: Cells, name: str, columns: Columns) -> list[float]:
    values = cells.columns[name]
    numbers = [math.nan] * len(values)
    texts = {}
    for row, value in enumerate(values):
        if is_missing(value):
            if not columns.skip_unlabelled:
                advice = "fill it in, or leave such images out with data.unlabelled=skip"
                raise _refusal(cells, name, row, f"which is no number; {advice}")
        elif isinstance(value, int | float | Decimal):
            numbers[row] = float(value)
        else:
            texts[row] = str(value)
    for row, number in _parsed(cells, name, _without_unit(cells, name, texts), columns).items():
        numbers[row] = number
    for row, number in enumerate(numbers):
        if abs(number) > _LARGEST:
            raise _refusal(cells, name, row, "which is too large for float32; correct it")
    return numbers


def _without_unit(cells: Cells, name: str, texts: dict[int, str]) -> dict[int, str]:
    """Return each row's sign and digits. Every cell must have the same unit, or none."""
    digits = {}
    units = dict[str, int]()
    for row, text in texts.items():
        match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY))
        if not match:
            raise _refusal(cells, name, row, "which is no number; write one such as 1234.5")
        units.setdefault((match["currency"] or "") + (match["unit"] or ""), row)
        if len(units) > 1:
            other = texts[min(units.values())]
            raise _refusal(cells, name, row, f"whose unit is not that of {other!r}; use one unit")
        digits[row] = match["sign"] + match["number"]
    return digits


def _parsed(cells: Cells, name: str, texts: dict[int, str], columns: Columns) -> dict[int, float]:
    """Return each row's number, by the decimal mark that fits the whole column."""
    marks = [columns.decimal] if columns.decimal else list(_MARKS)
    readings: dict[str, dict[int, float]] = {mark: {} for mark in marks}
    for row, text in texts.items():
        for mark in list(readings):
            readings[mark][row] = _number(text, mark)
            if math.isnan(readings[mark][row]):
                del readings[mark]
        if not readings:
            problem = "whose points or commas do not fit the column; write numbers as 1234.5"
            raise _refusal(cells, name, row, problem)
    first, *others = readings.values()
    # Programs write three decimals in every cell of a comma-separated file.
    if not others or (cells.separator == "," and all("." in text for text in texts.values())):
        return first
    for row, number in first.items():
        if number != others[0][row]:
            problem = (
                f"which is {number:g} with data.decimal=point and {others[0][row]:g} with "
                "data.decimal=comma; set one of them"
            )
            raise _refusal(cells, name, row, problem)
    return first


def _number(text: str, mark: str) -> float:
    """Return the number that a text is with this decimal mark, or NaN if it is none."""
    decimal, thousands = _MARKS[mark]
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
    if not re.fullmatch(rf"[-+]?(?:{grouped}|\d*)(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?", text):
        return math.nan
    return float(re.sub(f"[{thousands}]", "", text).replace(decimal, "."))


def _refusal(cells: Cells, name: str, row: int, problem: str) -> RaynasError:
    value: Any = cells.columns[name][row]
    return RaynasError(f"{cells.place(row)} has the {name} {value!r}, {problem}")
