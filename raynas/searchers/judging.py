"""Comparing the finalists' results, and judging the supernet by them."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

Trust = Literal["misled", "beaten", "undecided", "borne out"]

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


def beats_guessing(score: float, standard_error: float, chance: float) -> bool:
    return score - chance > NOISE * standard_error + 1e-9


def at_the_end_of(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, float]:
    """Return `first` as it stood when `second` ended, which for a stopped training was early."""
    accuracy = first["early_accuracy" if second["stopped"] else "accuracy"]
    return {"accuracy": accuracy, "standard_error": first["standard_error"]}


def trust_in_supernet(results: Sequence[Mapping[str, Any]]) -> Trust:
    """Return how the supernet's pick fared when it was trained alone.

    It misled if a path that it rated no higher is clearly better, and was beaten if any other is.
    Otherwise it is borne out if it is clearly better than some finalist.
    """
    pick = next(row for row in results if row["role"] == "supernet")
    rating = pick["supernet_accuracy"]  # None after a differentiable search, whose pick is its top
    better = [row for row in results if not row["stopped"] and clearly_above(row, pick)]
    if any(rating is None or row["supernet_accuracy"] <= rating for row in better):
        return "misled"
    if better or pick["stopped"]:
        return "beaten"
    ahead = any(clearly_above(at_the_end_of(pick, row), row) for row in results)
    return "borne out" if ahead else "undecided"
