"""Sorting a pretrained supernet's channels, so that a narrow path keeps those that matter most."""

from collections.abc import Iterable

import numpy as np
import torch

from raynas.data.protocols import Split
from raynas.engine.speed import Speedups
from raynas.errors import RaynasError
from raynas.seeds import stream
from raynas.space.space import Guesses
from raynas.supernet.dim import Dim
from raynas.supernet.overrides import evaluating
from raynas.supernet.pretrained import RESOLUTION
from raynas.supernet.slicing import cuts_in, dims_in
from raynas.supernet.sorting import reorder, units_in
from raynas.supernet.supernet import Supernet
from raynas.tasks.task import Task
from raynas.trees import main_output

_EXAMPLES, _BATCH = 128, 4


def sort_channels(supernet: Supernet, task: Task, examples: Split, device: torch.device) -> Guesses:
    """Sort each width's channels in place, and check that the widest path is unchanged.

    Return the damage that the channels' importance suggests for each choice.
    """
    examples = examples.sample(_EXAMPLES, stream(0, "importance"))
    supernet.select(supernet.space.widest)
    with evaluating(supernet), Speedups(supernet, device, inference=False).applied():
        importance = _importance(supernet, task, examples, device)
        with torch.no_grad():
            block = next(examples.blocks(_BATCH, device))
            before = main_output(supernet(block.inputs()))
            reorder(supernet, {dim: np.argsort(-x, kind="stable") for dim, x in importance.items()})
            gap = (main_output(supernet(block.inputs())) - before).abs().max()
    if gap > 0.01 * before.abs().max():
        raise RaynasError("the model's outputs change as its channels are sorted; cannot cut it")
    return _damage(dims_in(supernet), importance)


def _damage(dims: Iterable[Dim], importance: dict[Dim, np.ndarray]) -> Guesses:
    """Return the share of all importance that each step loses.

    No gradient tells it for a block or the resolution. A block is taken to be worth twice its own
    widths, and the resolution half of all widths, most of which lies in its lowest steps.
    """
    widths = {}
    for dim, values in importance.items():
        units = np.array(dim.values) * len(values) // dim.values[-1]
        widths[str(dim.key)] = np.diff(np.sort(values)[::-1].cumsum()[units - 1])
    whole, damage = sum(steps.sum() for steps in widths.values()) or 1, {}
    for dim in dims:
        key, count = str(dim.key), len(dim.values) - 1
        if key in widths:
            damage[key] = widths[key] / whole
        elif key == RESOLUTION:
            damage[key] = np.exp(-2 * (np.arange(count) + 0.5) / count) / count / 2
        else:
            inner = sum(steps.sum() for name, steps in widths.items() if name.startswith(f"{key}."))
            damage[key] = np.full(count, 2 * inner / whole or 1 / max(len(widths), 1))
    return {key: steps.tolist() for key, steps in damage.items()}


def _importance(
    supernet: Supernet, task: Task, examples: Split, device: torch.device
) -> dict[Dim, np.ndarray]:
    """Return the squared first-order change of the loss if a unit's weights were zero.

    That is the Taylor importance of Molchanov et al. (CVPR 2019). Each batch has an equal say,
    since a few hard examples would otherwise decide.
    """
    cuts = {weight: cut for weight, cut in cuts_in(supernet).items() if weight.ndim > 1}
    weights: list[torch.Tensor] = [
        weight for weight in cuts if isinstance(weight, torch.nn.Parameter)
    ]
    frozen = [weight.requires_grad_() for weight in weights if not weight.requires_grad]
    units = {x: list(units_in(x)) for cut in cuts.values() for x in cut.values()}
    total: dict[Dim, np.ndarray] = {}
    for block in examples.blocks(_BATCH, device) if weights else ():
        loss = task.loss(supernet(block.inputs()), block.target)
        own: dict[Dim, np.ndarray] = {}
        for weight, gradient in zip(
            weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True
        ):
            if gradient is None:
                continue
            change = weight.detach() * gradient
            for axis, extent in cuts[weight].items():
                others = [other for other in range(weight.ndim) if other != axis]
                entries = change.sum(others).cpu().double().numpy()
                for dim, members in units[extent]:
                    own[dim] = own.get(dim, 0) + entries[members].sum(1) ** 2
        whole = sum(values.sum() for values in own.values()) or 1
        for dim, values in own.items():
            total[dim] = total.get(dim, 0) + np.nan_to_num(values / whole)
    for weight in frozen:
        weight.requires_grad_(False)
    return total
