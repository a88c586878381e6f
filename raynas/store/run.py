"""A run's state: immutable, uniquely named files, committed by a numbered manifest written last."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Self
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from raynas.errors import RaynasError
from raynas.scores import MetricInfo
from raynas.space.space import Guesses
from raynas.store.folder import Folder
from raynas.store.migration import FORMAT, migrated

FileName = Annotated[str, StringConstraints(pattern=r"^[a-z]+/[0-9a-f]{32}\.[a-z]+$")]
_ADVICE = "; `raynas resume` redoes what was lost"

# The subfolders that a start which was cut short may have left.
_WRITTEN_AT_THE_START = {
    *("leases", "splits", "checkpoints", "latency", "priors", "outputs", "manifests"),
    *("originals", "evaluations"),
}


class Damaged(RaynasError):
    """A file of a run is missing, or is not what was written."""

    @property
    def reason(self) -> str:
        """The message without its advice."""
        return str(self).removesuffix(_ADVICE)


class Original(BaseModel):
    """A pretrained model before any cut: its sorted weights, and its validation score."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    file: FileName
    score: float
    standard_error: float
    costs: dict[str, float]
    stays_whole: dict[str, str]  # what could not be cut, and why
    damage: Guesses  # from which the discriminator starts


class Candidate(BaseModel):
    """An uncut network that `auto` tried, with its `error` in the trial: the lower the better."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str
    macs: int
    error: float | None  # or None if it had no rival


class Manifest(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    settings: dict[str, Any]
    request: dict[str, Any] = {}  # the settings that the user gave
    metric: MetricInfo = MetricInfo(name="accuracy", mode="max", perfect=1, fraction=True)
    outputs: str = "logits"  # what a deployed network gives
    shape: tuple[int, int, int] | None  # of raynas's own images
    example: dict[str, Any] | None = None  # or the form of any other input
    classes: list[str]
    data_fingerprint: str
    space_fingerprint: str
    splits: FileName
    checkpoint: FileName
    step: int = 0  # the checkpoint's
    spare_checkpoint: FileName | None = None  # the one before, in case the latest is damaged
    space_outputs: FileName | None = None  # by which a changed space is noticed
    shortlist: list[Candidate] = []  # from which `auto` chose the space, the best first
    licence: str | None = None  # of the published weights that it started from
    is_prepared: bool = False  # whether the original's classifier is fitted and its recipe chosen
    original: Original | None = None
    evaluations: list[FileName] = []
    stages: list[dict[str, float]] = []  # of shrinking
    losses: list[FileName] = []
    confirmations: list[FileName] = []
    largest: str | None = None  # the architecture of the largest feasible path, among them
    prior: FileName | None = None
    learned: FileName | None = None  # by a differentiable search, in a prior's format
    decoded: list[tuple[dict[str, str], float]] = []  # from that, with their probabilities
    space_size: int | None = None  # the paths that meet the limits
    seconds: dict[str, float] = {}  # by the kind of work
    latency: FileName | None = None  # the table
    timings: dict[str, float] = {}  # the finalists' measured latency, by architecture as JSON
    rescored: FileName | None = None  # the inherited networks' scores on the whole validation split
    network_outputs: FileName | None = None  # by which a changed network is noticed
    statistics: FileName | None = None  # of the front's networks; set when the run has finished
    test_score: float | None = None  # of the best of them
    test_standard_error: float | None = None
    chance: dict[str, float] = {}  # what guessing scores, by split

    def results(self) -> list[str]:
        """Return the names of the files that running again would make anew."""
        singles = self.checkpoint, self.rescored, self.network_outputs, self.statistics
        lists = *self.evaluations, *self.losses, *self.confirmations
        original = self.original.file if self.original else None
        return [name for name in (*singles, self.learned, original, *lists) if name]


class Run:
    def __init__(self, folder: Folder, manifest: Manifest, number: int) -> None:
        self.folder, self.manifest, self._number = folder, manifest, number

    @staticmethod
    def exists(folder: Folder) -> bool:
        """Return whether a run has been committed there. A torn first manifest commits none."""
        return any(_manifests(folder))

    @classmethod
    def check_vacant(cls, location: str | os.PathLike[str]) -> None:
        if cls.exists(folder := Folder(location)):
            raise RaynasError(
                f"{folder.location} holds another run; choose a new folder, or continue that "
                "run with `raynas resume`"
            )
        if set(folder.list()) - _WRITTEN_AT_THE_START:
            raise RaynasError(f"{folder.location} is not empty; choose a new folder for the run")

    @classmethod
    def create(cls, folder: Folder, manifest: Manifest) -> Self:
        run = cls(folder, manifest, _last_number(folder))
        run.commit()
        return run

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        folder = Folder(location)
        number = _last_number(folder)
        if not (manifest := next(_manifests(folder, number), None)):
            raise RaynasError(f"there is no run in {folder.location}")
        return cls(folder, manifest, number)

    def commit(self, **changes: Any) -> None:
        previous = self.manifest
        if replaced := changes.get("checkpoint", previous.checkpoint) != previous.checkpoint:
            changes["spare_checkpoint"] = previous.checkpoint
        self._write(previous.model_copy(update=changes))
        if replaced and previous.spare_checkpoint:
            self.folder.delete(previous.spare_checkpoint)

    def damage(self) -> Damaged | None:
        """Return the error of the first file of results that cannot be read, if there is one."""
        return next(filter(None, map(self._damage_of, self.manifest.results())), None)

    def roll_back(self) -> bool:
        """Go back to the latest state whose files are whole, and return whether there is one.

        If there is none, the run goes back to its start, and needs its first checkpoint again.
        """
        damage_of, whole = cache(self._damage_of), False
        for manifest in _manifests(self.folder):
            if whole := not any(map(damage_of, manifest.results())):
                break
        self._write(manifest.model_copy(update={"settings": self.manifest.settings}))
        return whole

    def arrays(self, name: str) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self._read(name))
        except safetensors.SafetensorError as error:
            raise self._damaged(name, error) from None

    def original(self) -> dict[str, np.ndarray] | None:
        return self.arrays(self.manifest.original.file) if self.manifest.original else None

    def table(self, name: str) -> pa.Table:
        try:
            return pq.ParquetFile(pa.BufferReader(self._read(name))).read()
        except (OSError, pa.ArrowException) as error:
            raise self._damaged(name, error) from None

    def _write(self, manifest: Manifest) -> None:
        content = manifest.model_dump_json(indent=1).encode()
        try:
            self.folder.create(f"manifests/{self._number + 1:08d}.json", content)
        except KeyboardInterrupt:  # the file may be there, and must not block the last commit
            self._number += 1
            raise
        self._number += 1
        self.manifest = manifest

    def _read(self, name: str) -> bytes:
        try:
            return self.folder.read(name)
        except RaynasError:
            kind, _, file = name.partition("/")
            if file in self.folder.list(kind):  # the store is at fault, and not the file
                raise
            raise self._damaged(name, "it is missing") from None

    def _damaged(self, name: str, reason: object) -> Damaged:
        way_out = "" if name.startswith("splits/") else _ADVICE
        return Damaged(f"{name} in {self.folder.location} is damaged: {reason}{way_out}")

    def _damage_of(self, name: str) -> Damaged | None:
        try:
            if name.endswith(".safetensors"):
                self.arrays(name)
            elif name.endswith(".json"):
                json.loads(self._read(name))
            elif "file" in (table := self.table(name)).column_names:
                for weights in table["file"].drop_null().to_pylist():
                    self.arrays(weights)
        except Damaged as error:
            return error
        except ValueError as error:
            return self._damaged(name, error)
        return None


def _numbers(folder: Folder) -> list[int]:
    return [int(n[:8]) for n in folder.list("manifests") if re.fullmatch(r"\d{8}\.json", n)]


def _last_number(folder: Folder) -> int:
    return max(_numbers(folder), default=0)


def _manifests(folder: Folder, last: int | None = None) -> Iterator[Manifest]:
    """Yield the committed manifests up to the number `last`, the latest first."""
    for number in reversed([n for n in _numbers(folder) if last is None or n <= last]):
        name = f"manifests/{number:08d}.json"
        try:
            content = json.loads(folder.read(name))
        except ValueError:
            continue  # its writer died, so it commits nothing
        if isinstance(content, dict) and content.get("format", FORMAT) not in range(1, FORMAT + 1):
            raise RaynasError(
                f"{folder.location} has run format {content['format']}, and this raynas reads "
                f"formats 1 to {FORMAT}; upgrade raynas"
            )
        try:
            yield Manifest.model_validate(migrated(content))
        except (ValidationError, AttributeError, KeyError, TypeError):
            raise RaynasError(f"{name} in {folder.location} is damaged") from None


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
