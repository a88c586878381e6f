"""Neural architecture search: labelled images and a budget in, a Pareto front of networks out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from raynas import tune as tune
    from raynas.cluster.start import connect as connect
    from raynas.errors import RaynasError as RaynasError
    from raynas.pipeline.api import load as load
    from raynas.pipeline.api import resume as resume
    from raynas.pipeline.api import search as search
    from raynas.supernet.cell import Cell as Cell
    from raynas.supernet.cell import Zero as Zero
    from raynas.supernet.choice import Choice as Choice
    from raynas.supernet.supernet import Supernet as Supernet

# Imported on first use: torch alone takes over a second, which `raynas --help` should not pay.
_HOMES = {
    "Cell": "supernet.cell",
    "Choice": "supernet.choice",
    "RaynasError": "errors",
    "Supernet": "supernet.supernet",
    "Zero": "supernet.cell",
    "connect": "cluster.start",
    "load": "pipeline.api",
    "resume": "pipeline.api",
    "search": "pipeline.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "tune":
        return import_module("raynas.tune")
    if name not in _HOMES:
        raise AttributeError(f"module 'raynas' has no attribute {name!r}")
    return getattr(import_module(f"raynas.{_HOMES[name]}"), name)
