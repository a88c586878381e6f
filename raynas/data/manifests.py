"""A CSV file with a row for each image: its path, its identity and its session."""

from collections.abc import Sequence
from pathlib import Path

from raynas.data.columns import among
from raynas.data.finding import Finder
from raynas.data.tables import is_table, read_header, read_table
from raynas.errors import RaynasError

COLUMNS = ("path", "identity", "session")


def is_manifest(file: Path) -> bool:
    """Tell whether a file is a manifest. One that cannot be read is not; loading it says why."""
    try:
        return is_table(file.name) and _is_header(read_header(file, _is_header).names)
    except RaynasError:
        return False


def read_manifest(file: Path) -> list[tuple[str, str, str]]:
    """Return each row's path from the manifest's folder, its identity and its session."""
    header = read_header(file, _is_header).names
    if not _is_header(header):
        raise RaynasError(f"{file} needs a header with the columns {', '.join(COLUMNS)}, once each")
    table = read_table(file, _is_header)
    finder = Finder(file.parent)
    rows = []
    columns = [table.columns[name] for name in among(header, COLUMNS)]
    for row, cells in enumerate(zip(*columns, strict=True)):
        if not any(cells):
            continue
        if not all(cells):
            raise RaynasError(f"{table.place(row)} has no {COLUMNS[cells.index('')]}")
        path, identity, session = cells
        if (found := finder.at(file.parent, path)) is None:
            raise RaynasError(f"{table.place(row)} names {path}, which does not exist")
        rows.append((found, identity, session))
    return rows


def _is_header(names: Sequence[str]) -> bool:
    return all(len(among(names, [column])) == 1 for column in COLUMNS)
