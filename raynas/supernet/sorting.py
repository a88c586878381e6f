"""Reordering the channels of a sliced network without changing what it computes."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import nn

from raynas.supernet.dim import Dim, Extent
from raynas.supernet.slicing import cuts_in


def units_in(extent: Extent) -> Iterator[tuple[Dim, np.ndarray]]:
    """Yield each `Dim` of an axis with its entries, as [units, entries of one unit]."""
    for place, dim in enumerate(extent.dims):
        entries = np.flatnonzero(extent.owners == place)
        ranks = extent.ranks[entries]
        yield dim, entries[np.argsort(ranks, kind="stable")].reshape(len(np.unique(ranks)), -1)


def reorder(network: nn.Module, orders: Mapping[Dim, np.ndarray]) -> None:
    """Put each `Dim`'s units in that order, in all tensors that the network's state holds."""
    stored = set(network.state_dict(keep_vars=True).values())
    for tensor, cut in cuts_in(network).items():
        for axis, extent in cut.items():
            if tensor in stored and any(dim in orders for dim in extent.dims):
                sources = np.arange(len(extent))
                for dim, entries in units_in(extent):
                    sources[entries] = entries[orders.get(dim, ...)]
                index = torch.as_tensor(sources, device=tensor.device)
                tensor.detach().copy_(tensor.detach().index_select(axis, index))
