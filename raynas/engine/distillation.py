"""A teacher, whose outputs a network learns from and is compared with."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raynas.data.protocols import Share, Split
from raynas.engine.device import Precision, autocast, choose_precision
from raynas.engine.speed import Speedups
from raynas.engine.wiring import Wiring
from raynas.supernet.inputs import Example, call
from raynas.trees import in_fp32, main_output, map_tensors

_TABLE_BYTES, _BLOCK = 2**28, 32


class Teacher:
    """Runs a copy of `network` as fast as a scored path, with its own batch-norm statistics."""

    def __init__(
        self, network: nn.Module, example: Example, precision: Precision, device: torch.device
    ) -> None:
        self._network = copy.deepcopy(network).eval().requires_grad_(False)
        self._device, self._precision = device, choose_precision(precision, device)
        wiring = Wiring(self._network, example)
        self._speedups = Speedups(self._network, device, inference=True, wiring=wiring)
        self._table: Tensor | None = None  # its output for each training example

    def __call__(self, inputs: Any) -> Tensor:
        """Return its main output."""
        with torch.no_grad(), autocast(self._device, self._precision), self._speedups.applied():
            return in_fp32(main_output(call(self._network, map_tensors(torch.clone, inputs))))

    def lessons(self, train: Split, first: Share) -> Callable[[Share], Tensor]:
        """Return what gives its outputs for a batch of the training split, like the `first`.

        Running it at every step would cost more than a small student does. So where augmentation
        changes no target, as with classes, it sees each example only once. A later call may give
        a split with further examples at its end.
        """
        if self._table is None and self._can_tabulate(train, first):
            self._table = self._outputs(train)
        if self._table is not None and (known := len(self._table)) < len(train):
            self._table = torch.cat([self._table, self._outputs(train[known:])])
        table = self._table
        return lambda x: self(x.inputs) if table is None or x.rows is None else table[x.rows]

    def rehearse(self, train: Split, first: Share) -> float:
        """Return the seconds that `lessons` will take. Its lessons are wrong from then on."""
        if not self._can_tabulate(train, first):
            return 0.0
        some, began = train[: 2 * _BLOCK], time.monotonic()
        self._table = self._outputs(some)[torch.arange(len(train)) % len(some)]
        return (time.monotonic() - began) * len(train) / len(some)

    def _outputs(self, examples: Split) -> Tensor:
        return torch.cat([self(x.inputs()) for x in examples.blocks(_BLOCK, self._device)])

    def _can_tabulate(self, train: Split, first: Share) -> bool:
        """Return whether each example has a short vector as output, and one fixed target."""
        if first.rows is None or not isinstance(first.target, Tensor) or first.target.ndim > 2:
            return False
        plain = next(train[first.rows].blocks(len(first.rows), self._device))
        if not (isinstance(plain.target, Tensor) and torch.equal(plain.target, first.target)):
            return False
        output = self(plain.inputs())
        if output.ndim > 2 or output[0].nbytes * len(train) > _TABLE_BYTES:
            return False
        alone = train[first.rows[:8]].blocks(1, self._device)  # its length may follow the padding
        return all(self(block.inputs()).numel() == output[0].numel() for block in alone)
