"""One step of a first-order DARTS search, in raynas and in its peers, on the same networks."""

import warnings
from itertools import cycle

import torch
import workloads
from torch.nn import functional

from raynas.darts.mixing import Mixing
from raynas.darts.relaxation import Relaxation
from raynas.darts.trainer import DartsSettings, DartsTrainer
from raynas.data.augmentation import as_input
from raynas.engine.device import autocast
from raynas.engine.trainer import TrainingSettings
from raynas.inputs.spaces import build_network, build_supernet

SHAPE, BATCH = (3, 32, 32), 64


def xautodl(space):
    from xautodl.models.cell_operations import DARTS_SPACE, NAS_BENCH_201
    from xautodl.models.cell_searchs import NASNetworkDARTS, TinyNetworkDarts

    if space == "darts":
        network = NASNetworkDARTS(16, 3, 4, 4, 3, 10, DARTS_SPACE, False, True)
    else:
        network = TinyNetworkDarts(16, 5, 4, 10, NAS_BENCH_201, False, True)
    network.register_forward_hook(lambda module, inputs, outputs: outputs[1])
    return network


def nni(space):
    warnings.filterwarnings("ignore")
    from nni.nas.hub.pytorch import DARTS, NasBench201
    from nni.nas.strategy import DARTS as Strategy

    return Strategy().mutate_model(DARTS(16, 8) if space == "darts" else NasBench201())


def peer_step(network, images, device):
    """As in both peers' loops: a whole backward pass for the architecture, then the weights."""
    groups = [], []
    for name, parameter in network.to(device).named_parameters():
        groups["arch_" in name].append(parameter)
    optimisers = (
        torch.optim.Adam(groups[1], 3e-4, (0.5, 0.999)),
        torch.optim.SGD(groups[0], 0.025, 0.9),
    )
    pixels = as_input(torch.tensor(images.pixels, device=device)).contiguous()
    labels = torch.tensor(images.labels, device=device)
    batches = cycle(zip(pixels.split(BATCH), labels.split(BATCH), strict=True))

    def step():
        for optimiser, (x, y) in zip(optimisers, batches, strict=False):
            optimiser.zero_grad()
            functional.cross_entropy(network(x), y).backward()
            optimiser.step()

    return step


def own_trainer(space, partial, images, device):
    supernet = build_supernet(space, {}, SHAPE, 10, 0)
    network = build_network(space, {}, SHAPE, 10, relaxed=True)
    mixing = Mixing(supernet.space, edge_weights=partial > 1)
    settings = TrainingSettings(batch=BATCH, flip=True, epochs=10**4)
    relaxation = Relaxation(supernet, network, mixing, partial)
    darts = DartsSettings(partial=partial)
    return DartsTrainer(relaxation, images, settings, 0, device, darts=darts)


def seconds_a_step(device, contender, space, images, steps):
    if contender in ("xautodl", "nni"):
        step = peer_step(globals()[contender](space), images, device)
    else:
        trainer = own_trainer(space, contender, images, device)

        def step():
            trainer.train([None])

    step()
    began = workloads.clock(device)
    for _ in range(steps):
        step()
    return (workloads.clock(device) - began) / steps


def activation_mb(device, space, partial, images):
    """What a forward pass keeps for the backward one, with every gradient wanted."""
    trainer, kept = own_trainer(space, partial, images, device), {}
    network = trainer.network
    weights = {x.untyped_storage().data_ptr() for x in network.state_dict().values()}

    def keep(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    network.weights = network.mixing()
    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x)
    with trainer.speedups.applied(), autocast(device, trainer.precision), hooks:
        network(as_input(torch.tensor(images.pixels[:BATCH], device=device)))
    return sum(size for address, size in kept.items() if address not in weights) / 1e6
