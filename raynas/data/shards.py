"""One Parquet file, or a folder of them, with Hugging Face's layout and names understood."""

import fcntl
import hashlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raynas.data.cells import Cells, class_cells
from raynas.data.columns import Columns, grouped, named_splits, require, split_column
from raynas.data.listing import Listing, Reader, list_masked, numbered
from raynas.data.naming import splits_of
from raynas.data.splits import TEST, TRAIN
from raynas.data.targets import (
    Candidates,
    column_objections,
    flag_columns,
    list_values,
    mask_columns,
    target_columns,
)
from raynas.errors import RaynasError

_ROWS = 64  # read at a time
_SAMPLE = 1024  # rows by which the columns of targets are chosen
_UNLABELLED = -1  # Hugging Face's label for a test set whose labels are not public


class Shards(Reader):
    """The encoded files in one column of some Parquet files.

    Parquet can only be read in long runs, which would feed sorted classes to training one after
    another. So `prepare` unpacks each shard into `cache`: its images end to end, then offsets.
    """

    def __init__(
        self, root: Path, names: Sequence[str], counts: Sequence[int], column: str, cache: str
    ) -> None:
        self._root = root
        self._names = names
        self._column = column
        self._cache = cache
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
        partial = target.with_suffix(".partial")
        with open(partial, "wb") as file:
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
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        end = 0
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


class _Shard(NamedTuple):
    name: str
    split: int | None  # as its name says
    cells: Cells  # of the targets; a mask stands there as empty bytes
    labels: list[int | str | None]  # the cells as classes
    class_names: list[str]  # from Hugging Face's metadata
    group_column: str | None
    groups: list[Any]
    splits: list[int] | None  # as its `split` column says


def list_shards(
    root: Path, names: Sequence[str], columns: Columns, cache: str, literal: bool
) -> Listing:
    """Return the images in Parquet files.

    A shard belongs to the split that its name or folder says, as `train-00001-of-00294` does.
    """
    splits = splits_of(names, literal)
    if len(set(splits)) == 1:  # as when a single file is named for a held-out split
        splits = [None] * len(names)
    main = root / next((n for n, split in zip(names, splits, strict=True) if not split), names[0])
    candidates = _candidates(main, columns)
    targets = _target_columns(candidates, columns, main)
    found = [_read(root, *entry, targets, columns) for entry in zip(names, splits, strict=True)]
    if not (shards := _labelled(found, literal)):
        raise RaynasError(f"{root / names[0]} has no rows")
    if any(shard.class_names != shards[0].class_names for shard in shards):
        raise RaynasError(f"the Parquet files in {root} name their classes differently")
    objections = [
        f"{root / shard.name} lies beside training shards, and its name gives no split; put "
        "train, val or test in its name, or set data.literal=true to train on it"
        for shard in shards
        if shard.split is None and TRAIN in splits and not literal
    ]
    objections += column_objections(candidates, targets, columns, main)
    counts = [len(shard.labels) for shard in shards]
    given = [
        [shard.split or TRAIN] * count
        if literal or shard.split or not shard.splits
        else shard.splits
        for shard, count in zip(shards, counts, strict=True)
    ]
    group_column = next((shard.group_column for shard in shards if shard.group_column), None)
    return replace(
        _listing(root, shards, columns, cache),
        splits=np.concatenate(given),
        groups=grouped([value for shard in shards for value in shard.groups], group_column),
        left_out={"images in unlabelled shards": sum(len(s.labels) for s in found) - sum(counts)},
        objections=tuple(objections),
    )


def _listing(root: Path, shards: list[_Shard], columns: Columns, cache: str) -> Listing:
    names = [shard.name for shard in shards]
    counts = [len(shard.labels) for shard in shards]
    reader = Shards(root, names, counts, columns.image, cache)
    targets = list(shards[0].cells.columns)
    class_names = shards[0].class_names
    if columns.targets == "masks":
        return list_masked(reader, Shards(root, names, counts, targets[0], cache), sum(counts))
    if not columns.reads_classes:
        joined = {n: [cell for shard in shards for cell in shard.cells.columns[n]] for n in targets}
        return list_values(reader, Cells(joined, reader.name), columns, class_names)
    skip = columns.skip_unlabelled
    values = np.concatenate([_values(root, shard, targets[0], skip) for shard in shards])
    are_named = bool(class_names) and values.dtype.kind == "i"
    if skip and are_named:
        values = values + 1
        class_names = [str(_UNLABELLED), *class_names]
    label_column = None if are_named else targets[0]
    return Listing(reader, *numbered(values, class_names), label_column=label_column)


def _labelled(shards: list[_Shard], literal: bool) -> list[_Shard]:
    """Return the shards, without empty ones and held-out ones whose labels are not public."""
    training = [shard for shard in shards if shard.split == TRAIN and not literal]
    training = training or [shard for shard in shards if shard.split in (TRAIN, None)]
    absent = {None} | ({_UNLABELLED, ""} - {label for shard in training for label in shard.labels})
    trained = {shard.name for shard in training}

    def is_labelled(shard: _Shard) -> bool:
        if shard.split == TEST and shard.class_names and set(shard.labels) == {_UNLABELLED}:
            return False
        return bool(shard.labels) if shard.name in trained else not set(shard.labels) <= absent

    return list(filter(is_labelled, shards))


def _values(root: Path, shard: _Shard, column: str, skip: bool) -> np.ndarray:
    if None not in shard.labels:
        return np.array(shard.labels)
    if not skip:
        raise RaynasError(
            f"row {shard.labels.index(None)} of {root / shard.name}: {column!r} is None; label "
            "such rows, or leave them out with data.unlabelled=skip"
        )
    blank = "" if any(isinstance(label, str) for label in shard.labels) else _UNLABELLED
    return np.array([blank if label is None else label for label in shard.labels])


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        yield pq.ParquetFile(file)
    except (pa.ArrowException, OSError) as error:
        raise RaynasError(f"data={file} is neither a folder nor Parquet: {error}") from None


def _holds_files(field: pa.Field) -> bool:
    """Tell whether a column holds encoded files, as bytes or as Hugging Face's `{bytes, path}`."""
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    return pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)


def _candidates(file: Path, columns: Columns) -> Candidates:
    """Return the first cells of the columns that may hold the targets. No image is read."""
    with _opened(file) as parquet:
        header = parquet.schema_arrow.names
        require(columns.image, header, "image_column", file)
        taken = {columns.image, split_column(header, columns.label)}
        if columns.group != columns.label:
            taken.add(columns.group_among(header, file))
        fields = [field for field in parquet.schema_arrow if field.name not in taken]
        light = [field.name for field in fields if not _holds_files(field)]
        batch = next(parquet.iter_batches(_SAMPLE, columns=light), None)
        cells = batch.to_pydict() if batch else {name: [] for name in light}
    return {field.name: cells.get(field.name, [b""]) for field in fields}


def _target_columns(candidates: Candidates, columns: Columns, file: Path) -> list[str]:
    """Return the columns of targets. A column of classes must have the name in the settings."""
    has_others = mask_columns(candidates) or len(flag_columns(candidates)) > 1
    if columns.reads_classes and not has_others and "," not in columns.label:
        return [require(columns.label, list(candidates), "label_column", file)]
    return target_columns(candidates, columns, file)


def _read(root: Path, name: str, split: int | None, targets: list[str], columns: Columns) -> _Shard:
    file = root / name
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        count = parquet.metadata.num_rows
        header = schema.names
        require(columns.image, header, "image_column", file)
        if split and targets[0] not in header:
            return _Shard(name, split, Cells({}, str), [None] * count, [], None, [], None)
        for target in targets:
            require(target, header, "label_column", file)
        light = [target for target in targets if not _holds_files(schema.field(target))]
        if light and columns.targets == "masks":
            raise RaynasError(f"the column {light[0]!r} of {file} does not hold image files' bytes")
        group = columns.group_among(header, file)
        part = split_column(header, columns.label)
        read = parquet.read(list({*light, group, part} - {None})).to_pydict()
    cells = Cells({target: read.get(target, [b""] * count) for target in targets}, str)
    labels = class_cells(cells)
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = about.get("info", {}).get("features", {}).get(targets[0], {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    groups = read.get(group, [None] * count)
    splits = named_splits(read[part]) if part else None
    known = None if splits is None or None in splits else cast(list[int], splits)
    return _Shard(name, split, cells, labels, feature.get("names", []), group, groups, known)
