"""The queue of paths to score, and the actors that come and go to work it off."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from raynas.cluster.failures import Lost, fetch
from raynas.space.space import SpacePath

LARGEST_CHUNK = 64  # paths: more would share more prefixes, and report progress less often
LATE_FACTOR, LATE_SECONDS = 3, 2.0  # a chunk is late after so many times its due, and this
_TICK_SECONDS = 0.25
_MOST_LOSSES = 3  # of one path, which may be what kills its actors


@dataclass
class _Call:
    actor: Any
    paths: list[SpacePath]  # none while the actor starts
    snapshot: Any = None
    sent: float = field(default_factory=time.monotonic)
    late: bool = False


class Pool:
    """Actors have `ready()` and `score(snapshot, paths)`. Every submitted path is scored once.

    Residents (the trainers) are there throughout. Evaluators are created while there is a backlog,
    up to `most()`. One that finds no room stays pending, which is what asks Ray's autoscaler for a
    node; nothing waits for it. All but `fewest` are let go after `idle_seconds` without work.
    """

    def __init__(
        self,
        residents: Iterable[Any],
        create: Callable[[], Any],
        fewest: int,
        most: Callable[[], int],
        idle_seconds: float,
    ) -> None:
        self._create, self._fewest, self._most = create, fewest, most
        self._idle_seconds = idle_seconds
        self._idle = list(residents)
        self._calls: dict[ray.ObjectRef, _Call] = {}
        self._queue: deque[SpacePath] = deque()
        self._wanted: dict[SpacePath, int] = {}  # and how often each has been lost
        self._snapshot: Any = None
        self._patient = False
        self._seconds_per_path: float | None = None
        self._last_work = time.monotonic()
        self._room, self._room_checked = 0, -math.inf
        self.evaluators: list[Any] = []
        self.retries = 0
        self._grow(fewest)

    @property
    def ready(self) -> int:
        """The actors that are up."""
        return len(self._idle) + sum(bool(call.paths) for call in self._calls.values())

    @property
    def width(self) -> int:
        """The actors that are up or on their way."""
        return len(self._idle) + len(self._calls)

    def use(self, snapshot: Any, patient: bool = False) -> None:
        """Score with these weights from now on. If `patient`, paths are dealt singly and once."""
        self._snapshot, self._patient = snapshot, patient
        self._queue.clear()
        self._wanted.clear()

    def submit(self, paths: Iterable[SpacePath]) -> None:
        """Neighbours are dealt together, so paths that share prefixes should be neighbours."""
        for path in paths:
            self._wanted[path] = 0
            self._queue.append(path)

    def collect(self) -> dict[SpacePath, Any]:
        """Some of the scores, or none if a short while passes without any."""
        self._deal()
        scores: dict[SpacePath, Any] = {}
        if self._calls and ray.wait(list(self._calls), timeout=_TICK_SECONDS)[0]:
            for done in ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)[0]:
                scores |= self._receive(done)
        self._deal()
        self._last_work = time.monotonic()
        return scores

    def release_idle(self) -> None:
        """To be called now and then while nothing is being scored."""
        if time.monotonic() - self._last_work >= self._idle_seconds:
            for actor in self.evaluators[self._fewest :]:
                self._drop(actor)

    def stop(self) -> None:
        for actor in list(self.evaluators):
            self._drop(actor)

    def _deal(self) -> None:
        if self._idle and not self._queue and not self._patient:
            self._duplicate_late()
        # Shorter chunks at the end of the queue even out the load.
        size = math.ceil(len(self._queue) / max(2 * self.ready - 1, 1))
        size = min(size, 1 if self._patient else LARGEST_CHUNK)
        while self._queue and self._idle:
            taken = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
            if paths := [path for path in taken if path in self._wanted]:
                actor = self._idle.pop(0)
                self._calls[actor.score.remote(self._snapshot, paths)] = _Call(
                    actor, paths, self._snapshot
                )
        if time.monotonic() - self._room_checked > 1:
            self._room, self._room_checked = self._most(), time.monotonic()
        self._grow(max(min(self._room, len(self._wanted)), self._fewest))
        if self._wanted and not self.width:
            raise Lost("no actor is left to score paths")

    def _duplicate_late(self) -> None:
        """A score is the same wherever it is computed, so whichever copy comes first will do."""
        for call in self._calls.values():
            due = LATE_SECONDS + LATE_FACTOR * len(call.paths) * (
                self._seconds_per_path or math.inf
            )
            if call.paths and not call.late and time.monotonic() - call.sent > due:
                call.late = True
                self._requeue(call)

    def _receive(self, done: ray.ObjectRef) -> dict[SpacePath, Any]:
        call = self._calls.pop(done)
        try:
            scores = fetch(done)
        except Lost:
            resident = call.actor not in self.evaluators
            self._drop(call.actor)
            for path in self._owed(call):
                self._wanted[path] += 1
            # Evaluators that are on their way may never find room, so they are not counted on.
            if (resident and not self.ready) or max(
                self._wanted.values(), default=0
            ) > _MOST_LOSSES:
                raise
            if not call.late:
                self._requeue(call)
            return {}
        self._idle.append(call.actor)
        if not call.paths:
            return {}
        pace = (time.monotonic() - call.sent) / len(call.paths)
        if not call.late:
            self._seconds_per_path = 0.8 * (self._seconds_per_path or pace) + 0.2 * pace
        owed = self._owed(call)
        for path in owed:
            del self._wanted[path]
        by_path = dict(zip(call.paths, scores, strict=True))
        return {path: by_path[path] for path in owed}

    def _owed(self, call: _Call) -> list[SpacePath]:
        return [p for p in call.paths if p in self._wanted and call.snapshot is self._snapshot]

    def _requeue(self, call: _Call) -> None:
        owed = self._owed(call)
        self._queue.extendleft(reversed(owed))
        self.retries += bool(owed)

    def _grow(self, count: int) -> None:
        while len(self.evaluators) < count:
            self.evaluators.append(actor := self._create())
            self._calls[actor.ready.remote()] = _Call(actor, [])

    def _drop(self, actor: Any) -> None:
        ray.kill(actor)
        self.evaluators = [other for other in self.evaluators if other is not actor]
        self._idle = [other for other in self._idle if other is not actor]
        self._calls = {ref: call for ref, call in self._calls.items() if call.actor is not actor}
