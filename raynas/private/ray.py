"""The private parts of Ray that raynas relies on."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray._private import node, ray_constants

# Tune hands a searcher one of these and a hash, in place of an object or a `sample_from`.
REFERENCE, FUNCTION = "__ref_ph", "__fn_ph"


@contextmanager
def without_outside_contact() -> Iterator[None]:
    """A Ray that starts within the block takes a loopback address, and has no dashboard process."""
    before = ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server
    # Ray read this from the environment on import, which a user's script may have done first.
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Even with include_dashboard=False this would start a process that queries cloud metadata.
    node.Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, node.Node.start_api_server = before  # type: ignore[method-assign]


def placeholder_objects() -> Mapping[tuple[str, str], Any]:
    """Return the objects behind the placeholders of the Tune experiment that is calling, if any.

    Tune keeps them only in a local variable of `tune.run`.
    """
    frame = inspect.currentframe()
    while frame:
        if "placeholder_resolvers" in frame.f_code.co_varnames + frame.f_code.co_cellvars:
            groups = frame.f_locals["placeholder_resolvers"].values()
            resolvers = [resolver for group in groups for resolver in group]
            return {r.get_placeholder(): r.resolve() for r in resolvers if r.TOKEN == REFERENCE}
        frame = frame.f_back
    return {}
