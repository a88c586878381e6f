"""One Parquet file, or a folder of them, with Hugging Face's layout and names understood."""

import fcntl
import hashlib
import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raynas.data.listing import SPLIT_WORDS, Listing, Reader, as_label, numbered
from raynas.data.splits import TEST, TRAIN
from raynas.errors import RaynasError, suggest

_ROWS = 64  # read at a time
_UNLABELLED = -1  # Hugging Face's label for a test set whose labels are not public


class Shards(Reader):
    """Parquet can only be read in long runs, which would feed sorted classes to training one after
    another. So `prepare` unpacks each shard into `cache`: its images end to end, then offsets.
    """

    def __init__(
        self, root: Path, names: Sequence[str], counts: Sequence[int], column: str, cache: str
    ) -> None:
        self._root, self._names, self._column, self._cache = root, names, column, cache
        self._starts = np.cumsum([0, *counts])
        self._unpacked: list[Path] = []

    def take(self, rows: np.ndarray) -> Iterator[bytes]:
        shards = np.searchsorted(self._starts, rows, "right") - 1
        for shard in np.unique(shards):
            read = self._seek if self._unpacked else self._scan
            yield from read(shard, rows[shards == shard] - self._starts[shard])

    def name(self, row: int) -> str:
        shard = int(np.searchsorted(self._starts, row, "right")) - 1
        within = f" of {self._names[shard]}" if len(self._names) > 1 else ""
        return f"row {row - self._starts[shard]}{within}"

    def prepare(self) -> None:
        folder = Path(self._cache).expanduser() / "shards"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        targets = []
        for shard, name in enumerate(self._names):
            status = (self._root / name).stat()
            key = [str(self._root / name), self._column, status.st_size, status.st_mtime_ns]
            targets.append(folder / hashlib.sha256(json.dumps(key).encode()).hexdigest())
            with open(folder / "lock", "w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not targets[-1].exists():
                    self._unpack(shard, targets[-1])
        self._unpacked = targets

    def signature(self) -> bytes:
        return json.dumps([(self._root / name).stat().st_size for name in self._names]).encode()

    def _unpack(self, shard: int, target: Path) -> None:
        rows = np.arange(self._starts[shard + 1] - self._starts[shard])
        with open(partial := target.with_suffix(".partial"), "wb") as file:
            sizes = [file.write(image) for image in self._scan(shard, rows)]
            file.write(np.cumsum([0, *sizes]).astype("<i8").tobytes())
            file.flush()
            os.fsync(file.fileno())
        partial.rename(target)

    def _seek(self, shard: int, rows: np.ndarray) -> Iterator[bytes]:
        count = self._starts[shard + 1] - self._starts[shard]
        with open(self._unpacked[shard], "rb", buffering=0) as file:
            offsets = file.seek(-8 * (count + 1), os.SEEK_END)
            for row in rows:
                start, end = struct.unpack("<2q", os.pread(file.fileno(), 16, offsets + 8 * row))
                yield os.pread(file.fileno(), end - start, start)

    def _scan(self, shard: int, rows: np.ndarray) -> Iterator[bytes]:
        file = self._root / self._names[shard]
        parquet, end = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False), 0
        for group in range(parquet.num_row_groups):
            start, end = end, end + parquet.metadata.row_group(group).num_rows
            left = rows[slice(*np.searchsorted(rows, [start, end]))]
            batches = parquet.iter_batches(_ROWS, [group], [self._column], use_threads=False)
            while len(left):
                try:
                    column = next(batches).column(0)
                except (pa.ArrowException, OSError) as error:
                    raise RaynasError(f"{file} is damaged: {error}") from None
                here, left = np.split(left, [np.searchsorted(left, start + len(column))])
                for row, image in zip(here, column.take(here - start).to_pylist(), strict=True):
                    image = image.get("bytes") if isinstance(image, dict) else image
                    if not isinstance(image, bytes):
                        raise RaynasError(
                            f"row {row} of {file}: {self._column!r} is not an image file's bytes"
                        )
                    yield image
                start += len(column)
        pa.default_memory_pool().release_unused()


def list_shards(
    root: Path, names: Sequence[str], image_column: str, label_column: str, cache: str
) -> Listing:
    """A shard belongs to the split that its name or folder says, as `train-00001-of-00294` does."""
    splits = [_split_of(name) for name in names]
    if TRAIN not in splits:  # as when a single file is named for a held-out split
        splits = [TRAIN] * len(names) if len(set(splits)) == 1 else splits
    shards = {}
    for name, split in zip(names, splits, strict=True):
        values, class_names = _labels(root / name, image_column, label_column)
        if len(values) and not (split == TEST and class_names and (values == _UNLABELLED).all()):
            shards[name] = values, split, class_names
    if not shards:
        raise RaynasError(f"{root / names[0]} has no rows")
    columns, splits, all_names = map(list, zip(*shards.values(), strict=True))
    if any(class_names != all_names[0] for class_names in all_names):
        raise RaynasError(f"the Parquet files in {root} name their classes differently")
    counts = [len(column) for column in columns]
    return Listing(
        Shards(root, list(shards), counts, image_column, cache),
        *numbered(np.concatenate(columns), all_names[0]),
        np.repeat(splits, counts),
    )


def _split_of(name: str) -> int:
    words = [word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS]
    return SPLIT_WORDS[words[-1]] if words else TRAIN


def _labels(file: Path, image_column: str, label_column: str) -> tuple[np.ndarray, list[str]]:
    """A shard's labels, and the names that Hugging Face's metadata gives them."""
    try:
        parquet = pq.ParquetFile(file)
        columns = parquet.schema_arrow.names
        for setting, name in (("image_column", image_column), ("label_column", label_column)):
            if name not in columns:
                raise RaynasError(
                    f"{file} has no column {name!r}; set data.{setting}: {suggest(name, columns)}"
                )
        values = parquet.read([label_column])[label_column].to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise RaynasError(f"data={file} is neither a folder nor Parquet: {error}") from None
    labels = list(map(as_label, values))
    if None in labels:
        row = labels.index(None)
        raise RaynasError(
            f"row {row} of {file}: {label_column!r} is {values[row]}, not an integer or a string"
        )
    about = json.loads((parquet.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = about.get("info", {}).get("features", {}).get(label_column, {})
    return np.array(labels), feature.get("names", [])
