"""A run's state: immutable, uniquely named files, committed by a numbered manifest written last."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import BaseModel, StringConstraints, ValidationError

from raynas.errors import RaynasError
from raynas.store.folder import Folder
from raynas.store.migration import FORMAT, migrated

FileName = Annotated[str, StringConstraints(pattern=r"^[a-z]+/[0-9a-f]{32}\.[a-z]+$")]


class Manifest(BaseModel):
    format: int = FORMAT
    settings: dict[str, Any]
    shape: tuple[int, int, int]
    classes: list[str]
    data_fingerprint: str
    space_fingerprint: str
    splits: FileName
    checkpoint: FileName
    step: int = 0  # the checkpoint's
    evaluations: list[FileName] = []
    stages: list[dict[str, float]] = []  # of shrinking
    losses: list[FileName] = []
    confirmations: list[FileName] = []
    largest: str | None = None  # the architecture of the largest feasible path, among them
    prior: FileName | None = None
    learned: FileName | None = None  # by a differentiable search, in a prior's format
    decoded: list[tuple[dict[str, str], float]] = []  # from that, with their probabilities
    space_size: int | None = None
    seconds: dict[str, float] = {}  # by the kind of work
    latency: FileName | None = None  # the table
    timings: dict[str, float] = {}  # the finalists' measured latency, by architecture as JSON
    statistics: FileName | None = None  # of the front's networks; set when the run has finished
    test_accuracy: float | None = None  # of the best of them


class Run:
    def __init__(self, folder: Folder, manifest: Manifest, number: int) -> None:
        self.folder, self.manifest, self._number = folder, manifest, number

    @staticmethod
    def check_vacant(location: str | os.PathLike[str]) -> None:
        folder = Folder(location)
        if folder.list("manifests"):
            raise RaynasError(
                f"{folder.location} holds another run; choose a new folder, or continue that "
                "run with `raynas resume`"
            )
        uncommitted = {
            "leases",
            "splits",
            "checkpoints",
            "latency",
            "priors",
        }  # of a start cut short
        if [name for name in set(folder.list()) - uncommitted if not name.startswith(".")]:
            raise RaynasError(f"{folder.location} is not empty; choose a new folder for the run")

    @classmethod
    def create(cls, folder: Folder, manifest: Manifest) -> Self:
        run = cls(folder, manifest, 0)
        run.commit()
        return run

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        folder = Folder(location)
        names = [name for name in folder.list("manifests") if re.fullmatch(r"\d{8}\.json", name)]
        for name in reversed(names):
            try:
                content = json.loads(folder.read(f"manifests/{name}"))
            except ValueError:
                continue  # its writer died, so it commits nothing
            if isinstance(content, dict) and content.get("format", FORMAT) not in range(
                1, FORMAT + 1
            ):
                raise RaynasError(
                    f"{folder.location} has run format {content['format']}, and this raynas reads "
                    f"formats 1 to {FORMAT}; upgrade raynas"
                )
            try:
                return cls(folder, Manifest.model_validate(migrated(content)), int(names[-1][:8]))
            except (ValidationError, AttributeError, KeyError, TypeError):
                raise RaynasError(f"manifests/{name} in {folder.location} is damaged") from None
        raise RaynasError(f"there is no run in {folder.location}")

    def commit(self, **changes: Any) -> None:
        manifest = self.manifest.model_copy(update=changes)
        content = manifest.model_dump_json(indent=1).encode()
        try:
            self.folder.create(f"manifests/{self._number + 1:08d}.json", content)
        except KeyboardInterrupt:  # the file may be there, and must not block the last commit
            self._number += 1
            raise
        self._number += 1
        previous, self.manifest = self.manifest, manifest
        if previous.checkpoint != manifest.checkpoint:
            self.folder.delete(previous.checkpoint)

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self.folder.read(name))
        except safetensors.SafetensorError as error:
            raise RaynasError(f"{name} in {self.folder.location} is damaged: {error}") from None

    def table(self, name: str) -> pa.Table:
        try:
            return pq.ParquetFile(pa.BufferReader(self.folder.read(name))).read()
        except (OSError, pa.ArrowException) as error:
            raise RaynasError(f"{name} in {self.folder.location} is damaged: {error}") from None


def put(folder: Folder, kind: str, suffix: str, content: bytes) -> str:
    name = f"{kind}/{uuid4().hex}.{suffix}"
    folder.write(name, content)
    return name


def put_arrays(folder: Folder, kind: str, arrays: Mapping[str, np.ndarray]) -> str:
    return put(folder, kind, "safetensors", array_bytes(arrays))


def put_table(folder: Folder, kind: str, table: pa.Table) -> str:
    return put(folder, kind, "parquet", parquet_bytes(table))


def parquet_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def array_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    # safetensors copies memory as it lies, which would scramble channels-last weights.
    return safetensors.numpy.save({key: np.asarray(x, order="C") for key, x in arrays.items()})
