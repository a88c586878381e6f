"""A study's folder: what was asked for, and a file for each finished row."""

import hashlib
import json
from typing import Any

import pyarrow as pa

from raynas.errors import RaynasError
from raynas.store.folder import Folder

FORMAT = 1
KEYS = ("model", "database", "protocol")
Row = dict[str, Any]


def is_study(folder: Folder) -> bool:
    return bool(folder.list("requests"))


class Ledger:
    """A study's requests and finished rows.

    Requests only add rows. Each has its `settings`, its `method` and its rows.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.requests = self._read("requests")
        self._rows = {_key(row): row for row in self._read("rows")}
        if any(request["format"] != FORMAT for request in self.requests):
            raise RaynasError(f"{folder.location} is of a later study format; upgrade raynas")
        if not self.requests and set(folder.list()) - {"leases", "requests"}:
            raise RaynasError(f"{folder.location} is not empty; choose a new folder for the study")

    def method(self) -> dict[str, Any]:
        """Return what its rows share, which is nothing until there are some."""
        return self.requests[0]["method"] if self._rows and self.requests else {}

    def check(self, method: dict[str, Any], wanted: list[Row]) -> None:
        """Raise if stored rows have another method, or another model or database of one name."""
        for request in self.requests:
            for name, value in request["method"].items():
                if method[name] != value and self._rows:
                    raise RaynasError(
                        f"{self.folder.location} holds results with {name}={value}, not "
                        f"{method[name]}; choose a new folder"
                    )
        for key in KEYS[:2]:
            signatures = {row[key]: row[f"{key}_signature"] for row in wanted}
            for row in self._rows.values():
                before = row[f"{key}_signature"]
                if signatures.get(row[key], before) != before:
                    raise RaynasError(
                        f"the {key} {row[key]} is not the one that {self.folder.location} holds "
                        "results for; rename it, or choose a new folder"
                    )

    def request(self, settings: dict[str, Any], method: dict[str, Any], wanted: list[Row]) -> None:
        rows = [[row[key] for key in KEYS] for row in wanted]
        request = {"format": FORMAT, "settings": settings, "method": method, "rows": rows}
        if not self._rows:  # nothing came of the earlier ones, whose method may have differed
            request["first"] = True
        name = f"requests/{len(self.folder.list('requests')) + 1:08d}.json"
        self.folder.create(name, json.dumps(request, indent=1).encode())
        self.requests = self._read("requests")

    def has(self, *key: str) -> bool:
        return key in self._rows

    def __contains__(self, row: Row) -> bool:
        return self.has(*_key(row))

    def add(self, row: Row) -> None:
        name = hashlib.sha256(json.dumps(_key(row)).encode()).hexdigest()[:32]
        self.folder.write(f"rows/{name}.json", json.dumps(row).encode())
        self._rows[_key(row)] = row

    def asked(self) -> list[tuple[str, ...]]:
        return list({tuple(key): None for request in self.requests for key in request["rows"]})

    def results(self) -> pa.Table:
        """Return the finished rows, in the order in which they were asked for."""
        table = pa.Table.from_pylist([self._rows[key] for key in self.asked() if self.has(*key)])
        return table.select([name for name in table.column_names if "signature" not in name])

    def _read(self, kind: str) -> list[Row]:
        entries: list[Row] = []
        for name in self.folder.list(kind):
            try:
                entry = json.loads(self.folder.read(f"{kind}/{name}"))
            except ValueError:
                continue  # its writer died
            if entry.get("first"):
                entries.clear()
            entries.append(entry)
        return entries


def _key(row: Row) -> tuple[str, ...]:
    return tuple(row[key] for key in KEYS)
