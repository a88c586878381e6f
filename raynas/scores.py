"""A network's score, and the facts about a metric that are needed to compare and show one."""

import math
from typing import Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

CHECKPOINTS = 8  # a running score is noted after each eighth of the examples

Mode = Literal["min", "max"]


class Score(NamedTuple):
    """A network's result on some examples.

    Attributes:
        merit: The metric's value, negated if lower is better, so that higher is always better. It
            is minus infinity if the metric gave NaN.
        standard_error: Of the merit, from the number of examples.
        loss: It breaks ties in merit, and is infinite if the network gave NaN.
        running: The merit after each eighth of the examples, as far as they were seen.
        objectives: The values of the user's own objectives.
        divergence: From the teacher's outputs, in a search inside a pretrained model.
    """

    merit: float
    standard_error: float
    loss: float
    running: tuple[float, ...] = ()
    objectives: tuple[float, ...] = ()
    divergence: float | None = None

    @property
    def promise(self) -> float:
        """What a search maximises. A divergence has far less noise than a metric, so it leads."""
        if self.divergence is None or not math.isfinite(self.merit):
            return self.merit
        return -self.divergence

    @property
    def is_partial(self) -> bool:
        """Whether it is an estimate from a race, which stopped before the last example."""
        return 0 < len(self.running) < CHECKPOINTS


class MetricInfo(BaseModel):
    """What a run stores of its metric.

    Attributes:
        perfect: The best value that there is, if that is known.
        fraction: Whether values lie between 0 and 1, and so are shown as percentages.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    mode: Mode
    perfect: float | None = None
    fraction: bool = False

    @property
    def sign(self) -> int:
        """The factor between a value and its merit."""
        return 1 if self.mode == "max" else -1

    @property
    def is_accuracy(self) -> bool:
        """Whether a score is also known as `accuracy`."""
        return self.name in ("accuracy", "balanced_accuracy", "arr")

    @property
    def title(self) -> str:
        titles = {"arr": "ARR", "eer": "EER", "mean_iou": "mean IoU"}
        return titles.get(self.name, self.name.replace("_", " "))

    def format(self, value: float, error: float | None = None) -> str:
        """Return a value as text, such as `91.2% ± 0.8` or `3.412 ± 0.07`."""
        text = f"{value:.1%}" if self.fraction else f"{value:.4g}"
        if error is None:
            return text
        margin = f"{100 * error:.1f}" if self.fraction else f"{error:.2g}"
        return f"{text}\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}{margin}"

    def format_gap(self, gap: float, error: float | None = None) -> str:
        """Return a difference as text, such as `1.0 ± 1.4 points` or `0.25`."""
        numbers = [gap] if error is None else [gap, error]
        if self.fraction:
            return " ± ".join(f"{100 * number:.1f}" for number in numbers) + " points"
        return " ± ".join(f"{number:.3g}" for number in numbers)

    def merit(self, value: float) -> float:
        return self.sign * value if math.isfinite(value) else -math.inf


def checkpoints(count: int) -> np.ndarray:
    """Return the numbers of examples, out of `count`, after which a running score is noted."""
    return -(-np.arange(1, CHECKPOINTS + 1) * count // CHECKPOINTS)
