"""Other ways to score a supernet's paths, loaded with the same weights.

Each function returns a network and a function that selects a path in it.
"""

import warnings

import torch
from torch.optim.swa_utils import update_bn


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


@torch.inference_mode()
def score_in_place(network, select, paths, calibration, validation, labels):
    accuracies = []
    for path in paths:
        select(path)
        update_bn([calibration], network)
        logits = torch.cat([network.eval()(block) for block in validation.split(64)])
        accuracies.append((logits.argmax(1) == labels).sum().item() / len(labels))
    return accuracies
