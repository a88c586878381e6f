"""Drawing paths from a shrunk space (PDNAS, Eq. 9)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from raynas.space.space import SpacePath

ROUNDS = 16  # batches of candidates to look through before taking the best rejected ones


@dataclass(frozen=True)
class Shrunk:
    """The part of a space that a discriminator keeps.

    `scores` gives the discriminator's logits, positive for a good path; None keeps every path.
    """

    scores: Callable[[list[SpacePath]], np.ndarray] | None = None
    epsilon: float = 0.0

    def pick(
        self, batches: Iterable[list[SpacePath]], count: int, rng: np.random.Generator
    ) -> list[SpacePath]:
        """Return `count` paths from the batches of candidates, by Eq. 9.

        Each pick is the next good candidate or, with probability epsilon, just the next. If the
        batches run out first, the highest-scored of the rejected candidates fill the gap.
        """
        unscreened = rng.binomial(count, self.epsilon) if self.scores else count
        picked: list[SpacePath] = []
        rejected: list[tuple[float, SpacePath]] = []
        for batch in batches:
            free = max(unscreened - len(picked), 0)
            picked += batch[:free]
            rest = batch[free:]
            if self.scores and rest:
                for path, score in zip(rest, self.scores(rest), strict=True):
                    if score > 0:
                        picked.append(path)
                    else:
                        rejected.append((score, path))
            if len(picked) >= count:
                break
        else:
            picked += [path for _, path in sorted(rejected, reverse=True)]
        return [picked[i] for i in rng.permutation(min(count, len(picked)))]
