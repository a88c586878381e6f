"""DARTS's space (Liu et al., ICLR 2019), and the network of any genotype."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal

import networkx as nx
from pydantic import PositiveInt
from torch import Tensor, nn

from raynas.errors import RaynasError, suggest
from raynas.networks.blocks import (
    classifier,
    conv_norm,
    conv_norm_relu,
    relu_conv_norm,
    without_affine,
)
from raynas.networks.cell_operations import (
    OPERATIONS,
    SEARCHED,
    factorised_reduce,
    with_normed_pooling,
)
from raynas.networks.regularisers import Auxiliary, DropPath
from raynas.space.genotypes import Genotype
from raynas.supernet.cell import Cell, Factory, FixedCell

Stem = Literal["cifar", "imagenet"]
States = tuple[Tensor, Tensor]  # the outputs of the last two cells
# From its kind, width and stride: a cell, and the number of nodes that its output joins.
MakeCell = Callable[[str, int, int], tuple[nn.Module, int]]
# From a state's channels, a cell's width, the state's index, and whether it is twice too large.
Prepare = Callable[[int, int, int, bool], nn.Module]

_LARGE_IMAGE = 96  # the shortest side that gets the ImageNet stem


class Stems(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, images: Tensor) -> States:
        first = self.first(images)
        return first, self.second(first)


class Link(nn.Module):
    """A cell, with the layers that bring the last two outputs to its width and size."""

    def __init__(self, older: nn.Module, newer: nn.Module, cell: nn.Module) -> None:
        super().__init__()
        self.older, self.newer, self.cell = older, newer, cell

    def forward(self, states: States) -> States:
        return states[1], self.cell(self.older(states[0]), self.newer(states[1]))


class Newest(nn.Module):
    def forward(self, states: States) -> Tensor:
        return states[1]


def darts(
    channels: int,
    classes: int,
    image_size: Sequence[int] = (32, 32),
    width: PositiveInt = 16,
    depth: PositiveInt = 8,
    stem: Stem | None = None,
    relaxed: bool = False,
) -> nn.Sequential:
    """Return a space of 10^18 paths, made of a normal and a reduction cell.

    Each cell has four nodes that keep two inputs.
    """
    if depth < 3:
        raise RaynasError(f"scale.depth={depth} leaves no normal cell; use 3 or more")
    graph = nx.DiGraph((source, node) for node in range(2, 6) for source in range(node))
    options = with_normed_pooling(SEARCHED) if relaxed else _droppable(SEARCHED)

    def cell(kind: str, _: int, stride: int) -> tuple[nn.Module, int]:
        return Cell(graph, options, key=kind, keep=2, stride=stride, outputs=range(2, 6)), 4

    stem = stem or ("imagenet" if min(image_size) >= _LARGE_IMAGE else "cifar")
    prepare = prepare_without_affine if relaxed else prepare_state
    return cell_network(channels, classes, width, depth, stem, cell, prepare)


def prepare_state(inputs: int, width: int, state: int, halve: bool) -> nn.Module:
    return factorised_reduce(inputs, width) if halve else relu_conv_norm(inputs, width, 1)


def prepare_without_affine(inputs: int, width: int, state: int, halve: bool) -> nn.Module:
    return without_affine(prepare_state(inputs, width, state, halve))


def genotype_network(
    genotype: Genotype | str,
    channels: int = 3,
    classes: int = 10,
    width: int = 36,
    depth: int = 20,
    stem: Stem = "cifar",
    operations: Mapping[str, Factory] = OPERATIONS,
    prepare: Prepare = prepare_state,
) -> nn.Sequential:
    """Return a genotype's evaluation network, even for one that the space does not hold."""
    parsed = Genotype.parse(genotype) if isinstance(genotype, str) else genotype
    for name, _ in parsed.normal + parsed.reduce:
        if name not in operations:
            raise RaynasError(f"there is no operation {name!r}; {suggest(name, operations)}")
    if min(parsed.reduce_concat) < 2:
        raise RaynasError("the genotype's reduce_concat has an input, which is twice too large")
    options = _droppable(operations)

    def cell(kind: str, width: int, stride: int) -> tuple[nn.Module, int]:
        steps, concat = parsed.cell(kind)
        edges = [
            ((source, index // 2 + 2), options[name](width, stride if source < 2 else 1))
            for index, (name, source) in enumerate(steps)
        ]
        return FixedCell(edges, concat, stride), len(concat)

    return cell_network(channels, classes, width, depth, stem, cell, prepare)


def cell_network(
    channels: int,
    classes: int,
    width: int,
    depth: int,
    stem: Stem,
    make_cell: MakeCell,
    prepare: Prepare,
) -> nn.Sequential:
    """Return a stem, `depth` cells and a classifier.

    The cells at a third and at two thirds of the depth halve the map and double the width.
    """
    halved = stem == "imagenet"  # whether the newer state's map is half the size of the older's
    if halved:
        half = max(width // 2, 1)
        first = conv_norm_relu(channels, half, 3, 2) + conv_norm(half, width, 3, 2)
        stems = Stems(first, relu_conv_norm(width, width, 3, 2))
        older = width
    else:
        stems = Stems(conv_norm(channels, 3 * width, 3), nn.Identity())
        older = 3 * width
    layers: OrderedDict[str, nn.Module] = OrderedDict(stem=stems)
    newer = older
    for index in range(depth):
        stride = 2 if index in (depth // 3, 2 * depth // 3) else 1
        width *= stride
        cell, joined = make_cell("reduce" if stride == 2 else "normal", width, stride)
        inputs = prepare(older, width, 0, halved), prepare(newer, width, 1, False)
        layers[f"cell{index}"] = Link(*inputs, cell)
        older, newer = newer, joined * width
        halved = stride == 2
        if index == 2 * depth // 3:
            layers["auxiliary"] = Auxiliary(partial(AuxiliaryHead, newer, classes, stem))
    layers["head"] = nn.Sequential(Newest(), *classifier(newer, classes))
    return nn.Sequential(layers)


class AuxiliaryHead(nn.Module):
    """The auxiliary classifier, as published for 8x8 and 7x7 maps. Others are pooled to 2x2."""

    def __init__(self, inputs: int, classes: int, stem: Stem) -> None:
        super().__init__()
        self.pool = nn.AvgPool2d(5, 3 if stem == "cifar" else 2)
        self.layers = nn.Sequential(
            nn.AdaptiveAvgPool2d(2),
            *conv_norm_relu(inputs, 128, 1),
            nn.Conv2d(128, 768, 2, bias=False),
            nn.BatchNorm2d(768) if stem == "cifar" else nn.Identity(),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(768, classes),
        )

    def forward(self, states: States) -> Tensor:
        x = states[1].relu()
        return self.layers(self.pool(x) if min(x.shape[2:]) >= 7 else x)


def _droppable(operations: Mapping[str, Factory]) -> dict[str, Factory]:
    """Return the operations with drop-path after each, except after true identities."""

    def build(make: Factory, width: int, stride: int) -> nn.Module:
        operation = make(width, stride)
        if isinstance(operation, nn.Identity):
            return operation
        layers = operation if isinstance(operation, nn.Sequential) else nn.Sequential(operation)
        return layers.append(DropPath())

    return {name: partial(build, make) for name, make in operations.items()}
