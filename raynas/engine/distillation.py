"""A teacher, whose outputs a network learns from and is compared with."""

import copy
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
        changes no target, as with classes, it sees each example only once.
        """
        output, target = self(first.inputs), first.target
        is_small = output.ndim <= 2 and output[0].nbytes * len(train) <= _TABLE_BYTES
        if first.rows is None or not is_small or not isinstance(target, Tensor) or target.ndim > 2:
            return lambda share: self(share.inputs)
        again = next(train[first.rows].blocks(len(first.rows), self._device)).target
        if not (isinstance(again, Tensor) and torch.equal(again, target)):
            return lambda share: self(share.inputs)
        if self._table is None:
            blocks = train.blocks(_BLOCK, self._device)
            self._table = torch.cat([self(block.inputs()) for block in blocks])
        table = self._table
        return lambda share: self(share.inputs) if share.rows is None else table[share.rows]
