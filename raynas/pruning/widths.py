"""From a trace to `Dim`s, and to the slicing of each module."""

import math
from collections import Counter, defaultdict

import numpy as np
from torch import Tensor, nn

from raynas.private.torch import Convolution
from raynas.pruning.channels import Label
from raynas.pruning.tracing import Trace
from raynas.seeds import stream
from raynas.supernet.dim import FIXED, Dim, Extent, Switch
from raynas.supernet.slicing import Attribute, Slicing

_EIGHTHS = range(2, 8)  # of a width, which are offered beside all of it
_MULTIPLE, _WIDE_MULTIPLE, _WIDE = 8, 16, 128  # channels that fill vector registers


class Cuts:
    """Everything that a trace suggests cutting.

    A unit is a set of entries that stay or go together: a channel, a group, a head. Units that
    appear alike in the same weights make one `Dim`, whose values count channels.

    Attributes:
        dims: The widths and the switches, each named by its key.
        pinned: By layer, why its outputs stay whole.
    """

    def __init__(self, network: nn.Module, found: Trace) -> None:
        self._network, self._found = network, found
        self._units, reasons = found.channels.components()
        self._owners = np.full(self._units.max() + 1, FIXED)
        self._ranks = np.zeros_like(self._owners)
        self.dims: list[Dim] = []
        self.pinned: dict[str, str] = {}
        kinds, narrowest = self._kinds_of_units()
        met, names = set[int](), Counter[str]()
        for label, place in found.channels.produced:
            own = np.array(list(dict.fromkeys(self._units[label].tolist())))
            for kind in dict.fromkeys(kinds[own].tolist()).keys() - met:
                met.add(kind)
                units = own[kinds[own] == kind]
                size = int(narrowest[units[0]])
                if reason := next(filter(None, map(reasons.get, units.tolist())), None):
                    self.pinned.setdefault(place, reason)
                elif len(values := _values(len(units), size)) > 1:
                    names[place] += 1
                    suffix = f".{names[place]}" if names[place] > 1 else ""
                    self._owners[units] = len(self.dims)
                    self._ranks[units] = np.arange(len(units)) * size
                    self.dims.append(Dim(*values, key=f"{place}.width{suffix}".lstrip(".")))
        self._switches = {block: Switch(place) for block, place in self._droppable().items()}
        self.dims += self._switches.values()

    def slicings(self, dims: list[Dim]) -> dict[nn.Module, Slicing]:
        """Return the slicing of each module that depends on these of the `dims`."""
        owners = np.array(
            [i if dim in dims else FIXED for i, dim in enumerate(self.dims)] + [FIXED]
        )

        def extent(label: Label) -> Extent | None:
            if label is None or ((own := owners[self._owners[self._units[label]]]) < 0).all():
                return None
            used = np.unique(own[own >= 0])
            places = np.where(own >= 0, np.searchsorted(used, own), FIXED)
            ranks = self._ranks[self._units[label]] * (own >= 0)
            return Extent([self.dims[i] for i in used], places, ranks)

        slicings, weights = {}, self._found.channels.weights
        cuts = {
            tensor: {axis: x for axis, x in enumerate(map(extent, labels)) if x is not None}
            for tensor, labels in weights.items()
        }
        for module in self._network.modules():
            own = dict(_own_tensors(module))
            slicing = Slicing(type(module), {name: cuts[x] for name, x in own.items() if cuts[x]})
            for (owner, name), label in self._found.sizes.items():
                if owner is module and (length := extent(label)) is not None:
                    slicing.attributes[name] = length
            slicing.attributes |= _torch_s_sizes(module, own, slicing)
            if (switch := self._switches.get(module)) in dims:
                block = self._found.blocks[module]
                slicing.switch = switch
                slicing.outputs, slicing.stand_in = block.outputs, block.stand_in
            if slicing.tensors or slicing.attributes or slicing.switch:
                slicings[module] = slicing
        return slicings

    def _kinds_of_units(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a number that is equal for units that appear alike, and each one's channels."""
        rng, count = stream(0, "units"), len(self._owners)
        kinds, narrowest = np.zeros(count, np.int64), np.full(count, 2**31)
        for tensor, labels in self._found.channels.weights.items():
            for label in labels:
                if label is not None:
                    units, counts = np.unique(self._units[label], return_counts=True)
                    kinds[units] += counts * rng.integers(2**40)
                    if tensor.ndim > 1:
                        narrowest[units] = np.minimum(narrowest[units], counts)
        return kinds, narrowest

    def _droppable(self) -> dict[nn.Module, str]:
        """Return the innermost residual blocks in a row of layers that share no weights."""
        holders = defaultdict(list)
        for place, weight in self._network.named_parameters(remove_duplicate=False):
            holders[weight].append(place)
        blocks = {}
        for place, module in self._network.named_modules():
            if block := place and self._found.blocks.get(module):
                parent = self._network.get_submodule(place.rpartition(".")[0])
                is_repeated = [type(m) for m in parent.children()].count(type(module)) > 1
                can_leave = block.stand_in and (is_repeated or isinstance(parent, nn.Sequential))
                names = [name for weight in module.parameters() for name in holders[weight]]
                is_own = names and all(name.startswith(f"{place}.") for name in names)
                if is_own and (can_leave or isinstance(parent, nn.ModuleList)):
                    blocks[module] = place
        return {m: p for m, p in blocks.items() if len(blocks.keys() & set(m.modules())) == 1}


def _values(units: int, size: int) -> list[int]:
    """Return the widths to offer, for so many units of `size` channels."""
    multiple = _WIDE_MULTIPLE if units * size >= _WIDE else _MULTIPLE
    step = 1 if size >= _MULTIPLE else multiple // math.gcd(multiple, size)
    counts = {max(round(units * eighths / 8 / step), 1) * step for eighths in _EIGHTHS}
    return sorted({min(count, units) * size for count in [*counts, units]})


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def _torch_s_sizes(
    module: nn.Module, own: dict[str, Tensor], slicing: Slicing
) -> dict[str, Attribute]:
    """Return the attributes, under torch's names, that repeat the shape of a layer's weight."""
    name = "weight" if "weight" in own else "running_mean"
    if not (cut := slicing.tensors.get(name)):
        return {}
    shape, sizes = own[name].shape, dict[str, Extent]()
    first, second = (cut.get(axis, Extent.of(n)) for axis, n in enumerate([*shape, 1][:2]))
    if isinstance(module, Convolution):
        first, second = (second, first) if module.transposed else (first, second)
        if module.groups > 1:
            sizes["groups"] = _every(first, module.groups)
            second = sizes["groups"] * shape[1]
        sizes |= {"out_channels": first, "in_channels": second}
    elif len(shape) == 2:
        sizes |= {"out_features": first, "in_features": second, "embedding_dim": second}
    elif len(shape) == 1:
        sizes |= dict.fromkeys(["num_features", "num_channels", "num_parameters"], first)
        if groups := getattr(module, "num_groups", 0):
            sizes["num_groups"] = _every(first, groups)
    found: dict[str, Attribute] = {
        name: x for name, x in sizes.items() if x.dims and vars(module).get(name) == len(x)
    }
    if len(shape) == 1 and vars(module).get("normalized_shape") == (len(first),):
        found["normalized_shape"] = (first,)
    return found


def _every(extent: Extent, groups: int) -> Extent:
    step = len(extent) // groups
    return Extent(extent.dims, extent.owners[::step], extent.ranks[::step])
