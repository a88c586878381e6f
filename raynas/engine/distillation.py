"""A teacher, whose outputs a network learns from and is compared with."""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from raynas.engine.device import Precision, autocast, choose_precision
from raynas.engine.speed import Speedups
from raynas.engine.wiring import Wiring
from raynas.supernet.inputs import Example, call
from raynas.trees import in_fp32, main_output, map_tensors

_CACHE_BYTES = 2**27


class Teacher:
    """Runs a copy of `network` as fast as a scored path, with its own batch-norm statistics."""

    def __init__(
        self, network: nn.Module, example: Example, precision: Precision, device: torch.device
    ) -> None:
        self._network = copy.deepcopy(network).eval().requires_grad_(False)
        self._device, self._precision = device, choose_precision(precision, device)
        wiring = Wiring(self._network, example)
        self._speedups = Speedups(self._network, device, inference=True, wiring=wiring)
        self._outputs: dict[Hashable, torch.Tensor] = {}
        self._room = _CACHE_BYTES

    def __call__(self, inputs: Any, key: Hashable = None) -> torch.Tensor:
        """Return its main output. A `key` names the batch, so the next student gets it free."""
        if key in self._outputs:
            return self._outputs[key]
        with (
            torch.no_grad(),
            autocast(self._device, self._precision),
            self._speedups.applied(),
        ):
            output = in_fp32(main_output(call(self._network, map_tensors(torch.clone, inputs))))
        if key is not None and output.nbytes <= self._room:
            self._outputs[key], self._room = output, self._room - output.nbytes
        return output
