"""Published architectures with random weights, and what must hold when each is made elastic."""

import copy
from contextlib import ExitStack

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import raynas
from raynas.space.limits import Feasible
from raynas.space.space import as_paths
from raynas.supernet.inputs import Example, call
from raynas.supernet.slicing import cuts_in
from raynas.supernet.sorting import reorder, units_in
from raynas.trees import main_output


def awake(model, inputs):
    """Return a fresh model in which every layer affects the output, as in a trained one.

    Fresh norms and layer scales hold zeros, and fresh statistics let the signal die away.
    """
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            noise = torch.rand(weight.shape, generator=generator)
            weight.data = 0.2 * noise - 0.1 if name.endswith("bias") else 0.5 + noise / 2

    def settle(norm, args):
        norm.running_var.fill_(args[0].square().mean().item() + 1e-3)

    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    with ExitStack() as hooks, torch.no_grad():
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(settle))
        call(model.eval(), inputs)
    return model


def shuffle_channels(supernet):
    rng = np.random.default_rng(0)
    extents = [extent for cut in cuts_in(supernet).values() for extent in cut.values()]
    units = {dim: len(entries) for extent in extents for dim, entries in units_in(extent)}
    reorder(supernet, {dim: rng.permutation(count) for dim, count in units.items()})


def counted_macs(network, inputs):
    """Return torch's own count, with attention spelt out as products, which it has formulas for."""
    inputs = torch.utils._pytree.tree_map(lambda x: x[:1], inputs)
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math, FlopCounterMode(display=False) as counter:
        call(network, inputs)
    return counter.get_total_flops() // 2


def assert_close(actual, expected):
    actual, expected = main_output(actual), main_output(expected)
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 2e-4 * expected.abs().max()


def check_family(model, inputs, paths=2):
    """Assert all that `elastic` promises. Return the supernet, and its least share of MACs."""
    model = awake(model, inputs)
    supernet = raynas.Supernet(raynas.elastic(model, inputs), Example.of(inputs)).eval()
    space, rng = supernet.space, np.random.default_rng(0)
    shuffle_channels(supernet)
    with torch.no_grad():
        assert_close(supernet(inputs), call(model, inputs))
    feasible = Feasible(space)
    smallest = as_paths(space.diagram.walk(space.rows(0 * space.sizes))[0])
    classes = {type(module) for module in model.modules()}
    for path in [space.widest, *smallest, *as_paths(feasible.sample(paths, rng))]:
        supernet.select(path)
        network = supernet.extract(path)
        assert {type(m) for m in network.modules()} <= classes | {
            nn.Sequential,
            nn.Identity,
            nn.Upsample,
        }
        with torch.no_grad():
            assert_close(call(copy.deepcopy(network), inputs), supernet(inputs))
        params = sum(weight.numel() for weight in network.parameters())
        assert space.cost(path) == {"macs": counted_macs(network, inputs), "params": params}
    return supernet, feasible.smallest[0] / feasible.largest[0]


def stage(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self, channels=3, classes=2, widths=(16, 32, 48)):
        super().__init__()
        self.down = nn.ModuleList(map(stage, [channels, *widths], widths))
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairs)
        self.up = nn.ModuleList(stage(2 * b, b) for _, b in pairs)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            x = layer(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for enlarge, layer, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = layer(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, 32, 1), nn.BatchNorm2d(32)
        self.conv2, self.norm2 = nn.Conv2d(32, 32, 5, padding=2, groups=32), nn.BatchNorm2d(32)
        self.conv3, self.norm3 = nn.Conv2d(32, width, 1), nn.BatchNorm2d(width)
        self.act = nn.Hardswish(inplace=True)

    def forward(self, x):
        y = self.act(self.norm2(self.conv2(self.act(self.norm1(self.conv1(x))))))
        return self.act(x + self.norm3(self.conv3(y)))


class SmallResNet(nn.Module):
    """Is not an `nn.Sequential`, and uses one activation module in several places."""

    def __init__(self, channels=1, classes=10):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, 24, 3, 2, 1), nn.BatchNorm2d(24)
        self.blocks = nn.ModuleList([Residual(24), Residual(24)])
        self.last, self.head = stage(24, 48), nn.Linear(48, classes)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        for block in self.blocks:
            x = block(x)
        return self.head(self.last(x).mean((2, 3)))


def distilbert(**options):
    import transformers

    sizes = {"vocab_size": 50, "dim": 64, "n_heads": 4, "hidden_dim": 128, "n_layers": 2}
    config = transformers.DistilBertConfig(**sizes | options, max_position_embeddings=32)
    return transformers.DistilBertForSequenceClassification(config)


def sentences(count=2, length=12):
    mask = torch.arange(length) < torch.randint(4, length + 1, (count, 1))
    mask[0, -1] = False
    return {"input_ids": torch.randint(1, 50, (count, length)), "attention_mask": mask.long()}
