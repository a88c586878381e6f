"""Getting a user's network to workers that cannot import the files it was written in."""

import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from ray import cloudpickle
from torch import nn


def serialise(network: nn.Module) -> bytes:
    """Classes from files that are not installed travel by value, with the files beside them."""
    homes = [sys.modules.get(type(module).__module__) for module in network.modules()]
    folders = {_loose_folder(home) for home in set(homes)} - {None}
    loose = {m for m in list(sys.modules.values()) if folders and _loose_folder(m) in folders}
    for module in loose:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(network)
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
