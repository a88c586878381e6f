"""Small spaces and settings that several tests share."""

from itertools import combinations

import networkx as nx
import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from raynas import Cell, Choice, Supernet, Zero
from raynas.engine.device import to_tensors
from raynas.engine.standalone import Judge
from raynas.networks.blocks import MBConv, classifier, conv_norm, conv_norm_relu, relu_conv_norm
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.space import Decision, Space
from raynas.tasks.classification import Classification

SHAPE = (1, 8, 8)
SMALL = {
    "training": {"epochs": 8},
    "shrinking": {"warmup": 1 / 6, "stages": 2, "paths": 16},
    "scoring": {"calibration_images": 100},
    "search": {"evaluations": 40, "population": 10},
    "confirm": {"trainings": 0},
    "cluster": {"threads": 1, "trainers": 1, "evaluators": 0},
    "progress": False,
}
EDGE_OPTIONS = {
    "zero": lambda channels, stride: Zero(stride),
    "conv": lambda channels, stride: relu_conv_norm(channels, channels, 3, stride),
    "pool": lambda channels, stride: nn.AvgPool2d(3, stride, 1, count_include_pad=False),
}


def layer(width, key=None):
    return Choice(
        k3=MBConv(width, width, 3), k5=MBConv(width, width, 5), skip=nn.Identity(), key=key
    )


def chain(channels, classes, depth=4):
    return nn.Sequential(
        conv_norm_relu(channels, 12, 3, 2),
        *[layer(12) for _ in range(depth)],
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(12 * 16, classes),
    )


def cells(channels, classes):
    graph = nx.DiGraph(combinations(range(3), 2))
    return nn.Sequential(
        conv_norm(channels, 4, 3),
        Cell(graph, EDGE_OPTIONS, key="cell"),
        Cell(graph, EDGE_OPTIONS, key="cell", stride=2),
        classifier(4, classes),
    )


class Tangle(nn.Module):
    """Not sequential; with ties, nesting, a tie across nesting, shared weights and `keep`."""

    def __init__(self, channels, classes):
        super().__init__()
        shared = nn.Conv2d(4, 4, 1)
        self.stem = conv_norm(channels, 4, 3)
        self.outer = Choice(plain=nn.Identity(), deep=nn.Sequential(layer(4), layer(4, "tied")))
        self.tied = layer(4, "tied")
        self.repeat = Choice(never=nn.Tanh(), once=shared, twice=nn.Sequential(shared, shared))
        options = {name: EDGE_OPTIONS[name] for name in ("zero", "conv")}
        self.cell = Cell(
            nx.DiGraph([(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]), options, keep=1, outputs=[2, 3]
        )
        self.head = classifier(8, classes)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.cell(self.tied(self.outer(x)), self.repeat(x)))


class Viewing(nn.Module):
    """Flattens in a way that channels-last tensors refuse."""

    def __init__(self, channels, classes):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, 4, 3), layer(4), layer(4))
        self.head = nn.Linear(144, classes)

    def forward(self, x):
        return self.head(self.body(x).view(len(x), -1))


def supernet_of(space):
    return Supernet(space(1, 10), SHAPE)


def draw(space, count, seed=0):
    return Feasible(space).unseen(count, np.random.default_rng(seed), ())


def additive_space(costs):
    """A chain whose choice i, with option o, costs `costs[i][o]` (MACs, parameters)."""
    choices = [Decision(f"c{i}", tuple(map(str, range(len(row))))) for i, row in enumerate(costs)]
    charges = {
        frozenset({((i, o),)}): cost for i, row in enumerate(costs) for o, cost in enumerate(row)
    }
    return Space(choices, charges)


def counted_cost(module, image):
    with FlopCounterMode(display=False) as counter:
        module(image)
    params = sum(parameter.numel() for parameter in module.parameters())
    return {"macs": counter.get_total_flops() // 2, "params": params}


def rows_of(result):
    """A run's evaluations, whatever order they arrived in."""
    return sorted(map(str, result.evaluations.to_pylist()))


def drain(pool, work, paths):
    """Every (path, result) that a pool gives for these paths, sorted."""
    return sorted(pair for results in pool.map(work, paths) for pair in results.items())


def calibrate(network, images):
    return to_tensors(Judge(Classification(), images, 1, torch.device("cpu")).calibrate(network))


def predict(network, images, block, task=None):
    judge = Judge(task or Classification(), images, block, torch.device("cpu"))
    return torch.cat([output for output, _ in judge.predictor(network)(images)])


def scoring_sets(dataset, calibration=500, validation=1000, seed=0, task=None):
    rng = stream(seed, "scoring images")
    return (task or Classification()).scoring_sets(dataset, calibration, validation, rng)


def score_of(task, output, target):
    return task.judge(iter([(output, target)]), len(target))[0]
