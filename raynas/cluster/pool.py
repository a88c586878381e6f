"""The queue of paths to work on, and the actors that come and go to empty it."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from raynas.cluster.failures import Lost, fetch
from raynas.engine.work import Work
from raynas.space.space import SpacePath

LARGEST_CHUNK = 64  # paths: more would share more prefixes, and report progress less often
LATE_FACTOR, LATE_SECONDS = 3, 2.0  # a chunk is late after so many times its due, and this
_TICK_SECONDS = 0.25
_MOST_LOSSES = 3  # of one path, which may be what kills its actors

T = TypeVar("T")


@dataclass
class _Call:
    actor: Any
    paths: list[SpacePath]  # none while the actor starts
    work: Work[Any] | None = None
    sent: float = field(default_factory=time.monotonic)
    late: bool = False


class Pool:
    """Actors have `ready()` and `run(work, paths)`. Every submitted path gets one result.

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
        self._work: Work[Any] | None = None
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

    def map(self, work: Work[T], paths: Sequence[SpacePath]) -> Iterator[dict[SpacePath, T]]:
        """Yield the paths' results as they arrive, and nothing new after each short wait."""
        self.submit(work, paths)
        while self._wanted:
            yield self.collect(work)

    def submit(self, work: Work[Any], paths: Iterable[SpacePath]) -> None:
        """Queue the paths, and drop what is left of any other work.

        Neighbours are dealt together, so paths that share prefixes should be neighbours.
        """
        if work is not self._work:
            self._work, self._wanted = work, {}
            self._queue.clear()
        for path in paths:
            self._wanted[path] = 0
            self._queue.append(path)

    def collect(self, work: Work[T]) -> dict[SpacePath, T]:
        """Return some of the work's results, or none if a short while passes without any."""
        assert work is self._work
        self._deal()
        scores: dict[SpacePath, Any] = {}
        if self._calls and ray.wait(list(self._calls), timeout=_TICK_SECONDS)[0]:
            for done in ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)[0]:
                scores |= self._receive(done)
        self._deal()
        self._last_work = time.monotonic()
        return scores

    def release_idle(self) -> None:
        """Let evaluators go that have been idle for long. Call it now and then between work."""
        if time.monotonic() - self._last_work >= self._idle_seconds:
            for actor in self.evaluators[self._fewest :]:
                self._drop(actor)

    def stop(self) -> None:
        for actor in list(self.evaluators):
            self._drop(actor)

    def _deal(self) -> None:
        is_long = bool(self._work and self._work.is_long)
        if self._idle and not self._queue and not is_long:
            self._duplicate_late()
        # Shorter chunks at the end of the queue even out the load.
        size = math.ceil(len(self._queue) / max(2 * self.ready - 1, 1))
        size = min(size, 1 if is_long else LARGEST_CHUNK)
        while self._queue and self._idle:
            taken = [self._queue.popleft() for _ in range(min(size, len(self._queue)))]
            if paths := [path for path in taken if path in self._wanted]:
                actor = self._idle.pop(0)
                self._calls[actor.run.remote(self._work, paths)] = _Call(actor, paths, self._work)
        if time.monotonic() - self._room_checked > 1:
            self._room, self._room_checked = self._most(), time.monotonic()
        self._grow(max(min(self._room, len(self._wanted)), self._fewest))
        if self._wanted and not self.width:
            raise Lost("no actor is left to score paths")

    def _duplicate_late(self) -> None:
        """A score is the same wherever it is computed, so whichever copy comes first will do."""
        for call in self._calls.values():
            expected = len(call.paths) * (self._seconds_per_path or math.inf)
            due = LATE_SECONDS + LATE_FACTOR * expected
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
            is_stranded = resident and not self.ready
            if is_stranded or max(self._wanted.values(), default=0) > _MOST_LOSSES:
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
        return [p for p in call.paths if p in self._wanted and call.work is self._work]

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
