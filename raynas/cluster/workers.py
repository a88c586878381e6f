"""One set of a run's actors, from their start until one that is needed is lost."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, TypeVar

import ray
from ray.autoscaler.sdk import request_resources

from raynas.cluster.actors import Abilities, Cargo, EvaluationActor, SupernetActor
from raynas.cluster.failures import Regroup, fetch, fetch_all
from raynas.cluster.layout import ClusterSettings
from raynas.cluster.pool import Pool
from raynas.engine.device import Arrays
from raynas.engine.scorer import ScoringSettings
from raynas.engine.trainer import TrainingSettings, weights_of
from raynas.engine.work import Weights, Work
from raynas.space.space import SpacePath

_PATIENCE_SECONDS = 15  # for trainers to start, before the user is told what they wait for

T = TypeVar("T")


class Workers:
    """A run's trainers and evaluators.

    Attributes:
        weights: The trainers' weights as of the last `configure` or `snapshot`.
    """

    def __init__(self, cargo: Cargo, cluster: ClusterSettings) -> None:
        self._cargo, self._cluster = cargo, cluster
        trainer = ray.remote(SupernetActor).options(**cluster.resources())
        self.trainers: list[Any] = [trainer.remote(cargo, cluster) for _ in range(cluster.ranks())]
        self.pool = Pool([], list, 0, lambda: 0, 0)  # until the trainers are up
        self._ask_for_nodes(cluster.trainers or 0)

    def start(self, waiting: Callable[[str], None]) -> Abilities:
        """Wait for the trainers, and return what all of them can do."""
        cluster, ranks, began = self._cluster, len(self.trainers), time.monotonic()
        pending = reports = [trainer.abilities.remote() for trainer in self.trainers]
        while pending:
            done, pending = ray.wait(pending, num_returns=len(pending), timeout=1)
            fetch(done)
            if pending and cluster.ranks() < ranks:
                raise Regroup("the cluster has shrunk")
            is_slow = cluster.capacity() < ranks or time.monotonic() - began > _PATIENCE_SECONDS
            if pending and is_slow:
                waiting(f"{len(pending)} of {ranks} trainers, each with {cluster.slot()}")
        if ranks > 1:
            meeting = fetch(self.trainers[0].host_group.remote())
            fetch_all([t.join_group.remote(meeting, i, ranks) for i, t in enumerate(self.trainers)])
        eager, precisions, micro_batches, blocks = zip(*fetch(reports), strict=True)
        # "fp32" sorts after "bf16", so it is taken if any trainer needs it.
        return Abilities(max(eager), max(precisions), min(micro_batches), min(blocks))

    def configure(
        self,
        training: TrainingSettings,
        scoring: ScoringSettings,
        seed: int,
        step: int,
        state: Arrays,
        first: int = 0,
        original: Arrays | None = None,
    ) -> None:
        """Set the trainers to a step, and only then allow evaluators, which could displace them.

        Args:
            first: The step at which the schedule of `training` begins.
            original: The weights of a fine-tuned pretrained model, to distil from.
        """
        cluster, teacher = self._cluster, ray.put(original)
        course = training, scoring, seed, step, ray.put(state), first, teacher
        fetch_all([trainer.configure.remote(*course) for trainer in self.trainers])
        evaluator = ray.remote(EvaluationActor).options(
            **cluster.resources(cluster.evaluators_per_gpu)
        )
        self.pool.stop()
        self.pool = Pool(
            self.trainers,
            partial(evaluator.remote, self._cargo, cluster, scoring, teacher),
            cluster.min_evaluators,
            partial(cluster.most_evaluators, len(self.trainers)),
            cluster.idle_seconds,
        )
        self._publish(step, state)

    def stop(self) -> None:
        self.pool.stop()
        for actor in self.trainers:
            ray.kill(actor)
        self._ask_for_nodes(0)

    def could_grow(self) -> bool:
        """Return whether there is now room for more of a range of trainers."""
        ranks = len(self.trainers)
        return ranks != self._cluster.trainers and self._cluster.ranks() > ranks

    def train(self, paths: Sequence[SpacePath | None], together: int) -> tuple[float, list[str]]:
        """Return the first rank's loss, and its notes for the user."""
        reports = fetch_all([trainer.train.remote(paths, together) for trainer in self.trainers])
        self.pool.release_idle()
        return reports[0]

    def on_trainers(self, work: Work[T], paths: Sequence[SpacePath]) -> list[T]:
        """Return each path's result. Unlike evaluators, trainers are sure to reach all the data."""
        calls = [trainer.run.remote(work, [p]) for p, trainer in zip(paths, cycle(self.trainers))]
        return [result for [result] in fetch_all(calls)]

    def step_seconds(self, seconds: float) -> float:
        return max(fetch_all([trainer.step_seconds.remote(seconds) for trainer in self.trainers]))

    def scorer_notes(self) -> list[str]:
        return fetch(self.trainers[0].scorer_notes.remote())

    def snapshot(self) -> tuple[int, Arrays]:
        """Return the trainers' step and state, which become the `weights`."""
        step, state = fetch(self.trainers[0].state.remote())
        self._publish(step, state)
        return step, state

    def share(self, step: int, weights: Arrays) -> Weights:
        """Return weights in the form in which work can carry them to any actor."""
        return Weights(step, partial(_get, ray.put(weights)))

    def _publish(self, step: int, state: Arrays) -> None:
        self.weights = self.share(step, weights_of(state))

    def _ask_for_nodes(self, trainers: int) -> None:
        """Those of a range that found no room have no pending actor to ask for them."""
        if len(self.trainers) != self._cluster.trainers:
            shape = self._cluster.resources()
            bundle = {"CPU": shape["num_cpus"], "GPU": shape["num_gpus"]}
            request_resources(bundles=[{k: int(n) for k, n in bundle.items() if n}] * trainers)


def _get(reference: Any) -> Arrays:
    return ray.get(reference)
