"""One trainer for supernets and for stand-alone networks."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, distributed, nn

from raynas.data.augmentation import Augmentation
from raynas.data.protocols import Batches, Share, Split
from raynas.engine.device import (
    Arrays,
    Precision,
    autocast,
    choose_precision,
    seeded_torch,
    to_arrays,
    to_tensors,
)
from raynas.engine.distillation import Teacher
from raynas.engine.exchange import summed_over_ranks
from raynas.engine.faults import blaming, source_of_nan
from raynas.engine.memory import examples_that_fit
from raynas.engine.optimiser import BUFFERS, Optimiser, OptimiserSettings
from raynas.engine.speed import EngineSettings, Speedups
from raynas.engine.wiring import Wiring
from raynas.errors import RaynasError
from raynas.networks.regularisers import Auxiliary, DropPath
from raynas.seeds import stream
from raynas.space.sampling import Sampling
from raynas.space.space import SpacePath
from raynas.supernet.dim import Dim, Region, is_narrowed, region
from raynas.supernet.freezing import freeze_first, freeze_norms, set_training
from raynas.supernet.inputs import Example, call
from raynas.supernet.overrides import Overrides, overridden
from raynas.supernet.slicing import compact, cuts_in, dims_in, gathering, slicing_of, taking
from raynas.supernet.supernet import Supernet
from raynas.tasks.classification import Classification
from raynas.tasks.task import Task
from raynas.trees import count_of, in_fp32, main_output, rows_of, tensors_in

_AUXILIARY = "auxiliary:"
_RUNAWAY_WEIGHT = 1e4  # a weight this large means that the learning rate is to blame for a NaN
_SLOW_STEP = 2  # seconds, beside which a CPU's warming up is too little to time a step again
_WARM_STEPS = 1  # in which kernels are chosen, and a teacher sees the examples
_RECENT_STEPS, _MOST_SKIPPED = 32, 28


class Diverged(RaynasError):
    """Training gives NaN, and cannot go on."""


class TrainingSettings(EngineSettings, OptimiserSettings, Augmentation):
    epochs: PositiveInt = 60
    """Passes over the training split: of the supernet or, if pretrained, the first finalist."""
    sampling: Sampling = "size"
    """Paths by their MACs (`size`), `uniform`, or `fair`: every option in each step, as FairNAS."""
    batch: int = Field(default=64, ge=2)
    """The examples in one step, over all trainers. A train `DataLoader` brings its own."""
    micro_batch: int | None = Field(default=None, ge=2)
    """The most examples in one trainer's pass; a step may take several. Default: all that fit."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls to zero, `cosine` or `linear`; or `constant`."""
    ramp: float = Field(default=0, ge=0, lt=1)
    """The share of the steps over which the rate first rises from zero."""
    label_smoothing: float = Field(default=0.1, ge=0, lt=1)
    """In classification, the share of each target that is spread over all classes."""
    freeze: float = Field(default=0, ge=0, lt=1)
    """The share of the parameters, from the first layer on, that is not trained."""
    freeze_norms: bool = False
    """Batch norms keep their statistics, as suits a pretrained model. It is faster, too."""
    drop_path: float = Field(default=0, ge=0, lt=1)
    """In a network with `DropPath`s, such as `darts`: their rate, which rises to this."""
    auxiliary: NonNegativeFloat = 0
    """The weight of an auxiliary loss: of an `Auxiliary` head, or of further outputs in a tuple."""
    distillation: float = Field(default=0.9, ge=0, le=1)
    """With a teacher, the weight of the divergence from it. The rest is the task's loss."""

    def rate(self, step: int, steps: int) -> float:
        step = min(step, steps)  # a rehearsal may go on past the end
        left = {
            "cosine": (1 + math.cos(math.pi * step / steps)) / 2,
            "linear": 1 - step / steps,
            "constant": 1,
        }[self.schedule]
        return self.learning_rate * left * min((step + 1) / (self.ramp * steps + 1), 1)

    def steps(self, examples: int) -> int:
        return round(self.epochs * max(examples // self.batch, 1))


def weights_of(state: Arrays) -> Arrays:
    """Return the network's part of a trainer's state."""
    return {name: x for name, x in state.items() if not name.startswith((*BUFFERS, _AUXILIARY))}


class Trainer:
    """Trains `network` in place. A step changes only the weights that its forward pass used.

    With a process `group`, every rank takes the same path on its share of the batch, so only that
    path's gradients are exchanged. A step whose gradient is NaN or infinite is skipped.

    Attributes:
        first: The step at which its schedule and its batches begin.
        teacher: What it distils from, if anything.
    """

    name = "the network"  # in messages
    _replayable = True  # whether the network does the same work in every step

    def __init__(
        self,
        network: nn.Module,
        examples: Split,
        settings: TrainingSettings,
        seed: int,
        device: torch.device,
        task: Task | None = None,
    ) -> None:
        self.network, self._task = network, (task or Classification()).to(device)
        self.step, self.steps = 0, settings.steps(len(examples))
        self.first = 0
        self.teacher: Teacher | None = None
        self.group: distributed.ProcessGroup | None = None
        self._settings, self._seed, self._device = settings, seed, device
        parts = list(network.modules())
        self._drops = [m for m in parts if isinstance(m, DropPath) and settings.drop_path]
        taps = [m for m in parts if isinstance(m, Auxiliary) and settings.auxiliary]
        with seeded_torch(seed, "auxiliary heads"):
            heads = nn.ModuleList(tap.head() for tap in taps).to(device)
        self._taps: Overrides = {
            (tap, "forward"): partial(self._tap, head)
            for tap, head in zip(taps, heads, strict=True)
        }
        self._auxiliary_outputs: list[Tensor] = []
        self._skipped: deque[bool] = deque(maxlen=_RECENT_STEPS)
        self._culprits: dict[tuple[SpacePath | None, ...], str] = {}

        example = Example.of(next(examples[:2].blocks(2, device)).inputs())
        steady = self._replayable and not (self._drops or taps)
        freeze_first(network, settings.freeze)
        if settings.freeze_norms:
            freeze_norms(network)
        wiring = Wiring(network, example) if settings.freeze_norms and settings.is_eager else None
        self.speedups = Speedups(
            network, device, settings, example, inference=False, steady=steady, wiring=wiring
        )
        self.precision = choose_precision(
            settings.precision, device, launch_bound=settings.is_eager
        )
        self._batches = examples.batches(settings.batch, settings, seed, device)
        self._examples = examples
        self.micro_batch = settings.micro_batch or min(
            settings.batch, examples_that_fit(network, example, device, training=True)
        )
        learned = self._learned() | {_AUXILIARY + n: p for n, p in heads.named_parameters()}
        self._optimiser = Optimiser(learned, settings)
        cuts = cuts_in(network)
        self._cuts = {name: cuts[weight] for name, weight in learned.items() if weight in cuts}
        self._dims, self._widths = dims_in(network), dict[Dim, int]()  # the widest in this step
        self._slicings = list(filter(None, map(slicing_of, parts)))
        self._own_state = self._optimiser.buffers | heads.state_dict(prefix=_AUXILIARY)

    def fit(self, epochs: int | None = None) -> float:
        """Train a stand-alone network for so many more epochs, or to the end of the schedule."""
        per_epoch = self.steps // self._settings.epochs
        return self.fit_until(self.step + epochs * per_epoch if epochs else self.steps)

    def fit_until(self, step: int) -> float:
        return self._train([None] for _ in range(self.step, min(step, self.steps)))

    def fit_before(self, deadline: float) -> None:
        """Train a stand-alone network until that `time.monotonic()`.

        The length of the schedule follows the pace of the steps, so that it ends then.
        """
        self.steps = max(self.steps, _WARM_STEPS + 1)
        self.fit_until(_WARM_STEPS)
        began, count = time.monotonic(), 1
        while self.step < self.steps:
            self.fit_until(self.step + count)
            pace = (time.monotonic() - began) / (self.step - _WARM_STEPS)
            left = max(round((deadline - time.monotonic()) / pace), 0)
            self.steps, count = self.step + left, max(min(2 * count, left // 8), 1)

    def train(self, paths: Sequence[SpacePath | None], together: int = 1) -> float:
        """Take a step on each path, or on so many `together` (PDNAS, Eq. 1 and 7).

        Return the mean loss.
        """
        return self._train(paths[i : i + together] for i in range(0, len(paths), together))

    def step_seconds(self, seconds: float) -> float:
        """Time the steps of a network without choices, for about so long. It spoils the weights."""
        count, starts_warm = 1, self._device.type == "cpu" and self._settings.is_eager
        for _ in range(3):  # the first steps pick their kernels
            began = time.monotonic()
            self._train([None] for _ in range(count))
            each = (time.monotonic() - began) / count
            if each > _SLOW_STEP and starts_warm and not self.group:
                break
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
        return [*self.speedups.notes, *dict.fromkeys(skipping)]

    def _train(self, steps: Iterable[Sequence[SpacePath | None]]) -> float:
        set_training(self.network)
        devices = [self._device] if self._device.type == "cuda" else []
        taken: list[Sequence[SpacePath | None]] = []
        outcomes = []
        with torch.random.fork_rng(devices):
            blame = blaming(self.network, lambda: self._name_of(taken[-1]))
            with blame, self.speedups.applied(), overridden(self._taps):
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
        part = self._parts(self._batches)[0]

        def backward(twin: Any) -> None:
            for path in paths:
                twin.select(path)
                with autocast(self._device, self.precision):
                    output = twin(part.inputs)
                loss = self._losses(output, part.target)[0]
                if loss.requires_grad:
                    loss.backward()

        return None if None in paths else source_of_nan(self.network, backward)

    def _name_of(self, paths: Sequence[SpacePath | None]) -> str:
        if not isinstance(self.network, Supernet) or paths[0] is None:
            return self.name
        return f"the path {self.network.space.architecture(paths[0])}"

    def _step(self, paths: Sequence[SpacePath | None]) -> Tensor:
        """Take one step, and return its loss and the norm of its gradient."""
        for drop in self._drops:
            drop.rate = self._settings.drop_path * min(self.step / self.steps, 1)
        lessons, parts, losses = self._lessons, self._parts(self._batches), list[Tensor]()
        taught = [lessons(part) if lessons else None for part in parts]
        self._widths = {}
        with gathering(self._slicings if len(paths) == 1 else ()) as leaves:
            for path in paths:
                if path is not None:
                    assert isinstance(self.network, Supernet)
                    self.network.select(path)
                    self._widths = {d: max(d.value, self._widths.get(d, 0)) for d in self._dims}
                for part, lesson in zip(parts, taught, strict=True):
                    if losses and self._settings.graphs:  # a replay overwrites its last gradients
                        for name, gradient in self._optimiser.take_gradients().items():
                            self._optimiser.parameters[name].grad = gradient.clone()
                    losses.append(self._accumulate(part, taught=lesson))
        loss, norm = torch.stack(losses).mean(), self._update(leaves)
        self.step += 1
        return torch.stack([loss, norm.to(loss)])

    def _parts(self, batches: Batches) -> list[Share]:
        """Return this rank's share of the step's batch in micro-batches, and seed the dropout."""
        rank, ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        share = batches.get(self.step - self.first, rank, ranks)
        # The same on every rank, so that layers which are dropped at random are dropped on all.
        seed = int(stream(self._seed, "dropout", self.step).integers(2**63))
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        # Even parts, but never one of a single example, which batch norm may refuse.
        count = count_of(share.inputs)
        parts = min(math.ceil(count / self.micro_batch), count // 2)
        if parts <= 1:
            return [share]
        ends = [-(-count * part // parts) for part in range(parts + 1)]
        return [
            Share(
                rows_of(share.inputs, rows, count),
                rows_of(share.target, rows, count),
                share.total,
                None if share.rows is None else share.rows[rows],
            )
            for rows in map(slice, ends, ends[1:])
        ]

    @cached_property
    def _lessons(self) -> Callable[[Share], Tensor] | None:
        if not (self.teacher and self._settings.distillation):
            return None
        return self.teacher.lessons(self._examples, self._batches.get(0))

    def _accumulate(
        self, part: Share, precision: Precision | None = None, taught: Tensor | None = None
    ) -> Tensor:
        """Add a micro-batch's gradients to the weights', and return its loss."""
        with autocast(self._device, precision or self.precision):
            output = call(self.network, part.inputs)
        loss, *auxiliary = self._losses(output, part.target)
        if taught is not None:
            divergence = self._task.divergence(in_fp32(output), taught, part.target)
            loss = torch.lerp(loss, divergence.to(loss), self._settings.distillation)
        total = loss + self._settings.auxiliary * sum(auxiliary) if auxiliary else loss
        if total.requires_grad:  # a path may have no weights at all
            (total * (count_of(part.inputs) / part.total)).backward()
        return loss.detach()

    def _losses(self, output: Any, target: Any) -> list[Tensor]:
        """Return the loss of the output, and then those of the auxiliary outputs."""
        others, self._auxiliary_outputs = self._auxiliary_outputs, []
        if self._settings.auxiliary:
            main = main_output(output)
            others += [x for x in tensors_in(output) if x.shape == main.shape and x is not main]
        smoothing = self._settings.label_smoothing
        return [self._task.training_loss(in_fp32(x), target, smoothing) for x in (output, *others)]

    def _tap(self, head: nn.Module, x: Any) -> Any:
        self._auxiliary_outputs.append(head(x))
        return x

    def _summed(self, gradients: list[Tensor]) -> list[Tensor]:
        return summed_over_ranks(gradients, self.group) if self.group and gradients else gradients

    def _gradients(
        self, regions: Mapping[str, Region] = {}, leaves: Mapping[Tensor, Tensor] = {}
    ) -> dict[str, Tensor]:
        """Return the gradients summed over the ranks, and take them off the weights."""
        own, weights = self._optimiser.take_gradients(), self._optimiser.parameters
        for name, index in regions.items():
            if name in own:
                own[name] = compact(own[name], index, like=weights[name])
            if (leaf := leaves.get(weights[name])) is not None and leaf.grad is not None:
                own[name] = own[name] + leaf.grad if name in own else leaf.grad
        return dict(zip(own, self._summed(list(own.values())), strict=True))

    def _update(self, leaves: Mapping[Tensor, Tensor] = {}) -> Tensor:
        weights = self._optimiser.parameters
        with taking(self._widths):
            regions = {
                name: region(cut, weights[name])
                for name, cut in self._cuts.items()
                if (weights[name] in leaves or weights[name].grad is not None) and is_narrowed(cut)
            }
        rate = self._settings.rate(self.step - self.first, self.steps)
        return self._optimiser.step(self._gradients(regions, leaves), rate, regions)
