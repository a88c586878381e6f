"""Images that are files."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from raynas.data.listing import Reader


class Files(Reader):
    def __init__(self, root: Path, names: pa.Array) -> None:
        self._root, self._names = os.fsencode(root) + b"/", names  # a tenth of a list's memory

    def take(self, rows: np.ndarray) -> Iterator[str]:
        return (os.fsdecode(self._root + self._names[row].as_py()) for row in rows)

    def name(self, row: int) -> str:
        return self._names[row].as_py().decode(errors="replace")

    def prepare(self) -> None:
        os.stat(next(self.take(np.zeros(1, int))))

    def signature(self) -> bytes:
        digest = hashlib.sha256()
        for name in self._names:
            digest.update(b"%s %d" % (name.as_py(), os.stat(self._root + name.as_py()).st_size))
        return digest.digest()


def named_files(root: Path, names: Iterable[str]) -> Files:
    return Files(root, pa.array(map(os.fsencode, names), pa.large_binary()))
