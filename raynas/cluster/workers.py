"""The driver's side of the actors: starting them, and dealing out training and scoring."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError, RayTaskError

from raynas.cluster.actors import (
    DiscriminatorActor,
    EvaluationActor,
    ScoringJob,
    Snapshot,
    SupernetActor,
)
from raynas.cluster.layout import ClusterSettings
from raynas.data.dataset import Images
from raynas.discriminator.discriminator import DiscriminatorSettings
from raynas.engine.device import Arrays
from raynas.engine.metrics import Score
from raynas.engine.trainer import TrainingSettings, weights_of
from raynas.errors import RaynasError
from raynas.space.space import Path, Space

_LARGEST_CHUNK = 64  # paths: more would share more prefixes, and report progress less often


def fetch(references: Any) -> Any:
    """`ray.get`, with a worker's failure as one short error."""
    try:
        return ray.get(references)
    except RayTaskError as error:
        if isinstance(error.cause, RaynasError):
            raise error.cause from None
        raise RaynasError(f"a worker failed with {error.cause!r}") from error
    except RayError as error:
        raise RaynasError(f"a worker was lost: {str(error).strip().splitlines()[-1]}") from error


class Workers:
    def __init__(
        self,
        cluster: ClusterSettings,
        job: ScoringJob,
        images: Images,
        training: TrainingSettings,
        space: Space,
        discriminator: DiscriminatorSettings,
        seed: int,
    ) -> None:
        assert cluster.trainers
        shared_job, shared_images = ray.put(job), ray.put(images)
        self.trainers: list[Any] = [
            ray.remote(SupernetActor)
            .options(**cluster.resources())
            .remote(shared_job, shared_images, training, seed)
            for _ in range(cluster.trainers)
        ]
        self.discriminator: Any = (
            ray.remote(DiscriminatorActor).options(num_cpus=0).remote(space, discriminator, seed)
        )
        self._cluster, self._job = cluster, shared_job
        self._evaluators: list[ActorHandle] = []
        self._starting: dict[ray.ObjectRef, ActorHandle] = {}

    def start(self, step: int, state: Arrays) -> None:
        """Wait for the trainers, and only then ask for evaluators, which could take their place."""
        shared = ray.put(state)
        fetch([trainer.load.remote(step, shared) for trainer in self.trainers])
        if (ranks := len(self.trainers)) > 1:
            meeting = fetch(self.trainers[0].host_group.remote())
            fetch([t.join_group.remote(meeting, i, ranks) for i, t in enumerate(self.trainers)])
        self._publish(step, state)
        wanted = self._cluster.evaluators
        for _ in range(self._cluster.capacity() - ranks if wanted is None else wanted):
            actor: Any = (
                ray.remote(EvaluationActor).options(**self._cluster.resources()).remote(self._job)
            )
            self._starting[actor.ready.remote()] = actor

    def stop(self) -> None:
        for actor in (
            *self.trainers,
            self.discriminator,
            *self._evaluators,
            *self._starting.values(),
        ):
            ray.kill(actor)

    def train(self, paths: Sequence[Path]) -> float:
        losses = fetch([trainer.train.remote(paths) for trainer in self.trainers])
        return sum(losses) / len(losses)

    def snapshot(self) -> tuple[int, Arrays]:
        """The trainers' step and state. Paths are scored with these weights from now on."""
        step, state = fetch(self.trainers[0].state.remote())
        self._publish(step, state)
        return step, state

    def score(self, paths: Sequence[Path]) -> Iterator[dict[Path, Score]]:
        """Scores as they arrive. Evaluators join once up; a lost one's paths are redealt."""
        queue = deque(paths)
        idle = [*self.trainers, *self._evaluators]
        busy: dict[ray.ObjectRef, tuple[ActorHandle, list[Path]]] = {}
        while queue or busy:
            # Neighbours in the queue share prefixes. Shorter chunks at its end even the load.
            actors = len(idle) + len(busy)
            size = min(math.ceil(len(queue) / (2 * actors - 1)), _LARGEST_CHUNK)
            while queue and idle:
                actor, chunk = idle.pop(), [queue.popleft() for _ in range(min(size, len(queue)))]
                busy[actor.score.remote(self._snapshot, chunk)] = actor, chunk
            [done], _ = ray.wait([*busy, *self._starting])
            if done in self._starting:
                self._evaluators.append(self._starting[done])
            actor, chunk = busy.pop(done) if done in busy else (self._starting.pop(done), [])
            try:
                scores = fetch(done)
            except RaynasError as error:
                if actor in self.trainers or not isinstance(error.__cause__, RayActorError):
                    raise
                self._evaluators.remove(actor)
                queue.extend(chunk)
            else:
                idle.append(actor)
                if chunk:
                    yield dict(zip(chunk, scores, strict=True))

    def _publish(self, step: int, state: Arrays) -> None:
        # Put by the driver, so that the weights outlive any worker.
        self._snapshot = Snapshot(step, ray.put(weights_of(state)))
