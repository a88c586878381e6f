"""PDNAS's shrinking inside a pretrained model, where every choice is ordered.

Such a space has dozens of widths, and its good paths are too rare to be met by rejection. So the
shrunk space is a population for each budget, which moves towards what the discriminator prefers.
"""

from collections.abc import Mapping

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from raynas.discriminator.discriminator import minimise
from raynas.discriminator.shrinker import Rule, Shrinker
from raynas.scores import Score
from raynas.seeds import stream
from raynas.space.diagram import UNREACHED
from raynas.space.ladder import Ladder
from raynas.space.space import Guesses, Space, SpacePath

_MEMBERS = 96  # for each budget
_SWEEPS = 4  # proposals for each member and choice, in one stage
_SHARPNESS = 16.0  # the factor on the logits, by which the chains are distributed
_NEXT_BEST = 0.4  # the odds of an option of the coarsest choice, beside the one ranked above it
_FADING = 0.5  # the weight of one stage's labels in the next
_LEAST = 1e-4  # added to each guess, so that labels can raise one of zero


class Damage(nn.Module):
    """A path's logit falls with the sum of the damage done by each step down from the widest.

    So a wider path never scores lower. Each step starts from a guess. A choice's steps share a
    learned scale, and all choices a shape, by which a hundred labels are enough for fifty choices.
    """

    def __init__(self, space: Space, guesses: Guesses) -> None:
        super().__init__()
        self._tops = torch.tensor(space.sizes)[:, None] - 1
        self._steps = torch.arange(int(space.sizes.max()))
        self._guesses = torch.zeros(len(space.sizes), len(self._steps))
        for row, choice in zip(self._guesses, space.choices, strict=True):
            row[: len(choice.options) - 1] = torch.tensor(guesses[choice.name]) + _LEAST
        self.scales = nn.Parameter(torch.zeros(len(space.sizes), 1))
        self.details = nn.Parameter(torch.zeros_like(self._guesses))
        self.shape, self.gain = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def table(self) -> Tensor:
        """Return the damage of each option, [choices, options], and a last column for UNREACHED."""
        height = (self._steps + 0.5) / self._tops.clamp(min=1)
        steps = self._guesses * (self.scales + self.details / 2 - self.shape * height).exp()
        return functional.pad(steps.flip(1).cumsum(1).flip(1), (0, 1))

    def forward(self, paths: Tensor) -> Tensor:
        damage = self.table()[torch.arange(paths.shape[1]), paths].sum(1)
        return -(1 + self.gain).exp() * (damage + 10 * _LEAST).log()


class OrderedShrinker:
    """It has the methods of `Shrinker`. Labels only compare paths of one budget and one stage.

    Attributes:
        members: The shrunk space, as [paths, choices].
    """

    def __init__(self, space: Space, rule: Rule) -> None:
        self._space, self._rule = space, rule
        self._ladder = Ladder(space, rule.limits, rule.traded, rule.budgets)
        self._bands = np.arange(len(self._ladder.budgets)).repeat(_MEMBERS)
        self._chains = self._reference = self._ladder.at(self._bands, stream(rule.seed, "members"))
        lowered = np.where(np.eye(len(space.sizes)), 0, space.sizes - 1)
        self._coarsest = space.costs(space.diagram.walk(lowered)[0])[:, self._ladder.cost].argmin()
        self._labels: list[tuple[Tensor, Tensor]] = []  # paths, and pairs of a better and a worse
        self._model = Damage(space, rule.damage)
        self._move(stream(rule.seed, "members", 0))

    def shrink(self, step: int, scores: Mapping[SpacePath, Score]) -> dict[str, float]:
        """Return how well the discriminator orders the scores, and what is left of the space."""
        paths = self._space.rows(sorted(scores))
        promise = np.array([scores[path].promise for path in sorted(scores)])
        bands = self._ladder.bands(paths)
        pairs = np.argwhere((promise[:, None] > promise) & (bands[:, None] == bands))
        reliability = trend = 0.0
        if len(pairs):
            self._labels.append((torch.tensor(paths), torch.tensor(pairs)))
            self._fit()
            self._move(stream(self._rule.seed, "members", step + 1))
            reliability = 2 * float((np.diff(self.votes(paths)[pairs]) < 0).mean()) - 1
            sizes = self._space.live_macs(paths)
            trend = scipy.stats.spearmanr(sizes, promise)[0] if np.ptp(sizes) else 0.0
        # Too few random paths are kept to be counted, so their logits are taken to be normal.
        votes = self.votes(self._reference).reshape(-1, _MEMBERS)
        share = scipy.stats.norm.sf(self._cuts, votes.mean(1), votes.std(1) + 1e-9).mean()
        facts = {"reliability": reliability, "trend": trend, "shrank": len(pairs) > 0}
        return {"step": step} | {name: float(x) for name, x in (facts | {"share": share}).items()}

    def votes(self, paths: ArrayLike) -> np.ndarray:
        with torch.no_grad():
            return self._model(torch.tensor(self._space.rows(paths))).numpy()

    def scores(self, paths: ArrayLike) -> np.ndarray:
        """Return a number for each path, which is positive within the shrunk space."""
        return self.votes(paths) - self._cuts[self._ladder.bands(paths)]

    def _fit(self) -> None:
        """Minimise Eq. 10's ranking loss, over every pair that the scores put in order."""
        model = self._model = Damage(self._space, self._rule.damage)

        def loss() -> Tensor:
            total = sum(weight.square().sum() for weight in model.parameters()) / 2
            for age, (paths, pairs) in enumerate(reversed(self._labels)):
                better, worse = model(paths)[pairs].T
                pairwise = functional.softplus(worse - better).mean()
                total = total + 2 * _FADING**age * len(paths) * pairwise
            return torch.as_tensor(total)

        minimise(model, loss, 2 * self._rule.discriminator.steps, rate=0.1, decay=0)

    def _move(self, rng: np.random.Generator) -> None:
        """Take Metropolis steps within each chain's budget, towards exp(sharpness x logit).

        A chain keeps its option of the choice that moves the cost most, such as the resolution. It
        could lower that in one step, but raise it again only if many others fell at once.
        """
        space, paths, votes = self._space, self._chains, self.votes(self._chains)
        rows, bounds = np.arange(len(paths)), self._ladder.budgets[self._bands]
        for _ in range(_SWEEPS * len(space.choices)):
            # At a budget's edge, one choice can only rise if another falls.
            genes = np.where(paths == UNREACHED, rng.integers(space.sizes, size=paths.shape), paths)
            for direction in (1, -1, rng.choice([-1, 0, 1], len(rows))):
                chosen = rng.integers(len(space.choices), size=len(rows))
                genes[rows, chosen] += direction * (chosen != self._coarsest)
            proposed = space.diagram.walk(genes.clip(0, space.sizes - 1))[0]
            new = self.votes(proposed)
            taken = _SHARPNESS * (new - votes) > np.log(rng.random(len(rows)))
            taken &= (space.costs(proposed) <= bounds).all(1)
            paths, votes = np.where(taken[:, None], proposed, paths), np.where(taken, new, votes)
        self._chains = paths
        drawn = np.array([self._drawn(own, votes, rng) for own in rows.reshape(-1, _MEMBERS)])
        self.members = paths[drawn.ravel()]
        self._cuts = np.quantile(votes[drawn], 0.25, axis=1) - 1e-6

    def _drawn(self, rows: np.ndarray, votes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one budget's members. Odds follow the options' ranks, so that none is lost early."""
        _, option, counts = np.unique(
            self._chains[rows, self._coarsest], return_inverse=True, return_counts=True
        )
        means = np.bincount(option, votes[rows]) / counts
        odds = (_NEXT_BEST ** scipy.stats.rankdata(-means) / counts)[option]
        return rng.choice(rows, _MEMBERS, p=odds / odds.sum())


def shrinker_for(space: Space, rule: Rule) -> Shrinker | OrderedShrinker:
    return OrderedShrinker(space, rule) if rule.budgets else Shrinker(space, rule)
