"""DARTS's bilevel training: a step of the architecture before each step of the weights."""

import sys
from collections.abc import Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from raynas.darts.relaxation import Relaxation
from raynas.data.images import Images
from raynas.data.protocols import Batches, Split
from raynas.engine.device import Precision, without_tf32
from raynas.engine.optimiser import Optimiser, OptimiserSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.schema import Section
from raynas.seeds import stream
from raynas.space.space import SpacePath
from raynas.tasks.task import Task

_RADIUS = 0.01  # of the central difference
_TRAVEL = 3.0  # how far the default rate lets a logit move in a whole search


class DartsSettings(Section):
    order: int = Field(default=1, ge=1, le=2)
    """2 looks one step of the weights ahead, with five passes a step in place of two."""
    partial: PositiveInt = 1
    """K of PC-DARTS: 1 / K of the channels are mixed, and edges have weights. 4 for `pc-`."""
    warmup: float = Field(default=0, ge=0, le=1)
    """The share of the steps that leave the architecture alone. 0.3 for `pc-`; 1 skips them all."""
    learning_rate: PositiveFloat | None = None
    """Adam's, for the architecture. Default: 3 divided by the number of its steps."""
    weight_decay: NonNegativeFloat = 1e-3
    """Of the architecture's logits. 0 for `map-`."""
    prior_weight: NonNegativeFloat = 0.001
    """MAP-DARTS: the weight in the loss of the transitions' distance from the prior."""
    doubt: float = Field(default=0.9, ge=0, le=1)
    """MAP-DARTS: the share of each of the prior's transitions that is spread evenly at first."""


def search_steps(training: TrainingSettings, darts: DartsSettings, examples: int) -> int:
    """Return the steps. An epoch is a pass over the half of the data that trains the weights."""
    return training.steps(examples - examples // 2) if darts.warmup < 1 else 0


class DartsTrainer(Trainer):
    """Half of the images train the weights, and half the architecture.

    Ranks sum the gradient of the mixing weights and then do the same arithmetic, so their
    architecture parameters stay equal.
    """

    network: Relaxation
    _replayable = False

    def __init__(
        self,
        network: Relaxation,
        examples: Split,
        settings: TrainingSettings,
        seed: int,
        device: torch.device,
        task: Task | None = None,
        *,
        darts: DartsSettings,
    ) -> None:
        order = stream(seed, "halves").permutation(len(examples))
        if isinstance(examples, Images) and examples.labels.ndim == 1:
            order = order[examples.labels[order].argsort(kind="stable")]
        super().__init__(network, examples[order[::2]], settings, seed, device, task)
        self._held_out = examples[order[1::2]].batches(settings.batch, settings, seed + 1, device)
        self._darts, self._warmup = darts, int(darts.warmup * self.steps)
        self._rate = darts.learning_rate or _TRAVEL / max(self.steps - self._warmup, 1)
        self._architecture = Optimiser(
            dict(network.mixing.named_parameters("mixing")),
            OptimiserSettings(
                optimiser="adam", momentum=0.5, weight_decay=darts.weight_decay, clip=None
            ),
        )
        self._own_state |= self._architecture.buffers

    def architecture_gradient(self) -> Tensor:
        """Return the held-out loss's gradient by `network.weights`, summed over the ranks."""
        if self._darts.order == 1:
            return self._mixing_gradient(self._held_out)
        weights, buffers = self._optimiser.parameters, self._optimiser.buffers
        before = {name: x.detach().clone() for name, x in (weights | buffers).items()}
        self._backward(self._batches)
        self._update()  # the virtual step
        for name, buffer in buffers.items():
            buffer.copy_(before[name])
        self._backward(self._held_out, mixing=True)
        direct, ahead = self._take_mixing_gradient(), self._gradients()
        radius = _RADIUS / nn.utils.get_total_norm(ahead.values()).clamp(min=1e-12)

        def moved(distance: Tensor | float) -> None:
            with torch.no_grad():
                for name, weight in weights.items():
                    weight.copy_(before[name] + distance * ahead.get(name, 0))

        sides = []
        for distance in (radius, -radius):
            moved(distance)
            with without_tf32():  # like bf16, its rounding would hide the move
                sides.append(self._mixing_gradient(self._batches, "fp32"))
        moved(0)
        rate = self._settings.rate(self.step, self.steps)
        return direct - rate * (sides[0] - sides[1]) / (2 * radius)

    def step_seconds(self, seconds: float) -> float:
        """Return the mean over the schedule, in which the warm-up's steps do less."""
        times = []
        for warmup in (sys.maxsize, 0):
            self._warmup = warmup
            times.append(super().step_seconds(seconds))
        return self._darts.warmup * times[0] + (1 - self._darts.warmup) * times[1]

    def _learned(self) -> dict[str, nn.Parameter]:
        return dict(self.network.network.named_parameters("network"))

    def _step(self, paths: Sequence[SpacePath | None]) -> Tensor:
        mixing = self.network.mixing
        if self.step >= self._warmup:
            self.network.weights = (weights := mixing()).detach()
            loss = (weights * self.architecture_gradient()).sum()
            if mixing.beta is not None:
                loss = loss + self._darts.prior_weight * mixing.distance()
            loss.backward()
            self._architecture.step(self._architecture.take_gradients(), self._rate)
        with torch.no_grad():
            self.network.weights = mixing()
        return super()._step(paths)

    def _mixing_gradient(self, batches: Batches, precision: Precision | None = None) -> Tensor:
        """Return it without computing the weights' own gradients, which are a third of the work."""
        learning = [p for p in self._optimiser.parameters.values() if p.requires_grad]
        for weight in learning:
            weight.requires_grad = False
        try:
            self._backward(batches, precision, mixing=True)
        finally:
            for weight in learning:
                weight.requires_grad = True
        return self._take_mixing_gradient()

    def _backward(
        self, batches: Batches, precision: Precision | None = None, mixing: bool = False
    ) -> None:
        self.network.weights.requires_grad_(mixing)
        for part in self._parts(batches):
            self._accumulate(part, precision)

    def _take_mixing_gradient(self) -> Tensor:
        weights = self.network.weights
        gradient = torch.zeros_like(weights) if weights.grad is None else weights.grad
        weights.grad = None
        return self._summed([gradient])[0]
