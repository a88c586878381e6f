"""Whole files in a folder, on a local disk or at any `pyarrow.fs` location."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from raynas.errors import RaynasError
from raynas.store.s3 import ConditionalWriter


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
        base, mark, options = (
            self._uri.partition("?") if "://" in self._uri else (self._uri, "", "")
        )
        return Folder(f"{base.rstrip('/')}/{name}{mark}{options}")

    def location_of(self, name: str) -> str:
        return self.inside(name).location

    @property
    def name(self) -> str:
        return os.path.basename(os.path.normpath(self._root))

    def __fspath__(self) -> str:
        return self._uri

    def list(self, subfolder: str = "") -> list[str]:
        selector = fs.FileSelector(f"{self._root}/{subfolder}", allow_not_found=True)
        with self._explained("read"):
            if self._fs.get_file_info(self._root).is_file:
                raise RaynasError(f"{self.location} is a file, not a folder")
            return sorted(info.base_name for info in self._fs.get_file_info(selector))

    def read(self, name: str) -> bytes:
        with self._explained("read"), self._fs.open_input_stream(f"{self._root}/{name}") as file:
            return file.read()

    def write(self, name: str, content: bytes, mode: str = "wb") -> None:
        """On a local disk too, the file is durable on return."""
        path = f"{self._root}/{name}"
        with self._explained("write to"):
            if isinstance(self._fs, fs.LocalFileSystem):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                with open(path, mode) as local:
                    local.write(content)
                    local.flush()
                    os.fsync(local.fileno())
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
                self.write(name, content, "xb")

    @cached_property
    def _s3(self) -> ConditionalWriter:
        return ConditionalWriter(self._uri, self._fs.region)

    def delete(self, name: str) -> None:
        with self._explained("write to"):
            self._fs.delete_file(f"{self._root}/{name}")

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except FileExistsError:
            raise RaynasError(f"another process is writing to {self.location}") from None
        except (OSError, pa.ArrowException) as error:
            raise RaynasError(f"cannot {action} {self.location}: {error}") from None
