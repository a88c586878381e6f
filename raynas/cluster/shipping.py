"""Getting a user's network and objectives to workers that cannot import their files."""

import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

from ray import cloudpickle
from torch import nn


def serialise(thing: nn.Module | Mapping[str, Callable[..., float]]) -> bytes:
    """Code from files that are not installed travels by value, with the files beside them."""
    parts = thing.modules() if isinstance(thing, nn.Module) else thing.values()
    homes = [sys.modules.get(getattr(part, "__module__", "")) for part in parts]
    folders = {_loose_folder(home) for home in set(homes)} - {None}
    loose = {m for m in list(sys.modules.values()) if folders and _loose_folder(m) in folders}
    for module in loose:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(thing)
    finally:
        for module in loose:
            cloudpickle.unregister_pickle_by_value(module)


def _loose_folder(module: ModuleType | None) -> Path | None:
    file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    if not module or not file or module.__name__.partition(".")[0] == "raynas":
        return None
    folder = Path(file).parent
    installed = {"site-packages", "dist-packages"} & set(folder.parts)
    return None if installed or folder.is_relative_to(sysconfig.get_path("stdlib")) else folder
