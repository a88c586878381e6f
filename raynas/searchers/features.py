"""Paths as points, such that paths which are close tend to score alike."""

from collections import Counter

import numpy as np

from raynas.space.diagram import UNREACHED
from raynas.space.space import Space

# Squared distances before any data is seen: between paths that differ in every choice, the same
# for their option counts, and what a range counts from end to end beside one differing choice.
CHOICES, COUNTS, RANGE = 1.0, 1.0, 15.0


class Features:
    """An encoding of paths whose columns come in groups, with weights that a model can learn.

    There is a group for each choice, and one that counts how often each option's name occurs:
    three wide convolutions make a similar network wherever they stand.
    """

    def __init__(self, space: Space) -> None:
        choices = space.choices
        names = Counter(name for c in choices if c.positions is None for name in set(c.options))
        shared = {name: i for i, name in enumerate(sorted(n for n in names if names[n] > 1))}
        self._sizes = space.sizes
        # The last position is that of a path which does not reach the range.
        self._positions = [np.array([*c.positions, -0.5]) if c.positions else None for c in choices]
        self._names = np.full((len(choices), space.sizes.max() + 1), len(shared))
        for row, choice in zip(self._names, choices, strict=True):
            if choice.positions is None:
                row[: len(choice.options)] = [shared.get(n, len(shared)) for n in choice.options]
        self._counted = len(shared)
        widths = [*np.where(space.ordered, 1, space.sizes), len(shared)]
        self.groups = np.repeat(np.arange(len(widths)), widths)

    def __call__(self, paths: np.ndarray) -> np.ndarray:
        columns = []
        for choice, positions in enumerate(self._positions):
            options = paths[:, choice, None]
            if positions is None:
                one_hot = options == np.arange(self._sizes[choice])
                columns.append(one_hot * np.sqrt(CHOICES / 2))
            else:
                columns.append(positions[options] * np.sqrt(CHOICES * RANGE))
        bins = self._counted + 1  # the last takes the names that only one choice has
        names = self._names[np.arange(paths.shape[1]), paths]
        places = names + bins * np.arange(len(paths))[:, None]
        counts = np.bincount(places.ravel(), minlength=bins * len(paths)).reshape(-1, bins)
        columns.append(counts[:, :-1] * np.sqrt(COUNTS / 2))
        return np.hstack(columns) / np.sqrt(paths.shape[1])

    def uniform_paths(self) -> np.ndarray:
        """Return a row for each shared name: that option where offered, and UNREACHED elsewhere."""
        offered = self._names == np.arange(self._counted)[:, None, None]
        return np.where(offered.any(2), offered.argmax(2), UNREACHED)
