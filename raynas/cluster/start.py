"""Joining a Ray cluster, or starting one that listens on loopback and contacts nothing."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import ray

from raynas.errors import RaynasError
from raynas.machine import usable_cores
from raynas.private.ray import without_outside_contact

_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, the node's address is then loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program would starve the search
}


@contextmanager
def connect(address: str | None = None, **options: Any) -> Iterator[bool]:
    """Within the block Ray is connected: as it was, to `address`, or to a private instance.

    It yields whether Ray is private, and so cannot grow. `options` go to `ray.init`. What the block
    started is stopped at its end.
    """
    if ray.is_initialized():
        if address is not None:
            raise RaynasError(f"Ray is already connected; drop address={address!r} or shut it down")
        yield False
        return
    options = {"logging_level": logging.ERROR, **options}
    try:
        if address is None or address == "local":
            with _uninterrupted(), privately():
                # Ray's own count ignores the cores that `taskset` or Slurm has taken away.
                options.setdefault("num_cpus", usable_cores())
                ray.init("local", include_dashboard=False, **options)
        else:
            try:
                # Ray would put the host's address in place of a loopback one.
                with privately() if address.startswith(("127.", "localhost:")) else nullcontext():
                    ray.init(address, **options)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise RaynasError(f"cannot join a Ray cluster at {address!r}: {error}") from None
        yield address in (None, "local")
    finally:
        ray.shutdown()


class Connection(ExitStack):
    """Connects when Ray is first needed, so that bad input is refused sooner, until its exit."""

    def __init__(self, address: str | None) -> None:
        super().__init__()
        self._address = address
        self._is_private: bool | None = None

    def open(self) -> bool:
        """Return whether Ray is private, and so cannot grow."""
        if self._is_private is None:
            self._is_private = self.enter_context(connect(self._address))
        return self._is_private


@contextmanager
def privately() -> Iterator[None]:
    """Ray processes that start within the block stay on loopback and contact nothing."""
    before = {name: os.environ[name] for name in _PRIVATE if name in os.environ}
    os.environ.update(_PRIVATE)
    try:
        with without_outside_contact():
            yield
    finally:
        for name in _PRIVATE:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends: a Ray that is half started cannot be shut down."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    held: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if held:
        signal.raise_signal(signal.SIGINT)
