"""raynas in Ray Tune: a searcher for any `param_space`, and trainables for raynas spaces."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raynas.tune.front import pareto_front
from raynas.tune.searcher import PDNASSearch

if TYPE_CHECKING:
    from raynas.tune.trainables import score_paths, train_paths

__all__ = ["PDNASSearch", "pareto_front", "score_paths", "train_paths"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'raynas.tune' has no attribute {name!r}")
    return getattr(import_module("raynas.tune.trainables"), name)  # only they need torch
