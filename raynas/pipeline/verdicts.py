"""In plain words, which network is the best, and whether the search was worth it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raynas.pipeline.result import Result
from raynas.searchers.judging import (
    at_the_end_of,
    beats_guessing,
    clearly_above,
    trust_in_supernet,
    winner_of,
)

ROLES = {
    "supernet": "the supernet's pick",
    "largest": "the largest feasible path",
    "guided": "chosen by the model",
    "decoded": "among the most probable",
    "probe": "drawn at random",
    "random": "random, of the best finalist's size",
}
_TRUST = {
    "misled": "The supernet was not to be trusted: trained alone, its pick fell clearly behind.",
    "beaten": "Trained alone, the supernet's pick was clearly worse than another finalist.",
    "borne out": "The supernet's pick held up: trained alone, no finalist was clearly better.",
    "undecided": "The finalists are too close to show whether the supernet ranks them rightly.",
}


def verdicts(result: Result) -> list[str]:
    guessing = _guessing(result)
    finalists = [] if guessing or result.settings.architecture else _on_the_finalists(result)
    return [*result.retrainings[1], _on_the_best(result), *guessing, *finalists]


def _on_the_best(result: Result) -> str:
    best, tested = result.best, result.test_accuracy
    text = (
        f"The best is {result.name_of(best)}, with {result.settings.scoring.title} of "
        f"{best.accuracy:.1%} on the validation split"
    )
    if tested is None:
        return f"{text}."
    error = best.source.run.manifest.test_standard_error
    return f"{text} and {tested:.1%}{f' ± {100 * error:.1f}' if error else ''} on the test split."


def _guessing(result: Result) -> list[str]:
    """The test score decides if there is one, since the validation score is the best of many."""
    best, manifest = result.best, result.best.source.run.manifest
    split, score, error = "validation", best.accuracy, best.standard_error
    if manifest.test_accuracy is not None:
        split, score = "test", manifest.test_accuracy
        error = error if manifest.test_standard_error is None else manifest.test_standard_error
    chance = manifest.chance.get(split, 1 / len(result.classes))
    if beats_guessing(score, error, chance):
        return []
    return [
        f"That is no better than guessing, which scores {chance:.1%} on the {split} split. Check "
        "the labels, or give it more images or more time."
    ]


def _on_the_finalists(result: Result) -> list[str]:
    if not (rows := result.confirmations.to_pylist()):
        return ["No finalist was trained alone, so nothing shows that the supernet ranks rightly."]
    if not (eligible := result.eligible()):
        return ["Every finalist diverged, or was timed over the latency limit."]
    leader, manifest = winner_of(eligible), result.run.manifest
    lines = [
        f"Trained alone, the best finalist ({ROLES[leader['role']]}) scores "
        f"{leader['accuracy']:.1%}."
    ]
    chance = manifest.chance.get("validation", 1 / len(result.classes))
    if not beats_guessing(leader["accuracy"], leader["standard_error"], chance):
        return [*lines, "That is no better than guessing, so the finalists cannot be compared."]
    if len(rows) - len(eligible) > sum(row["stopped"] for row in rows):
        lines.append("Finalists that were timed over the latency limit are left out.")
    compared = eligible + [row for row in rows if row["stopped"]]
    for row in compared:
        if row["architecture"] == manifest.largest:
            lines.append(_against(leader, row, "the largest feasible path"))
    if drawn := [row for row in compared if row["role"] == "random"]:
        name = "the best random path of its size" if len(drawn) > 1 else "a random path of its size"
        lines.append(_against(leader, winner_of(drawn), name))
    if len(rows) == 1:
        lines.append("No other path was trained alone, so nothing shows how good it is.")
    elif any(row["role"] == "supernet" for row in rows):
        lines.append(_TRUST[trust_in_supernet(rows)])
    return lines


def _against(leader: Mapping[str, Any], other: Mapping[str, Any], name: str) -> str:
    if other is leader:
        return f"The search found nothing better than {name}."
    if other["stopped"]:
        then = at_the_end_of(leader, other)["accuracy"]
        return (
            f"{name.capitalize()} was stopped early at {other['accuracy']:.1%}, when the best "
            f"finalist had {then:.1%}."
        )
    gap = 100 * (leader["accuracy"] - other["accuracy"])
    if clearly_above(leader, other):
        return f"It is clearly ahead of {name}, by {gap:.1f} points."
    noise = 100 * np.hypot(leader["standard_error"], other["standard_error"])
    return f"Its lead over {name}, {gap:.1f} ± {noise:.1f} points, is within noise."
