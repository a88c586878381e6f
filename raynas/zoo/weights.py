"""Pretrained weights, from the model hub or a file. Only safetensors files are opened."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raynas.errors import RaynasError, first_line
from raynas.networks.blocks import last_linear


def download(
    repository: str, way_out: str = "give a file, as in --model NAME=FILE, or --no-pretrained"
) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub's client has many kinds
        reason = first_line(error)
        raise RaynasError(
            f"cannot download the weights {repository}: {reason}; {way_out}"
        ) from None


def read_weights(file: str | os.PathLike[str]) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(Path(file).expanduser())
    except (OSError, safetensors.SafetensorError) as error:
        raise RaynasError(
            f"cannot read {file} as safetensors: {error}; a .pth file is a pickle, which can run "
            "code, so convert it first, as docs/biometrics.md shows"
        ) from None


def _without_batch_counts(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in state.items() if not name.endswith("num_batches_tracked")}


def load_weights(network: nn.Module, weights: Mapping[str, Any], in_order: bool) -> None:
    """Copy weights into the network by name, or `in_order` if the names are another program's.

    A classifier for other classes is left as it is.
    """
    own = _without_batch_counts(network.state_dict(keep_vars=True))
    given = _without_batch_counts(weights)
    if own.keys() != given.keys():
        if not in_order or len(own) != len(given):
            odd = next(name for name in [*own, *given] if (name in own) != (name in given))
            raise RaynasError(
                f"the weights are of another network: they {'lack' if odd in own else 'have'} "
                f"{odd!r}, and hold {len(given)} tensors where it has {len(own)}"
            )
        given = dict(zip(own, given.values(), strict=True))
    linear = last_linear(network)
    classifier = set(linear.parameters() if linear else ())
    with torch.no_grad():
        for name, tensor in own.items():
            new = torch.asarray(given[name], copy=True)
            if tensor.squeeze().shape == new.squeeze().shape:
                tensor.copy_(new.reshape(tensor.shape))
            elif tensor not in classifier:
                raise RaynasError(
                    f"the weights are of another network: {name} has shape {tuple(new.shape)}, "
                    f"not {tuple(tensor.shape)}"
                )
