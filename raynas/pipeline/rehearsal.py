"""Timing each kind of work on a run's own actors, briefly, when an estimate asks for it."""

import math
import time
from collections.abc import Callable
from functools import cached_property

import numpy as np

from raynas.cluster.workers import Workers
from raynas.engine.work import ScorePaths, TimeAlone, TimeTeacher, TrainAlone
from raynas.pipeline.plan import Plan
from raynas.searchers.judging import is_unbeatable
from raynas.seeds import stream
from raynas.space.ladder import Ladder
from raynas.space.sampling import paths_in_a_step, training_paths
from raynas.space.shrunk import Shrunk
from raynas.space.space import as_paths

_SECONDS = 1.5  # of each warm-up and each timing
_SCORING_PACE = 0.45  # of a batch on a usual path, beside a step of the original
_LONGEST_TRIAL = 10  # seconds of a whole finalist's training that a dry run will wait for


class Pace:
    """All times are in seconds. Measuring them spoils the trainers' weights.

    Attributes:
        start: What has been spent before the run begins.
        teaching: The teacher's pass over the training split, if it makes one.
    """

    def __init__(self, workers: Workers, plan: Plan, start: float) -> None:
        self._workers, self._settings, self._inputs = workers, plan.settings, plan.inputs
        self._feasible, self._rng = plan.inputs.feasible, stream(plan.settings.seed, "rehearsal")
        self.start, self.trainers = start, len(workers.trainers)
        self.actors = self.trainers + max(plan.settings.cluster.most_evaluators(self.trainers), 0)
        self.teaching, training = 0.0, plan.settings.training
        # Where the finalists follow the clock, they make up for a rough estimate.
        self._is_rough = bool(plan.settings.is_elastic and plan.settings.time)
        has_teacher = plan.settings.teacher or plan.settings.is_elastic
        if training.distillation and has_teacher and not self._is_rough:
            everywhere = [self._feasible.space.widest] * self.trainers
            self.teaching = max(workers.on_trainers(TimeTeacher(training), everywhere))

    @cached_property
    def step(self) -> float:
        """One step of the supernet."""
        if self._is_rough:
            return self.original[0]
        sampling = self._settings.training.sampling
        width = paths_in_a_step(sampling, self._feasible.space)

        def train(steps: int) -> None:
            paths = training_paths(sampling, steps, self._feasible, Shrunk(), self._rng)
            self._workers.train(paths, width)

        return _each(train)

    @cached_property
    def mixed_step(self) -> float:
        """One step of a differentiable search."""
        return self._workers.step_seconds(_SECONDS)

    @cached_property
    def path(self) -> float:
        """Scoring one path, among neighbours in a generation, with which it shares layers."""
        population, scoring = self._settings.search.population, self._settings.scoring
        if self._is_rough:
            batches = (
                scoring.calibration_images + scoring.validation_images
            ) / self._settings.training.batch
            return _SCORING_PACE * batches * self.original[0] * self.trainers / self.actors

        def score(count: int) -> None:
            generation = sorted(self._feasible.unseen(max(population, count), self._rng, ()))
            first = self._rng.integers(max(len(generation) - count, 0) + 1)
            work = ScorePaths(self._workers.weights)
            list(self._workers.pool.map(work, generation[first : first + count]))

        return _each(score, min(population, self._feasible.count))

    @cached_property
    def alone(self) -> tuple[float, float]:
        """One step of a finalist, and scoring it on the whole validation split."""
        feasible, stretches = self._feasible, np.ones(1)
        if isinstance(feasible, Ladder):
            stretches = feasible.stretches
            paths = as_paths(feasible.at(np.arange(len(stretches)), self._rng))
        else:
            paths = training_paths("size", 2, feasible, Shrunk(), self._rng)
            paths.append(feasible.largest_path(self._rng))
        settings = self._settings
        training = settings.original_training if settings.has_baseline else settings.training
        work = TimeAlone(training.model_copy(update={"epochs": 1}), _SECONDS / 3)
        steps, scorings = np.transpose(self._workers.on_trainers(work, paths))
        return float(np.mean(steps * stretches)), float(np.mean(scorings))

    @cached_property
    def original(self) -> tuple[float, float]:
        """One step of a pretrained model as a whole, and scoring it on the validation split."""
        training = self._settings.original_training.model_copy(update={"epochs": 1})
        if not self._settings.teacher:
            training = training.model_copy(update={"distillation": 0})
        work = TimeAlone(training, _SECONDS / 3)
        [(step, scoring)] = self._workers.on_trainers(work, [self._feasible.space.widest])
        return step / self.trainers, scoring

    @cached_property
    def is_easy(self) -> bool:
        """Whether the first finalists will be too good for others to follow, if quick to see."""
        settings = self._settings
        short = settings.training.model_copy(update={"epochs": settings.confirm.epochs})
        if settings.time or short.steps(self._inputs.examples) * self.alone[0] > _LONGEST_TRIAL:
            return False
        largest = self._feasible.largest_path(self._rng)
        [(trial, _)] = self._workers.on_trainers(
            TrainAlone(short, settings.seed, -math.inf), [largest]
        )
        return is_unbeatable(trial.score, self._inputs.problem.task.metric)


def _each(work: Callable[[int], None], most: int = 10**6) -> float:
    """Return the seconds for one unit of work, after a warm-up that finds how many to time."""
    count, deadline = 1, time.monotonic() + _SECONDS
    while True:
        began = time.monotonic()
        work(count)
        seconds = (time.monotonic() - began) / count
        if began > deadline:
            return seconds
        share = 2 if time.monotonic() > deadline else 0.5
        count = min(max(int(share * _SECONDS / seconds), 4), most)
