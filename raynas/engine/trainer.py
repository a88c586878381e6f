"""One trainer for supernets and for stand-alone networks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.optim.sgd import sgd

from raynas.data.images import Images
from raynas.engine.acceleration import Accelerator, EngineSettings
from raynas.engine.augmentation import Augmentation
from raynas.engine.batches import Batches
from raynas.engine.device import Arrays, autocast, choose_precision, to_arrays, to_tensors
from raynas.engine.exchange import summed_over_ranks
from raynas.engine.memory import images_that_fit
from raynas.errors import RaynasError
from raynas.seeds import stream
from raynas.space.sampling import Sampling
from raynas.space.space import Path
from raynas.supernet.supernet import Supernet, to_channels_last

_MOMENTUM = "momentum:"


class Diverged(RaynasError):
    pass


class TrainingSettings(EngineSettings, Augmentation):
    epochs: PositiveInt = 60
    """Passes over the training split, warm-up included."""
    sampling: Sampling = "size"
    """Paths by their MACs (`size`), `uniform`, or `fair`: every option in each step, as FairNAS."""
    batch: int = Field(default=64, ge=2)
    """The images in one step, over all trainers."""
    micro_batch: int | None = Field(default=None, ge=2)
    """The most images in one trainer's pass; a step may take several. Default: all that fit."""
    learning_rate: PositiveFloat = 0.05
    """SGD's highest rate."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the rate falls to zero: `cosine` or `linear`."""
    ramp: float = Field(default=0, ge=0, lt=1)
    """The share of the steps over which the rate first rises from zero."""
    momentum: float = Field(default=0.9, gt=0, lt=1)
    """SGD's momentum."""
    nesterov: bool = True
    """Whether it is Nesterov's."""
    weight_decay: NonNegativeFloat = 5e-4
    """Applied only to the weights that a step uses."""
    decay_vectors: bool = True
    """Whether biases and batch norms decay too."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""
    clip: PositiveFloat = 5.0
    """The largest norm of a step's gradient."""

    def rate(self, step: int, steps: int) -> float:
        cosine = self.schedule == "cosine"
        left = (1 + math.cos(math.pi * step / steps)) / 2 if cosine else 1 - step / steps
        return self.learning_rate * left * min((step + 1) / (self.ramp * steps + 1), 1)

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
        shape = images.pixels.shape[3], *images.pixels.shape[1:3]
        self.accelerator = Accelerator(network, shape, settings, device)
        self.accelerator.take_over(network)
        eager = not self.accelerator.active
        self.precision = choose_precision(settings.precision, device, launch_bound=eager)
        self._batches = Batches(images, settings.batch, settings, seed, device)
        fitting = images_that_fit(network, shape, device, training=True)
        self.micro_batch = min(settings.micro_batch or settings.batch, fitting)
        self._parameters = dict(network.named_parameters())
        # Fused SGD cannot mix weights that have momentum with weights that have none yet.
        self._momentum = {name: torch.zeros_like(p) for name, p in self._parameters.items()}

    def fit(self, epochs: int | None = None) -> float:
        """Train a stand-alone network for so many more epochs, or to the end of the schedule."""
        return self.fit_until(
            self.step + epochs * self._batches.per_epoch if epochs else self.steps
        )

    def fit_until(self, step: int) -> float:
        return self._train([None] for _ in range(self.step, min(step, self.steps)))

    def train(self, paths: Sequence[Path], together: int = 1) -> float:
        """One step on each path, or each run of so many (PDNAS, Eq. 1 and 7). Returns the loss."""
        return self._train(paths[i : i + together] for i in range(0, len(paths), together))

    def state(self) -> Arrays:
        momentum = {_MOMENTUM + name: buffer for name, buffer in self._momentum.items()}
        return to_arrays(self.network.state_dict() | momentum)

    def load(self, step: int, state: Arrays) -> None:
        """Go on from `state`, which may be weights alone."""
        self.step = step
        self.network.load_state_dict(to_tensors(weights_of(state)))
        for name, buffer in self._momentum.items():
            buffer.copy_(torch.tensor(state.get(_MOMENTUM + name, 0.0)))

    def _train(self, steps: Iterable[Sequence[Path | None]]) -> float:
        self.network.train()
        devices = [self._device] if self._device.type == "cuda" else []
        with self.accelerator.applied(), torch.random.fork_rng(devices):
            losses = [self._step(paths) for paths in steps]
        loss = torch.stack(losses).mean().item() if losses else 0.0
        if not math.isfinite(loss):
            raise Diverged(
                f"training diverged before step {self.step}; lower training.learning_rate"
            )
        return loss

    def _step(self, paths: Sequence[Path | None]) -> Tensor:
        rank, ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        images, labels = self._batches.get(self.step, rank, ranks)
        # The same on every rank, so that layers which are dropped at random are dropped on all.
        seed = int(stream(self._seed, "dropout", self.step).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        # Even parts, but never one of a single image, which batch norm may refuse.
        parts = max(min(math.ceil(len(labels) / self.micro_batch), len(labels) // 2), 1)
        losses: list[Tensor] = []
        for path in paths:
            if path is not None:
                assert isinstance(self.network, Supernet)
                self.network.select(path)
            for part in zip(images.tensor_split(parts), labels.tensor_split(parts), strict=True):
                if losses and self._settings.graphs:  # a replay overwrites its last gradients
                    for parameter in self._used().values():
                        parameter.grad = parameter.grad.clone()
                losses.append(self._accumulate(*part))
        self._update()
        self.step += 1
        return torch.stack(losses).mean()

    def _accumulate(self, images: Tensor, labels: Tensor) -> Tensor:
        with autocast(self._device, self.precision):
            logits = self.network(images)
        loss = functional.cross_entropy(
            logits.float(), labels, label_smoothing=self._settings.label_smoothing
        )
        if loss.requires_grad:  # a path may have no weights at all
            (loss * (len(labels) / self._batches.size)).backward()
        return loss.detach()

    def _used(self) -> dict[str, Any]:
        return {name: p for name, p in self._parameters.items() if p.grad is not None}

    @torch.no_grad()
    def _update(self) -> None:
        settings = self._settings
        if not (used := self._used()):
            return
        gradients = [parameter.grad for parameter in used.values()]
        if self.group:
            gradients = summed_over_ranks(gradients, self.group)
        scale = (nn.utils.get_total_norm(gradients) / settings.clip).clamp(min=1)
        by_decay = defaultdict(list)
        for (name, parameter), gradient in zip(used.items(), gradients, strict=True):
            decay = settings.weight_decay * (settings.decay_vectors or parameter.ndim > 1)
            by_decay[decay].append((parameter, gradient, self._momentum[name]))
            parameter.grad = None
        for decay, members in by_decay.items():
            weights, gradients, buffers = map(list, zip(*members, strict=True))
            sgd(
                weights,
                gradients,
                buffers,
                fused=True,
                grad_scale=scale,
                lr=settings.rate(self.step, self.steps),
                momentum=settings.momentum,
                weight_decay=decay,
                dampening=0.0,
                nesterov=settings.nesterov,
                maximize=False,
            )
