"""Published networks that searches found, and some designed by hand, to compare with."""

import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from raynas.errors import RaynasError
from raynas.supernet.supernet import Normalize
from raynas.zoo.catalogue import MODELS, model_named
from raynas.zoo.weights import download, load_weights, read_weights

__all__ = ["MODELS", "create"]


def create(
    name: str,
    classes: int = 1000,
    weights: bool | str | os.PathLike[str] | Mapping[str, Any] = False,
) -> nn.Sequential:
    """Return a network of the zoo, for float images in [0, 1] with one channel or three.

    Its two layers are `normalize` and `network`.

    Args:
        weights: True for those on the model hub; a safetensors file of `network`'s; or a state
            dict, which may also be another program's with the same layers in the same order.
    """
    model = model_named(name)
    network = model.build(classes)
    if weights is True:
        if not model.hub:
            raise RaynasError(f"the model hub has no weights for {name}; give a file")
        weights = download(model.hub)
    if isinstance(weights, Mapping):
        load_weights(network, weights, in_order=True)
    elif weights:
        load_weights(network, read_weights(weights), in_order=False)
    normalize = Normalize(3)
    normalize.mean, normalize.std = torch.tensor(model.statistics)[..., None, None].unbind()
    return nn.Sequential(OrderedDict(normalize=normalize, network=network))
