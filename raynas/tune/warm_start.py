"""What a finished run believes about its space, as a hint for a later search."""

from dataclasses import replace

import numpy as np

from raynas.discriminator.ordered import shrinker_for
from raynas.results.record import read_scores
from raynas.results.result import Result
from raynas.searchers.opinion import Opinion
from raynas.space.limits import Feasible


def _opinion_of(result: Result) -> Opinion:
    result.require_supernet()
    settings, space = result.settings, result.supernet.space
    original = result.run.manifest.original
    rule = replace(settings.rule, damage=original.damage if original else {})
    scores, shrinker = read_scores(result.run, space), shrinker_for(space, rule)
    final = scores.pop(result.run.manifest.step)
    for step in sorted(scores):
        shrinker.shrink(step, scores[step])
    return Opinion(Feasible(space), final, shrinker.votes, settings.seed)


class RunOpinion:
    """A study's first metric may be any, so size is not part of the hint."""

    def __init__(self, result: Result) -> None:
        self._opinion = _opinion_of(result)
        self.space, self.favourites = self._opinion.space, self._opinion.ranking[:3]

    def __call__(self, paths: np.ndarray) -> np.ndarray:
        return self._opinion(paths)[:, 0]
