"""The plan of a run: its stages, and its settings with nothing left open."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raynas.cluster.actors import Abilities
from raynas.engine.acceleration import fusion_pays
from raynas.engine.scorer import default_block
from raynas.errors import RaynasError
from raynas.inputs.loading import Inputs
from raynas.request.durations import AIM, format_duration
from raynas.request.settings import Settings
from raynas.seeds import stream

if TYPE_CHECKING:
    from raynas.pipeline.rehearsal import Pace
    from raynas.pipeline.stages.stage import Stage

# Shares of a budget of time. A model that `auto` has chosen needs few cuts, and so a short search.
_SCORING_SHARE, _BRIEF_SCORING_SHARE = 0.3, 0.1
# Of what is then left. The second is for an original that is itself the first budget's network.
_ORIGINAL_SHARE, _FINAL_ORIGINAL_SHARE = 0.3, 0.45
_FINALISTS_SHARE = 0.03  # at least
_FULL_STAGES = 2  # the factor by which paths are cut before stages of shrinking are
_FEWEST_STEPS = 10  # of an original, beside those of any trial
_CLOSING_SECONDS = 3.0
_CLOSE = 1.1  # a latency table may be so far off
_DECENT_EPOCHS = 3  # of the supernet, which are worth more than a long list of finalists


@dataclass(frozen=True)
class Plan:
    """`closing` is the time to keep for the end of the run, in seconds."""

    settings: Settings
    stages: "tuple[Stage, ...]"
    inputs: Inputs
    closing: float = _CLOSING_SECONDS

    @property
    def original_fits(self) -> bool:
        """Whether the whole model of an elastic space meets the limits, or comes close to it."""
        feasible = self.inputs.feasible
        return bool((feasible.largest <= _CLOSE * feasible.bounds).all())

    @property
    def steps(self) -> int:
        """The steps that the trainers take together."""
        return sum(stage.steps(self) for stage in self.stages)

    @property
    def paths(self) -> int:
        """The most paths that the supernet scores."""
        return sum(stage.paths(self) for stage in self.stages)

    def seconds(self, pace: "Pace") -> dict[str, float]:
        """Return how long each kind of work will take."""
        seconds = dict.fromkeys(
            ["starting and finishing", "training", "scoring", "confirming"], 0.0
        )
        seconds |= {"starting and finishing": pace.start, "training": pace.teaching}
        for stage in self.stages:
            for work, spent in stage.estimate(self, pace).items():
                seconds[work] += float(spent)
        if (time := self.settings.time) and self.settings.is_elastic:
            seconds["confirming"] = max(AIM * time - sum(seconds.values()), 0)
        return seconds

    def describe(self) -> str:
        settings, examples, parts = self.settings, self.inputs.examples, []
        confirm, supernet = settings.confirm, settings.supernet_training(examples)
        if settings.first_step(examples) and not settings.origin:
            parts.append(f"{settings.elastic.original_epochs:.3g} epochs of the original")
        if self.steps and (settings.architecture or not settings.is_elastic):
            parts.append(f"{supernet.epochs} epochs")
        elif self.steps:
            parts.append(f"{supernet.steps(examples):,} steps of the supernet")
        if self.paths:
            parts.append(f"{self.paths:,} paths to score")
        if confirm.trainings and settings.is_elastic and settings.time:
            parts.append("and the rest of the time for the finalists")
        elif confirm.trainings:
            count, more = confirm.trainings + confirm.random, " or more" * settings.is_elastic
            parts.append(f"up to {count} finalists of {confirm.epochs:g}{more} epochs")
        return ", ".join(parts)


def make_plan(
    settings: Settings, stages: "tuple[Stage, ...]", inputs: Inputs, abilities: Abilities
) -> Plan:
    """Return the plan for trainers with these abilities. A plan's own settings give it again."""
    draft = Plan(settings, stages, inputs)
    changes = [_for_the_devices(draft, abilities), *(stage.decide(draft) for stage in stages)]
    for layer in changes:
        settings = settings.changed(layer)
    return replace(draft, settings=settings)


def _for_the_devices(draft: Plan, abilities: Abilities) -> dict[str, Any]:
    settings, inputs, supernet = draft.settings, draft.inputs, draft.inputs.problem.supernet
    training, scoring, cluster = settings.training, settings.scoring, settings.cluster
    block = scoring.block or default_block(supernet.example, cluster.device, bool(supernet.resize))
    changes: dict[str, Any] = {
        "training.micro_batch": min(training.micro_batch or training.batch, abilities.micro_batch),
        "scoring.block": min(block, abilities.block),
    }
    passes = {
        "training": 3 * draft.steps * min(training.batch, inputs.examples),
        "scoring": draft.paths * (scoring.calibration_images + scoring.validation_images),
    }
    for name, section in {"training": training, "scoring": scoring}.items():
        if section.fuse == "auto":
            some = inputs.feasible.sample(64, stream(settings.seed, "fusion"))
            macs = passes[name] * supernet.space.live_macs(some).mean() / (cluster.trainers or 1)
            section = section.model_copy(
                update={"fuse": fusion_pays(supernet, macs, cluster.device)}
            )
            changes[f"{name}.fuse"] = section.fuse
        if section.precision == "auto":
            is_eager = name == "training" and section.is_eager
            changes[f"{name}.precision"] = (
                abilities.eager_precision if is_eager else abilities.precision
            )
    return changes


def fit_to_time(settings: Settings, planned: Callable[[Settings], Plan], pace: "Pace") -> Plan:
    """Return the plan that fills `settings.time`.

    It has fewer paths if they would take much of the time. Then it has as many epochs as fit. If
    few epochs do, it has fewer finalists.
    """
    assert settings.time
    budget, is_fixed = AIM * settings.time, not planned(settings).steps
    if settings.is_elastic:
        return _inside_a_model(settings, planned, pace)

    def with_epochs(epochs: int) -> Plan:
        return planned(settings if is_fixed else settings.changed({"training.epochs": epochs}))

    def total(epochs: int) -> float:
        return sum(with_epochs(epochs).seconds(pace).values())

    excess = with_epochs(10**4).seconds(pace)["scoring"] / (_SCORING_SHARE * budget)
    if excess > 1:
        settings = settings.changed(_fewer_paths(settings, excess))
    per_epoch = max(planned(settings).inputs.examples // settings.training.batch, 1)
    least = math.ceil((settings.shrinking.stages + 1) / per_epoch)
    while total(max(least, _DECENT_EPOCHS) if settings.confirm.trainings > 2 else least) > budget:
        trainings, random = settings.confirm.trainings, settings.confirm.random
        if not trainings:
            raise too_short(budget / AIM, total(least) / AIM, "data.size or the scale")
        fewer = {"trainings": trainings - 1, "random": min(random, trainings // 4)}
        settings = settings.changed({"confirm": fewer})
    epochs = range(least, least + 1 if is_fixed else 10**5)
    return with_epochs(epochs[bisect_right(epochs, budget, key=total) - 1])


def _inside_a_model(settings: Settings, planned: Callable[[Settings], Plan], pace: "Pace") -> Plan:
    """Return the plan with a share for each early stage. The finalists then follow the clock."""
    assert settings.time
    plan, time, (step, scoring) = planned(settings), settings.time, pace.original
    examples, budget = plan.inputs.examples, max(AIM * time - pace.start, 1)
    share = _BRIEF_SCORING_SHARE if settings.has_baseline else _SCORING_SHARE
    if (excess := plan.seconds(pace)["scoring"] / (share * budget)) > 1:
        if not settings.origin:
            stages = settings.shrinking.stages
            fewer = min(math.ceil(_FULL_STAGES * stages / excess), stages)
            settings = settings.changed({"shrinking.stages": fewer})
            excess = planned(settings).seconds(pace)["scoring"] / (share * budget)
        settings = settings.changed(_fewer_paths(settings, max(excess, 1)))
    if not settings.origin:
        most = share / 2 * budget / step / settings.training.steps(examples)
        settings = settings.changed(
            {"elastic.supernet_share": min(most, settings.elastic.supernet_share)}
        )

    def with_steps(steps: int) -> Plan:
        epochs = steps / max(examples // settings.training.batch, 1)
        fewer = {"elastic.original_epochs": min(epochs, settings.elastic.original_epochs)}
        return planned(settings if settings.origin else settings.changed(fewer))

    def left(steps: int) -> float:
        return with_steps(steps).seconds(pace)["confirming"]

    if (spare := left(_FEWEST_STEPS)) < _FINALISTS_SHARE * time:
        others = with_steps(_FEWEST_STEPS).seconds(pace) | {"confirming": 0}
        least = sum(others.values()) / (AIM - _FINALISTS_SHARE)
        raise too_short(time, least, "the limits or data.size")
    is_final = settings.has_baseline and plan.original_fits
    kept = spare * (1 - (_FINAL_ORIGINAL_SHARE if is_final else _ORIGINAL_SHARE))
    steps = range(_FEWEST_STEPS, _FEWEST_STEPS + math.ceil(spare / step))
    count = bisect_right(steps, -kept, key=lambda x: -left(x))
    return replace(with_steps(steps[count - 1]), closing=_CLOSING_SECONDS + scoring)


def too_short(time: float, least: float, lower: str = "") -> RaynasError:
    return RaynasError(
        f"time={format_duration(time)} is too short: the least that this run can take is about "
        f"{format_duration(least)}; raise it{f', or lower {lower}' if lower else ''}"
    )


def _fewer_paths(settings: Settings, factor: float) -> dict[str, int]:
    paths, evaluations = settings.shrinking.paths, settings.search.evaluations
    evaluations = max(int(evaluations / factor), min(evaluations, 20))
    return {
        "shrinking.paths": max(int(paths / factor), min(paths, 12)),
        "search.evaluations": evaluations,
        "search.population": min(settings.search.population, max(evaluations // 4, 8)),
    }
