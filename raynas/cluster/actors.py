"""The three kinds of actor: thin shells over the engine and the discriminator."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import ray
import torch
from numpy.typing import ArrayLike
from torch import nn

from raynas.cluster.layout import ClusterSettings
from raynas.data.splits import TRAIN
from raynas.discriminator.ordered import OrderedShrinker, shrinker_for
from raynas.discriminator.shrinker import Rule
from raynas.engine.device import (
    Arrays,
    Precision,
    choose_precision,
    dedicate_process,
    release_free_memory,
)
from raynas.engine.exchange import Rendezvous, host_rendezvous, join_group
from raynas.engine.faults import watching_for_hangs
from raynas.engine.memory import examples_that_fit
from raynas.engine.scorer import ScoringSettings
from raynas.engine.trainer import Trainer, TrainingSettings
from raynas.engine.work import Bench, Problem, Work
from raynas.scores import Score
from raynas.space.space import Space, SpacePath


class Trainee(NamedTuple):
    """What the trainers train together: the supernet or its relaxation, and its trainer's class."""

    network: nn.Module
    trainer: Callable[..., Trainer] = Trainer


@dataclass(frozen=True)
class Cargo:
    """What actors are made from. The driver owns the objects, so they outlive any worker."""

    problem: "ray.ObjectRef[Problem]"
    trainee: "ray.ObjectRef[Trainee]"
    splits: dict[int, ray.ObjectRef]


class Abilities(NamedTuple):
    """What `auto` means on a device, and how many examples its memory holds."""

    eager_precision: Precision
    precision: Precision
    micro_batch: int
    block: int


class EvaluationActor:
    def __init__(
        self,
        cargo: Cargo,
        cluster: ClusterSettings,
        scoring: ScoringSettings | None = None,
        original: Arrays | None = None,
    ) -> None:
        assert cluster.threads
        dedicate_process(cluster.threads)
        self._cargo, self._hang_seconds = cargo, cluster.hang_seconds
        self._problem: Problem = ray.get(cargo.problem)
        self._device = torch.device(cluster.device)
        if scoring:
            self._set_up(scoring, original)

    def ready(self) -> None:
        pass

    def run(self, work: Work[Any], paths: Sequence[SpacePath]) -> Sequence[Any]:
        if work.is_long:
            release_free_memory()
        with watching_for_hangs(self._hang_seconds):
            return work.run(self._bench, paths)

    def _set_up(self, scoring: ScoringSettings, original: Arrays | None) -> None:
        splits = self._cargo.splits
        self._bench = Bench(
            self._problem.taught_by(original),
            scoring,
            self._device,
            lambda kind: ray.get(splits[kind]),
        )


class SupernetActor(EvaluationActor):
    """It starts without settings, since the plan depends on its `abilities`."""

    _group: Any = None

    def abilities(self) -> Abilities:
        device, supernet = self._device, copy.deepcopy(self._problem.supernet)
        trainee = ray.get(self._cargo.trainee).network
        return Abilities(
            choose_precision("auto", device, launch_bound=True),
            choose_precision("auto", device),
            examples_that_fit(trainee.to(device), supernet.example, device, training=True),
            examples_that_fit(supernet.to(device), supernet.example, device, training=False),
        )

    def host_group(self) -> Rendezvous:
        rendezvous, self._kept_open = host_rendezvous(ray.util.get_node_ip_address())
        return rendezvous

    def join_group(self, rendezvous: Rendezvous, rank: int, ranks: int) -> None:
        self._group = join_group(rendezvous, rank, ranks, self._device)

    def configure(
        self,
        training: TrainingSettings,
        scoring: ScoringSettings,
        seed: int,
        step: int,
        state: Arrays,
        first: int,
        original: Arrays | None,
    ) -> None:
        vars(self).pop("_trainer", None)  # so that two are never in memory at once
        self._set_up(scoring, original)
        network, trainer = ray.get(self._cargo.trainee)
        examples, task = self._bench.split(TRAIN), self._problem.task
        self._trainer: Trainer = trainer(network, examples, training, seed, self._device, task)
        self._trainer.group, self._trainer.first = self._group, first
        self._trainer.teacher = self._bench.teacher
        self._trainer.load(step, state)

    def train(self, paths: Sequence[SpacePath | None], together: int) -> tuple[float, list[str]]:
        with watching_for_hangs(self._hang_seconds):
            return self._trainer.train(paths, together), self._trainer.notes()

    def scorer_notes(self) -> list[str]:
        return self._bench.scorer.speedups.notes

    def step_seconds(self, seconds: float) -> float:
        return self._trainer.step_seconds(seconds)

    def state(self) -> tuple[int, Arrays]:
        return self._trainer.step, self._trainer.state()


class DiscriminatorActor:
    """Collects every evaluation and fits the discriminators. The run's record can rebuild it."""

    def __init__(self, space: Space, rule: Rule) -> None:
        torch.set_num_threads(1)
        self._shrinker = shrinker_for(space, rule)
        self._scores: dict[int, dict[SpacePath, Score]] = defaultdict(dict)

    def collect(self, step: int, scores: dict[SpacePath, Score]) -> None:
        self._scores[step] |= scores

    def shrink(self, step: int) -> dict[str, float]:
        """Shrink by the paths that were scored with the weights after `step`."""
        return self._shrinker.shrink(step, self._scores[step])

    def scores(self, paths: ArrayLike) -> np.ndarray:
        return self._shrinker.scores(paths)

    def votes(self, paths: ArrayLike) -> np.ndarray:
        return self._shrinker.votes(paths)

    def members(self) -> np.ndarray:
        assert isinstance(self._shrinker, OrderedShrinker)
        return self._shrinker.members
