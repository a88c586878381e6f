"""Getting networks, images and weights onto a device, in the form that runs fastest there."""

import ctypes
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from raynas.private.torch import cpu_has_bf16
from raynas.seeds import stream

Precision = Literal["auto", "fp32", "bf16"]
Arrays = dict[str, np.ndarray]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def choose_precision(
    wanted: Precision, device: torch.device, *, launch_bound: bool = False
) -> Precision:
    """Return the precision for `auto`, by a rule and not a timer, so that equal runs agree.

    `launch_bound` is for eager training, whose time on a GPU goes to launching kernels.
    """
    if wanted != "auto":
        return wanted
    if device.type == "cuda":
        pays = torch.cuda.is_bf16_supported(including_emulation=False) and not launch_bound
    else:
        pays = cpu_has_bf16()
    return "bf16" if pays else "fp32"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Return torch's autocast without its cache of weights, which a CUDA graph cannot hold."""
    return torch.autocast(device.type, torch.bfloat16, precision == "bf16", cache_enabled=False)


def without_tf32() -> AbstractContextManager[None]:
    """Return a context in which a GPU's fp32 convolutions keep all of their bits."""
    return torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False)


def compute_type(x: Tensor) -> torch.dtype:
    """Return the type in which a convolution would now run on `x`."""
    return torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype


def dedicate_process(threads: int) -> None:
    """Set up a process that does nothing but run networks.

    glibc hands large blocks back to the kernel as they are freed, so that every layer's output
    is faulted in afresh, which can cost more than computing it. It is told to keep them. Likewise
    oneDNN keeps 1,024 compiled kernels, too few for a space of widths, and compiles them again.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "4096")
    # Threads beyond the cores that the process may use spin while they wait for each other.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    torch.set_num_threads(min(threads, allowed))
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def release_free_memory() -> None:
    """Hand back the blocks that glibc has kept, which are of the wrong sizes for other work."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def seeded_torch(seed: int, purpose: str) -> Iterator[None]:
    """Seed torch within the block, and then restore the program's own random state."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(stream(seed, purpose).integers(2**63)))
        yield


def to_arrays(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.tensor(array) for name, array in arrays.items()}
