"""PDNAS's Algorithm 1, then its conditioned search."""

import json
import time
from functools import partial
from itertools import pairwise

import numpy as np

from raynas.cluster.failures import Regroup, fetch
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.workers import Workers
from raynas.data.splits import TEST
from raynas.discriminator.labels import cost_bands
from raynas.engine.metrics import Score
from raynas.engine.racing import Race, count_pilots
from raynas.errors import RaynasError
from raynas.pipeline.display import SCORING, TRAINING, Display
from raynas.pipeline.front import read_front, time_front
from raynas.pipeline.inputs import Inputs
from raynas.pipeline.record import Record
from raynas.pipeline.result import statistics_prefix
from raynas.pipeline.scoring import Scoring
from raynas.pipeline.settings import Settings
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.shrunk import ROUNDS, Shrunk
from raynas.space.space import Path, as_paths
from raynas.store.run import parquet_bytes, put_arrays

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
    ends = [(steps - warmup) * stage // shrinking.stages for stage in range(shrinking.stages + 1)]
    return [0, *(warmup + end for end in ends)]


class Pipeline:
    """Every draw follows from the seed, and recorded work is skipped: resuming is running again."""

    def __init__(
        self,
        record: Record,
        settings: Settings,
        bounds: list[int],
        feasible: Feasible,
        workers: Workers,
        discriminator: RemoteDiscriminator,
        display: Display,
    ) -> None:
        self.record, self.run, self.settings, self.bounds = record, record.run, settings, bounds
        self.feasible, self.space = feasible, feasible.space
        self.workers, self.discriminator, self.display = workers, discriminator, display
        self.step = self.run.manifest.step
        self._saved_at = time.monotonic()
        self._steps_per_call = 1
        labelling = (len(bounds) - 2) * min(settings.shrinking.paths, self.space.size)
        display.reach(TRAINING, self.step, bounds[-1])
        display.reach(
            SCORING, len(record), labelling + min(settings.search.evaluations, self.space.size)
        )

    def complete(self, inputs: Inputs) -> None:
        shrunk, stages = Shrunk(), len(self.bounds) - 2
        for stage, (start, end) in enumerate(pairwise(self.bounds)):
            self.display.status["stage"] = f"shrinking {stage} of {stages}" if stage else "warm-up"
            if stage:  # the first is the uniform warm-up
                self.label(start, shrunk)
                shrunk = self.fit_discriminator(start)
            self.train(start, end, shrunk)
        self.display.status["stage"] = "search"
        self.workers.score_for(final=True)
        self.scoring().search(self.feasible, shrunk, self.settings)
        self.finish(inputs)
        self.display.status["stage"] = "done"

    def label(self, step: int, shrunk: Shrunk) -> None:
        """Algorithm 1, lines 4 to 9."""
        if self.step == step:
            rng, count = stream(self.settings.seed, "labels", step), self.settings.shrinking.paths
            paths = RandomSearch(self.feasible, rng, shrunk).ask(count)
            accuracy = [score.accuracy for score in self.race(paths)]
            self.display.say(
                f"Step {step}: {len(accuracy)} paths score {min(accuracy):.1%} to "
                f"{max(accuracy):.1%}, median {np.median(accuracy):.1%}"
            )

    def race(self, paths: list[Path]) -> list[Score]:
        scoring, (ratio, bands, cost) = self.scoring(), self.settings.labelling
        pilots = count_pilots(len(paths), bands) if self.settings.shrinking.racing else len(paths)
        scores = scoring.evaluate(paths[:pilots])
        if pilots < len(paths):
            functions = list(map(self.space.function, paths))
            band = cost_bands(self.space.columns(paths)[cost], bands)
            self.workers.score_for(Race.of(scores, functions, band, ratio))
        return scores + scoring.evaluate(paths[pilots:])

    def fit_discriminator(self, step: int) -> Shrunk:
        """Algorithm 1, lines 10 and 11."""
        self.discriminator.fit(step, self.settings.labelling)
        return Shrunk(self.discriminator.scores, self.settings.shrinking.epsilon)

    def train(self, start: int, end: int, shrunk: Shrunk) -> None:
        """Algorithm 1, lines 1 and 12."""
        if self.step >= end:
            return
        rng = stream(self.settings.seed, "training paths", start)
        batches = (as_paths(self.feasible.sample(end - start, rng)) for _ in range(ROUNDS))
        paths = shrunk.pick(batches, end - start, rng)
        while self.step < end:
            began, chunk = time.monotonic(), paths[self.step - start :][: self._steps_per_call]
            _, notes = self.workers.train(chunk)
            self.display.note(notes)
            self._steps_per_call = int(len(chunk) * _CALL_SECONDS / (time.monotonic() - began)) + 1
            self.step += len(chunk)
            self._progress(TRAINING, len(chunk))
            if self.workers.could_grow():
                self.save()
                raise Regroup("there is room for more trainers")
        self.save()

    def finish(self, inputs: Inputs) -> None:
        """Store the front with its networks' statistics. Only then are the test images used."""
        self.save()
        self.display.reach(SCORING, len(self.record), len(self.record))  # limits may leave fewer
        if inputs.latency and inputs.latency.is_local():
            self.run.commit(
                timings=time_front(self.run, self.settings, inputs.supernet, inputs.latency)
            )
        front, test = read_front(self.run, self.settings), inputs.dataset.split(TEST)
        architectures = [json.loads(text) for text in front["architecture"].to_pylist()]
        trainer = self.workers.trainers[0]
        self.display.note(fetch(trainer.notes.remote()))
        statistics: dict[str, np.ndarray] = {}
        for architecture in architectures:
            arrays = fetch(trainer.statistics.remote(self.space.path(architecture)))
            statistics |= {statistics_prefix(architecture) + name: x for name, x in arrays.items()}
        best = self.space.path(architectures[0])
        tested = fetch(trainer.test.remote(best, test)).accuracy if len(test) else None
        self.run.folder.write("front.parquet", parquet_bytes(front))
        self.run.commit(
            statistics=put_arrays(self.run.folder, "statistics", statistics), test_accuracy=tested
        )

    def scoring(self) -> Scoring:
        progress = partial(self._progress, SCORING)
        return Scoring(self.step, self.record, self.workers.pool, self.discriminator, progress)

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

    def _progress(self, work: str, amount: int) -> None:
        self.display.worked(work, amount, len(self.workers.trainers), self.workers.pool)
        if time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds:
            self.save()
