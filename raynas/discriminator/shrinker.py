"""From each stage's scores to the shrunk space (PDNAS, Algorithm 1, lines 10 and 11)."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import scipy
from numpy.typing import ArrayLike
from pydantic import Field, PositiveInt

from raynas.discriminator.discriminator import Discriminator, DiscriminatorSettings
from raynas.discriminator.labels import cost_bands, label_paths
from raynas.schema import Section
from raynas.scores import Score
from raynas.seeds import stream
from raynas.space.limits import Feasible, Limits
from raynas.space.space import Guesses, Space, SpacePath

_REFERENCE = 2048  # feasible paths that stand for the whole space
_TREND_NOISE = 0.1  # the standard error of a rank correlation over a hundred paths


class ShrinkingSettings(Section):
    warmup: float = Field(default=0.5, ge=0, lt=1)
    """The share of the training steps before the first discriminator. If pretrained, 0."""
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
    """Wait while large paths catch up, then let all discriminators vote. Else the last decides."""
    floor: float = Field(default=0.09, gt=0, le=1)
    """With `memory`, the least share of the space that is kept."""
    size_weight: float = Field(default=0.7, ge=0, lt=1)
    """With `memory` and no cost objective, the least weight of size, once large paths lead."""
    reliability: float = Field(default=0.5, ge=0, lt=1)
    """A stage shrinks nothing unless this share of its scores' variance is more than noise."""


@dataclass(frozen=True)
class Rule:
    shrinking: ShrinkingSettings
    discriminator: DiscriminatorSettings
    limits: Limits
    traded: str | None  # the cost whose cheap end the front needs
    seed: int
    budgets: int = 0  # the most at which a pretrained model is searched, or 0 for any other space
    damage: Guesses = field(default_factory=dict)  # known once that model's channels are sorted

    def costs(self, space: Space, paths: ArrayLike) -> np.ndarray:
        """Return the cost by which paths are put in bands."""
        return space.columns(paths)[self.traded] if self.traded else space.live_macs(paths)


def reliability_of(scores: list[Score], bands: np.ndarray) -> float:
    """Return the share of the variance within bands that both halves of the examples agree on.

    Only the middle of each band counts, since that is where labels change.
    """
    offsets = np.array([score.merit for score in scores])
    for band in np.unique(bands):
        offsets[bands == band] -= np.median(offsets[bands == band])
    longest = max(len(score.running) for score in scores)
    spread = scipy.stats.iqr(offsets, scale="normal")
    gaps = [
        score.running[longest // 2 - 1] - score.running[-1]
        for score, offset in zip(scores, offsets, strict=True)
        if len(score.running) == longest > 0 and abs(offset) <= 1.5 * spread
    ]
    gaps = [gap for gap in gaps if np.isfinite(gap)]
    return max(float(1 - np.var(gaps) / spread**2), 0) if spread and gaps else 0.0


def why_not_shrunk(stage: Mapping[str, float], settings: ShrinkingSettings) -> str:
    if stage["shrank"]:
        return ""
    noisy = stage["reliability"] < settings.reliability
    return (
        "they differ mostly by noise" if noisy else "large paths may yet catch up with small ones"
    )


class Shrinker:
    """A supernet can underrate large paths, so labels compare paths of like cost.

    Size then gets the weight that the unshrunk space showed for it, which may be negative.
    """

    def __init__(self, space: Space, rule: Rule) -> None:
        self._space, self._rule = space, rule
        rng = stream(rule.seed, "reference paths")
        self._reference = Feasible(space, rule.limits).sample(_REFERENCE, rng)
        self._sizes = space.live_macs(self._reference)
        self._voters: list[tuple[Discriminator, float, float]] = []  # with mean and deviation
        self._size_weight = 0.0
        self._trends: list[float] = []  # each stage's rank correlation of score with size
        costs, bands = rule.costs(space, self._reference), rule.shrinking.bands
        self._edges = np.empty(0)  # of the bands that each keep their own share
        if rule.traded:
            band = cost_bands(costs, bands)
            self._edges = np.array([costs[band == b].min() for b in np.unique(band)[1:]])
        self._cuts = np.zeros(len(self._edges) + 1)

    def shrink(self, step: int, scores: Mapping[SpacePath, Score]) -> dict[str, float]:
        """Return how reliable the scores are, how they rise with size, and what is left."""
        rule, shrinking, paths = self._rule, self._rule.shrinking, sorted(scores)
        merit, _, loss = np.array([scores[path][:3] for path in paths]).T
        costs, sizes = rule.costs(self._space, paths), self._space.live_macs(paths)
        reliability = trend = 0.0
        if (sound := np.isfinite(merit)).any():
            usable = [scores[path] for path, is_sound in zip(paths, sound, strict=True) if is_sound]
            reliability = reliability_of(usable, cost_bands(costs, shrinking.bands)[sound])
            if np.ptp(sizes[sound]) and np.ptp(merit[sound]):
                trend = scipy.stats.spearmanr(sizes[sound], merit[sound])[0]
        self._trends.append(trend)
        shrank = reliability >= shrinking.reliability and not self._is_premature()
        if shrank:
            voter = Discriminator(
                self._space, rule.discriminator, stream(rule.seed, "discriminator", step)
            )
            good = label_paths(merit, loss, costs, shrinking.ratio, shrinking.bands)
            voter.fit(self._space.rows(paths), good)
            if not shrinking.memory:
                self._voters = [(voter, 0, 1)]
            else:
                if not self._voters and not rule.traded:
                    self._size_weight = self._weight_of_size(trend)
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
        """Return the sum of the discriminators' standardised logits, or zero if there are none."""
        votes = ((voter.scores(paths) - mean) / spread for voter, mean, spread in self._voters)
        return sum(votes, np.zeros(len(self._space.rows(paths))))

    def scores(self, paths: ArrayLike) -> np.ndarray:
        """Return a number for each path, which is positive within the shrunk space."""
        if not self._voters:
            return np.ones(len(self._space.rows(paths)))
        if not self._rule.shrinking.memory:
            return self.votes(paths)
        return self._merits(paths) - self._cuts[self._bands(paths)]

    def _is_premature(self) -> bool:
        """Return whether small paths may lead only because they learn sooner.

        That is ruled out once a stage passes in which large paths gain nothing on them.
        """
        shrinking, trends = self._rule.shrinking, self._trends
        if not shrinking.memory or self._voters or trends[-1] >= 0:
            return False
        if len(trends) == 1:
            return shrinking.stages > 1
        return trends[-1] > trends[-2] + _TREND_NOISE

    def _weight_of_size(self, trend: float) -> float:
        """Return the trend, raised towards `size_weight` if large paths lead beyond noise."""
        evidence = min(trend / _TREND_NOISE, 1)
        return max(trend, evidence * self._rule.shrinking.size_weight) if trend > 0 else trend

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
