"""What a user watches: progress bars with the time remaining, and the front as a table."""

import time
from collections.abc import Sequence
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
from rich.table import Table

from raynas.cluster.pool import Pool
from raynas.space.limits import format_quantity

if TYPE_CHECKING:
    from raynas.pipeline.result import Network

TRAINING, SCORING, CONFIRMING = "Training steps", "Paths scored", "Confirmations"


def plain_console(*, stderr: bool = False, quiet: bool = False) -> Console:
    """Prints users' names as they are, brackets and colons included."""
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False)


class Display(Progress):
    def __init__(self, shown: bool, stderr: bool = True) -> None:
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
        self.began = time.monotonic()
        self._restarts = 0
        self._noted: set[str] = set()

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
        """Each reason once, however many options it holds for."""
        for note in notes:
            if (reason := note.rpartition("as it is: ")[2]) not in self._noted:
                self._noted.add(reason)
                self.say(f"Note: {note}")

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)


def front_table(front: Sequence["Network"], measure: str) -> Table:
    timed = [name for name in ("latency", "measured_latency") if getattr(front[0], name)]
    headings = [name.replace("_latency", "") for name in timed]
    table = Table(
        "#", measure, "MACs", "params", *headings, *front[0].objectives, "weights", box=None
    )
    table.add_column("options", overflow="fold")
    for index, network in enumerate(front):
        table.add_row(
            str(index),
            f"{network.accuracy:.1%}\N{NO-BREAK SPACE}±{100 * network.standard_error:.1f}",
            format_quantity(network.macs),
            format_quantity(network.params),
            *(f"{getattr(network, name):.3g}ms" for name in timed),
            *(f"{value:.4g}" for value in network.objectives.values()),
            network.weights,
            " ".join(network.architecture.values()),
        )
    return table
