"""One trainer for supernets and for stand-alone networks."""

import math
from collections.abc import Iterable, Sequence

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.optim.sgd import sgd

from raynas.data.dataset import Images
from raynas.engine.batches import Batches
from raynas.engine.device import (
    Arrays,
    Precision,
    autocast,
    choose_precision,
    to_arrays,
    to_tensors,
)
from raynas.engine.exchange import summed_over_ranks
from raynas.engine.kernels import fast_kernels
from raynas.errors import RaynasError
from raynas.schema import Section
from raynas.seeds import stream
from raynas.space.space import Path
from raynas.supernet.supernet import Supernet, to_channels_last

_MOMENTUM = "momentum:"


class TrainingSettings(Section):
    epochs: PositiveInt = 60
    """Passes over the training split, warm-up included."""
    batch: int = Field(default=64, ge=2)
    """The images in one step, over all trainers."""
    learning_rate: PositiveFloat = 0.05
    """SGD's rate at the start; it falls to zero along a cosine."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """Nesterov momentum."""
    weight_decay: NonNegativeFloat = 5e-4
    """Applied only to the weights that a step uses."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""
    clip: PositiveFloat = 5.0
    """The largest norm of a step's gradient."""
    shift: float = Field(default=0.125, ge=0, le=0.5)
    """The largest random shift of an image, as a share of its side."""
    flip: bool = False
    """Mirror half of the images. Leave it off if a mirror image is of another class."""
    precision: Precision = "auto"
    """`fp32`, `bf16`, or `auto` for bf16 where it is faster."""

    def steps(self, images: int) -> int:
        return self.epochs * max(images // self.batch, 1)


def weights_of(state: Arrays) -> Arrays:
    """The network's part of a trainer's state."""
    return {name: array for name, array in state.items() if not name.startswith(_MOMENTUM)}


class Trainer:
    """Trains `network` in place. A step changes only the weights that its forward pass used.

    With a process `group`, every rank takes the same path on its share of the batch, so only that
    path's gradients are exchanged.
    """

    def __init__(
        self,
        network: nn.Module,
        images: Images,
        settings: TrainingSettings,
        seed: int,
        device: torch.device,
    ) -> None:
        to_channels_last(network.to(device))
        self.network = network
        self.step, self.steps = 0, settings.steps(len(images))
        self.group: distributed.ProcessGroup | None = None
        self._settings, self._seed, self._device = settings, seed, device
        self.precision = choose_precision(settings.precision, network, device, training=True)
        self._batches = Batches(images, settings.batch, settings.shift, settings.flip, seed, device)
        self._parameters = dict(network.named_parameters())
        # Fused SGD cannot mix weights that have momentum with weights that have none yet.
        self._momentum = {name: torch.zeros_like(p) for name, p in self._parameters.items()}

    def fit(self, epochs: int | None = None) -> float:
        """Train a stand-alone network for so many more epochs, or to the end of the schedule."""
        steps = range(self.step, self.steps)
        return self._train(steps[: epochs * self._batches.per_epoch] if epochs else steps)

    def train(self, paths: Sequence[Path]) -> float:
        """One step on each of a supernet's paths (PDNAS, Eq. 1 and 7). Returns the mean loss."""
        assert isinstance(self.network, Supernet)
        return self._train(map(self.network.select, paths))

    def state(self) -> Arrays:
        momentum = {_MOMENTUM + name: buffer for name, buffer in self._momentum.items()}
        return to_arrays(self.network.state_dict() | momentum)

    def load(self, step: int, state: Arrays) -> None:
        """Go on from `state`, which may be weights alone."""
        self.step = step
        self.network.load_state_dict(to_tensors(weights_of(state)))
        for name, buffer in self._momentum.items():
            buffer.copy_(torch.tensor(state.get(_MOMENTUM + name, 0.0)))

    def _train(self, steps: Iterable[object]) -> float:
        self.network.train()
        devices = [self._device] if self._device.type == "cuda" else []
        with fast_kernels(self.network), torch.random.fork_rng(devices):
            losses = [self._step() for _ in steps]
        loss = torch.stack(losses).mean().item() if losses else 0.0
        if not math.isfinite(loss):
            raise RaynasError(
                f"training diverged before step {self.step}; lower training.learning_rate"
            )
        return loss

    def _step(self) -> Tensor:
        settings = self._settings
        rank, ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        images, labels = self._batches.get(self.step, rank, ranks)
        # The same on every rank, so that layers which are dropped at random are dropped on all.
        seed = int(stream(self._seed, "dropout", self.step).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        with autocast(self._device, self.precision):
            logits = self.network(images)
        loss = functional.cross_entropy(
            logits.float(), labels, label_smoothing=settings.label_smoothing
        )
        if loss.requires_grad:  # a path may have no weights at all
            (loss * (len(labels) / self._batches.size)).backward()
            self._update()
        self.step += 1
        return loss.detach()

    @torch.no_grad()
    def _update(self) -> None:
        settings = self._settings
        used = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        gradients = list(used.values())
        if self.group:
            gradients = summed_over_ranks(gradients, self.group)
        sgd(
            [self._parameters[name] for name in used],
            gradients,
            [self._momentum[name] for name in used],
            fused=True,
            grad_scale=(nn.utils.get_total_norm(gradients) / settings.clip).clamp(min=1),
            lr=settings.learning_rate * (1 + math.cos(math.pi * self.step / self.steps)) / 2,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            dampening=0.0,
            nesterov=True,
            maximize=False,
        )
        for name in used:
            self._parameters[name].grad = None
