"""The uncut networks that `auto` could start from, each as large as the limits allow."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from raynas.data.dataset import Outline
from raynas.engine.runtimes import one_pass, time_passes
from raynas.request.settings import Settings
from raynas.supernet.inputs import Example
from raynas.supernet.pretrained import width_at
from raynas.supernet.probe import count_macs
from raynas.zoo import timm_models
from raynas.zoo.backbones import BACKBONES, FULL_SIDE, SMALLEST, Backbone
from raynas.zoo.convnets import CONVNET, plain_convnet

Size = tuple[int, int]

_SMALLEST_SIDE = 16  # of images in which a pretrained model finds anything
_TONE, _TWO_TONES, _INK = 16, 0.85, 0.02  # levels near black or white, and shares of the pixels
_SIDES = (*range(48, 96, 8), *range(96, FULL_SIDE + 1, 16))  # at which it is run
_USUAL_SIDE, _MOST_MODELS = 144, 4  # the models whose sides are nearest are tried
_NEARLY_SQUARE = 1.55  # which takes in the usual photographs, of 4:3 and 3:2
_HEADROOM = 1.3  # of the side at which the original is trained, over the baseline's
_SHARP_SIDE = 128  # from which more pixels no longer make up for the channels that they cost
_SPARE = 40  # times the baseline must fit into the time, for the original to be larger than it
_MOST_CUT = 3  # times the limit on parameters, if no model meets it whole
_WIDTHS = (*range(2, 32, 2), *range(32, 64, 4), *range(64, 257, 8))
_MACS_AT_32 = 20e6  # that suit maps of 32x32; sides grow with the fourth root
_DESIGNS = {  # the first is the baseline
    "a plain ResNet": ("basic", 1),
    "a deeper ResNet": ("basic", 2),
    "a network of inverted bottlenecks": ("inverted", 2),
}


class Start(NamedTuple):
    """A space, and the uncut network in it that meets the limits.

    Attributes:
        size: The height and width at which that network takes its images.
    """

    name: str
    space: str
    scale: dict[str, Any]
    size: Size
    macs: int


class Sizing:
    """Fits networks to a request's limits, and to `most_macs`, which its time can train."""

    def __init__(self, settings: Settings, outline: Outline, most_macs: float) -> None:
        self._settings, self._outline = settings, outline
        self._trainable = most_macs
        self._most_macs = min(settings.limits.macs or math.inf, most_macs)
        self.frame = _frame(settings, outline)

    def unsuited(self) -> str | None:
        """Return what the images are, if a network learns them better from scratch."""
        if min(self.frame) < _SMALLEST_SIDE:
            return "such small images"
        ends = self._outline.tones[:_TONE].sum(), self._outline.tones[-_TONE:].sum()
        return "black and white drawings" if sum(ends) > _TWO_TONES and min(ends) > _INK else None

    def pretrained(self) -> list[Start]:
        """Return a few published models, each at the highest resolution that fits."""
        most_params = self._settings.limits.params or math.inf
        found = (self._published(model) for model in BACKBONES if model.params <= most_params)
        starts = list(filter(None, found))
        if not starts and SMALLEST.params <= _MOST_CUT * most_params:
            starts = list(filter(None, [self._published(SMALLEST)]))
        full = [start for start in starts if self._side(start.size) >= FULL_SIDE]
        starts = [start for start in starts if start not in full[:-2]]  # those could be larger
        starts.sort(key=lambda start: abs(math.log(self._side(start.size) / _USUAL_SIDE)))
        return starts[:_MOST_MODELS]

    def from_scratch(self) -> Iterator[Start]:
        """Yield a network of each design, as wide as fits."""
        limits, native = self._settings.limits, self._side(self.frame)
        macs = self._most_macs
        if not (limits.macs or limits.latency):
            macs = min(macs, _MACS_AT_32 * (native / 32) ** 2)
        if limits.macs and macs < limits.macs:  # so that the front keeps to halves of the limit
            macs = limits.macs / 2 ** math.ceil(math.log2(limits.macs / macs))
        base = 32 * (macs / _MACS_AT_32) ** 0.25
        stride = 2 if native > 1.5 * base else 1
        size = self.frame
        if native > 1.5 * stride * base and not self._settings.data.size:
            size = self._at(max(round(stride * base / 8), 1) * 8)
        outline = self._outline
        for name, (block, depth) in _DESIGNS.items():
            scale: dict[str, Any] = {"block": block, "depth": depth, "stride": stride}
            build = partial(plain_convnet, outline.channels, outline.outputs, size, **scale)
            scale["width"] = width = self._widest(build, size, macs)
            yield Start(name, CONVNET, scale, size, self._macs(build(width=width), size))

    def _widest(self, build: Callable[..., nn.Module], size: Size, macs: float) -> int:
        return _last(_WIDTHS, lambda x: self._fits(build(width=x), size, macs, True)) or _WIDTHS[0]

    def _published(self, backbone: Backbone) -> Start | None:
        guess = FULL_SIDE * math.sqrt(self._most_macs / backbone.macs)
        if not (sides := [side for side in _SIDES if side <= 1.1 * guess]):
            return None
        name, outline = backbone.name, self._outline
        space = timm_models.PREFIX + name
        model = timm_models.build(space, outline.channels, outline.outputs, self.frame)

        def fits(side: int) -> bool:
            return self._fits(model, self._at(side), self._most_macs, False)

        if not fits(sides[0]):  # which spares most models several timings
            return None
        side = _last(sides[1:], fits) or sides[0]
        heights = [self._at(x)[0] for x in _SIDES if side / 3 <= x <= _HEADROOM * side]
        size = self._at(side)
        macs = self._macs(model, size)
        if side >= _SHARP_SIDE or _SPARE * macs > self._trainable:
            heights = [height for height in heights if height <= size[0]]
        title = f"{name.partition('.')[0]} at {size[0]}x{size[1]}"
        return Start(title, space, {"resolutions": sorted(set(heights))}, size, macs)

    def _fits(self, network: nn.Module, size: Size, macs: float, with_params: bool) -> bool:
        limits, latency = self._settings.limits, self._settings.latency
        params = sum(weight.numel() for weight in network.parameters()) * with_params
        if self._macs(network, size) > macs or params > (limits.params or math.inf):
            return False
        if not limits.latency:
            return True
        passes = [one_pass(network, self._example(size), latency)]
        return bool(time_passes(passes, latency, quickly=True)[0] <= latency.aim(limits.latency))

    def _macs(self, network: nn.Module, size: Size) -> int:
        return sum(count_macs(network, self._example(size))[0].values())

    def _example(self, size: Size) -> Example:
        return Example.of_images((self._outline.channels, *size))

    def _at(self, side: float) -> Size:
        """Return the size of the frame's shape that has about the area of this square."""
        height = max(round(side * math.sqrt(self.frame[0] / self.frame[1]) / 4), 1) * 4
        return height, width_at(height, self.frame)

    def _side(self, size: Size) -> float:
        return math.sqrt(math.prod(size))


def _frame(settings: Settings, outline: Outline) -> Size:
    """Return the images' usual size. Where they are cropped, a square wastes least on the edges."""
    if settings.data.size:
        return settings.data.size
    aspects = outline.sizes[:, 1] / outline.sizes[:, 0]
    aspect = float(np.median(aspects))
    if settings.data.centre and 1 / _NEARLY_SQUARE <= aspect <= _NEARLY_SQUARE:
        aspect = 1
    height = np.median(np.minimum(outline.sizes[:, 0], outline.sizes[:, 1] / aspect))
    return max(round(height), 1), max(round(height * aspect), 1)


def _last(values: Sequence[int], holds: Callable[[int], bool]) -> int | None:
    """Return the last of the values for which something holds that holds for all before it."""
    count = bisect_left(values, True, key=lambda value: not holds(value))
    return values[count - 1] if count else None
