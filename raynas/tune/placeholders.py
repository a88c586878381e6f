"""The objects behind the placeholders that Tune puts in a `param_space`.

Tune hands a searcher `("__ref_ph", hash)` in place of anything but a number or a string, and wants
the same back. Limits and given points are about the objects themselves, and Tune keeps those only
in a local variable of `tune.run`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

REFERENCE, FUNCTION = "__ref_ph", "__fn_ph"


def is_placeholder(value: Any, kind: str) -> bool:
    return (
        type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == kind
    )


def hidden_objects() -> Mapping[tuple[str, str], Any]:
    """Those of the experiment that is calling, if one is."""
    frame = inspect.currentframe()
    while (
        frame and "placeholder_resolvers" not in frame.f_code.co_varnames + frame.f_code.co_cellvars
    ):
        frame = frame.f_back
    resolvers = frame.f_locals["placeholder_resolvers"].values() if frame else ()
    return {
        resolver.get_placeholder(): resolver.resolve()
        for group in resolvers
        for resolver in group
        if resolver.TOKEN == REFERENCE
    }
