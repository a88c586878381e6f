"""Other ways to train and score a supernet's paths, loaded with the same weights.

`eager`, `xautodl` and `nni` return a network and a function that selects a path in it.
"""

import warnings

import torch
from torch.optim.swa_utils import update_bn

from raynas.data.augmentation import as_input


def eager(supernet):
    return supernet.network, supernet.select


def xautodl(supernet):
    from xautodl.models.cell_operations import NAS_BENCH_201
    from xautodl.models.cell_searchs import CellStructure
    from xautodl.models.cell_searchs.search_model_setn import TinyNetworkSETN

    network = TinyNetworkSETN(16, 5, 4, 10, NAS_BENCH_201, affine=True, track_running_stats=True)
    _copy_weights(supernet, network)
    network.register_forward_hook(lambda module, inputs, outputs: outputs[1])

    def select(path):
        options = iter(supernet.space.architecture(path).values())
        nodes = [tuple((next(options), source) for source in range(node)) for node in (1, 2, 3)]
        network.set_cal_mode("dynamic", CellStructure(nodes))

    return network, select


def nni(supernet):
    warnings.filterwarnings("ignore", ".*not a nn.Module")  # names that torch has since gained
    from nni.nas.hub.pytorch import NasBench201
    from nni.nas.oneshot.pytorch.supermodule.sampling import PathSamplingLayer
    from nni.nas.strategy import RandomOneShot

    network = RandomOneShot().mutate_model(NasBench201())
    _copy_weights(supernet, network)
    layers = [module for module in network.modules() if isinstance(module, PathSamplingLayer)]

    def select(path):
        sample = {
            f"cell/{edge.removeprefix('cell.').replace('->', '_')}": option.removeprefix("nor_")
            for edge, option in supernet.space.architecture(path).items()
        }
        for layer in layers:
            layer.resample(sample)

    return network, select


def _copy_weights(supernet, network):
    """The peers declare NAS-Bench-201's layers in the order in which raynas does."""
    names = [name for name in network.state_dict() if name != "arch_parameters"]
    weights = dict(zip(names, supernet.network.state_dict().values(), strict=True))
    network.load_state_dict(network.state_dict() | weights)


def set_up(contender, supernet, device):
    """A peer, or the eager loop with the first of raynas's techniques: `channels-last`, `bf16`.

    Also gives a function from uint8 pixels to the network's input, and its autocast.
    """
    network, select = {"xautodl": xautodl, "nni": nni}.get(contender, eager)(supernet)
    last = contender in ("channels-last", "bf16")
    layout = torch.channels_last if last else torch.contiguous_format
    network.to(device, memory_format=layout)

    def prepare(pixels):
        images = supernet.normalize.to(device)(as_input(torch.as_tensor(pixels, device=device)))
        return images.contiguous(memory_format=layout)

    return (
        network,
        select,
        prepare,
        torch.autocast(device.type, torch.bfloat16, contender == "bf16"),
    )


@torch.inference_mode()
def score_in_place(network, select, paths, calibration, validation, labels):
    accuracies = []
    for path in paths:
        select(path)
        update_bn([calibration], network)
        blocks = validation.split(len(validation) if validation.is_cuda else 64)
        logits = torch.cat([network.eval()(block) for block in blocks])
        accuracies.append((logits.argmax(1) == labels).sum().item() / len(labels))
    return accuracies


def train_in_place(network, select, optimiser, paths, batches, autocast):
    network.train()
    for path, (images, labels) in zip(paths, batches, strict=False):
        select(path)
        optimiser.zero_grad()
        with autocast:
            loss = torch.nn.functional.cross_entropy(network(images), labels, label_smoothing=0.1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimiser.step()


def sgd(network):
    return torch.optim.SGD(network.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True)
