"""Outputs on fixed noise, which a run stores to notice later that a space's code has changed."""

import copy
from collections.abc import Mapping, Sequence
from zlib import crc32

import numpy as np
import torch
from torch import nn

from raynas.engine.device import seeded_torch
from raynas.space.space import as_paths
from raynas.supernet.inputs import Example, call
from raynas.supernet.supernet import Supernet
from raynas.trees import main_output

_KEPT = 64  # values of an output
_TOLERANCE = 1e-3  # of the largest of them; processors round differently


def outputs_of(network: nn.Module, example: Example) -> np.ndarray:
    """Return some of the network's outputs on two fixed, made-up examples."""
    with torch.no_grad(), seeded_torch(0, "check"):
        outputs = main_output(call(network.eval(), example.noise(2))).flatten().double().numpy()
    return np.nan_to_num(outputs[:: len(outputs) // _KEPT + 1], posinf=0, neginf=0)


def gives(network: nn.Module, example: Example, stored: np.ndarray) -> bool:
    """Return whether the network still gives what `outputs_of` once returned for it."""
    return _agree(outputs_of(network, example), stored)


def space_outputs(supernet: Supernet) -> dict[str, np.ndarray]:
    """Return the outputs of paths that take each option in turn, with made-up weights."""
    twin, space = copy.deepcopy(supernet), supernet.space
    for name, tensor in twin.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.tensor(_noise(name, tensor.shape))
            if name.endswith(("var", "std")) or (tensor.ndim < 2 and "weight" in name):
                tensor.copy_(1 + noise.abs() / 10)
            else:
                tensor.copy_(noise * ((2 / tensor[0].numel()) ** 0.5 if tensor.ndim > 1 else 0.1))
    turns = np.arange(space.sizes.max())[:, None]
    genes = np.vstack([turns.repeat(len(space.sizes), 1), turns + np.arange(len(space.sizes))])
    genes %= space.sizes
    outputs = {}
    for number, path in enumerate(as_paths(space.diagram.walk(genes)[0])):
        twin.select(path)
        outputs[str(number)] = outputs_of(twin, supernet.example)
    return outputs


def space_gives(supernet: Supernet, stored: Mapping[str, np.ndarray]) -> bool:
    """Return whether the supernet still gives what `space_outputs` once returned for it."""
    return all(_agree(outputs, stored[name]) for name, outputs in space_outputs(supernet).items())


def _agree(outputs: np.ndarray, stored: np.ndarray) -> bool:
    tolerance = _TOLERANCE * abs(stored).max()
    return outputs.shape == stored.shape and bool(abs(outputs - stored).max() <= tolerance)


def _noise(name: str, shape: Sequence[int]) -> np.ndarray:
    """NumPy promises never to change the stream of a `RandomState`, unlike a `Generator`'s."""
    return np.random.RandomState(crc32(name.encode())).standard_normal(tuple(shape))
