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

_SCORING_SHARE = _ORIGINAL_SHARE = 0.3  # of a budget of time
_DECENT_EPOCHS = 3  # of the supernet, which are worth more than a long list of finalists


@dataclass(frozen=True)
class Plan:
    settings: Settings
    stages: "tuple[Stage, ...]"
    inputs: Inputs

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
        return seconds

    def describe(self) -> str:
        settings, examples, parts = self.settings, self.inputs.examples, []
        confirm, supernet = settings.confirm, settings.supernet_training(examples)
        if settings.first_step(examples) and not settings.origin:
            parts.append(f"{settings.elastic.original_epochs} epochs of the original")
        if self.steps and supernet is settings.training:
            parts.append(f"{supernet.epochs} epochs")
        elif self.steps:
            parts.append(f"{supernet.steps(examples):,} steps of the supernet")
        if self.paths:
            parts.append(f"{self.paths:,} paths to score")
        if confirm.trainings:
            count, more = confirm.trainings + confirm.random, " or more" * settings.is_pretrained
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

    It has fewer paths, and fewer epochs of a pretrained original, if they would take much of the
    time. Then it has as many epochs as fit. If few epochs do, it has fewer finalists.
    """
    assert settings.time
    budget, is_fixed = AIM * settings.time, not planned(settings).steps

    def with_epochs(epochs: int) -> Plan:
        return planned(settings if is_fixed else settings.changed({"training.epochs": epochs}))

    def total(epochs: int) -> float:
        return sum(with_epochs(epochs).seconds(pace).values())

    excess = with_epochs(10**4).seconds(pace)["scoring"] / (_SCORING_SHARE * budget)
    if excess > 1:
        settings = settings.changed(_fewer_paths(settings, excess))
    per_epoch = max(planned(settings).inputs.examples // settings.training.batch, 1)
    if settings.first_step(planned(settings).inputs.examples) and not settings.origin:
        most = max(int(_ORIGINAL_SHARE * budget / (per_epoch * pace.original[0])), 1)
        most = min(most, settings.elastic.original_epochs)
        settings = settings.changed({"elastic.original_epochs": most})
    least = math.ceil((settings.shrinking.stages + 1) / per_epoch)
    can_drop = not settings.is_pretrained  # there, the finalists are the whole front
    while (
        total(max(least, _DECENT_EPOCHS) if can_drop and settings.confirm.trainings > 2 else least)
        > budget
    ):
        trainings, random = settings.confirm.trainings, settings.confirm.random
        if not (trainings and can_drop):
            other = "the scale" if can_drop else "elastic.budgets"
            raise RaynasError(
                f"time={format_duration(budget / AIM)} is too short: the least that this run can "
                f"take is about {format_duration(total(least) / AIM)}; raise it, or lower "
                f"data.size or {other}"
            )
        fewer = {"trainings": trainings - 1, "random": min(random, trainings // 4)}
        settings = settings.changed({"confirm": fewer})
    epochs = range(least, least + 1 if is_fixed else 10**5)
    plan = with_epochs(epochs[bisect_right(epochs, budget, key=total) - 1])
    if can_drop or settings.confirm.epochs or not settings.confirm.trainings:
        return plan

    def with_tenths(tenths: int) -> Plan:  # fine-tuning has few epochs, so each is a large part
        return planned(plan.settings.changed({"confirm.epochs": tenths / 10}))

    tenths = range(10 * plan.settings.training.epochs, 20 * plan.settings.training.epochs + 1)
    fitting = bisect_right(tenths, budget, key=lambda x: sum(with_tenths(x).seconds(pace).values()))
    return with_tenths(tenths[max(fitting - 1, 0)])


def _fewer_paths(settings: Settings, factor: float) -> dict[str, int]:
    paths, evaluations = settings.shrinking.paths, settings.search.evaluations
    evaluations = max(int(evaluations / factor), min(evaluations, 20))
    return {
        "shrinking.paths": max(int(paths / factor), min(paths, 12)),
        "search.evaluations": evaluations,
        "search.population": min(settings.search.population, max(evaluations // 4, 8)),
    }
