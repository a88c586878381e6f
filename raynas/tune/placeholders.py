"""The placeholders that Tune puts in a `param_space`.

Tune hands a searcher a placeholder in place of anything but a number or a string, and wants the
same back. Limits and given points are about the objects themselves.
"""

from typing import Any

from raynas.private.ray import FUNCTION, REFERENCE
from raynas.private.ray import placeholder_objects as hidden_objects

__all__ = ["FUNCTION", "REFERENCE", "hidden_objects", "is_placeholder"]


def is_placeholder(value: Any, kind: str) -> bool:
    return (
        type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == kind
    )
