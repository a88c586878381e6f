"""One trainer for supernets and for stand-alone networks."""

import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from raynas.data.images import Images
from raynas.engine.acceleration import Accelerator, EngineSettings
from raynas.engine.augmentation import Augmentation
from raynas.engine.batches import Batches
from raynas.engine.device import (
    Arrays,
    Precision,
    autocast,
    choose_precision,
    seeded_torch,
    to_arrays,
    to_tensors,
)
from raynas.engine.exchange import summed_over_ranks
from raynas.engine.faults import blaming, source_of_nan
from raynas.engine.kernels import Route, routed
from raynas.engine.memory import images_that_fit
from raynas.engine.optimiser import BUFFERS, Optimiser, OptimiserSettings
from raynas.errors import RaynasError
from raynas.networks.regularisers import Auxiliary, DropPath
from raynas.seeds import stream
from raynas.space.sampling import Sampling
from raynas.space.space import SpacePath
from raynas.supernet.freezing import set_training
from raynas.supernet.supernet import Supernet, to_channels_last

_AUXILIARY = "auxiliary:"
_RUNAWAY_WEIGHT = 1e4  # a weight this large means that the learning rate is to blame for a NaN
_RECENT_STEPS, _MOST_SKIPPED = 32, 28


class Diverged(RaynasError):
    pass


class TrainingSettings(EngineSettings, OptimiserSettings, Augmentation):
    epochs: PositiveInt = 60
    """Passes over the training split, warm-up included."""
    sampling: Sampling = "size"
    """Paths by their MACs (`size`), `uniform`, or `fair`: every option in each step, as FairNAS."""
    batch: int = Field(default=64, ge=2)
    """The images in one step, over all trainers."""
    micro_batch: int | None = Field(default=None, ge=2)
    """The most images in one trainer's pass; a step may take several. Default: all that fit."""
    learning_rate: PositiveFloat = 0.05
    """The highest rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls to zero, `cosine` or `linear`; or `constant`."""
    ramp: float = Field(default=0, ge=0, lt=1)
    """The share of the steps over which the rate first rises from zero."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """The share of each target that is spread over all classes."""
    drop_path: float = Field(default=0, ge=0, lt=1)
    """In a network with `DropPath`s, such as `darts`: their rate, which rises to this."""
    auxiliary: NonNegativeFloat = 0
    """The weight of an auxiliary loss: of an `Auxiliary` head, or of further outputs in a tuple."""

    def rate(self, step: int, steps: int) -> float:
        step = min(step, steps)  # a rehearsal may go on past the end
        left = {
            "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
            "linear": 1 - step / steps,
            "constant": 1,
        }[self.schedule]
        return self.learning_rate * left * min((step + 1) / (self.ramp * steps + 1), 1)

    def steps(self, images: int) -> int:
        return self.epochs * max(images // self.batch, 1)


def weights_of(state: Arrays) -> Arrays:
    """The network's part of a trainer's state."""
    return {name: x for name, x in state.items() if not name.startswith((*BUFFERS, _AUXILIARY))}


class Trainer:
    """Trains `network` in place. A step changes only the weights that its forward pass used.

    With a process `group`, every rank takes the same path on its share of the batch, so only that
    path's gradients are exchanged. A step whose gradient is NaN or infinite is skipped.
    """

    _replayable = True  # whether the network does the same work in every step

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
        parts = list(network.modules())
        self._drops = [m for m in parts if isinstance(m, DropPath) and settings.drop_path]
        taps = [m for m in parts if isinstance(m, Auxiliary) and settings.auxiliary]
        with seeded_torch(seed, "auxiliary heads"):
            heads = nn.ModuleList(tap.head() for tap in taps).to(device)
        self._taps: list[Route] = [
            (tap, "forward", partial(self._tap, head))
            for tap, head in zip(taps, heads, strict=True)
        ]
        self._auxiliary_logits: list[Tensor] = []
        self._skipped: deque[bool] = deque(maxlen=_RECENT_STEPS)
        self._culprits: dict[tuple[SpacePath | None, ...], str] = {}
        steady = self._replayable and not (self._drops or taps)
        self.accelerator = Accelerator(network, shape, settings, device, steady)
        self.accelerator.take_over(network)
        eager = not self.accelerator.active
        self.precision = choose_precision(settings.precision, device, launch_bound=eager)
        self._batches = Batches(images, settings.batch, settings, seed, device)
        fitting = images_that_fit(network, shape, device, training=True)
        self.micro_batch = min(settings.micro_batch or settings.batch, fitting)
        learned = self._learned() | {_AUXILIARY + n: p for n, p in heads.named_parameters()}
        self._optimiser = Optimiser(learned, settings)
        self._own_state = self._optimiser.buffers | heads.state_dict(prefix=_AUXILIARY)

    def fit(self, epochs: int | None = None) -> float:
        """Train a stand-alone network for so many more epochs, or to the end of the schedule."""
        return self.fit_until(
            self.step + epochs * self._batches.per_epoch if epochs else self.steps
        )

    def fit_until(self, step: int) -> float:
        return self._train([None] for _ in range(self.step, min(step, self.steps)))

    def train(self, paths: Sequence[SpacePath | None], together: int = 1) -> float:
        """One step on each path, or each run of so many (PDNAS, Eq. 1 and 7). Returns the loss."""
        return self._train(paths[i : i + together] for i in range(0, len(paths), together))

    def step_seconds(self, seconds: float) -> float:
        """Time the steps of a network without choices, for about so long. It spoils the weights."""
        count = 1
        for _ in range(3):  # the first steps pick their kernels
            began = time.monotonic()
            self._train([None] for _ in range(count))
            each = (time.monotonic() - began) / count
            count = 1 if self.group else math.ceil(seconds / 2 / each)  # ranks must keep in step
        return each

    def state(self) -> Arrays:
        return to_arrays(self.network.state_dict() | self._own_state)

    def load(self, step: int, state: Arrays) -> None:
        """Go on from `state`, which may be weights alone."""
        self.step = step
        self.network.load_state_dict(to_tensors(weights_of(state)))
        for name, tensor in self._own_state.items():
            if name in state or not name.startswith(_AUXILIARY):
                tensor.copy_(torch.tensor(state.get(name, 0.0)))

    def _learned(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters())

    def notes(self) -> list[str]:
        """Return what the user should know of the training so far."""
        skipping = (
            f"{name} gives NaN, so its steps are skipped" for name in self._culprits.values()
        )
        return [*self.accelerator.notes, *dict.fromkeys(skipping)]

    def _train(self, steps: Iterable[Sequence[SpacePath | None]]) -> float:
        set_training(self.network)
        devices = [self._device] if self._device.type == "cuda" else []
        taken: list[Sequence[SpacePath | None]] = []
        outcomes = []
        with torch.random.fork_rng(devices):
            blame = blaming(self.network, lambda: self._name_of(taken[-1]))
            with blame, self.accelerator.applied(), routed(self._taps):
                for paths in steps:
                    taken.append(paths)
                    outcomes.append(self._step(paths))
            if not outcomes:
                return 0.0
            losses, norms = torch.stack(outcomes).cpu().T
            for paths, skipped in zip(taken, (~norms.isfinite()).tolist(), strict=True):
                self._skipped.append(skipped)
                if skipped:
                    self._explain_nan(paths)
        return losses[losses.isfinite()].mean().item()

    def _explain_nan(self, paths: Sequence[SpacePath | None]) -> None:
        """Find what a skipped step is due to, and raise if training cannot go on."""
        weights = self._optimiser.parameters.values()
        if not nn.utils.get_total_norm(weights, math.inf) < _RUNAWAY_WEIGHT:
            raise Diverged(
                f"training diverged before step {self.step}; lower training.learning_rate"
            )
        if tuple(paths) not in self._culprits and len(self._culprits) < _RECENT_STEPS:
            self._culprits[tuple(paths)] = self._source_of_nan(paths) or self._name_of(paths)
        if sum(self._skipped) >= min(_MOST_SKIPPED, self.steps):
            culprit = self._culprits.get(tuple(paths)) or self._name_of(paths)
            raise Diverged(f"{culprit} gives NaN, and so do nearly all steps; mend or remove it")

    def _source_of_nan(self, paths: Sequence[SpacePath | None]) -> str | None:
        [(images, labels), *_] = self._parts(self._batches)

        def backward(twin: Any) -> None:
            for path in paths:
                twin.select(path)
                with autocast(self._device, self.precision):
                    output = twin(images)
                if (loss := self._losses(output, labels)[0]).requires_grad:
                    loss.backward()

        return None if None in paths else source_of_nan(self.network, backward)

    def _name_of(self, paths: Sequence[SpacePath | None]) -> str:
        if not isinstance(self.network, Supernet) or paths[0] is None:
            return "the network"
        return f"the path {self.network.space.architecture(paths[0])}"

    def _step(self, paths: Sequence[SpacePath | None]) -> Tensor:
        """Take one step, and return its loss and the norm of its gradient."""
        for drop in self._drops:
            drop.rate = self._settings.drop_path * min(self.step / self.steps, 1)
        parts, losses = self._parts(self._batches), list[Tensor]()
        for path in paths:
            if path is not None:
                assert isinstance(self.network, Supernet)
                self.network.select(path)
            for part in parts:
                if losses and self._settings.graphs:  # a replay overwrites its last gradients
                    for name, gradient in self._optimiser.take_gradients().items():
                        self._optimiser.parameters[name].grad = gradient.clone()
                losses.append(self._accumulate(*part, self._batches.size))
        loss, norm = torch.stack(losses).mean(), self._update()
        self.step += 1
        return torch.stack([loss, norm.to(loss)])

    def _parts(self, batches: Batches) -> list[tuple[Tensor, Tensor]]:
        """This rank's share of the step's batch, in micro-batches. It also seeds the dropout."""
        rank, ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        images, labels = batches.get(self.step, rank, ranks)
        # The same on every rank, so that layers which are dropped at random are dropped on all.
        seed = int(stream(self._seed, "dropout", self.step).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        # Even parts, but never one of a single image, which batch norm may refuse.
        parts = max(min(math.ceil(len(labels) / self.micro_batch), len(labels) // 2), 1)
        return list(zip(images.tensor_split(parts), labels.tensor_split(parts), strict=True))

    def _accumulate(
        self, images: Tensor, labels: Tensor, batch: int, precision: Precision | None = None
    ) -> Tensor:
        with autocast(self._device, precision or self.precision):
            output = self.network(images)
        loss, *auxiliary = self._losses(output, labels)
        total = loss + self._settings.auxiliary * sum(auxiliary) if auxiliary else loss
        if total.requires_grad:  # a path may have no weights at all
            (total * (len(labels) / batch)).backward()
        return loss.detach()

    def _losses(self, output: Any, labels: Tensor) -> list[Tensor]:
        """Return the loss of the logits, and then those of the auxiliary outputs."""
        logits, *others = [x for x in tree_leaves(output) if isinstance(x, Tensor)]
        others = [x for x in others if x.shape == logits.shape and self._settings.auxiliary]
        others, self._auxiliary_logits = others + self._auxiliary_logits, []
        smoothing = self._settings.label_smoothing
        return [
            functional.cross_entropy(x.float(), labels, label_smoothing=smoothing)
            for x in (logits, *others)
        ]

    def _tap(self, head: nn.Module, x: Any) -> Any:
        self._auxiliary_logits.append(head(x))
        return x

    def _summed(self, gradients: list[Tensor]) -> list[Tensor]:
        return summed_over_ranks(gradients, self.group) if self.group and gradients else gradients

    def _gradients(self) -> dict[str, Tensor]:
        """Taken off the weights, and summed over the ranks."""
        own = self._optimiser.take_gradients()
        return dict(zip(own, self._summed(list(own.values())), strict=True))

    def _update(self) -> Tensor:
        return self._optimiser.step(self._gradients(), self._settings.rate(self.step, self.steps))
