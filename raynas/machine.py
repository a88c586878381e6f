"""What this process may use of the machine: all of it, or less in a container or a Slurm job."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

_MEMBERSHIP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which is nameless in cgroup v2: the limit, and what the kernel cannot reclaim.
_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def usable_cores() -> int:
    import joblib  # slow to import

    return joblib.cpu_count()


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_memory(threads: int) -> int:
    """Return the free bytes that fall to a process with so many threads.

    That is its share if other processes fill the remaining cores.
    """
    pools = [(psutil.virtual_memory().available, os.cpu_count() or 1)]
    pools += [(max(limit - used, 0), usable_cores()) for limit, used in _limits()]
    return min(free * min(threads, cores) // cores for free, cores in pools)


def free_bytes(device: Any) -> int:
    """Return the free memory of a torch device, which on a CPU is this process's share."""
    import torch  # slow to import

    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return free_memory(torch.get_num_threads())


def _limits() -> Iterator[tuple[int, int]]:
    """Yield each memory limit on this process's control group or above, and the bytes in use."""
    if not _MEMBERSHIP.exists():
        return
    installed = psutil.virtual_memory().total
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controller, own = line.split(":", 2)
        if controller not in _FILES:
            continue
        name, counted = _FILES[controller]
        inner = PurePosixPath(own.lstrip("/"))
        for group in (inner, *inner.parents):  # a container may see only its own, as the root
            file = _GROUPS / controller / group / name
            limit = file.read_text().strip() if file.exists() else "max"
            if limit != "max" and int(limit) < installed:  # v1 has a huge number for no limit
                rows = map(str.split, file.with_name("memory.stat").read_text().splitlines())
                yield int(limit), sum(int(size) for kind, size in rows if kind in counted)
