"""PDNAS's Algorithm 1, then its conditioned search."""

import json
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from raynas.cluster.workers import Workers, fetch
from raynas.data.dataset import Images
from raynas.engine.metrics import Score
from raynas.errors import RaynasError
from raynas.pipeline.display import Display
from raynas.pipeline.record import Record, front_of, minimised, read_evaluations
from raynas.pipeline.result import statistics_prefix
from raynas.pipeline.settings import Settings
from raynas.searchers.nsga2 import NSGA2Search
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.shrunk import ROUNDS, Shrunk
from raynas.space.space import COSTS, Path, as_paths
from raynas.store.run import Run, parquet_bytes, put_arrays

_CALL_SECONDS = 0.5  # of training in one call to the actors: the most that Ctrl-C waits for


def stage_bounds(settings: Settings, images: int) -> list[int]:
    """The training steps at which the warm-up and each stage of shrinking start, and the last."""
    steps, shrinking = settings.training.steps(images), settings.shrinking
    if settings.method == "spos":
        return [0, steps]
    if steps <= shrinking.stages:
        raise RaynasError(
            f"{steps} training steps are too few for a warm-up and shrinking.stages="
            f"{shrinking.stages}; raise training.epochs"
        )
    warmup = min(max(round(shrinking.warmup * steps), 1), steps - shrinking.stages)
    return [
        0,
        *(warmup + (steps - warmup) * i // shrinking.stages for i in range(shrinking.stages + 1)),
    ]


class Pipeline:
    """Every draw follows from the seed, and recorded work is skipped: resuming is running again."""

    def __init__(
        self,
        run: Run,
        settings: Settings,
        bounds: list[int],
        feasible: Feasible,
        workers: Workers,
        display: Display,
    ) -> None:
        self.run, self.settings, self.bounds = run, settings, bounds
        self.feasible, self.space = feasible, feasible.space
        self.workers, self.display = workers, display
        self.record = Record(run, self.space)
        self.step = run.manifest.step
        self._saved_at = time.monotonic()
        self._steps_per_call = 1
        for step, scores in self.record.scores.items():
            workers.discriminator.collect.remote(step, scores)
        labelling = (len(bounds) - 2) * min(settings.shrinking.paths, self.space.size)
        self._training_bar = display.add_task(
            "Training steps", total=bounds[-1], completed=self.step
        )
        self._scoring_bar = display.add_task(
            "Paths scored",
            total=labelling + min(settings.search.evaluations, self.space.size),
            completed=sum(map(len, self.record.scores.values())),
        )

    def complete(self, test: Images) -> None:
        shrunk = Shrunk()
        for stage, (start, end) in enumerate(pairwise(self.bounds)):
            if stage:  # the first is the uniform warm-up
                self.label(start, shrunk)
                shrunk = self.fit_discriminator(start)
            self.train(start, end, shrunk)
        self.search(shrunk)
        self.finish(test)

    def label(self, step: int, shrunk: Shrunk) -> None:
        """Algorithm 1, lines 4 to 9."""
        if self.step == step:
            sampler = RandomSearch(
                self.feasible, stream(self.settings.seed, "labels", step), shrunk
            )
            accuracy = [
                s.accuracy for s in self.evaluate(sampler.ask(self.settings.shrinking.paths))
            ]
            self.display.say(
                f"Step {step}: {len(accuracy)} paths score {min(accuracy):.1%} to "
                f"{max(accuracy):.1%}, median {np.median(accuracy):.1%}"
            )

    def fit_discriminator(self, step: int) -> Shrunk:
        """Algorithm 1, lines 10 and 11."""
        actor = self.workers.discriminator
        fetch(actor.fit.remote(step, self.settings.labelling))
        return Shrunk(
            lambda paths: fetch(actor.scores.remote(paths)), self.settings.shrinking.epsilon
        )

    def train(self, start: int, end: int, shrunk: Shrunk) -> None:
        """Algorithm 1, lines 1 and 12."""
        if self.step >= end:
            return
        rng = stream(self.settings.seed, "training paths", start)
        batches = (as_paths(self.feasible.sample(end - start, rng)) for _ in range(ROUNDS))
        paths = shrunk.pick(batches, end - start, rng)
        while self.step < end:
            began, chunk = time.monotonic(), paths[self.step - start :][: self._steps_per_call]
            self.workers.train(chunk)
            self._steps_per_call = int(len(chunk) * _CALL_SECONDS / (time.monotonic() - began)) + 1
            self.step += len(chunk)
            self.display.advance(self._training_bar, len(chunk))
            if self.step == end or self._save_is_due():
                self.save()

    def search(self, shrunk: Shrunk) -> None:
        """Eq. 12."""
        settings, objectives = self.settings.search, self.settings.objectives
        rng = stream(self.settings.seed, "search")
        searcher = RandomSearch(self.feasible, rng, shrunk)
        if settings.algorithm == "nsga2":
            searcher = NSGA2Search(
                self.feasible,
                rng,
                shrunk,
                objectives=len(objectives),
                population=settings.population,
            )
        while paths := searcher.ask(
            min(settings.population, settings.evaluations - len(searcher.asked))
        ):
            columns = dict(zip(COSTS, self.space.costs(paths).T, strict=True))
            columns["accuracy"] = [score.accuracy for score in self.evaluate(paths)]
            searcher.tell(paths, minimised(columns, objectives))
        scored = sum(map(len, self.record.scores.values()))  # limits may have left fewer to score
        self.display.update(self._scoring_bar, total=scored, completed=scored)

    def finish(self, test: Images) -> None:
        """Store the front with its networks' statistics. Only then are the test images used."""
        self.save()
        front = front_of(read_evaluations(self.run), self.step, self.settings.objectives)
        architectures = [json.loads(text) for text in front["architecture"].to_pylist()]
        trainer = self.workers.trainers[0]
        statistics: dict[str, np.ndarray] = {}
        for architecture in architectures:
            arrays = fetch(trainer.statistics.remote(self.space.path(architecture)))
            statistics |= {statistics_prefix(architecture) + name: x for name, x in arrays.items()}
        best = self.space.path(architectures[0])
        tested = fetch(trainer.test.remote(best, test)).accuracy if len(test) else None
        self.run.folder.write("front.parquet", parquet_bytes(front), replace=True)
        self.run.commit(
            statistics=put_arrays(self.run.folder, "statistics", statistics), test_accuracy=tested
        )

    def evaluate(self, paths: Sequence[Path]) -> list[Score]:
        """Scores with the current weights. Of paths that compute the same, one is paid for."""
        known = self.record.scores[self.step]
        paid = {self.space.function(path): score for path, score in known.items()}
        twins = defaultdict(list)
        for path in sorted(set(paths) - set(known)):
            twins[self.space.function(path)].append(path)
        self._note({p: paid[function] for function in twins.keys() & paid for p in twins[function]})
        for scores in self.workers.score([twins[f][0] for f in twins if f not in paid]):
            self._note(
                {p: s for path, s in scores.items() for p in twins[self.space.function(path)]}
            )
        return [known[path] for path in paths]

    def save(self) -> None:
        """Commit the new scores and, if training has moved on, a checkpoint."""
        changes = {}
        if self.step != self.run.manifest.step:
            step, state = self.workers.snapshot()
            changes = {
                "step": step,
                "checkpoint": put_arrays(self.run.folder, "checkpoints", state),
            }
        self.record.commit(**changes)
        self._saved_at = time.monotonic()

    def _note(self, scores: dict[Path, Score]) -> None:
        self.record.add(self.step, scores)
        self.workers.discriminator.collect.remote(self.step, scores)
        self.display.advance(self._scoring_bar, len(scores))
        if self._save_is_due():
            self.save()

    def _save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds
