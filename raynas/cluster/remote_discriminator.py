"""The driver's handle on the discriminator actor, which replaces the actor if it is lost."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import ray
from numpy.typing import ArrayLike
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raynas.cluster.actors import DiscriminatorActor
from raynas.cluster.failures import Lost, fetch
from raynas.discriminator.shrinker import Rule
from raynas.scores import Score
from raynas.space.space import Guesses, Space, SpacePath


class RemoteDiscriminator:
    """`record` is the run's scores by step, kept up to date by the caller."""

    def __init__(
        self, space: Space, rule: Rule, record: Mapping[int, dict[SpacePath, Score]]
    ) -> None:
        self._space, self._rule, self._record = space, rule, record
        self._stages: dict[int, dict[str, float]] = {}
        self._actor: Any = None  # until it is started or needed

    def start_from(self, damage: Guesses) -> None:
        """Give it a pretrained model's guesses, before its actor is first started."""
        self._rule = replace(self._rule, damage=damage)

    def collect(self, step: int, scores: dict[SpacePath, Score]) -> None:
        if self._actor:
            self._actor.collect.remote(step, scores)

    def shrink(self, step: int) -> dict[str, float]:
        """Return the stage's report. It shrinks once, however often the workers start anew."""
        if step not in self._stages:
            self._stages[step] = self._call(lambda actor: actor.shrink.remote(step))
        return self._stages[step]

    def scores(self, paths: ArrayLike) -> np.ndarray:
        return self._call(lambda actor: actor.scores.remote(paths))

    def votes(self, paths: ArrayLike) -> np.ndarray:
        if not self._stages:
            return np.zeros(len(self._space.rows(paths)))
        return self._call(lambda actor: actor.votes.remote(paths))

    def members(self) -> np.ndarray:
        """Return the paths that make up a pretrained model's shrunk space."""
        return self._call(lambda actor: actor.members.remote())

    def close(self) -> None:
        if self._actor:
            ray.kill(self._actor)
            self._actor = None

    def start(self) -> None:
        if self._actor:
            return
        # Beside the driver, whose node the run cannot outlive in any case.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor: Any = ray.remote(DiscriminatorActor).options(num_cpus=0, scheduling_strategy=here)
        self._actor = actor.remote(self._space, self._rule)
        for step, scores in self._record.items():
            self.collect(step, scores)
        for step in self._stages:
            self._actor.shrink.remote(step)

    def _call(self, send: Callable[[Any], Any]) -> Any:
        self.start()
        try:
            return fetch(send(self._actor))
        except Lost:
            self.close()
            self.start()
            return fetch(send(self._actor))
