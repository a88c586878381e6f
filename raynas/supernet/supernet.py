"""A network with choices, joined to the space that they span."""

import copy
import hashlib
import json
from collections import OrderedDict
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from raynas.errors import RaynasError
from raynas.space.diagram import UNREACHED
from raynas.space.space import SpacePath
from raynas.supernet.cell import Cell, FixedCell
from raynas.supernet.choice import Choice
from raynas.supernet.derived_weights import derive_weights_on_access
from raynas.supernet.discovery import Discovery
from raynas.supernet.probe import count_macs, probe, scope_names
from raynas.supernet.squeezes import keep_batch_axis


class Normalize(nn.Module):
    """Takes images in [0, 1] to the training split's zero mean and unit variance."""

    mean: Tensor
    std: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.contiguous = False  # whether the network behind it needs torch's default layout

    def fit(self, pixels: ArrayLike) -> None:
        """From uint8 [images, height, width, channels]."""
        values = np.asarray(pixels).reshape(-1, np.shape(pixels)[-1]) / 255
        self.mean[:, 0, 0] = torch.tensor(values.mean(0))
        self.std[:, 0, 0] = torch.tensor(values.std(0)).clamp(min=1 / 255)

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        return images.clone(memory_format=torch.contiguous_format) if self.contiguous else images


class Supernet(nn.Module):
    """Runs the selected path of `network` on images of `shape` (channels, height, width).

    Attributes:
        space: The network's choices, with the exact cost of every path.
        scopes: For the fixed part and each option, by name, the paths that run it.
        output_shape: What the network gives for one image.
    """

    def __init__(self, network: nn.Module, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.shape = shape
        self.normalize = Normalize(shape[0])
        self.network = network
        _track_statistics(network)
        if _may_run_other_code(network):
            keep_batch_axis(network, shape)
        macs, registered, self.output_shape = count_macs(network, shape)
        _track_statistics(network)  # again, for the edges that the probe built
        derive_weights_on_access(network)
        self.normalize.contiguous = not _runs_channels_last(network, shape)
        found = Discovery(network)
        self.space = found.space(macs)
        self._hashed = (self.space if registered == macs else found.space(registered)).diagram
        names = scope_names(network, macs)
        self.scopes = {name: found.condition(scope) for scope, name in names.items()}
        self._choices, self._cells = found.choices, found.cells

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalize(images))

    def select(self, path: SpacePath) -> None:
        for choice, index in self._choices.items():
            if path[index] not in (UNREACHED, choice.active):
                choice.active = path[index]
        for cell, choices in self._cells.items():
            cell.running = choices.live(path)

    def choices_in(self, module: nn.Module) -> list[int]:
        """The choices of the space that a part of the network depends on."""
        return sorted({self._choices[m] for m in module.modules() if isinstance(m, Choice)})

    def extract(self, path: SpacePath, weights: "Supernet | None" = None) -> nn.Sequential:
        """The path as an independent network, with a copy of its weights and no choices left.

        With `weights`, a copy of this supernet, it takes them and each module's mode from there.
        """
        copies: dict[int, Any] = {}  # deepcopy's memo: whatever is in it stands in for the original
        twins = dict(zip(self.modules(), (weights or self).modules(), strict=True))

        def fixed(module: nn.Module) -> nn.Module:
            if id(module) in copies:
                pass
            elif isinstance(module, Choice):
                copies[id(module)] = fixed(module.options[path[self._choices[module]]])
            elif isinstance(module, Cell):
                edges = zip(
                    module.graph.edges, module.edges, self._cells[module].choices, strict=True
                )
                kept = [(edge, fixed(m)) for edge, m, choice in edges if path[choice] != UNREACHED]
                cell = FixedCell(kept, module.graph.outputs, module.zero.stride)
                cell.training = cell.edges.training = cell.zero.training = twins[module].training
                copies[id(module)] = cell
            else:
                for child in module.children():
                    fixed(child)
                for own, twin in zip(
                    _own_tensors(module), _own_tensors(twins[module]), strict=True
                ):
                    copies[id(own)] = copy.deepcopy(twin, copies)
                copy.deepcopy(module, copies).training = twins[module].training
            return copy.deepcopy(module, copies)

        parts = OrderedDict(normalize=fixed(self.normalize), network=fixed(self.network))
        network = nn.Sequential(parts)
        network.training = (weights or self).training
        return network

    def fingerprint(self) -> str:
        """A hash of the choices, the weights' names and shapes, and the options' costs.

        Runs and latency tables store it, so it must not follow the formulas in `macs.py`. The MACs
        in it are those of torch's own formulas.
        """
        diagram = self._hashed
        structure = [
            [(choice.name, choice.options) for choice in self.space.choices],
            [(name, list(tensor.shape)) for name, tensor in self.state_dict().items()],
            sorted({tuple(cost) for costs in diagram.cost.tolist() for cost in costs}),
            diagram.fixed_cost.tolist(),
        ]
        return hashlib.sha256(json.dumps(structure).encode()).hexdigest()


def to_channels_last(network: nn.Module) -> None:
    """The faster layout for convolutions, unless a `Normalize` in the network rules it out."""
    if not any(isinstance(m, Normalize) and m.contiguous for m in network.modules()):
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _may_run_other_code(network: nn.Module) -> bool:
    """Whether a module, or a factory of a cell's edges, is neither torch's nor this library's."""
    parts: list[Any] = [type(module) for module in network.modules()]
    parts += [f for m in network.modules() if isinstance(m, Cell) for f in m.factories.values()]
    homes = (getattr(part, "__module__", None) or "" for part in parts)
    return not all(home.startswith(("torch.", "raynas.")) for home in homes)


def _runs_channels_last(network: nn.Module, shape: tuple[int, int, int]) -> bool:
    """`Tensor.view` may refuse that layout, as in the common `x.view(len(x), -1)`."""
    if not _may_run_other_code(network):
        return True
    twin = copy.deepcopy(network)
    to_channels_last(twin)
    try:
        probe(twin, shape, torch.channels_last)
    except RaynasError:
        return False
    return True


def _track_statistics(network: nn.Module) -> None:
    """Give every batch norm room for a path's statistics, or exports would depend on the batch."""
    for norm in network.modules():
        if isinstance(norm, _BatchNorm) and not norm.track_running_stats:
            norm.track_running_stats = True
            norm.running_mean = torch.zeros(norm.num_features)
            norm.running_var = torch.ones(norm.num_features)
            norm.num_batches_tracked = torch.tensor(0)
