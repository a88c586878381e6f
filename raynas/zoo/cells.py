"""The zoo's networks of cells, over the builder of DARTS's evaluation network."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from raynas.networks.blocks import relu_conv_norm, without_affine
from raynas.networks.cell_operations import (
    OPERATIONS,
    SEARCHED,
    crossed,
    factorised_reduce,
    with_normed_pooling,
)
from raynas.networks.darts import (
    cell_network,
    genotype_network,
    prepare_state,
    prepare_without_affine,
)
from raynas.space.genotypes import Genotype, Steps
from raynas.supernet.cell import Factory, FixedCell

_SHORT = {
    **dict(zip(("max3", "avg3", "skip", "sep3", "sep5", "dil3", "dil5"), SEARCHED, strict=True)),
    "sep7": "sep_conv_7x7",
    "c717": "conv_7x1_1x7",
}


def genotype(normal: str, reduce: str, concats: str = "2345 2345") -> Genotype:
    """Return a genotype from `operation:source` for each edge, and each cell's joined nodes.

    `concats` has a word for each cell, with a digit for each node that its output joins.
    """

    def steps(text: str) -> Steps:
        pairs = (step.split(":") for step in text.split())
        return [(_SHORT.get(name, name), int(source)) for name, source in pairs]

    normal_concat, reduce_concat = (list(map(int, digits)) for digits in concats.split())
    return Genotype(steps(normal), normal_concat, steps(reduce), reduce_concat)


GENOTYPES = {
    "darts": genotype(
        "sep3:0 sep3:1 sep3:0 sep3:1 sep3:1 skip:0 skip:0 dil3:2",
        "max3:0 max3:1 skip:2 max3:1 max3:0 skip:2 skip:2 max3:1",
    ),
    "pc-darts": genotype(
        "sep3:1 skip:0 sep3:0 dil3:1 sep5:0 sep3:1 avg3:0 dil3:1",
        "sep5:1 max3:0 sep5:1 sep5:2 sep3:0 sep3:3 sep3:1 sep3:2",
    ),
    "gdas": genotype(
        "skip:0 skip:1 skip:0 sep5:2 sep3:3 skip:0 sep5:4 sep3:3",
        "sep5:0 sep3:1 sep5:2 sep5:1 dil5:2 sep3:1 sep5:0 sep5:1",
    ),
    "snas": genotype(
        "sep3:0 sep3:1 skip:0 dil3:1 skip:0 skip:1 skip:0 sep3:1",
        "max3:0 max3:1 max3:1 skip:2 max3:1 skip:2 max3:0 dil5:2",
    ),
    "amoebanet": genotype(
        "avg3:0 max3:1 sep3:0 sep5:2 sep3:0 avg3:3 sep3:1 skip:1 skip:0 avg3:1",
        "avg3:0 sep3:1 max3:0 sep7:2 sep7:0 avg3:1 max3:0 max3:1 c717:0 sep3:5",
        "456 346",
    ),
    "naonet": genotype(
        "c3:0 avg5:1 c13:2 c3:1 c1:0 c3:1 c13:0 c3:4 skip:1 c3:0",
        "c3:0 avg2:1 c1:0 avg3:0 c17:0 max2:1 avg3:0 c1:2 max3:1 c3:0",
        "356 3456",
    ),
    "enas": genotype(
        "avg3:0 sep3:0 skip:0 sep5:0 skip:0 sep5:1 sep3:1 sep5:0 avg3:0 sep5:1",
        "sep3:1 sep3:1 max3:0 avg3:0 sep5:1 sep5:3 sep3:1 skip:0 max3:0 sep5:1",
        "23456 2456",
    ),
}
_ROBNET = "33333131231113"  # for each edge: 1 a separable convolution, 2 a skip, 3 both


def _skip_without_relu(width: int, stride: int) -> nn.Module:
    return nn.Identity() if stride == 1 else factorised_reduce(width, width)[1:]


def _padded(pool: nn.Module) -> nn.Module:
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), pool)


_NAO: dict[str, Factory] = {
    "c1": lambda c, stride: relu_conv_norm(c, c, 1, stride),
    "c3": lambda c, stride: relu_conv_norm(c, c, 3, stride),
    "c13": lambda c, stride: crossed(c, 3, stride, nn.BatchNorm2d(c), nn.ReLU()),
    "c17": lambda c, stride: crossed(c, 7, stride, nn.BatchNorm2d(c), nn.ReLU()),
    "avg2": lambda c, stride: _padded(nn.AvgPool2d(2, stride)),
    "max2": lambda c, stride: _padded(nn.MaxPool2d(2, stride)),
    "avg_pool_3x3": lambda c, stride: nn.AvgPool2d(3, stride, 1),
    "avg5": lambda c, stride: nn.AvgPool2d(5, stride, 2),
    "max_pool_3x3": OPERATIONS["max_pool_3x3"],
    "skip_connect": _skip_without_relu,
}


def _prepare_nao(inputs: int, width: int, state: int, halve: bool) -> nn.Module:
    fits = inputs == width and not halve
    return nn.Identity() if fits else prepare_state(inputs, width, state, halve)


def _prepare_enas(inputs: int, width: int, state: int, halve: bool) -> nn.Module:
    # Building this draws random numbers, so moving it would change a seed's initial weights.
    projection = relu_conv_norm(width, width, 1)
    layers = nn.Sequential(_prepare_nao(inputs, width, state, halve))
    if state == 1:
        layers.append(projection)
    return layers


def _imagenet(name: str, width: int, classes: int, **variant: object) -> nn.Module:
    return genotype_network(GENOTYPES[name], 3, classes, width, 14, "imagenet", **variant)  # type: ignore[arg-type]


def _enas(classes: int) -> nn.Module:
    operations = OPERATIONS | {"skip_connect": _skip_without_relu}
    network = genotype_network(
        GENOTYPES["enas"], 3, classes, 36, 17, "cifar", operations, _prepare_enas
    )
    newest, pool, flatten, linear = network[-1].children()
    last = nn.Linear(linear.in_features, classes, bias=False)  # type: ignore[arg-type]
    network.head = nn.Sequential(newest, nn.ReLU(), pool, flatten, nn.Dropout(0.2), last)
    return network


def _robnet(classes: int) -> nn.Module:
    edges = [(source, node) for node in range(2, 6) for source in range(node)]

    def cell(kind: str, width: int, stride: int) -> tuple[nn.Module, int]:
        operations = [
            (edge, without_affine(OPERATIONS[name](width, stride if edge[0] < 2 else 1)))
            for edge, digit in zip(edges, _ROBNET, strict=True)
            for bit, name in ((1, "sep_conv_3x3"), (2, "skip_connect"))
            if int(digit) & bit
        ]
        return FixedCell(operations, range(2, 6), stride), 4

    network = cell_network(3, classes, 48, 20, "imagenet", cell, prepare_without_affine)
    del network.auxiliary
    return network


class NASNetMobile(nn.Module):
    """NASNet-A 4@1056, from timm's cells of NASNet-A Large, which have TensorFlow's padding."""

    def __init__(self, classes: int) -> None:
        from timm.models import nasnet

        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, bias=False), nn.BatchNorm2d(32, 1e-3))
        self.first = nasnet.CellStem0(32, 11, "same")
        self.second = nasnet.CellStem1(32, 22, "same")
        self.cells = nn.ModuleList()
        older, newer = 44, 88
        for width, reduction in (
            (44, None),
            (88, nasnet.ReductionCell0),
            (176, nasnet.ReductionCell1),
        ):
            kinds: list[type[nn.Module]] = [nasnet.FirstCell] + [nasnet.NormalCell] * 3
            if reduction is not None:
                kinds.insert(0, reduction)
            for kind in kinds:
                left = width // 2 if kind is nasnet.FirstCell else width
                self.cells.append(kind(older, left, newer, width, "same"))
                older, newer = newer, width * (4 if kind is reduction else 6)
        self.head = nn.Sequential(
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(newer, classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        stem = self.stem(images)
        older = self.first(stem)
        newer = self.second(stem, older)
        for cell in self.cells:
            older, newer = newer, cell(newer, older)
        return self.head(newer)


CELL_NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    "darts": partial(_imagenet, "darts", 48),
    "pc-darts": partial(_imagenet, "pc-darts", 48),
    "gdas": partial(_imagenet, "gdas", 50),
    "snas": partial(_imagenet, "snas", 50, operations=with_normed_pooling(OPERATIONS)),
    "amoebanet": partial(_imagenet, "amoebanet", 50),
    "naonet": partial(_imagenet, "naonet", 42, operations=_NAO, prepare=_prepare_nao),
    "enas": _enas,
    "robnet": _robnet,
    "nasnet-mobile": NASNetMobile,
}
