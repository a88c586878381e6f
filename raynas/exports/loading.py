"""A safetensors export as a module again."""

import json
import os

import numpy as np
import safetensors
from torch import nn

from raynas.engine.checks import gives
from raynas.errors import RaynasError
from raynas.exports.formats import ABOUT, example_of
from raynas.inputs.spaces import SpaceLike, build_supernet, is_named
from raynas.networks.blocks import without_classifier
from raynas.store.migration import migrated_scale


def load_network(file: str | os.PathLike[str], space: SpaceLike | None = None) -> nn.Module:
    """Return the network in evaluation mode.

    A file never names code to import, so a `space` of your own must be passed.
    """
    try:
        with safetensors.safe_open(file, "pt") as opened:
            about = json.loads((opened.metadata() or {})[ABOUT])
            state = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise RaynasError(f"{file} is not a safetensors export of raynas: {error}") from None
    space = about["space"] if space is None and is_named(about["space"]) else space
    if space is None:
        raise RaynasError(f"{file} is from a space of your own; pass it as space=...")
    scale = about["scale"] if "check" in about else migrated_scale(about["scale"])
    example, outputs = example_of(about), about.get("outputs", "logits")
    shape = tuple(about["shape"]) if about["shape"] else example
    supernet = build_supernet(space, scale, shape, len(about["classes"]), 0, outputs)
    network = supernet.extract(supernet.space.path(about["architecture"]))
    try:
        network.load_state_dict(state)
    except RuntimeError:
        raise RaynasError(f"the weights in {file} do not fit this space") from None
    if outputs == "embeddings":
        without_classifier(network, len(about["classes"]))
    if "check" in about and not gives(network, example, np.array(about["check"])):
        raise RaynasError(f"the space has changed since {file} was exported: its outputs differ")
    return network.eval()
