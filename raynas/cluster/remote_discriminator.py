"""The driver's handle on the discriminator actor, which replaces the actor if it is lost."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raynas.cluster.actors import DiscriminatorActor
from raynas.cluster.failures import Lost, fetch
from raynas.discriminator.discriminator import DiscriminatorSettings
from raynas.discriminator.labels import Labelling
from raynas.engine.metrics import Score
from raynas.space.space import Path, Space


class RemoteDiscriminator:
    """`record` is the run's scores by step, kept up to date by the caller."""

    def __init__(
        self,
        space: Space,
        settings: DiscriminatorSettings,
        seed: int,
        record: Mapping[int, dict[Path, Score]],
    ) -> None:
        self._arguments, self._record = (space, settings, seed), record
        self._fitted: tuple[int, Labelling] | None = None
        self._start()

    def collect(self, step: int, scores: dict[Path, Score]) -> None:
        self._actor.collect.remote(step, scores)

    def fit(self, step: int, labelling: Labelling) -> None:
        self._fitted = None
        self._call(lambda actor: actor.fit.remote(step, labelling))
        self._fitted = step, labelling

    def scores(self, paths: Sequence[Path]) -> np.ndarray:
        return self._call(lambda actor: actor.scores.remote(paths))

    def close(self) -> None:
        ray.kill(self._actor)

    def _start(self) -> None:
        # Beside the driver, whose node the run cannot outlive in any case.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor: Any = ray.remote(DiscriminatorActor).options(num_cpus=0, scheduling_strategy=here)
        self._actor: Any = actor.remote(*self._arguments)
        for step, scores in self._record.items():
            self.collect(step, scores)
        if self._fitted:
            self._actor.fit.remote(*self._fitted)

    def _call(self, send: Callable[[Any], Any]) -> Any:
        try:
            return fetch(send(self._actor))
        except Lost:
            self.close()
            self._start()
            return fetch(send(self._actor))
