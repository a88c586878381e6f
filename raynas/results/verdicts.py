"""In plain words, which network is the best, and whether the search was worth it."""

import math

from raynas.results.result import Result
from raynas.scores import MetricInfo, Score
from raynas.searchers.judging import at_the_end_of, clearly_above, leader_of, trust_in_supernet
from raynas.space.limits import format_quantity
from raynas.store.rows import Finalist
from raynas.store.run import Original
from raynas.supernet.pretrained import RESOLUTION

ROLES = {
    "supernet": "the supernet's pick",
    "largest": "the largest feasible path",
    "guided": "chosen by the model",
    "decoded": "among the most probable",
    "probe": "drawn at random",
    "random": "random, of the best finalist's size",
    "budget": "among the best within its budget",
    "baseline": "the baseline, with nothing cut",
}
_TRUST = {
    "misled": "The supernet was not to be trusted: trained alone, its pick fell clearly behind.",
    "beaten": "Trained alone, the supernet's pick was clearly worse than another finalist.",
    "borne out": "The supernet's pick held up: trained alone, no finalist was clearly better.",
    "undecided": "The finalists are too close to show whether the supernet ranks them rightly.",
}


def verdicts(result: Result) -> list[str]:
    best, metric, manifest = result.best, result.metric, result.best.source.run.manifest
    text = f"The best is {result.name_of(best)}, with {metric.title} of {metric.format(best.score)}"
    text += (
        " on the validation split" + " (before its final fit)" * best.source.settings.elastic.refit
    )
    # The test score decides on guessing, since the validation score is the best of many.
    split, score = "validation", best.row.score
    if manifest.test_score is not None:
        error = manifest.test_standard_error
        text += f" and {metric.format(manifest.test_score, error)} on the test split"
        error = score.standard_error if error is None else error
        split, score = "test", Score(metric.merit(manifest.test_score), error, 0)
    lines = [*result.retrainings[1], f"{text}."]
    chance = _chance(best.source, split)
    if not clearly_above(score, chance):
        guessing = metric.format(metric.sign * chance.merit)
        return [
            *lines,
            f"That is no better than guessing, which scores {guessing} on the {split} split. Check "
            "the labels, or give it more data or more time.",
        ]
    if baseline := next((row for row in result.finalists if row.role == "baseline"), None):
        return [*lines, _against_the_baseline(result, baseline)]
    if manifest.original:
        return [*lines, _against_the_original(result, manifest.original)]
    return lines if result.settings.architecture else lines + _on_the_finalists(result)


def _against_the_baseline(result: Result, baseline: Finalist) -> str:
    best, metric, shortlist = result.best, result.metric, result.run.manifest.shortlist
    model = shortlist[0].name if shortlist else result.settings.space or "the model"
    height = baseline.architecture.get(RESOLUTION)
    facts = [f"{height} pixels high"] if height else []
    facts.append(f"{format_quantity(baseline.costs['macs'])} MACs")
    facts += [f"first of {len(shortlist)} in a quick trial"] * (len(shortlist) > 1)
    name = f"the baseline, {model.partition(' at ')[0]} with nothing cut ({', '.join(facts)})"
    if best.row.key == baseline.key:
        return f"The search gained nothing over {name}: that is the best network."
    own, other = best.row.score, baseline.score
    gap = metric.format_gap(
        abs(own.merit - other.merit), math.hypot(own.standard_error, other.standard_error)
    )
    size = f"with {best.macs / baseline.costs['macs']:.0%} of its MACs"
    if clearly_above(own, other):
        return f"The search gained {gap} over {name}, {size}."
    side = "ahead" if own.merit >= other.merit else "behind"
    return f"The search gained nothing beyond noise over {name}: it is {gap} {side}, {size}."


def _against_the_original(result: Result, original: Original) -> str:
    best, metric = result.best, result.metric
    own, other = best.row.score, Score(metric.merit(original.score), original.standard_error, 0)
    noise = math.hypot(own.standard_error, other.standard_error)
    side = "below" if own.merit < other.merit else "above"
    return (
        f"It has {best.macs / original.costs['macs']:.0%} of the original's MACs and "
        f"{best.params / original.costs['params']:.0%} of its parameters. On the validation split "
        f"it is {metric.format_gap(abs(own.merit - other.merit), noise)} {side} the original's "
        f"{metric.format(original.score)}."
    )


def _chance(result: Result, split: str) -> Score:
    """Return what guessing scores. Up to format 2, a run did not store that."""
    even = 0.5 if result.metric.name == "eer" else 1 / max(len(result.classes), 1)
    return Score(result.metric.merit(result.run.manifest.chance.get(split, even)), 0, 0)


def _on_the_finalists(result: Result) -> list[str]:
    rows, eligible, metric = result.finalists, result.eligible(), result.metric
    if not rows:
        return ["No finalist was trained alone, so nothing shows that the supernet ranks rightly."]
    if not eligible:
        return ["Every finalist diverged, or was timed over the latency limit."]
    leader = leader_of(eligible)
    compared = eligible + [row for row in rows if row.stopped]
    value = metric.format(metric.sign * leader.score.merit)
    lines = [f"Trained alone, the best finalist ({ROLES[leader.role]}) scores {value}."]
    if not clearly_above(leader.score, _chance(result, "validation")):
        return [*lines, "That is no better than guessing, so the finalists cannot be compared."]
    if len(compared) < len(rows):
        lines.append("Finalists that were timed over the latency limit are left out.")
    for row in compared:
        if row.key == result.run.manifest.largest:
            lines.append(_against(leader, row, "the largest feasible path", metric))
    if drawn := [row for row in compared if row.role == "random"]:
        name = "the best random path of its size" if len(drawn) > 1 else "a random path of its size"
        lines.append(_against(leader, leader_of(drawn), name, metric))
    if len(rows) == 1:
        lines.append("No other path was trained alone, so nothing shows how good it is.")
    elif any(row.role == "supernet" for row in rows):
        lines.append(_TRUST[trust_in_supernet(rows)])
    return lines


def _against(leader: Finalist, other: Finalist, name: str, metric: MetricInfo) -> str:
    if other is leader:
        return f"The search found nothing better than {name}."
    if other.stopped:
        own, then = (
            metric.format(metric.sign * x.merit)
            for x in (other.score, at_the_end_of(leader, other))
        )
        return f"{name.capitalize()} was stopped early at {own}, when the best finalist had {then}."
    gap = leader.score.merit - other.score.merit
    if clearly_above(leader.score, other.score):
        return f"It is clearly ahead of {name}, by {metric.format_gap(gap)}."
    noise = math.hypot(leader.score.standard_error, other.score.standard_error)
    return f"Its lead over {name}, {metric.format_gap(gap, noise)}, is within noise."
