"""In plain words, whether a search was worth it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raynas.pipeline.result import Result
from raynas.searchers.judging import clearly_above, trust_in_supernet, winner_of

ROLES = {
    "supernet": "the supernet's pick",
    "largest": "the largest feasible path",
    "guided": "chosen by the model",
    "decoded": "among the most probable",
    "probe": "drawn at random",
    "random": "random, of the winner's size",
}
_TRUST = {
    "misled": "The supernet was not to be trusted: trained alone, its pick fell clearly behind.",
    "borne out": "The supernet's pick held up: it beat some finalists, and lost to none below it.",
    "undecided": "The finalists are too close to show whether the supernet ranks them rightly.",
}


def verdicts(result: Result) -> list[str]:
    if result.settings.architecture:
        return []
    if not (rows := result.confirmations.to_pylist()):
        return ["No finalist was trained alone, so nothing shows that the supernet ranks rightly."]
    if not (eligible := result.eligible()):
        return ["Every finalist diverged, or was timed over the latency limit."]
    winner, largest = winner_of(eligible), result.run.manifest.largest
    lines = [
        f"Trained alone, the winner ({ROLES[winner['role']]}) scores {winner['accuracy']:.1%}."
    ]
    if len(rows) - len(eligible) > sum(row["stopped"] for row in rows):
        lines.append("Finalists that were timed over the latency limit are left out.")
    compared = eligible + [row for row in rows if row["stopped"]]
    for row in compared:
        if row["architecture"] == largest:
            lines.append(_against(winner, row, "the largest feasible path"))
    if chance := [row for row in compared if row["role"] == "random"]:
        name = (
            "the best random path of its size" if len(chance) > 1 else "a random path of its size"
        )
        lines.append(_against(winner, winner_of(chance), name))
    if len(rows) == 1:
        lines.append("No other path was trained alone, so nothing shows how good it is.")
    elif rows[0]["role"] == "supernet":
        lines.append(_TRUST[trust_in_supernet(rows)])
    return lines


def _against(winner: Mapping[str, Any], other: Mapping[str, Any], name: str) -> str:
    if other is winner:
        return f"The search found nothing better than {name}."
    if other["stopped"]:
        return (
            f"It is ahead of {name}, which was stopped early at {other['accuracy']:.1%}, where the "
            f"winner had {winner['early_accuracy']:.1%}."
        )
    gap = 100 * (winner["accuracy"] - other["accuracy"])
    if clearly_above(winner, other):
        return f"It is clearly ahead of {name}, by {gap:.1f} points."
    noise = 100 * np.hypot(winner["standard_error"], other["standard_error"])
    return f"Its lead over {name}, {gap:.1f} ± {noise:.1f} points, is within noise."
