"""Getting a user's network, task and data to workers that cannot import their files."""

import io
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import ray
from ray import cloudpickle
from torch import Tensor

from raynas.errors import RaynasError


def ship(thing: Any) -> ray.ObjectRef:
    """Return a reference to the thing in Ray's object store."""
    with _code_by_value(thing):
        return ray.put(thing)


def serialise(thing: Any) -> bytes:
    with _code_by_value(thing):
        return cloudpickle.dumps(thing)


@contextmanager
def _code_by_value(thing: Any) -> Iterator[None]:
    """Code from files that are not installed travels by value, with the files beside them."""
    survey = _Survey()
    try:
        survey.dump(thing)
    except Exception as error:
        raise RaynasError(
            f"the space, the task and the data must be picklable to reach the workers: {error}"
        ) from error
    folders = {_loose_folder(sys.modules.get(name)) for name in survey.homes} - {None}
    loose = {m for m in list(sys.modules.values()) if folders and _loose_folder(m) in folders}
    for module in loose:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in loose:
            cloudpickle.unregister_pickle_by_value(module)


class _Survey(cloudpickle.CloudPickler):
    """Notes the module of each class and function within an object, and skips the arrays."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.homes: set[str] = set()

    def persistent_id(self, part: object) -> str | None:
        if isinstance(part, type | FunctionType):
            self.homes.add(part.__module__)
        return "array" if isinstance(part, Tensor | np.ndarray | bytes) else None


def _loose_folder(module: ModuleType | None) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    if not module or not file or module.__name__.partition(".")[0] == "raynas":
        return None
    folder = Path(file).parent
    installed = {"site-packages", "dist-packages"} & set(folder.parts)
    return None if installed or folder.is_relative_to(sysconfig.get_path("stdlib")) else folder
