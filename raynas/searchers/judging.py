"""Comparing the finalists' results, and judging the supernet by them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

Trust = Literal["misled", "undecided", "borne out"]

NOISE = 2  # standard errors within which two accuracies are not told apart


def clearly_above(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Of two results with `accuracy` and `standard_error`."""
    noise = np.hypot(first["standard_error"], second["standard_error"])
    return bool(first["accuracy"] - second["accuracy"] > NOISE * noise)


def is_unbeatable(result: Mapping[str, Any]) -> bool:
    """Whether even a faultless network would be within noise of it."""
    return not clearly_above({**result, "accuracy": 1}, result)


def winner_of(results: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    return max(results, key=lambda row: (not row["stopped"], row["accuracy"], -row["loss"]))


def trust_in_supernet(results: Sequence[Mapping[str, Any]]) -> Trust:
    """Misled if its pick is clearly beaten by a path that it rated no higher. Otherwise borne out
    if the pick clearly beats another.
    """
    pick = next(row for row in results if row["role"] == "supernet")
    rating = pick["supernet_accuracy"]  # None after a differentiable search, whose pick is its top
    lower = [row for row in results if rating is None or row["supernet_accuracy"] <= rating]
    if clearly_above(winner_of(lower), pick):
        return "misled"
    beaten = any(row["stopped"] or clearly_above(pick, row) for row in results)
    return "borne out" if beaten else "undecided"
