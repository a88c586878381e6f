"""PDNAS's Algorithm 1 and its search, or a differentiable search; then the confirm stage."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from raynas.cluster.failures import Regroup
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.workers import Workers
from raynas.darts.relaxation import Relaxation
from raynas.darts.trainer import search_steps
from raynas.discriminator.labels import cost_bands
from raynas.discriminator.shrinker import why_not_shrunk
from raynas.engine.device import to_tensors
from raynas.engine.metrics import Score
from raynas.engine.racing import Race, racing_pays, run_race
from raynas.engine.trainer import weights_of
from raynas.errors import RaynasError
from raynas.pipeline.confirm import Confirmation
from raynas.pipeline.display import SCORING, TRAINING, Display
from raynas.pipeline.finish import finish
from raynas.pipeline.inputs import Inputs
from raynas.pipeline.record import Record
from raynas.pipeline.scoring import Scoring, failed_paths
from raynas.pipeline.settings import Settings
from raynas.searchers.finals import Finals, Shortlist
from raynas.searchers.opinion import Opinion
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.limits import Feasible
from raynas.space.probable import Probable
from raynas.space.sampling import paths_in_a_step, training_paths
from raynas.space.shrunk import Shrunk
from raynas.space.space import SpacePath
from raynas.store.run import put, put_arrays

_CALL_SECONDS = 0.5  # of training in one call to the actors: the most that Ctrl-C waits for
_DECODED = 10  # the architectures that a differentiable search lists


def stage_bounds(settings: Settings, images: int) -> list[int]:
    """The training steps at which the warm-up and each stage of shrinking start, and the last."""
    steps, shrinking = settings.training.steps(images), settings.shrinking
    if not settings.is_one_shot:
        mixed = search_steps(settings.training, settings.darts, images)
        return [0, mixed if settings.is_differentiable else 0]
    if settings.method == "spos" or settings.origin:
        return [0, steps]
    if steps <= shrinking.stages:
        raise RaynasError(
            f"{steps} training steps are too few for a warm-up and shrinking.stages="
            f"{shrinking.stages}; raise training.epochs"
        )
    warmup = min(max(round(shrinking.warmup * steps), 1), steps - shrinking.stages)
    ends = [(steps - warmup) * stage // shrinking.stages for stage in range(shrinking.stages + 1)]
    return [0, *(warmup + end for end in ends)]


def paths_to_score(settings: Settings, bounds: Sequence[int], space_size: int) -> int:
    if settings.architecture or not settings.is_one_shot:
        return int(settings.is_one_shot)
    labels = (len(bounds) - 2) * min(settings.shrinking.paths, space_size)
    return labels + min(settings.search.evaluations, space_size)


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
        self._only = self.space.path(settings.architecture) if settings.architecture else None
        display.reach(TRAINING, self.step, bounds[-1])
        display.reach(SCORING, len(record), paths_to_score(settings, bounds, feasible.count))

    def complete(self, inputs: Inputs) -> None:
        shrunk, stages = Shrunk(), len(self.bounds) - 2
        for stage, (start, end) in enumerate(pairwise(self.bounds)):
            first = "warm-up" if stages else "training"
            self.display.status["stage"] = f"shrinking {stage} of {stages}" if stage else first
            if stage:
                self.label(start, shrunk)
                shrunk = self.shrink(start)
            self.train(start, end, shrunk)
        if self.settings.is_one_shot:
            self.search(shrunk)
        if self.settings.confirm.trainings:
            self.display.status["stage"] = "confirm"
            self.record.spend_on("confirming")
            finals = self.finalists(inputs)
            Confirmation(self.record, self.settings, finals, self.workers, self.display).complete()
        self.record.spend_on("finishing")
        self.display.note(self.workers.notes())
        finish(self.record, self.settings, inputs, self.workers)
        self.display.status["stage"] = "done"

    def label(self, step: int, shrunk: Shrunk) -> None:
        """Algorithm 1, lines 4 to 9."""
        # A discriminator that has learned from these labels would draw other paths for them.
        if self.step != step or step in self.record.stages:
            return
        self.record.spend_on("labelling")
        scoring, shrinking = self.scoring(), self.settings.shrinking
        rng = stream(self.settings.seed, "labels", step)
        paths = RandomSearch(self.feasible, rng, shrunk).ask(shrinking.paths)

        def evaluate(some: Sequence[SpacePath], race: Race | None) -> list[Score]:
            self.workers.score_for(race)
            if race is None:
                scoring.forget_partial(some)
            return scoring.evaluate(some)

        if (
            shrinking.racing
            and self.settings.scoring.metric == "accuracy"
            and racing_pays(self.space, paths)
        ):
            bands = cost_bands(self.settings.rule.costs(self.space, paths), shrinking.bands)
            run_race(
                paths, list(map(self.space.canonical, paths)), bands, shrinking.ratio, evaluate
            )
        else:
            scoring.evaluate(paths)

    def shrink(self, step: int) -> Shrunk:
        """Algorithm 1, lines 10 and 11."""
        self.record.spend_on("discriminator")
        stage = self.discriminator.shrink(step)
        if self.step == step:
            accuracy = [score.accuracy for score in self.record.scores[step].values()]
            self.record.add_stage(stage, float(np.median(accuracy)))
            held = why_not_shrunk(stage, self.settings.shrinking)
            self.display.say(
                f"Step {step}: {len(accuracy)} paths score {min(accuracy):.1%} to "
                f"{max(accuracy):.1%}{held and f', but {held}'}; {stage['share']:.0%} of the "
                "space is kept"
            )
        return Shrunk(self.discriminator.scores, self.settings.shrinking.epsilon)

    def train(self, start: int, end: int, shrunk: Shrunk) -> None:
        """Algorithm 1, lines 1 and 12."""
        if self.step >= end:
            return
        self.record.spend_on("training")
        sampling, rng = (
            self.settings.training.sampling,
            stream(self.settings.seed, "training paths", start),
        )
        paths: Sequence[SpacePath | None]
        if self._only or self.settings.is_differentiable:
            width, paths = 1, [self._only] * (end - start)
        else:
            width = paths_in_a_step(sampling, self.space)
            paths = training_paths(sampling, end - start, self.feasible, shrunk, rng)
        while self.step < end:
            began, steps = time.monotonic(), min(self._steps_per_call, end - self.step)
            first = (self.step - start) * width
            loss, notes = self.workers.train(paths[first : first + steps * width], width)
            self._steps_per_call = int(steps * _CALL_SECONDS / (time.monotonic() - began)) + 1
            self.step += steps
            self.record.add_loss(self.step, loss)
            self.display.note(notes)
            self._progress(TRAINING, steps)
            if self.workers.could_grow():
                self.save()
                raise Regroup("there is room for more trainers")
        self.save()

    def search(self, shrunk: Shrunk) -> None:
        self.display.status["stage"] = "search"
        self.record.spend_on("search")
        self.workers.score_for(final=True)
        if self._only:
            self.scoring().evaluate([self._only])
        else:
            self.scoring().search(self.feasible, shrunk, self.settings)
        self.display.note(failed_paths(self.record, self.step))
        self.save()
        self.display.reach(SCORING, len(self.record), len(self.record))  # limits may leave fewer

    def finalists(self, inputs: Inputs) -> Shortlist:
        seed, count = self.settings.seed, self.settings.confirm.trainings
        if self.settings.is_one_shot:
            scores = self.record.scores[self.step]
            opinion = Opinion(self.feasible, scores, self.discriminator.votes, seed)
            return Finals(self.feasible, opinion, seed)
        finals = Shortlist(self.space, self.settings.limits, seed)
        if inputs.relaxation:
            best, *others = self.decode(inputs.relaxation, max(4 * count, _DECODED))
            finals.add([best], "supernet")
            finals.add([finals.largest], "largest")
            finals.add(others, "decoded")
        else:  # more than enough, since some differ only in idle edges
            finals.add(self.feasible.unseen(4 * count, stream(seed, "probes"), ()), "probe")
        return finals

    def decode(self, relaxation: Relaxation, count: int) -> list[SpacePath]:
        """MAP-DARTS, Eq. 2. As in DARTS, zeros are passed over: their weight only sets an edge's
        scale, and tends to grow until the most probable cell would not see its input.
        """
        state = weights_of(self.run.arrays(self.run.manifest.checkpoint))
        relaxation.load_state_dict(to_tensors(state))
        learned = relaxation.mixing.learned(f"learned by {self.settings.method}")
        best = Probable(self.space, learned, self.settings.limits, zeros=False).best(count)
        if not self.run.manifest.learned:
            self.record.commit(
                learned=put(self.run.folder, "priors", "json", learned.as_bytes()),
                decoded=[(self.space.architecture(path), p) for path, p in best[:_DECODED]],
            )
        return [path for path, _ in best]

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
