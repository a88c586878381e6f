"""How many images fit in the memory that is free."""

import torch
from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.machine import free_memory
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.supernet.supernet import Supernet

_SHARE = 0.6  # of the free memory; the rest is for gradients, workspaces and fragments
_LIVE_MAPS = 4  # that a forward pass without gradients holds at once


def free_bytes(device: torch.device) -> int:
    """On a CPU, this process's share by its threads."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return free_memory(torch.get_num_threads())


def images_that_fit(
    network: nn.Module, shape: tuple[int, int, int], device: torch.device, *, training: bool
) -> int:
    """For one pass in fp32 through a supernet's largest path. It is a power of two, so that it
    seldom changes with what else is running.
    """
    if isinstance(network, Supernet):
        network.select(Feasible(network.space).largest_path(stream(0, "memory")))
    weights = {x.untyped_storage().data_ptr() for x in network.state_dict().values()}
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor

    was_training = network.training
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network.eval()(torch.zeros(1, *shape, device=device, requires_grad=True))
    network.train(was_training)
    sizes = [*kept.values(), 1]
    count = int(_SHARE * free_bytes(device) / (sum(sizes) if training else _LIVE_MAPS * max(sizes)))
    if count < 2:
        raise RaynasError("two images do not fit in the free memory; lower data.size or the scale")
    return 1 << count.bit_length() - 1
