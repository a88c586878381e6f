"""Costs that are products of several choices, such as a layer's inputs, outputs and pixels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from raynas.space.diagram import ALWAYS, Condition

Factor = tuple[int, tuple[int, ...]]  # a choice, and a number for each option that never falls


class Product(NamedTuple):
    """On the paths where `condition` holds, each of the `amounts` times all of the factors."""

    condition: Condition
    factors: tuple[Factor, ...]
    amounts: tuple[float, ...]


class Products:
    """A decision diagram would need a node for each combination of the factors' options.

    So a space's diagram holds these costs at their least, and `excess` gives the rest.

    Attributes:
        choices: Those that are factors. No cost falls as their options rise.
    """

    def __init__(self, products: Sequence[Product]) -> None:
        self.items = tuple(products)
        factors = list(dict.fromkeys(f for product in products for f in product.factors))
        self.choices = sorted({choice for choice, _ in factors})
        self._choice_of = np.array([*(choice for choice, _ in factors), 0])
        width = max(len(values) for _, values in factors)
        self._values = np.ones((len(factors) + 1, width))  # the last row pads short products
        for row, (_, values) in zip(self._values, factors, strict=False):
            row[:] = np.pad(values, (0, width - len(values)), "edge")
        place = {factor: row for row, factor in enumerate(factors)}
        self._rows = np.full((max(len(p.factors) for p in products), len(products)), len(factors))
        for column, product in enumerate(products):
            self._rows[: len(product.factors), column] = [place[f] for f in product.factors]
        self._amounts = np.array([product.amounts for product in products])
        self._least = self._values[self._rows, 0].prod(0)
        self._conditions: dict[Condition, list[int]] = defaultdict(list)
        for column, product in enumerate(products):
            self._conditions[product.condition].append(column)

    def charges(self, option: int) -> dict[Condition, np.ndarray]:
        """Return the costs by condition, with every factor at its first or (-1) last option."""
        sizes = self._values[self._rows, option].prod(0)
        return {
            condition: np.rint(sizes[columns] @ self._amounts[columns]).astype(np.int64)
            for condition, columns in self._conditions.items()
        }

    def excess(self, paths: np.ndarray) -> np.ndarray:
        """Return what the paths cost beyond the least. An undecided factor counts as its least."""
        options = paths.T[self._choice_of].clip(0, self._values.shape[1] - 1)
        values = np.take_along_axis(self._values, options, 1)  # [factors, paths]
        sizes = values[self._rows[0]]
        for rows in self._rows[1:]:
            sizes *= values[rows]
        sizes -= self._least[:, None]
        for condition, columns in self._conditions.items():
            if condition != ALWAYS:
                sizes[columns] *= _holds(condition, paths)
        return np.rint(sizes.T @ self._amounts).astype(np.int64)


def _holds(condition: Condition, paths: np.ndarray) -> np.ndarray:
    holds = np.zeros(len(paths), bool)
    for clause in condition:
        holds |= (paths[:, [c for c, _ in clause]] == [option for _, option in clause]).all(1)
    return holds


def highest_that_fits(
    fits: Callable[[np.ndarray], np.ndarray], count: int, ceiling: float
) -> np.ndarray:
    """Return, for `count` cases at once, about the highest shift from -1 to `ceiling` that fits."""
    low, high = np.full(count, -1.0), np.full(count, ceiling)
    low[fits(high)] = ceiling
    for _ in range(9 if (low < high).any() else 0):
        middle = (low + high) / 2
        is_within = fits(middle)
        low, high = np.where(is_within, middle, low), np.where(is_within, high, middle)
    return low
