"""What a supernet must know of a network from `raynas.elastic`, and the choice of resolution."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from raynas.errors import first_line
from raynas.space.space import Space, SpacePath
from raynas.supernet.dim import Dim, Extent
from raynas.supernet.inputs import Example
from raynas.supernet.overrides import evaluating
from raynas.supernet.slicing import Slicing, apply_slicing
from raynas.trees import shapes_of

RESOLUTION = "resolution"
RECORD, REPORT = "raynas_pretrained", "stays_whole"  # the attributes that `elastic` adds
_EIGHTHS = range(3, 8)  # of the full side


@dataclass(frozen=True)
class Pretrained:
    """Marks a network whose weights are worth keeping.

    Attributes:
        statistics: The mean and deviation by which images from 0 to 1 are normalised for it.
        resizes: Whether lower resolutions are to be searched, or the heights to search.
        size: The height and width of its example, if that was an image.
    """

    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None
    resizes: bool | tuple[int, ...]
    size: tuple[int, ...] | None


def pretrained_of(network: nn.Module) -> Pretrained | None:
    return vars(network).get(RECORD)


def uncut(space: Space, path: SpacePath) -> SpacePath:
    """Return the whole model at the path's resolution."""
    options = zip(space.choices, path, space.widest, strict=True)
    return tuple(own if choice.name == RESOLUTION else top for choice, own, top in options)


def width_at(height: int, size: Sequence[int]) -> int:
    """Return the width of images of this `size` when they are scaled to that height."""
    return -(-height * size[1] // size[0])


def resizers(
    network: nn.Module, example: Example, heights: Sequence[int] = ()
) -> tuple[dict[str, nn.Module], str]:
    """Return the layers that search the resolution, or none and the reason.

    `resize` goes before the network. `restore` goes after one whose output is a map of its input.
    The `heights` may exceed the images'. By default they are eighths of it.
    """
    images = example.blank(1)
    if not isinstance(images, Tensor) or images.ndim != 4 or not images.is_floating_point():
        return {}, ""
    if example.varying_axes()[0]:
        return {}, "the images differ in size"
    height, width = images.shape[2:]
    step = max(x for x in (1, 2, 4, 8) if x == 1 or 8 * x <= height)  # at most an eighth
    heights = heights or [height, *(round(height * k / 8 / step) * step for k in _EIGHTHS)]
    heights = sorted(set(heights) - {0})
    across = width_at(heights[-1], (height, width))
    columns = np.arange(across) * height // width  # so that a path keeps the aspect ratio
    works, reason = [], "the images are too small"
    with torch.no_grad(), evaluating(network):
        full = network(images)
        is_map = isinstance(full, Tensor) and full.ndim == 4 and full.shape[2:] != (1, 1)
        for side in heights:
            try:
                output = network(images.new_zeros(*images.shape[:2], side, (columns < side).sum()))
            except Exception as error:  # it is the model's own code, and may raise anything
                reason = f"the model refuses a height of {side}: {first_line(error)}"
                continue
            if is_map or shapes_of(output) == shapes_of(full):
                works.append(side)
            else:
                reason = "the shapes of the outputs follow it"
    if works in ([], [height]):
        return {}, reason
    dim, columns = Dim(*works, key=RESOLUTION), columns[columns < works[-1]]
    layers: dict[str, nn.Module] = {}
    layers["resize"] = nn.Upsample((works[-1], len(columns)), mode="bilinear")
    size = Extent.of(dim), Extent.ranked(dim, columns)
    apply_slicing(layers["resize"], Slicing(nn.Upsample, attributes={"size": size}))
    if is_map:
        layers["restore"] = nn.Upsample(tuple(full.shape[2:]), mode="bilinear")
    return layers, ""
