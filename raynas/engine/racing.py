"""Racing: a label needs only "above or below the cut", which part of the images often settles.

Some paths, the pilots, are scored on every image. They show where the cuts lie, and how well the
accuracy at each mark predicts the final one. Every other path stops at the first mark where it is
clearly on one side, so its score still depends on nothing that happens beside it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from raynas.engine.metrics import Score
from raynas.space.space import Path

MARKS = 8
_PILOTS_IN_A_BAND = 24
_CUT_DOUBT, _SCORE_DOUBT = 1, 2  # in standard errors


def count_pilots(paths: int, bands: int) -> int:
    """All of the paths, if they are too few for racing to gain."""
    pilots = max(paths // 8, _PILOTS_IN_A_BAND * bands)
    return pilots if 2 * pilots <= paths else paths


@dataclass(frozen=True)
class Race:
    lines: np.ndarray  # [marks, 3]: slope, intercept and error of the final accuracy's prediction
    zones: Mapping[Path, tuple[float, float]]  # by function: the range in which its cut lies

    @classmethod
    def of(
        cls, pilots: Sequence[Score], functions: Sequence[Path], bands: np.ndarray, ratio: float
    ) -> Self:
        """`functions` and `bands` are those of all paths, the pilots first."""
        trails, lines = np.array([score.trail for score in pilots]), []
        final = trails[:, -1]
        for partial in trails.T:
            inputs = np.column_stack([partial, np.ones(len(partial))])
            line = np.linalg.lstsq(inputs, final)[0]
            lines.append([*line, np.std(final - inputs @ line, ddof=2)])
        cuts = {}
        for band in np.unique(bands):
            own = final[bands[: len(final)] == band]
            doubt = _CUT_DOUBT * np.sqrt(ratio * (1 - ratio) / max(len(own), 1))
            shares = np.clip([1 - ratio - doubt, 1 - ratio + doubt], 0, 1)
            cuts[band] = np.quantile(own, shares) if len(own) >= MARKS else (-np.inf, np.inf)
        zones: dict[Path, tuple[float, float]] = {}
        for function, band in zip(functions, bands, strict=True):  # dead edges can span bands
            ends = [*map(float, cuts[band]), *zones.get(function, ())]
            zones[function] = min(ends), max(ends)
        return cls(np.array(lines), zones)

    def verdict(self, function: Path, trail: Sequence[float]) -> tuple[float, float] | None:
        """The predicted accuracy and its error, if they settle the label."""
        if not 0 < len(trail) < MARKS:
            return None
        slope, intercept, error = self.lines[len(trail) - 1].tolist()
        accuracy, (low, high) = slope * trail[-1] + intercept, self.zones[function]
        settled = not low - _SCORE_DOUBT * error <= accuracy <= high + _SCORE_DOUBT * error
        return (min(max(accuracy, 0), 1), error) if settled else None
