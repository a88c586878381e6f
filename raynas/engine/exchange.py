"""Forming the ranks' group, and summing one path's gradients over it."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

import torch
from torch import Tensor, distributed

Rendezvous = str | tuple[str, int]  # a file, or a host and a port


def host_rendezvous(host: str) -> tuple[Rendezvous, object]:
    """Return the ranks' rendezvous, and the object that must live until they have met there.

    On loopback that is a file, because a TCPStore asks DNS for its clients' names. Elsewhere the
    socket is bound here, because a TCPStore would listen on every interface.
    """
    if host in ("127.0.0.1", "::1"):
        if not os.path.isdir("/proc/self/fd"):
            return f"{tempfile.gettempdir()}/raynas-{uuid4().hex}", None
        # A file without a name goes away with its process, however that ends.
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return f"/proc/{os.getpid()}/fd/{file.fileno()}", file
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    store = distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return (host, port), store


def join_group(
    rendezvous: Rendezvous, rank: int, ranks: int, device: torch.device
) -> distributed.ProcessGroup | None:
    store: distributed.Store
    with _peers_may_be_lost():
        if isinstance(rendezvous, str):
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
            store = distributed.FileStore(rendezvous, ranks)
        else:
            store = distributed.TCPStore(*rendezvous)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    return distributed.group.WORLD


@contextmanager
def _peers_may_be_lost() -> Iterator[None]:
    """Raise ConnectionError for a dead peer, which gloo and NCCL report as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"a trainer lost its peers: {str(error).splitlines()[0]}") from error


def summed_over_ranks(gradients: list[Tensor], group: distributed.ProcessGroup) -> list[Tensor]:
    """Return the gradients summed over the ranks, sent as one message in memory order.

    The sums are views of that message, with the gradients' layouts.
    """
    flat = torch.cat([g.as_strided([g.numel()], [1]) for g in gradients])
    with _peers_may_be_lost():
        distributed.all_reduce(flat, group=group)
    parts = flat.split([g.numel() for g in gradients])
    return [part.as_strided(g.shape, g.stride()) for part, g in zip(parts, gradients, strict=True)]
