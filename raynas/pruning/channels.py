"""Following every channel through one forward pass, operator by operator.

Each entry along an axis of a weight has an id. An activation's axis carries the ids of the entries
that it came from, or None if it cannot change, such as the batch's. An operator couples the ids
that must be cut together, and pins those that it cannot do without.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import scipy
from torch import Tensor, nn

from raynas.trees import tensors_in

Label = np.ndarray | None
Labels = list[Label]


class Channels:
    """The labels of every tensor so far, and what couples and pins them.

    Attributes:
        place: The name of the module that is running, for the reasons.
        weights: The labels of the network's parameters and buffers.
        produced: The output channels of each layer, with its name.
    """

    def __init__(self, network: nn.Module) -> None:
        self.place = ""
        self.produced: list[tuple[np.ndarray, str]] = []
        self._count = 0
        self._pairs: list[tuple[np.ndarray, np.ndarray]] = []
        self._pinned: list[tuple[np.ndarray, str]] = []
        self.weights: dict[Tensor, Labels] = {
            tensor: [self.fresh(size) if size > 1 else None for size in tensor.shape]
            for tensor in chain(network.parameters(), network.buffers())
        }
        self._labels = dict(self.weights)

    def fresh(self, size: int) -> np.ndarray:
        self._count += size
        return np.arange(self._count - size, self._count)

    def __getitem__(self, tensor: Tensor) -> Labels:
        labels = self._labels.get(tensor, [])
        return list(labels) if len(labels) == tensor.ndim else [None] * tensor.ndim

    def __setitem__(self, tensor: Tensor, labels: Sequence[Label]) -> None:
        self._labels[tensor] = list(labels)

    def pin(self, labels: Iterable[Label], reason: str) -> None:
        """Keep these channels whole. `reason` ends a sentence that begins with a layer's name."""
        reason = f"{self.place or 'the model'} {reason}"
        self._pinned += [(label, reason) for label in labels if label is not None]

    def pin_all(self, tree: Any, reason: str) -> None:
        for tensor in tensors_in(tree):
            self.pin(self[tensor], reason)

    def couple(self, *labels: Label) -> Label:
        """Return the label of axes of one length that must be cut alike."""
        known = [label for label in labels if label is not None]
        if len(known) < len(labels):
            self.pin(known, "joins them to something of a fixed size")
            return None
        self._pairs += [(known[0], other) for other in known[1:]]
        return known[0] if known else None

    def units(self, label: Label, count: int) -> Label:
        """Return the label of `count` equal runs of an axis, each of which stays or goes whole."""
        return None if label is None else self.couple(*label.reshape(count, -1).T)

    def components(self) -> tuple[np.ndarray, dict[int, str]]:
        """Return the unit of each id, and for each unit that is pinned, the first reason."""
        ends = np.concatenate([np.empty((2, 0), int), *map(np.stack, self._pairs)], 1)
        graph = scipy.sparse.coo_array((np.ones(ends.shape[1]), ends), (self._count,) * 2)
        units = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
        reasons: dict[int, str] = {}
        for label, reason in reversed(self._pinned):
            reasons |= dict.fromkeys(units[label].tolist(), reason)
        return units, reasons
