"""Racing: a label needs only "above or below the cut", which part of the images often settles.

There are three rounds. Some paths, the pilots, are scored on every image; they show roughly where
the cuts lie, and how well the accuracy at each mark predicts the final one. Every other path stops
at the first mark where it is clearly on one side. Then the cuts are known better, and those that
stopped too near one are scored in full. So no score depends on what is scored beside it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from raynas.engine.metrics import MARKS, Score
from raynas.space.space import Space, SpacePath

_PILOTS_IN_A_BAND = 24
_CUT_DOUBT, _SCORE_DOUBT, _LAST_DOUBT = 0.5, 2, 1.25  # in standard errors

Verdict = tuple[float, float]  # the predicted accuracy, and its error


@dataclass(frozen=True)
class Race:
    lines: np.ndarray  # [marks, 3]: slope, intercept and error of the final accuracy's prediction
    zones: Mapping[SpacePath, tuple[float, float]]  # by function: the range in which its cut lies

    @classmethod
    def of(
        cls,
        pilots: Sequence[Score],
        functions: Sequence[SpacePath],
        bands: np.ndarray,
        ratio: float,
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
        zones: dict[SpacePath, tuple[float, float]] = {}
        for function, band in zip(functions, bands, strict=True):  # dead edges can span bands
            ends = [*map(float, cuts[band]), *zones.get(function, ())]
            zones[function] = min(ends), max(ends)
        return cls(np.array(lines), zones)

    def verdict(self, function: SpacePath, trail: Sequence[float]) -> Verdict | None:
        """From the first mark that settles the label, if any does."""
        low, high = self.zones[function]
        for partial, (slope, intercept, error) in zip(
            trail, self.lines[:-1].tolist(), strict=False
        ):
            accuracy = slope * partial + intercept
            if not low - _SCORE_DOUBT * error <= accuracy <= high + _SCORE_DOUBT * error:
                return min(max(accuracy, 0), 1), error
        return None


def racing_pays(space: Space, paths: Sequence[SpacePath]) -> bool:
    """Not if the paths share most of a chain's layers, which the rounds would each run again."""
    depths = range(1, len(space.choices) + 1)
    distinct = np.mean([len({path[:depth] for path in paths}) for depth in depths])
    return bool(space.cells or distinct > len(paths) / 2)


def run_race(
    paths: Sequence[SpacePath],
    functions: Sequence[SpacePath],
    bands: np.ndarray,
    ratio: float,
    evaluate: Callable[[Sequence[SpacePath], Race | None], list[Score]],
) -> list[Score]:
    """`evaluate` scores in full if it is given no race. Too few paths are not raced."""
    pilots = max(len(paths) // 8, _PILOTS_IN_A_BAND * len(np.unique(bands)))
    if 2 * pilots > len(paths):
        return evaluate(paths, None)
    scores = evaluate(paths[:pilots], None)
    race = Race.of(scores, functions, bands, ratio)
    scores += evaluate(paths[pilots:], race)
    # From the trails, which begin alike whether or not an earlier attempt got to the last round.
    accuracy, error = np.array(
        [
            (row >= pilots and race.verdict(functions[row], score.trail)) or (score.accuracy, 0)
            for row, score in enumerate(scores)
        ]
    ).T
    cuts = {band: np.quantile(accuracy[bands == band], 1 - ratio) for band in np.unique(bands)}
    near = np.flatnonzero(abs(accuracy - list(map(cuts.get, bands))) < _LAST_DOUBT * error).tolist()
    for row, score in zip(near, evaluate([paths[row] for row in near], None), strict=True):
        scores[row] = score
    return scores


def is_partial(score: Score) -> bool:
    return 0 < len(score.trail) < MARKS
