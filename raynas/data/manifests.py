"""A CSV file with a row for each image: its path, its identity and its session."""

import csv
import os
import unicodedata
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from raynas.errors import RaynasError

SUFFIXES = (".csv", ".tsv")
COLUMNS = ("path", "identity", "session")
_HEADER_WITHIN = 20  # lines


def read_manifest(file: Path) -> list[tuple[str, str, str]]:
    """The paths exist, and are given from the manifest's folder."""
    listing = cache(_names_by_spelling)
    rows = []
    try:
        for line, (path, identity, session) in _rows(file):
            if not (path and identity and session):
                empty = COLUMNS[[path, identity, session].index("")]
                raise RaynasError(f"line {line} of {file} has no {empty}")
            found = file.parent / path.replace("\\", "/")
            if not found.is_file():  # as Windows or macOS would find it
                found, parts = Path(found.anchor), found.parts[1:]
                for part in parts:
                    found /= listing(found).get(_spelling(part), part)
            if not found.is_file():
                raise RaynasError(f"line {line} of {file} names {path}, which does not exist")
            rows.append((os.path.relpath(found, file.parent), identity, session))
    except UnicodeError:
        raise RaynasError(f"{file} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (OSError, ValueError, csv.Error) as error:
        raise RaynasError(f"cannot read {file}: {error}") from None
    return rows


def _rows(file: Path) -> Iterator[tuple[int, list[str]]]:
    """Below the header, which says what separates the columns. Titles may come before it."""
    with file.open(encoding="utf-8-sig", newline="") as stream:
        start, separator, header = _header(file, list(islice(stream, _HEADER_WITHIN)))
        stream.seek(0)
        reader = csv.reader(
            islice(stream, start + 1, None), delimiter=separator, skipinitialspace=True
        )
        places = list(map(header.index, COLUMNS))
        for row in reader:
            cells, line = [cell.strip() for cell in row], start + 1 + reader.line_num
            if any(cells[len(header) :]):
                raise RaynasError(f"line {line} of {file} has more cells than the header")
            cells += [""] * len(header)
            wanted = [cells[place] for place in places]
            if any(wanted) and tuple(map(str.lower, wanted)) != COLUMNS:
                yield line, wanted


def _header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        for separator in ",;\t|":
            [cells] = csv.reader([line], delimiter=separator, skipinitialspace=True)
            names = [cell.strip().lower() for cell in cells]
            if all(names.count(column) == 1 for column in COLUMNS):
                return index, separator, names
    raise RaynasError(f"{file} needs a header with the columns {', '.join(COLUMNS)}, once each")


def _spelling(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _names_by_spelling(folder: Path) -> dict[str, str]:
    """Without the spellings that two entries share."""
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder) if folder.is_dir() else ():
        names.setdefault(_spelling(name), []).append(name)
    return {spelling: found[0] for spelling, found in names.items() if len(found) == 1}
