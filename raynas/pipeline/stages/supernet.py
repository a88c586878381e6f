"""Training a supernet: plainly, as SPOS does, or while PDNAS shrinks its space."""

from collections.abc import Sequence
from itertools import pairwise

from raynas.discriminator.labels import cost_bands
from raynas.discriminator.shrinker import why_not_shrunk
from raynas.engine.racing import Race, racing_pays, run_race
from raynas.errors import RaynasError
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.scoring import Scoring
from raynas.pipeline.stages.stage import Search, Stage
from raynas.request.settings import Settings
from raynas.scores import Score
from raynas.searchers.protocol import SearchProblem
from raynas.searchers.random_search import RandomSearch
from raynas.seeds import stream
from raynas.space.ladder import Ladder
from raynas.space.sampling import paths_in_a_step, training_paths
from raynas.space.shrunk import Shrunk
from raynas.space.space import SpacePath

_FITTING_SECONDS = 0.5  # of one discriminator
_MOVING = 12  # such fits, which take as long as the chains inside a model do to start and move


class TrainSupernet(Stage):
    def run(self, search: Search) -> None:
        search.begin("training", "training")
        first = search.settings.first_step(search.plan.inputs.examples)
        train(search, first, first + self.steps(search.plan))

    def steps(self, plan: Plan) -> int:
        return plan.settings.supernet_training(plan.inputs.examples).steps(plan.inputs.examples)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        return {"training": self.steps(plan) * pace.step}


class TrainAndShrink(TrainSupernet):
    def run(self, search: Search) -> None:
        """PDNAS, Algorithm 1."""
        bounds = stage_bounds(search.settings, search.plan.inputs.examples)
        search.discriminator.start()
        _draw_from_members(search)
        search.begin("warm-up", "training")
        train(search, search.settings.first_step(search.plan.inputs.examples), bounds[0])  # line 1
        for number, (start, end) in enumerate(pairwise(bounds), 1):
            search.begin(f"shrinking {number} of {len(bounds) - 1}", "labelling")
            label(search, start)  # lines 4 to 9
            shrink(search, start)  # lines 10 and 11
            train(search, start, end)  # line 12

    def check(self, draft: Plan) -> None:
        stage_bounds(draft.settings, draft.inputs.examples)

    def paths(self, plan: Plan) -> int:
        shrinking = plan.settings.shrinking
        return shrinking.stages * min(shrinking.paths, plan.inputs.feasible.count)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        stages = plan.settings.shrinking.stages + _MOVING * plan.settings.is_elastic
        fitting = {"starting and finishing": _FITTING_SECONDS * stages}
        return super().estimate(plan, pace) | fitting | {"scoring": self.paths(plan) * pace.path}


def train(search: Search, start: int, end: int) -> None:
    """Train on paths from the shrunk space (Eq. 7 and 9)."""
    if search.step < end:
        sampling = search.settings.training.sampling
        rng = stream(search.settings.seed, "training paths", start)
        paths = training_paths(sampling, end - start, search.feasible, search.screen, rng)
        search.train(start, paths, paths_in_a_step(sampling, search.space))


def label(search: Search, step: int) -> None:
    """Score paths from the shrunk space, in a race where that saves time."""
    # A discriminator that has learned from these labels would draw other paths for them.
    if search.step != step or step in search.record.stages:
        return
    settings, shrinking, scoring = search.settings, search.settings.shrinking, Scoring(search)
    rng = stream(settings.seed, "labels", step)
    paths = RandomSearch(SearchProblem(search.feasible, rng, search.screen)).ask(shrinking.paths)

    def evaluate(some: Sequence[SpacePath], race: Race | None) -> list[Score]:
        scoring.use(race, some)
        return scoring.evaluate(some)

    can_race = shrinking.racing and search.plan.inputs.problem.task.races
    if can_race and racing_pays(search.space, paths):
        bands = cost_bands(settings.rule.costs(search.space, paths), shrinking.bands)
        run_race(paths, list(map(search.space.canonical, paths)), bands, shrinking.ratio, evaluate)
    else:
        scoring.evaluate(paths)


def shrink(search: Search, step: int) -> None:
    """Fit a discriminator to the step's scores, and keep the space that it prefers."""
    record, shrinking = search.record, search.settings.shrinking
    record.spend_on("discriminator")
    stage = search.discriminator.shrink(step)
    if search.step == step:
        values = record.add_stage(stage)
        low, high = (record.metric.format(end(values, default=0)) for end in (min, max))
        reason = why_not_shrunk(stage, shrinking)
        but = f", but {reason}" if reason else ""
        share = f"{stage['share']:.0%}" if stage["share"] >= 0.01 else "under 1%"
        search.display.say(
            f"Step {step}: {len(values)} paths score {low} to {high}{but}; {share} of the space "
            "is kept"
        )
    search.shrunk = Shrunk(search.discriminator.scores, shrinking.epsilon)
    _draw_from_members(search)


def _draw_from_members(search: Search) -> None:
    if isinstance(search.feasible, Ladder):
        members, epsilon = search.discriminator.members(), search.settings.shrinking.epsilon
        search.feasible = search.feasible.shrunk_to(members, epsilon)


def stage_bounds(settings: Settings, examples: int) -> list[int]:
    """Return the training steps at which each stage of shrinking starts, and the last step."""
    steps, shrinking = settings.supernet_training(examples).steps(examples), settings.shrinking
    if steps <= shrinking.stages:
        raise RaynasError(
            f"{steps} training steps are too few for a warm-up and shrinking.stages="
            f"{shrinking.stages}; raise training.epochs"
        )
    warmup = max(round(shrinking.warmup * steps), 1) if shrinking.warmup else 0
    warmup = min(warmup, steps - shrinking.stages)
    first = settings.first_step(examples) + warmup
    spare, stages = steps - warmup - shrinking.stages, shrinking.stages
    if settings.is_elastic:  # early stages are short, so that most steps go to good paths
        return [first + n + spare * n**2 // stages**2 for n in range(stages + 1)]
    return [first + n + spare * n // stages for n in range(stages + 1)]
