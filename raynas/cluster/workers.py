"""One set of a run's actors, from their start until one that is needed is lost."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from raynas.cluster.actors import (
    EvaluationActor,
    Relaxed,
    ScoringJob,
    Snapshot,
    SupernetActor,
    Trials,
)
from raynas.cluster.failures import Regroup, fetch, fetch_all
from raynas.cluster.layout import ClusterSettings
from raynas.cluster.pool import Pool
from raynas.data.images import Images
from raynas.engine.device import Arrays
from raynas.engine.metrics import Score
from raynas.engine.racing import Race
from raynas.engine.trainer import TrainingSettings, weights_of
from raynas.space.space import SpacePath

_PATIENCE_SECONDS = 15  # for trainers to start, before the user is told what they wait for


@dataclass(frozen=True)
class Blueprint:
    """What the actors are made from. The driver owns the objects, so they outlive any worker."""

    cluster: ClusterSettings
    job: "ray.ObjectRef[ScoringJob]"
    images: "ray.ObjectRef[Images]"
    validation: "ray.ObjectRef[Images]"  # the whole split
    training: TrainingSettings
    seed: int
    relaxed: "ray.ObjectRef[Relaxed] | None" = None


class Workers:
    def __init__(self, plan: Blueprint) -> None:
        self._plan, self._cluster = plan, plan.cluster
        trainer = ray.remote(SupernetActor).options(**plan.cluster.resources())
        self.trainers: list[Any] = [
            trainer.remote(plan.job, plan.images, plan.training, plan.seed, plan.relaxed)
            for _ in range(plan.cluster.ranks())
        ]
        self.pool = Pool([], self._evaluator, 0, lambda: 0, 0)  # until the trainers are up
        self._ask_for_nodes(plan.cluster.trainers or 0)

    def start(self, step: int, state: Arrays, waiting: Callable[[str], None]) -> None:
        """Wait for the trainers, and only then allow evaluators, which could take their place."""
        cluster, shared, began = self._cluster, ray.put(state), time.monotonic()
        loading = [trainer.load.remote(step, shared) for trainer in self.trainers]
        while loading:
            done, loading = ray.wait(loading, num_returns=len(loading), timeout=1)
            fetch(done)
            if loading and cluster.ranks() < len(self.trainers):
                raise Regroup("the cluster has shrunk")
            if loading and (
                cluster.capacity() < len(self.trainers)
                or time.monotonic() - began > _PATIENCE_SECONDS
            ):
                waiting(
                    f"{len(loading)} of {len(self.trainers)} trainers, each with {cluster.slot()}"
                )
        if (ranks := len(self.trainers)) > 1:
            meeting = fetch(self.trainers[0].host_group.remote())
            fetch_all([t.join_group.remote(meeting, i, ranks) for i, t in enumerate(self.trainers)])
        self.pool = Pool(
            self.trainers,
            self._evaluator,
            cluster.min_evaluators,
            lambda: cluster.most_evaluators(ranks),
            cluster.idle_seconds,
        )
        self._publish(step, state)

    def stop(self) -> None:
        self.pool.stop()
        for actor in self.trainers:
            ray.kill(actor)
        self._ask_for_nodes(0)

    def could_grow(self) -> bool:
        """Whether there is now room for more of a range of trainers."""
        return len(self.trainers) != self._cluster.trainers and self._cluster.ranks() > len(
            self.trainers
        )

    def train(self, paths: Sequence[SpacePath | None], together: int) -> tuple[float, list[str]]:
        """The first rank's loss, and what it could not speed up."""
        [report, *_] = fetch_all(
            [trainer.train.remote(paths, together) for trainer in self.trainers]
        )
        self.pool.release_idle()
        return report

    def mixed_step_seconds(self, seconds: float) -> float:
        return max(fetch_all([trainer.step_seconds.remote(seconds) for trainer in self.trainers]))

    def alone_seconds(self, path: SpacePath, seconds: float) -> tuple[float, float]:
        plan, timing = self._plan, self.trainers[0].alone_seconds
        return fetch(timing.remote(path, plan.images, plan.validation, plan.training, seconds))

    def tuned(self) -> dict[str, Any]:
        """Of each setting, the value that all trainers can keep to: the least, or fp32."""
        reports = fetch_all([trainer.tuned.remote() for trainer in self.trainers])
        return {
            name: (max if name.endswith("precision") else min)(report[name] for report in reports)
            for name in reports[0]
        }

    def score_for(self, race: Race | None = None, *, final: bool = False) -> None:
        self.pool.use(replace(self._snapshot, race=race, final=final))

    def confirm_with(self, settings: TrainingSettings, bar: float, inherited: bool) -> None:
        """From now on the pool trains paths stand-alone, and may score them as `inherited` too."""
        plan, snapshot = self._plan, self._snapshot if inherited else None
        trials = Trials(snapshot, plan.images, plan.validation, settings, bar, plan.seed)
        self.pool.use(trials, patient=True)

    def rescore(self, paths: Sequence[SpacePath]) -> list[tuple[Score, Arrays]]:
        """Return each inherited network's score on the whole validation split, and statistics."""
        turns = zip(paths, cycle(self.trainers))
        return fetch_all([t.rescore.remote(path, self._plan.validation) for path, t in turns])

    def notes(self) -> list[str]:
        return fetch(self.trainers[0].notes.remote())

    def snapshot(self) -> tuple[int, Arrays]:
        """The trainers' step and state. Paths are scored with these weights from now on."""
        step, state = fetch(self.trainers[0].state.remote())
        self._publish(step, state)
        return step, state

    def _publish(self, step: int, state: Arrays) -> None:
        self._snapshot = Snapshot(step, ray.put(weights_of(state)))
        self.score_for()

    def _evaluator(self) -> Any:
        resources = self._cluster.resources(self._cluster.evaluators_per_gpu)
        return ray.remote(EvaluationActor).options(**resources).remote(self._plan.job)

    def _ask_for_nodes(self, trainers: int) -> None:
        """Those of a range that found no room have no pending actor to ask for them."""
        if len(self.trainers) != self._cluster.trainers:
            shape = self._cluster.resources()
            bundle = {"CPU": shape["num_cpus"], "GPU": shape["num_gpus"]}
            request_resources(bundles=[{k: int(n) for k, n in bundle.items() if n}] * trainers)
