"""What a stage is, and the state of the search that stages share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from raynas.cluster.failures import Regroup
from raynas.cluster.remote_discriminator import RemoteDiscriminator
from raynas.cluster.workers import Workers
from raynas.pipeline.display import SCORING, TRAINING, Display
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.results.record import Record
from raynas.space.shrunk import Shrunk
from raynas.space.space import SpacePath
from raynas.store.run import put_arrays

_CALL_SECONDS = 0.5  # of training in one call to the actors: the most that Ctrl-C waits for


class Stage(ABC):
    """Every draw follows from the seed, and recorded work is skipped: resuming is running again."""

    @abstractmethod
    def run(self, search: "Search") -> None: ...

    @abstractmethod
    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        """Return the seconds that it will spend on each kind of work."""

    def check(self, draft: Plan) -> None:
        """Raise if it could not run, before any worker is started."""
        self.steps(draft)

    def decide(self, draft: Plan) -> dict[str, Any]:
        """Return values for its own settings that the user has left open."""
        return {}

    def steps(self, plan: Plan) -> int:
        """Return the steps that it has the trainers take together."""
        return 0

    def paths(self, plan: Plan) -> int:
        """Return the most paths that it has the supernet score."""
        return 0


class Search:
    """What the stages of one attempt share.

    Attributes:
        step: The training steps that have been taken.
        feasible: The paths to draw from.
        shrunk: The part of the space that the discriminators have kept so far.
    """

    def __init__(
        self,
        plan: Plan,
        record: Record,
        workers: Workers,
        discriminator: RemoteDiscriminator,
        display: Display,
    ) -> None:
        self.plan, self.settings, self.feasible = plan, plan.settings, plan.inputs.feasible
        self.record, self.run, self.space = record, record.run, record.space
        self.workers, self.discriminator, self.display = workers, discriminator, display
        self.step, self.shrunk = self.run.manifest.step, Shrunk()
        self._saved_at = time.monotonic()
        self._steps_per_call = 1
        display.reach(TRAINING, self.step, plan.steps)
        display.reach(SCORING, record.evaluations, plan.paths)

    @property
    def screen(self) -> Shrunk:
        """What random draws must pass. A ladder draws from its shrunk space directly."""
        return Shrunk() if self.settings.is_elastic else self.shrunk

    def configure(self) -> None:
        """Set the workers to the run's checkpoint, with that phase's schedule and teacher."""
        settings, run, examples = self.settings, self.run, self.plan.inputs.examples
        is_whole = settings.is_elastic and not run.manifest.original
        training = settings.original_training if is_whole else settings.supernet_training(examples)
        first = 0 if is_whole else settings.first_step(examples)
        course = settings.seed, self.step, run.arrays(run.manifest.checkpoint), first
        self.workers.configure(training, settings.scoring, *course, run.original())
        if run.manifest.original:
            self.discriminator.start_from(run.manifest.original.damage)

    def begin(self, stage: str, work: str) -> None:
        """Show this stage as the run's status, and count the time from now on for this work."""
        self.display.status["stage"] = stage
        self.record.spend_on(work)

    def train(self, start: int, paths: Sequence[SpacePath | None], together: int = 1) -> None:
        """Take what is left of the steps from `start`, each on so many of the paths `together`."""
        end = start + len(paths) // together
        if self.step >= end:
            return
        self.record.spend_on("training")
        while self.step < end:
            began, steps = time.monotonic(), min(self._steps_per_call, end - self.step)
            first = (self.step - start) * together
            loss, notes = self.workers.train(paths[first : first + steps * together], together)
            self._steps_per_call = int(steps * _CALL_SECONDS / (time.monotonic() - began)) + 1
            self.step += steps
            self.record.add_loss(self.step, loss)
            self.display.note(notes)
            self.progress(TRAINING, steps)
            if self.workers.could_grow():
                self.save()
                raise Regroup("there is room for more trainers")
        self.save()

    def progress(self, work: str, amount: int) -> None:
        self.display.worked(work, amount, len(self.workers.trainers), self.workers.pool)
        if time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds:
            self.save()

    def save(self) -> None:
        """Commit the new scores and, if training has moved on, a checkpoint."""
        if self.step == self.run.manifest.step:
            self.record.commit()
        else:
            step, state = self.workers.snapshot()
            self.record.commit(
                step=step, checkpoint=put_arrays(self.run.folder, "checkpoints", state)
            )
        self._saved_at = time.monotonic()
