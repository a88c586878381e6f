"""Who may write a run: the holder of its highest-numbered lease, for as long as that is renewed.

A lease keeps a second driver from starting. What stops a frozen one that wakes is that its next
manifest number is taken, because a new owner commits before it does anything else.
"""

import json
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import psutil

from raynas.errors import RaynasError
from raynas.store.folder import Folder

RENEW_SECONDS = 2.0
EXPIRY_SECONDS = 30.0

_held: set[str] = set()  # the tokens of this process's leases


def latest_lease(folder: Folder) -> tuple[int, dict[str, Any]]:
    """Return the latest lease's epoch (0 if there is none), and its holder and last renewal."""
    names = folder.list("leases")
    epochs = [int(name[:8]) for name in names if re.fullmatch(r"\d{8}\.json", name)]
    if not epochs:
        return 0, {"released": True}
    lease: dict[str, Any] = {}
    files = [name for name in names if name.startswith(f"{epochs[-1]:08d}.")]
    for name in files:
        for _ in range(3):  # it may be in the middle of being written
            with suppress(ValueError):
                lease |= json.loads(folder.read(f"leases/{name}"))
                break
            time.sleep(0.05)
    return epochs[-1], lease


def has_ended(lease: dict[str, Any]) -> bool:
    """Return whether the lease's holder released it, or ran on this machine and is dead."""
    if lease.get("released"):
        return True
    if lease.get("process_table") != _process_table():
        return False
    if lease["pid"] == os.getpid():
        return lease["token"] not in _held
    try:
        return psutil.Process(lease["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


def _process_table() -> str:
    """Return a name that two processes share only if a process id means the same to both."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    namespace = Path("/proc/self/ns/pid")
    if not boot.exists():
        return socket.gethostname()
    return f"{boot.read_text().strip()} {namespace.readlink()}"


class Lease:
    """A context that owns the run. `status` is published with each renewal."""

    def __init__(self, folder: Folder, status: dict[str, Any]) -> None:
        self._folder = folder
        self._token = uuid4().hex
        self._stop = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._status = status

    def __enter__(self) -> Self:
        self._name = f"leases/{self._await_vacancy() + 1:08d}"
        holder = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "token": self._token,
            "process_table": _process_table(),
            "renewed": time.time(),
        }
        _held.add(self._token)
        try:
            self._folder.create(f"{self._name}.json", json.dumps(holder).encode())
        except BaseException:
            _held.remove(self._token)
            raise
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._renewer.join()
        with suppress(RaynasError):
            self._renew(released=True)
        _held.remove(self._token)

    def _await_vacancy(self) -> int:
        """Wait until the latest lease has ended or expired, and return its epoch.

        Expiry is judged by watching for a renewal, so the machines' clocks need not agree.
        """
        first = latest_lease(self._folder)
        began = time.monotonic()
        epoch, lease = first
        while not has_ended(lease) and time.monotonic() - began < EXPIRY_SECONDS:
            if (epoch, lease) != first:
                raise RaynasError(
                    f"{self._folder.location} is being written by process {lease.get('pid')} on "
                    f"{lease.get('host')}; stop that first"
                )
            time.sleep(RENEW_SECONDS / 4)
            epoch, lease = latest_lease(self._folder)
        return epoch

    def _keep_renewing(self) -> None:
        while not self._stop.wait(RENEW_SECONDS):
            with suppress(RaynasError):  # the next commit reports a store that stays away
                self._renew()

    def _renew(self, released: bool = False) -> None:
        renewal = {"renewed": time.time(), "released": released, "status": dict(self._status)}
        self._folder.write(f"{self._name}.renewal.json", json.dumps(renewal, indent=1).encode())
