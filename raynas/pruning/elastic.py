"""`raynas.elastic`: an ordinary module as a search space."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raynas.errors import RaynasError, first_line
from raynas.pruning.checking import Trial
from raynas.pruning.tracing import trace
from raynas.pruning.widths import Cuts
from raynas.supernet.cell import Cell
from raynas.supernet.choice import Choice
from raynas.supernet.derived_weights import copy_network, derive_weights_on_access
from raynas.supernet.inputs import call
from raynas.supernet.overrides import evaluating
from raynas.supernet.pretrained import RECORD, REPORT, Pretrained
from raynas.supernet.slicing import apply_slicing, dims_in
from raynas.trees import map_tensors, tensors_in


def elastic(
    model: nn.Module,
    example: Any,
    *,
    resolution: bool | Sequence[int] = True,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> nn.Module:
    """Return a copy of a trained model in which widths, heads and residual blocks are choices.

        space = raynas.elastic(model, torch.rand(2, 3, 224, 224))

    The copy computes what the model does, until a path is selected. Its `stays_whole` attribute
    maps each part that cannot be cut to the reason.

    Args:
        example: One batch of the model's input: a tensor, or a tuple or a dict of them.
        resolution: Whether to search lower resolutions too, if the input is an image. Or the
            heights to search, to which the network scales its images.
        mean, std: By which the model wants images from 0 to 1 normalised. They apply to the images
            that raynas reads, and not to your own loaders. Default: a timm model's own, or none.
    """
    _check(model, example)
    if (mean is None) != (std is None):
        raise RaynasError("give elastic both mean and std, or neither")
    network, inputs = copy_network(model).cpu().float(), map_tensors(_two_rows, example)
    derive_weights_on_access(network)
    with evaluating(network), torch.random.fork_rng([]):
        try:
            with torch.no_grad():
                call(network, map_tensors(torch.clone, inputs))
        except Exception as error:
            raise RaynasError(f"the model fails on the example: {first_line(error)}") from error
        twin = copy.deepcopy(network)
        cuts = Cuts(twin, trace(twin, map_tensors(torch.clone, inputs)))
        suggested = cuts.slicings(cuts.dims)
        places = dict(zip(twin.modules(), network.modules(), strict=True))
        for module, slicing in suggested.items():
            apply_slicing(module, slicing)
        faults = Trial(twin, inputs).faults(cuts.dims)
    for module, slicing in cuts.slicings([d for d in cuts.dims if d not in faults]).items():
        slicing.kind = type(places[module])
        apply_slicing(places[module], slicing)

    own = getattr(model, "pretrained_cfg", None) or {}
    mean, std = (own.get("mean"), own.get("std")) if mean is None else (mean, std)
    statistics = None if mean is None or std is None else (tuple(mean), tuple(std))
    size = tuple(inputs.shape[2:]) if isinstance(inputs, Tensor) and inputs.ndim == 4 else None
    resizes = resolution if isinstance(resolution, bool) else tuple(resolution)
    vars(network)[RECORD] = Pretrained(statistics, resizes, size)
    vars(network)[REPORT] = {
        f"{place}.width".lstrip("."): x for place, x in cuts.pinned.items()
    } | {dim.key: reason for dim, reason in faults.items()}
    return network


def _check(model: nn.Module, example: Any) -> None:
    if not isinstance(model, nn.Module):
        raise RaynasError(f"elastic takes an nn.Module, not a {type(model).__name__}")
    if not any(x.ndim for x in tensors_in(example)):
        raise RaynasError("elastic's example must be a batch: a tensor, or a tuple or dict of them")
    if any(isinstance(part, torch.jit.ScriptModule) for part in model.modules()):
        raise RaynasError(
            "elastic cannot cut a TorchScript module; pass the model before scripting"
        )
    if dims_in(model) or any(isinstance(part, Choice | Cell) for part in model.modules()):
        raise RaynasError("the model is a search space already; pass it without elastic")
    if not list(model.parameters()):
        raise RaynasError("the model has no weights, so there is nothing to cut")


def _two_rows(x: Tensor) -> Tensor:
    """With two examples, no axis of a batch can be taken for one that broadcasts."""
    x = x.detach().cpu()
    x = x.float() if x.is_floating_point() else x
    return x[[0, min(1, len(x) - 1)]] if x.ndim else x
