"""A network with choices, joined to the space that they span."""

import copy
import hashlib
import json
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.private.torch import BatchNorm
from raynas.space.diagram import UNREACHED
from raynas.space.products import Product
from raynas.space.space import SpacePath
from raynas.supernet.cell import Cell, FixedCell
from raynas.supernet.choice import Choice
from raynas.supernet.derived_weights import derive_weights_on_access
from raynas.supernet.dim import Dim
from raynas.supernet.discovery import Discovery
from raynas.supernet.extraction import Copy, copier
from raynas.supernet.inputs import Example, call
from raynas.supernet.pretrained import RECORD, REPORT, RESOLUTION, pretrained_of, resizers
from raynas.supernet.probe import count_macs, probe, scope_names
from raynas.supernet.scaling import operators
from raynas.supernet.slicing import dims_in, dims_of, taking
from raynas.supernet.squeezes import keep_batch_axis

_KEEPS_LAYOUT = "raynas_keeps_layout"  # marks a network that refuses channels-last tensors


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
        """Take the statistics of uint8 [images, height, width, channels]."""
        values = np.asarray(pixels).reshape(-1, np.shape(pixels)[-1]) / 255
        self.mean[:, 0, 0] = torch.tensor(values.mean(0))
        self.std[:, 0, 0] = torch.tensor(values.std(0)).clamp(min=1 / 255)

    def take(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Take a model's own statistics. For grey images, their means."""
        for buffer, values in ((self.mean, torch.tensor(mean)), (self.std, torch.tensor(std))):
            buffer[:, 0, 0] = values if len(values) == len(buffer) else values.mean()

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        return images.clone(memory_format=torch.contiguous_format) if self.contiguous else images


class Rescale(nn.Module):
    """Takes outputs of about zero mean and unit variance to the units of regression targets."""

    mean: Tensor
    std: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(outputs))
        self.register_buffer("std", torch.ones(outputs))

    def fit(self, targets: np.ndarray) -> None:
        """Take the statistics of [examples, outputs]."""
        self.mean.copy_(torch.tensor(targets.mean(0, dtype=float)))
        self.std.copy_(torch.tensor(targets.std(0, dtype=float)).clamp(min=1e-12))

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.std + self.mean


class Supernet(nn.Module):
    """Runs the selected path of `network`.

    Args:
        shape: The channels, height and width of its images, which it takes from 0 to 1 and
            normalises. Or an `Example` of any other input, which the network gets as it is.
        rescale: Whether its outputs are scaled to the units of regression targets.

    Attributes:
        space: The network's choices, with the exact cost of every path.
        scopes: For the fixed part and each option, by name, the paths that run it.
        output_shape: What the network gives for one example.
        pretrained: Whether the network is from `raynas.elastic`.
        stays_whole: What of such a network is not searched, and why.
        work: If it has `Dim`s, the kinds of work that take a path's time.
    """

    def __init__(
        self, network: nn.Module, shape: Sequence[int] | Example, rescale: bool = False
    ) -> None:
        super().__init__()
        self.example = example = shape if isinstance(shape, Example) else Example.of_images(shape)
        self.normalize = None if isinstance(shape, Example) else Normalize(shape[0])
        self.network = network
        for dim in dims_in(network):
            dim.value = dim.values[-1]
        _track_statistics(network)
        if may_run_other_code(network):
            keep_batch_axis(network, example)
        macs, registered, self.output_shape = count_macs(network, example)
        self.rescale = Rescale(math.prod(self.output_shape)) if rescale else None
        _track_statistics(network)  # again, for the edges that the probe built
        derive_weights_on_access(network)
        if not _runs_channels_last(network, example):
            for module in network.modules():
                setattr(module, _KEEPS_LAYOUT, True)
            if self.normalize:
                self.normalize.contiguous = True
        self._wrap_pretrained()
        found = Discovery(network, self.resize)
        self.work: dict[str, list[Product]] = {}
        if found.dims:
            self.space, self.work = found.sliced_space(operators(network, example, self.resize))
            self._hashed = self.space.widest_diagram
        else:
            self.space = found.space(macs)
            self._hashed = (self.space if registered == macs else found.space(registered)).diagram
        names = scope_names(network, macs)
        self.scopes = {name: found.condition(scope) for scope, name in names.items()}
        self._choices, self._cells, self._dims = found.choices, found.cells, found.dims

    def _wrap_pretrained(self) -> None:
        """Give a network from `raynas.elastic` its own normalisation, and resolutions to search."""
        record, layers = pretrained_of(self.network), dict[str, nn.Module]()
        self.pretrained, self.stays_whole = bool(record), dict(vars(self.network).get(REPORT, {}))
        if record and record.resizes:
            heights = () if record.resizes is True else record.resizes
            layers, reason = resizers(self.network, self.example, heights)
            self.stays_whole |= {RESOLUTION: reason} if reason else {}
        self.resize, self.restore = layers.get("resize"), layers.get("restore")
        if record and self.normalize:
            if record.statistics:
                self.normalize.take(*record.statistics)
            elif not self.normalize.contiguous:
                self.normalize = None

    def forward(self, inputs: Any, /) -> Any:
        for part in self.parts().values():
            inputs = call(part, inputs)
        return inputs

    def parts(self) -> dict[str, nn.Module]:
        """Return the network and what runs before and after it, by name and in order."""
        names = "resize", "normalize", "network", "restore", "rescale"
        parts = {name: getattr(self, name) for name in names}
        return {name: part for name, part in parts.items() if part is not None}

    def select(self, path: SpacePath) -> None:
        for choice, index in self._choices.items():
            if path[index] not in (UNREACHED, choice.active):
                choice.active = path[index]
        for cell, choices in self._cells.items():
            cell.running = choices.live(path)
        for dim, value in self._values(path).items():
            dim.value = value

    def _values(self, path: SpacePath) -> dict[Dim, int]:
        """A Dim that the path does not reach takes its last value, which is at UNREACHED."""
        return {dim: dim.values[path[index]] for dim, index in self._dims.items()}

    def choices_in(self, module: nn.Module) -> list[int]:
        """Return the choices of the space that a part of the network depends on."""
        return self.choices_of(list(module.modules()))

    def choices_of(self, modules: Sequence[nn.Module]) -> list[int]:
        """Return the choices that these modules depend on themselves, apart from their children."""
        choices = {self._choices[module] for module in modules if isinstance(module, Choice)}
        return sorted(choices | {self._dims[dim] for dim in dims_of(modules)})

    def extract(self, path: SpacePath, weights: "Supernet | None" = None) -> nn.Module:
        """Return the path as an independent network, with copied weights and no choices left.

        With `weights`, a copy of this supernet, it takes them and each module's mode from there.
        """
        twins = dict(zip(self.modules(), (weights or self).modules(), strict=True))

        def special(module: nn.Module, fixed: Copy) -> nn.Module | None:
            if isinstance(module, Choice):
                return fixed(module.options[path[self._choices[module]]])
            if not isinstance(module, Cell):
                return None
            edges = zip(module.graph.edges, module.edges, self._cells[module].choices, strict=True)
            kept = [(edge, fixed(m)) for edge, m, choice in edges if path[choice] != UNREACHED]
            cell = FixedCell(kept, module.graph.outputs, module.zero.stride)
            cell.training = cell.edges.training = cell.zero.training = twins[module].training
            return cell

        with taking(self._values(path)):
            fixed = copier(self, twins, special)
            parts = OrderedDict((name, fixed(part)) for name, part in self.parts().items())
            if self.resize and self.resize.size == tuple(self.example.form["shape"][1:]):
                parts = OrderedDict(p for p in parts.items() if p[0] not in ("resize", "restore"))
        for mark in (RECORD, REPORT) if self.pretrained else ():
            del vars(parts["network"])[mark]
        if len(parts) == 1:
            return parts["network"]
        network = nn.Sequential(parts)
        network.training = (weights or self).training
        return network

    def fingerprint(self) -> str:
        """Return a hash of the choices, the weights' names and shapes, and the options' costs.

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
    """Give convolutions their faster layout, unless the network refuses it."""
    if not any(_KEEPS_LAYOUT in vars(module) for module in network.modules()):
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)


def may_run_other_code(network: nn.Module) -> bool:
    """Return whether a module or a factory of edges is neither torch's nor this library's."""
    parts: list[Any] = [type(module) for module in network.modules()]
    parts += [f for m in network.modules() if isinstance(m, Cell) for f in m.factories.values()]
    homes = (getattr(part, "__module__", None) or "" for part in parts)
    return not all(home.startswith(("torch.", "raynas.")) for home in homes)


def _runs_channels_last(network: nn.Module, example: Example) -> bool:
    """`Tensor.view` may refuse that layout, as in the common `x.view(len(x), -1)`."""
    if not may_run_other_code(network):
        return True
    twin = copy.deepcopy(network)
    to_channels_last(twin)
    try:
        probe(twin, example, channels_last=True)
    except RaynasError:
        return False
    return True


def _track_statistics(network: nn.Module) -> None:
    """Give every batch norm room for a path's statistics, or exports would depend on the batch."""
    for norm in network.modules():
        if isinstance(norm, BatchNorm) and not norm.track_running_stats:
            norm.track_running_stats = True
            norm.running_mean = torch.zeros(norm.num_features)
            norm.running_var = torch.ones(norm.num_features)
            norm.num_batches_tracked = torch.tensor(0)
