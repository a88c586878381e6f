"""The one place where a network is prepared for speed. Plain eager PyTorch is its reference."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal

import torch
from torch import nn

from raynas.engine.acceleration import Accelerator, runs_a_part_twice
from raynas.engine.calibration import Calibration, folded_for_training
from raynas.engine.device import Precision
from raynas.engine.kernels import faster_kernels
from raynas.engine.pooling_gradient import repair_pooling_gradient
from raynas.engine.wiring import Wiring
from raynas.private.torch import unlimited_recompilation
from raynas.schema import Section
from raynas.supernet.inputs import Example
from raynas.supernet.overrides import overridden
from raynas.supernet.slicing import dims_in
from raynas.supernet.supernet import to_channels_last


class EngineSettings(Section):
    precision: Precision = "auto"
    """`fp32`, `bf16`, or `auto` for bf16 where it is faster."""
    graphs: bool = False
    """Replay each option as a CUDA graph. Not yet run on a GPU."""
    fuse: bool | Literal["auto"] = False
    """Compile each option; `auto` does so on a GPU if the run repays it. Not yet run on a GPU."""

    @property
    def is_eager(self) -> bool:
        return not self.graphs and self.fuse is not True


class Speedups:
    """Moves a network to the device and its fastest layout. The rest holds within `applied()`.

    That is faster kernels, for `inference` folded batch norms, and any compilation and graphs.

    Args:
        example: Of the network's input. It is needed unless the settings are eager.
        stages: The network's layers in the grouping in which they will be run, if that is another.
        steady: Whether the network does the same work in every step, as replaying needs.
        wiring: Of the network, by which more batch norms are folded, and in training the frozen
            ones. It needs eager settings.

    Attributes:
        calibration: Measures the batch norms' statistics, in inference.
    """

    def __init__(
        self,
        network: nn.Module,
        device: torch.device,
        settings: EngineSettings | None = None,
        example: Example | None = None,
        *,
        inference: bool,
        stages: nn.Module | None = None,
        steady: bool = True,
        wiring: Wiring | None = None,
    ) -> None:
        to_channels_last(network.to(device))
        if device.type == "cuda":
            repair_pooling_gradient()
        settings, root = settings or EngineSettings(), stages or network
        self._obstacles: list[str] = []
        self._fuse, graphs = settings.fuse is True, settings.graphs
        if graphs and device.type != "cuda":
            self._obstacles.append("CUDA graphs need a GPU, so none is used")
            graphs = False
        if (self._fuse or graphs) and dims_in(network):
            self._obstacles.append("the network's widths vary, so it is not compiled or captured")
            self._fuse = graphs = False
        if (
            (self._fuse or graphs)
            and example
            and (not steady or runs_a_part_twice(network, example))
        ):
            reason = "runs a layer twice" if steady else "is mixed or regularised"
            self._obstacles.append(f"the network {reason}, so it is not compiled or captured")
            self._fuse = graphs = False

        self._overrides = faster_kernels(network)
        folds = wiring.folds() if wiring else ()
        self.calibration = Calibration(root, self._fuse or graphs, folds)
        self._overrides |= self.calibration.overrides if inference else folded_for_training(folds)
        self._accelerator = Accelerator(network, self._fuse, graphs)
        if self._fuse or graphs:
            self._overrides |= self._accelerator.overrides(
                root, self._overrides, lambda: self.calibration.is_measuring
            )

    @property
    def notes(self) -> list[str]:
        """What could not be sped up, and why."""
        return self._obstacles + self._accelerator.notes

    @contextmanager
    def applied(self) -> Iterator[None]:
        # Options share their code, so the compiler meets it in many shapes.
        with (
            overridden(self._overrides),
            unlimited_recompilation() if self._fuse else nullcontext(),
        ):
            yield
