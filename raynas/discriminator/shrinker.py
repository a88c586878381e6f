"""From each stage's scores to the shrunk space (PDNAS, Algorithm 1, lines 10 and 11)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from raynas.discriminator.discriminator import Discriminator, DiscriminatorSettings
from raynas.discriminator.labels import cost_bands, label_paths
from raynas.schema import Section
from raynas.seeds import stream
from raynas.space.limits import Feasible, Limits
from raynas.space.space import Space, SpacePath

_REFERENCE = 2048  # feasible paths that stand for the whole space


class ShrinkingSettings(Section):
    warmup: float = Field(default=0.5, gt=0, lt=1)
    """The share of the training steps that come before the first discriminator."""
    stages: PositiveInt = 4
    """T of Algorithm 1: the number of discriminators."""
    paths: int = Field(default=100, ge=2)
    """k of Algorithm 1: the paths scored for each."""
    ratio: float = Field(default=0.5, gt=0, lt=1)
    """r of Algorithm 1: the share of them that is labelled good."""
    epsilon: float = Field(default=0.1, ge=0, le=1)
    """Eq. 9: the share of paths that is drawn from the whole space all the same."""
    bands: PositiveInt = 4
    """Paths compete for labels within so many ranges of cost. The paper has 1."""
    racing: bool = True
    """With about 200 paths or more, stop scoring each as soon as its label is clear."""
    memory: bool = True
    """Wait until large paths lead, then let all discriminators vote. Else the last decides."""
    floor: float = Field(default=0.09, gt=0, le=1)
    """With `memory`, the least share of the space that is kept."""
    size_weight: float = Field(default=0.7, ge=0, lt=1)
    """With `memory` and no cost objective, the least correlation of the vote with a path's size."""
    reliability: float = Field(default=0.5, ge=0, lt=1)
    """A stage shrinks nothing unless this share of its scores' variance is more than noise."""


@dataclass(frozen=True)
class Rule:
    shrinking: ShrinkingSettings
    discriminator: DiscriminatorSettings
    limits: Limits
    traded: str | None  # the cost whose cheap end the front needs
    seed: int

    def costs(self, space: Space, paths: ArrayLike) -> np.ndarray:
        """What the bands are of."""
        return space.columns(paths)[self.traded] if self.traded else space.live_macs(paths)


def reliability_of(scores: list[Any], bands: np.ndarray) -> float:
    """The share of the variance within bands that both halves of the images agree on.

    Only the middle of each band counts, since that is where labels change.
    """
    accuracy = np.array([score.accuracy for score in scores])
    for band in np.unique(bands):
        accuracy[bands == band] -= np.median(accuracy[bands == band])
    longest, spread = (
        max(len(score.trail) for score in scores),
        scipy.stats.iqr(accuracy, scale="normal"),
    )
    gaps = [
        score.trail[longest // 2 - 1] - score.trail[-1]
        for score, offset in zip(scores, accuracy, strict=True)
        if len(score.trail) == longest > 0 and abs(offset) <= 1.5 * spread
    ]
    return max(float(1 - np.var(gaps) / spread**2), 0) if spread and gaps else 0.0


def why_not_shrunk(stage: Mapping[str, float], settings: ShrinkingSettings) -> str:
    if stage["shrank"]:
        return ""
    noisy = stage["reliability"] < settings.reliability
    return "they differ mostly by noise" if noisy else "small paths still lead"


class Shrinker:
    """A supernet underrates large paths until late, so labels compare paths of like cost. Size is
    then given the weight that the first, uniform stage found for it, or `size_weight` if more.
    """

    def __init__(self, space: Space, rule: Rule) -> None:
        self._space, self._rule = space, rule
        rng = stream(rule.seed, "reference paths")
        self._reference = Feasible(space, rule.limits).sample(_REFERENCE, rng)
        self._sizes = space.live_macs(self._reference)
        self._voters: list[tuple[Discriminator, float, float]] = []  # with mean and deviation
        self._size_weight = 0.0
        costs, bands = rule.costs(space, self._reference), rule.shrinking.bands
        self._edges = np.empty(0)  # of the bands that each keep their own share
        if rule.traded:
            band = cost_bands(costs, bands)
            self._edges = np.array([costs[band == b].min() for b in np.unique(band)[1:]])
        self._cuts = np.zeros(len(self._edges) + 1)

    def shrink(self, step: int, scores: Mapping[SpacePath, Any]) -> dict[str, float]:
        """Also tells how reliable the scores are, how they rise with size, and what is left."""
        rule, shrinking, paths = self._rule, self._rule.shrinking, sorted(scores)
        accuracy, _, loss = np.array([scores[path][:3] for path in paths]).T
        costs = rule.costs(self._space, paths)
        reliability = reliability_of([scores[p] for p in paths], cost_bands(costs, shrinking.bands))
        sizes = self._space.live_macs(paths)
        trend = (
            scipy.stats.spearmanr(sizes, accuracy)[0] if np.ptp(sizes) and np.ptp(accuracy) else 0
        )
        # While small paths lead, the scores show what learns quickly, not what learns well.
        premature = shrinking.memory and not self._voters and trend < 0
        if shrank := bool(reliability >= shrinking.reliability and not premature):
            voter = Discriminator(
                self._space, rule.discriminator, stream(rule.seed, "discriminator", step)
            )
            good = label_paths(accuracy, loss, costs, shrinking.ratio, shrinking.bands)
            voter.fit(self._space.rows(paths), good)
            if not shrinking.memory:
                self._voters = [(voter, 0, 1)]
            else:
                if not self._voters and not rule.traded:
                    self._size_weight = max(trend, shrinking.size_weight)
                self._add(voter)
        share = float((self.scores(self._reference) > 0).mean())
        return {
            "step": step,
            "reliability": reliability,
            "trend": float(trend),
            "shrank": float(shrank),
            "share": share,
        }

    def votes(self, paths: ArrayLike) -> np.ndarray:
        """The discriminators' standardised logits, summed; zero while there are none."""
        votes = ((voter.scores(paths) - mean) / spread for voter, mean, spread in self._voters)
        return sum(votes, np.zeros(len(self._space.rows(paths))))

    def scores(self, paths: ArrayLike) -> np.ndarray:
        """Positive for the paths of the shrunk space."""
        if not self._voters:
            return np.ones(len(self._space.rows(paths)))
        if not self._rule.shrinking.memory:
            return self.votes(paths)
        return self._merits(paths) - self._cuts[self._bands(paths)]

    def _add(self, voter: Discriminator) -> None:
        logits, shrinking = voter.scores(self._reference), self._rule.shrinking
        self._voters.append((voter, logits.mean(), logits.std() + 1e-6))
        self._spread = self.votes(self._reference).std() + 1e-6
        share = max(shrinking.ratio ** len(self._voters), shrinking.floor)
        merits, bands = self._merits(self._reference), self._bands(self._reference)
        for band in np.unique(bands):  # a hair lower, so that the path at the cut is kept
            self._cuts[band] = np.quantile(merits[bands == band], 1 - share) - 1e-6

    def _merits(self, paths: ArrayLike) -> np.ndarray:
        merits = self.votes(paths) / self._spread
        if weight := self._size_weight:
            sizes = (self._space.live_macs(paths) - self._sizes.mean()) / (self._sizes.std() or 1)
            return weight * sizes + np.sqrt(1 - weight**2) * merits
        return merits

    def _bands(self, paths: ArrayLike) -> np.ndarray:
        return np.searchsorted(self._edges, self._rule.costs(self._space, paths), "right")
