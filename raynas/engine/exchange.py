"""Summing one path's gradients over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed


@contextmanager
def peers_may_be_lost() -> Iterator[None]:
    """gloo and NCCL report a dead peer as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(f"a trainer lost its peers: {str(error).splitlines()[0]}") from error


def summed_over_ranks(gradients: list[Tensor], group: distributed.ProcessGroup) -> list[Tensor]:
    """One message, in memory order. The sums are views of it, with the gradients' layouts."""
    flat = torch.cat([g.as_strided([g.numel()], [1]) for g in gradients])
    with peers_may_be_lost():
        distributed.all_reduce(flat, group=group)
    parts = flat.split([g.numel() for g in gradients])
    return [part.as_strided(g.shape, g.stride()) for part, g in zip(parts, gradients, strict=True)]
