"""How long a run will take, from a short rehearsal on its own actors; and a schedule that fits."""

import math
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raynas.cluster.workers import Workers
from raynas.errors import RaynasError
from raynas.pipeline.duration import AIM, format_duration
from raynas.pipeline.settings import Settings
from raynas.pipeline.stages import paths_to_score, stage_bounds
from raynas.pipeline.tuning import confirm_epochs, confirm_parallel
from raynas.searchers.judging import is_unbeatable
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.sampling import paths_in_a_step, training_paths
from raynas.space.shrunk import Shrunk

_SECONDS = 1.5  # of each warm-up and each timing
_STAGE, _FINISH = 0.5, 3.0  # seconds for a discriminator, and for the front and the report
_LONGEST_TRIAL = 10  # seconds of a whole finalist's training that a dry run will wait for
_RUN_TO_THE_END = 0.8  # the share of the later finalists that is not stopped early
_SCORING_SHARE = 0.3  # of a budget


@dataclass(frozen=True)
class Pace:
    """In seconds."""

    start: float
    step: float
    path: float
    alone_step: float  # of a finalist's training
    alone_scoring: float  # of that on the validation split
    images: int  # for training
    space_size: int
    trainers: int = 1
    actors: int = 1
    easy: bool = False  # whether the first finalists will be so good that no others follow

    def seconds(self, settings: Settings) -> dict[str, float]:
        bounds, confirm = stage_bounds(settings, self.images), settings.confirm
        steps = settings.training.model_copy(
            update={"epochs": confirm_epochs(settings, self.images)}
        )
        whole = steps.steps(self.images) * self.alone_step + 2 * self.alone_scoring
        third = whole / 3 + self.alone_scoring / 3
        later = _RUN_TO_THE_END * whole + (1 - _RUN_TO_THE_END) * third
        abreast = min(confirm_parallel(settings, self.trainers), self.actors)
        trainings = min(confirm.trainings, 2) if self.easy else confirm.trainings
        rounds = math.ceil(trainings / abreast) + math.ceil(confirm.random / abreast)
        first = (
            min(math.ceil(2 / abreast), rounds) if confirm.stop_early and abreast < 3 else rounds
        )
        return {
            "starting and finishing": self.start + _FINISH + _STAGE * (len(bounds) - 2),
            "training": bounds[-1] * self.step,
            "scoring": paths_to_score(settings, bounds, self.space_size) * self.path,
            "confirming": (first * whole + (rounds - first) * later) * bool(confirm.trainings),
        }


def rehearse(
    workers: Workers, settings: Settings, feasible: Feasible, images: int, start: float
) -> Pace:
    """It spoils the workers' weights."""
    space, rng = feasible.space, stream(settings.seed, "rehearsal")
    sampling = settings.training.sampling
    width = paths_in_a_step(sampling, space) if settings.is_one_shot else 1

    def train(steps: int) -> None:
        paths: Sequence[Any] = [None] * steps
        if settings.is_one_shot:
            paths = training_paths(sampling, steps, feasible, Shrunk(), rng)
        workers.train(paths, width)

    def score(count: int) -> None:
        """Neighbours in a whole generation, which share as many layers as the run's will."""
        generation = feasible.unseen(max(settings.search.population, count), rng, ())
        paths = sorted(generation)[rng.integers(max(len(generation) - count, 0) + 1) :][:count]
        workers.pool.submit(paths)
        left = len(paths)
        while left := left - len(workers.pool.collect()):
            pass

    step = path = 0.0
    if settings.is_differentiable:
        step = workers.mixed_step_seconds(_SECONDS)
    elif settings.is_one_shot:
        step = 0 if settings.origin else _each(train)
        path = _each(score, min(settings.search.population, feasible.count))
    alone = np.zeros(2)
    if settings.confirm.trainings:
        finalists = training_paths(
            "size" if settings.method != "random" else "uniform", 2, feasible, Shrunk(), rng
        )
        finalists += [feasible.largest_path(rng)] * (settings.method != "random")
        alone = np.mean([workers.alone_seconds(path, _SECONDS / 3) for path in finalists], 0)
    ranks = len(workers.trainers)
    actors = ranks + max(settings.cluster.most_evaluators(ranks), 0)
    pace = Pace(start, step, path, alone[0], alone[1], images, feasible.count, ranks, actors)
    short = settings.training.model_copy(update={"epochs": settings.confirm.epochs})
    quick = 0 < short.steps(images) * pace.alone_step < _LONGEST_TRIAL
    if quick and settings.confirm.stop_early and not settings.time:
        workers.confirm_with(short, -math.inf, inherited=False)
        workers.pool.submit(finalists[-1:])
        while not (trials := workers.pool.collect()):
            pass
        [(trial, _)] = trials.values()
        return replace(pace, easy=is_unbeatable(trial.score.reported()))
    return pace


def fitted(settings: Settings, pace: Pace) -> Settings:
    """Fewer paths if scoring would take much of the time, then as many epochs as fit. If one epoch
    is too long, fewer finalists.
    """
    assert settings.time
    budget, fixed = AIM * settings.time, bool(settings.origin) or settings.method == "random"
    scoring = pace.seconds(_with_epochs(settings, 10**4))["scoring"]
    if (excess := scoring / (_SCORING_SHARE * budget)) > 1:
        paths, evaluations = settings.shrinking.paths, settings.search.evaluations
        evaluations = max(int(evaluations / excess), min(evaluations, 20))
        settings = settings.changed(
            {
                "shrinking.paths": max(int(paths / excess), min(paths, 12)),
                "search.evaluations": evaluations,
                "search.population": min(settings.search.population, max(evaluations // 4, 8)),
            }
        )

    def total(candidate: Settings) -> float:
        return sum(pace.seconds(candidate).values())

    least = settings.shrinking.stages // _with_epochs(settings, 1).training.steps(pace.images) + 1
    epochs = range(least, 10**5)
    while True:
        shortest = settings if fixed else _with_epochs(settings, least)
        # Three epochs of the supernet are worth more than a long list of finalists.
        decent = settings if fixed else _with_epochs(settings, max(least, 3))
        trainings, random = settings.confirm.trainings, settings.confirm.random
        if total(decent if trainings > 2 else shortest) <= budget:
            break
        if trainings <= (not settings.is_one_shot):
            raise RaynasError(
                f"time={format_duration(budget / AIM)} is too short: the least that this run can "
                f"take is about {format_duration(total(shortest) / AIM)}; raise it, or lower "
                "data.size or the scale"
            )
        fewer = {"trainings": trainings - 1, "random": min(random, trainings // 4)}
        settings = settings.changed({"confirm": fewer})
    if fixed:
        return settings
    fitting = bisect_right(epochs, budget, key=lambda n: total(_with_epochs(settings, n)))
    return _with_epochs(settings, epochs[fitting - 1])


def _with_epochs(settings: Settings, epochs: int) -> Settings:
    return settings.changed({"training.epochs": epochs})


def _each(work: Callable[[int], None], most: int = 10**6) -> float:
    """The seconds for one unit of the work, after a warm-up that also finds how many to time."""
    count, deadline = 1, time.monotonic() + _SECONDS
    while True:
        warm = (began := time.monotonic()) > deadline
        work(count)
        seconds = (time.monotonic() - began) / count
        if warm:
            return seconds
        share = 2 if time.monotonic() > deadline else 0.5
        count = min(max(int(share * _SECONDS / seconds), 4), most)
