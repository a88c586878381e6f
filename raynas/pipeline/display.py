"""What a user watches: progress bars with the time remaining, and what the run is doing."""

import time
from collections.abc import Sequence
from decimal import Decimal
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from raynas.cluster.pool import Pool
from raynas.inputs.pretrained import licence_of
from raynas.request.durations import format_duration
from raynas.space.ladder import Ladder
from raynas.space.limits import format_quantity
from raynas.space.space import LATENCY, UNITS
from raynas.store.run import Candidate

if TYPE_CHECKING:
    from raynas.engine.trainer import TrainingSettings
    from raynas.inputs.loading import Inputs
    from raynas.request.settings import Settings

TRAINING, SCORING, CONFIRMING = "Training steps", "Paths scored", "Confirmations"
_COST_WORDS = {"macs": "MACs", "params": "parameters", LATENCY: "ms"}
_MOST_PARTS = 5


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Return a console that prints users' names as they are, brackets included."""
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)


class Display(Progress):
    def __init__(self, shown: bool, stderr: bool = True, began: float | None = None) -> None:
        super().__init__(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=plain_console(stderr=stderr, quiet=not shown),
            refresh_per_second=2,
            speed_estimate_period=600,  # long enough to span turns of training and scoring
            redirect_stdout=False,
        )
        self.status: dict[str, Any] = {"stage": "starting"}  # for `raynas status`
        self._bars: dict[str, TaskID] = {}
        self.began = began or time.monotonic()
        self._restarts = 0
        self._noted: set[str] = set()

    def shortlist(self, candidates: Sequence[Candidate]) -> None:
        best, *others = (f"{x.name} ({format_quantity(x.macs)} MACs)" for x in candidates)
        beaten = f", which a quick trial put before {', '.join(others)}" if others else ""
        self.say(f"Model: {best}{beaten}")

    def introduce(self, inputs: "Inputs") -> None:
        """Say what was found in the data and the space."""
        feasible, space, metric = inputs.feasible, inputs.feasible.space, inputs.problem.task.metric
        self.say(f"Data: {inputs.data.describe()}")
        if metric.name == "balanced_accuracy":
            self.say(
                "Networks are trained and judged for balanced accuracy, in which every class "
                "counts equally. That is the default on skewed classes; see scoring.metric."
            )
        elif not metric.is_accuracy:
            self.say(
                f"Metric: {metric.title}; {'higher' if metric.sign > 0 else 'lower'} is better"
            )
        ends = zip(feasible.smallest, feasible.largest, strict=True)
        ranges = dict(zip(space.cost_names, ends, strict=True))
        text = " to ".join(map(format_quantity, ranges["macs"])) + " MACs"
        if inputs.latency:
            times = " to ".join(f"{end / UNITS[LATENCY]:.3g}" for end in ranges[LATENCY])
            text += f" and {times} ms on {inputs.latency.machine}"
        if feasible.count < space.size:
            about = "" if feasible.count_is_exact else "about "
            text += f"; {about}{feasible.count:,} of them meet the limits"
        if not inputs.settings.architecture:
            size = f"{space.size:,}" if space.size < 10**15 else f"about {Decimal(space.size):.0e}"
            self.say(f"Space: {size} paths of {text}")
        if licence := licence_of(inputs.settings):
            self.say(f"Weights: {licence}")
        if isinstance(feasible, Ladder) and not inputs.settings.architecture:
            self._introduce_pretrained(feasible, inputs.problem.supernet.stays_whole)

    def _introduce_pretrained(self, ladder: Ladder, stays_whole: dict[str, str]) -> None:
        name = ladder.space.cost_names[ladder.cost]
        levels, unit = ladder.levels / UNITS.get(name, 1), _COST_WORDS[name]
        budgets = [f"{format_quantity(level)} {unit}" for level in levels]
        if ladder.levels[0] != ladder.bounds[ladder.cost]:  # no limit on this cost binds
            budgets[0] = "as much as the limits allow"
        self.say(f"Budgets: {', '.join(budgets)}")
        for part, reason in list(stays_whole.items())[:_MOST_PARTS]:
            self.say(f"Stays whole: {part}, because {reason}")
        if len(stays_whole) > _MOST_PARTS:
            self.say(f"Stays whole: {len(stays_whole) - _MOST_PARTS} more, which the report lists")

    def schedule(self, plan: str, seconds: dict[str, float]) -> None:
        parts = ", ".join(f"{work} {format_duration(x)}" for work, x in seconds.items() if x)
        self.say(f"Schedule: {plan}")
        self.say(f"Time: about {format_duration(sum(seconds.values()))} ({parts})")

    def trainers(self, count: int, settings: "Settings") -> None:
        training = settings.original_training if settings.has_baseline else settings.training
        self.say(
            f"Trainers: {count}, each with {settings.cluster.slot()}, training with "
            f"{training.optimiser} at {training.learning_rate:g} in {training.precision} and "
            f"scoring in {settings.scoring.precision}"
        )

    def recipe(self, training: "TrainingSettings") -> None:
        frozen = "frozen" if training.freeze_norms else "each batch's"
        self.say(
            f"Recipe, after a trial: {training.optimiser} at {training.learning_rate:g}, {frozen} "
            f"statistics, and {'mirror' if training.flip else 'no mirror'} images"
        )

    def reach(self, work: str, completed: int, total: int) -> None:
        if work not in self._bars:
            self._bars[work] = self.add_task(work)
        self.update(self._bars[work], completed=completed, total=total, visible=total > 0)

    def worked(self, work: str, amount: int, trainers: int, pool: Pool) -> None:
        self.advance(self._bars[work], amount)
        task, starting = self.tasks[self._bars[work]], pool.width - pool.ready
        self.status |= {
            work.lower(): f"{task.completed:.0f} of {task.total}, {task.speed or 0:.3g} a second",
            "workers": f"{trainers} training, {pool.ready} able to score, {starting} asked for",
            "retries": f"{self._restarts} restarts, and {pool.retries} chunks redealt since",
        }

    def waiting(self, what: str) -> None:
        if self.status["stage"] != (stage := f"waiting for {what}"):
            self.status["stage"] = stage
            self.say(f"Waiting for {what}")

    def regrouping(self, step: int, cause: str) -> None:
        self._restarts += 1
        self.status["stage"] = "starting"
        self.say(f"Starting the workers anew from step {step}: {shorten(cause, 100)}")

    def note(self, notes: Sequence[str]) -> None:
        """Say each reason once, however many options it holds for."""
        for note in notes:
            if (reason := note.rpartition("as it is: ")[2]) not in self._noted:
                self._noted.add(reason)
                self.say(f"Note: {note}")

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)
