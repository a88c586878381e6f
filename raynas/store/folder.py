"""Whole files in a folder, on a local disk or at any `pyarrow.fs` location."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from uuid import uuid4

import pyarrow as pa
from pyarrow import fs

from raynas.errors import RaynasError
from raynas.store.s3 import ConditionalWriter

_LITTER = ("thumbs.db", "desktop.ini", "__macosx")  # what file managers leave in folders


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._uri = os.fspath(location)
        self.location = re.sub(r"(?<=://)[^/]*:.*@", "", self._uri)  # to print, so without keys
        with self._explained("open"):
            absolute = Path(location).expanduser().absolute()
            self._fs, self._root = fs.FileSystem.from_uri(
                self._uri if "://" in self._uri else absolute
            )

    def inside(self, name: str) -> "Folder":
        if "://" not in self._uri:
            return Folder(f"{self._uri.rstrip('/')}/{name}")
        base, mark, options = self._uri.partition("?")
        return Folder(f"{base.rstrip('/')}/{name}{mark}{options}")

    def location_of(self, name: str) -> str:
        return self.inside(name).location

    @property
    def name(self) -> str:
        return os.path.basename(os.path.normpath(self._root))

    def __fspath__(self) -> str:
        return self._uri

    def list(self, subfolder: str = "") -> list[str]:
        """Return the sorted names in a subfolder, without hidden ones. A file holds none."""
        selector = fs.FileSelector(f"{self._root}/{subfolder}", allow_not_found=True)
        with self._explained("read"):
            if self._fs.get_file_info(self._root).is_file:
                raise RaynasError(f"{self.location} is a file, not a folder")
            if self._fs.get_file_info(selector.base_dir).is_file:
                return []
            names = [info.base_name for info in self._fs.get_file_info(selector)]
        return sorted(n for n in names if not n.startswith(".") and n.lower() not in _LITTER)

    def read(self, name: str) -> bytes:
        with self._explained("read"), self._fs.open_input_stream(f"{self._root}/{name}") as file:
            return file.read()

    def write(self, name: str, content: bytes, exclusive: bool = False) -> None:
        """Write a whole file or none of it. On a local disk too, it is durable on return."""
        path = f"{self._root}/{name}"
        with self._explained("write to"):
            if isinstance(self._fs, fs.LocalFileSystem):
                _write_locally(Path(path), content, exclusive)
            else:
                with self._fs.open_output_stream(path) as remote:
                    remote.write(content)

    def create(self, name: str, content: bytes) -> None:
        """Write a file unless it exists. On a local disk and on S3, no race can defeat that."""
        path = f"{self._root}/{name}"
        with self._explained("write to"):
            if self._fs.type_name == "s3":
                self._s3.create(path, content)
            elif self._fs.get_file_info(path).is_file:
                raise FileExistsError
            else:
                self.write(name, content, exclusive=True)

    @cached_property
    def _s3(self) -> ConditionalWriter:
        return ConditionalWriter(self._uri, self._fs.region)

    def delete(self, name: str) -> None:
        with self._explained("write to"), suppress(FileNotFoundError):
            self._fs.delete_file(f"{self._root}/{name}")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise RaynasError(f"another process is writing to {self.location}") from None
        except (OSError, pa.ArrowException) as error:
            raise RaynasError(f"cannot {action} {self.location}: {error}") from None


def _write_locally(path: Path, content: bytes, exclusive: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            path.touch(exist_ok=False)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
