"""The options that hold further choices, and which of them a search has given too few trials."""

from collections import Counter

import numpy as np

from raynas.space.space import Space

# Of n trials, a branch is owed SHARE * sqrt(n) for itself, and as many for each choice in it.
SHARE = 0.5


class Branches:
    """A branch is an option of a choice that decides which other choices a path meets.

    Results in one branch say little of another, and a branch's first results are poor until its
    own choices are tuned. A search that only followed its leaders would stay where it began.
    """

    def __init__(self, space: Space) -> None:
        inner = Counter(
            pair
            for choice in space.choices
            if () not in choice.reached
            for pair in {pair for clause in choice.reached for pair in clause}
        )
        # Whichever inputs a cell's node keeps, its edges offer the same options.
        forks = {c for c, _ in inner} - {c for cell in space.cells for c in cell.input_choices}
        pairs = [(c, option) for c in sorted(forks) for option in range(space.sizes[c])]
        self._choices, self._options = np.array(pairs, np.int64).reshape(-1, 2).T
        self._sizes = np.array([1 + inner[pair] for pair in pairs])

    def __len__(self) -> int:
        return len(self._sizes)

    def taken(self, paths: np.ndarray) -> np.ndarray:
        """Return whether each path is in each branch, as [paths, branches]."""
        return paths[:, self._choices] == self._options

    def neglected(self, tried: np.ndarray, untried: np.ndarray) -> int | None:
        """Return the branch that is furthest short of its trials, or None if none is short.

        Only branches with an `untried` path count.
        """
        trials = self.taken(tried).sum(0) / self._sizes
        trials[~self.taken(untried).any(0)] = np.inf
        return int(trials.argmin()) if trials.min() < SHARE * np.sqrt(len(tried)) else None
