"""CSV and TSV files, as programs and spreadsheets save them."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from raynas.data.tree import is_image
from raynas.errors import RaynasError

SUFFIXES = (".csv", ".tsv")
_HEADER_WITHIN = 20  # lines

Rating = Callable[[Sequence[str]], int]  # of how much a line's cells look like the header


@dataclass(frozen=True)
class Table:
    file: Path
    columns: dict[str, list[str]]
    lines: list[int]  # the line on which each row ends
    separator: str

    def place(self, row: int) -> str:
        return f"line {self.lines[row]} of {self.file}"


class Header(NamedTuple):
    names: list[str]
    separator: str
    end: int  # the number of lines before the first row


def is_table(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_header(file: Path, rate: Rating) -> Header:
    """Return the first of the best-rated lines. Titles may come before it.

    In a table that starts with an image's name, the columns are called 1, 2 and so on.
    """
    with _opened(file) as stream:
        lines = list(islice(stream, _HEADER_WITHIN))
        candidates = [
            Header(cells, separator, index + 1)
            for index, line in enumerate(lines)
            for separator in ",;\t|"
            for cells in map(_stripped, _reader(iter([line]), separator))
            if any(cells)
        ]
    if not candidates:
        raise RaynasError(f"{file} has no rows")
    candidates = [line for line in candidates if _width(line) > 1] or candidates[:1]
    rows = [line for line in candidates if any(map(is_image, line.names))]
    others = [line for line in candidates if line not in rows]
    if not rows or any(rate(line.names) for line in others):
        return max(others, key=lambda line: (rate(line.names), _width(line)))
    names, separator, end = max((line for line in rows if line.end == rows[0].end), key=_width)
    above = [line for line in others if line.end < end and line.separator == separator]
    numbers = [str(place + 1) for place in range(len(names))]
    return above[-1] if above else Header(numbers, separator, end - 1)


def read_table(file: Path, rate: Rating) -> Table:
    """Return the named columns as text, without empty rows and repeats of the header."""
    header, separator, end = read_header(file, rate)
    lowered = [name.lower() for name in header]
    # A repeated name gets a prime, so that choosing between the two columns is left to the caller.
    header = [name and name + "'" * header[:at].count(name) for at, name in enumerate(header)]
    table = Table(file, {name: [] for name in header if name}, [], separator)
    with _opened(file) as stream:
        reader = _reader(islice(stream, end, None), separator)
        for cells in map(_stripped, reader):
            line = end + reader.line_num
            if any(cells[len(header) :]):
                raise RaynasError(f"line {line} of {file} has more cells than the header")
            cells = (cells + [""] * len(header))[: len(header)]
            named = {name: cell for name, cell in zip(header, cells, strict=True) if name}
            if any(named.values()) and [cell.lower() for cell in cells] != lowered:
                table.lines.append(line)
                for name, cell in named.items():
                    table.columns[name].append(cell)
    return table


@contextmanager
def _opened(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeError:
        raise RaynasError(f"{file} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (OSError, ValueError, csv.Error) as error:
        raise RaynasError(f"cannot read {file}: {error}") from None


def _reader(lines: Iterator[str], separator: str) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _width(line: Header) -> int:
    return sum(map(bool, line.names))
