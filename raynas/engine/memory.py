"""How many examples fit in the memory that is free."""

import torch
from torch import Tensor, nn

from raynas.errors import RaynasError
from raynas.machine import free_bytes
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.supernet.inputs import Example, call
from raynas.supernet.overrides import evaluating
from raynas.supernet.supernet import Supernet
from raynas.trees import map_tensors

_SHARE = 0.6  # of the free memory; the rest is for gradients, workspaces and fragments
_LIVE_MAPS = 4  # that a forward pass without gradients holds at once


def examples_that_fit(
    network: nn.Module, example: Example, device: torch.device, *, training: bool
) -> int:
    """Return how many fit in one pass in fp32, which for a supernet takes its largest path.

    It is a power of two, so that it seldom changes with what else is running.
    """
    if isinstance(network, Supernet):
        network.select(Feasible(network.space).largest_path(stream(0, "memory")))
    weights = {x.untyped_storage().data_ptr() for x in network.state_dict().values()}
    kept: dict[int, Tensor] = {}  # held here, so that no address is used twice

    def keep(tensor: Tensor) -> None:
        if tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.data_ptr()] = tensor.detach()

    def learning(x: Tensor) -> Tensor:
        return x.requires_grad_().clone() if x.is_floating_point() else x

    # The graph gets nothing back, since one that held its own tensors would never be freed.
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None), evaluating(network):  # type: ignore[arg-type, return-value]
        call(network, map_tensors(learning, example.blank(1, device)))
    sizes = [*(tensor.nbytes for tensor in kept.values()), 1]
    needed = sum(sizes) if training else _LIVE_MAPS * max(sizes)
    count = int(_SHARE * free_bytes(device) / needed)
    if count < 2:
        raise RaynasError(
            "two examples do not fit in the free memory; lower data.size or the scale"
        )
    return 1 << count.bit_length() - 1
