"""Racing: a label needs only "above or below the cut", which part of the examples often settles.

There are three rounds. Some paths, the pilots, are scored on every example. They show roughly where
the cuts lie, and how well the score at each checkpoint predicts the final one. Every other path
stops at the first checkpoint where it is clearly on one side. Then the cuts are known better, and
those that stopped too near one are scored in full. So no score depends on what is scored beside it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from raynas.scores import CHECKPOINTS, Score
from raynas.space.space import Space, SpacePath

_PILOTS_IN_A_BAND = 24
_CUT_MARGIN, _SCORE_MARGIN, _LAST_MARGIN = 0.5, 2, 1.25  # in standard errors

Verdict = tuple[float, float]  # the predicted merit, and its error


@dataclass(frozen=True)
class Race:
    lines: np.ndarray  # [checkpoints, 3]: the slope, intercept and error of the prediction
    zones: Mapping[SpacePath, tuple[float, float]]  # where each canonical path's cut lies

    @classmethod
    def of(
        cls,
        pilots: Sequence[Score],
        canonical: Sequence[SpacePath],
        bands: np.ndarray,
        ratio: float,
    ) -> Self:
        """Return the race. `canonical` and `bands` are those of all paths, the pilots first."""
        running, lines = np.array([score.running for score in pilots]), []
        final = running[:, -1]
        for partial in running.T:
            inputs = np.column_stack([partial, np.ones(len(partial))])
            line = np.linalg.lstsq(inputs, final)[0]
            lines.append([*line, np.std(final - inputs @ line, ddof=2)])
        cuts = {}
        for band in np.unique(bands):
            own = final[bands[: len(final)] == band]
            margin = _CUT_MARGIN * np.sqrt(ratio * (1 - ratio) / max(len(own), 1))
            shares = np.clip([1 - ratio - margin, 1 - ratio + margin], 0, 1)
            cuts[band] = np.quantile(own, shares) if len(own) >= CHECKPOINTS else (-np.inf, np.inf)
        zones: dict[SpacePath, tuple[float, float]] = {}
        for path, band in zip(canonical, bands, strict=True):  # dead edges can span bands
            ends = [*map(float, cuts[band]), *zones.get(path, ())]
            zones[path] = min(ends), max(ends)
        return cls(np.array(lines), zones)

    def verdict(self, path: SpacePath, running: Sequence[float]) -> Verdict | None:
        """Return the prediction at the first checkpoint that settles the label, if any does."""
        low, high = self.zones[path]
        for partial, (slope, intercept, error) in zip(
            running, self.lines[:-1].tolist(), strict=False
        ):
            merit = slope * partial + intercept
            if merit < low - _SCORE_MARGIN * error or merit > high + _SCORE_MARGIN * error:
                return merit, error
        return None


def racing_pays(space: Space, paths: Sequence[SpacePath]) -> bool:
    """Return False if the paths share most of a chain's layers, which each round would rerun."""
    depths = range(1, len(space.choices) + 1)
    distinct = np.mean([len({path[:depth] for path in paths}) for depth in depths])
    return bool(space.cells or distinct > len(paths) / 2)


def run_race(
    paths: Sequence[SpacePath],
    canonical: Sequence[SpacePath],
    bands: np.ndarray,
    ratio: float,
    evaluate: Callable[[Sequence[SpacePath], Race | None], list[Score]],
) -> list[Score]:
    """Return each path's score. `evaluate` scores in full if it is given no race.

    Too few paths are not raced, and nor are any if a pilot's running scores have gaps.
    """
    pilots = max(len(paths) // 8, _PILOTS_IN_A_BAND * len(np.unique(bands)))
    if 2 * pilots > len(paths):
        return evaluate(paths, None)
    scores = evaluate(paths[:pilots], None)
    if not all(len(s.running) == CHECKPOINTS and np.isfinite(s.running).all() for s in scores):
        return scores + evaluate(paths[pilots:], None)
    race = Race.of(scores, canonical, bands, ratio)
    scores += evaluate(paths[pilots:], race)
    # Running scores begin alike whether or not an earlier attempt got to the last round.
    verdicts = [(score.merit, 0.0) for score in scores]
    for row in range(pilots, len(paths)):
        verdicts[row] = race.verdict(canonical[row], scores[row].running) or verdicts[row]
    merit, error = np.nan_to_num(verdicts, neginf=-1e30).T
    cuts = {band: np.quantile(merit[bands == band], 1 - ratio) for band in np.unique(bands)}
    distance = abs(merit - [cuts[band] for band in bands])
    near = np.flatnonzero(distance < _LAST_MARGIN * error).tolist()
    for row, score in zip(near, evaluate([paths[row] for row in near], None), strict=True):
        scores[row] = score
    return scores
