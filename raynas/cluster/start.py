"""Joining a Ray cluster, or starting one that listens on loopback and contacts nothing."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray

from raynas.errors import RaynasError

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, the node's address is then loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
}


@contextmanager
def connect(address: str | None = None, **options: Any) -> Iterator[None]:
    """Within the block Ray is connected: as it was, to `address`, or to a private instance.

    `options` go to `ray.init`. What the block started is stopped at its end.
    """
    if ray.is_initialized():
        if address is not None:
            raise RaynasError(f"Ray is already connected; drop address={address!r} or shut it down")
        yield
        return
    options = {"logging_level": logging.ERROR, **options}
    try:
        if address in (None, "local"):
            _start_embedded(options)
        else:
            try:
                ray.init(address, **options)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise RaynasError(f"cannot join a Ray cluster at {address!r}: {error}") from None
        yield
    finally:
        ray.shutdown()


def _start_embedded(options: dict[str, Any]) -> None:
    with (
        mock.patch.dict(os.environ, _PRIVATE),
        # Ray read that variable when it was imported, which a user's script may have done first.
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with include_dashboard=False this starts a process that queries cloud metadata.
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init("local", include_dashboard=False, **options)
