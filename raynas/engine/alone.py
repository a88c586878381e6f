"""A stand-alone network's batch-norm statistics and outputs, in fp32."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from raynas.data.images import Images
from raynas.engine.calibration import Calibration
from raynas.engine.device import as_input
from raynas.engine.kernels import kernel_routes, routed
from raynas.supernet.supernet import to_channels_last


def calibrate(network: nn.Module, images: Images, device: torch.device) -> dict[str, Tensor]:
    """Give the network the statistics of these images, as one batch, and return them."""
    twin = copy.deepcopy(network).eval().to(device)
    with torch.inference_mode(), routed(kernel_routes(twin)), Calibration(twin).measuring():
        twin(as_input(torch.tensor(np.asarray(images.pixels), device=device)))
    state = twin.state_dict()
    statistics = {n: state[n] for n in state if n.endswith(("running_mean", "running_var"))}
    network.load_state_dict(statistics, strict=False)
    return statistics


def predict(network: nn.Module, images: Images, block: int, device: torch.device) -> Tensor:
    """On the CPU. Streamed images are decoded a block at a time."""
    twin = copy.deepcopy(network).eval().to(device)
    to_channels_last(twin)
    Calibration(twin)  # folds the norms
    blocks = (np.asarray(images.pixels[i : i + block]) for i in range(0, len(images), block))
    with torch.inference_mode(), routed(kernel_routes(twin)):
        return torch.cat([twin(as_input(torch.tensor(x, device=device))).cpu() for x in blocks])
