"""The stages that a search inside a pretrained model has before and after PDNAS's."""

import json
import math
from typing import Any

import numpy as np

from raynas.engine.work import PrepareOriginal
from raynas.pipeline.display import CONFIRMING
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.confirm import Confirmation
from raynas.pipeline.stages.finish import searched_front
from raynas.pipeline.stages.stage import Search, Stage
from raynas.pipeline.stages.supernet import shrink
from raynas.seeds import stream
from raynas.space.ladder import Ladder
from raynas.space.limits import format_quantity
from raynas.space.space import LATENCY, SpacePath, as_paths
from raynas.store.run import Original, put_arrays

_RETIMINGS, _MARGIN = 5, 0.97  # of a path that is measured over the latency limit
_SORTING_STEPS = 8  # of the original, which take about as long as sorting its channels


class FineTuneOriginal(Stage):
    """Trains the widest path on the user's data, sorts its channels, and makes it the teacher."""

    def run(self, search: Search) -> None:
        if search.run.manifest.original:
            return
        search.begin("fine-tuning the original", "training")
        space, metric, folder = search.space, search.record.metric, search.run.folder
        search.train(0, [space.widest] * self.steps(search.plan))
        work = PrepareOriginal(search.workers.weights)
        [(score, weights, damage)] = search.workers.on_trainers(work, [space.widest])
        original = Original(
            file=put_arrays(folder, "originals", weights),
            score=metric.sign * score.merit,
            standard_error=score.standard_error,
            costs=space.cost(space.widest),
            stays_whole=search.plan.inputs.problem.supernet.stays_whole,
            damage=damage,
        )
        search.record.commit(
            original=original, checkpoint=put_arrays(folder, "checkpoints", weights)
        )
        search.display.say(
            f"The original scores {metric.format(original.score)} on the validation split, with "
            f"{format_quantity(original.costs['macs'])} MACs"
        )
        search.configure()

    def steps(self, plan: Plan) -> int:
        return plan.settings.first_step(plan.inputs.examples)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        step, scoring = pace.original
        steps = self.steps(plan)
        return {"training": (steps + _SORTING_STEPS) * step + (2 if steps else 1) * scoring}


class ShrinkAgain(Stage):
    """For new budgets, fits the discriminators to the scores of the supernet's own run."""

    def run(self, search: Search) -> None:
        for step in sorted(search.record.scores):
            if step < search.step:
                shrink(search, step)

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        return {}


class FineTuneFront(Stage):
    """Fine-tunes the most promising path within each budget, from the supernet's weights."""

    def run(self, search: Search) -> None:
        if count := search.settings.confirm.trainings:
            search.begin("fine-tuning the front", "confirming")
            paths = [_within_latency(search, path) for path in _picks(search)[:count]]
            paths = list(dict.fromkeys(paths))
            search.display.reach(CONFIRMING, 0, len(paths))
            ladder = search.feasible
            assert isinstance(ladder, Ladder)
            stretches = ladder.stretches[ladder.bands(paths)].tolist()
            Confirmation(search).train(paths, ["budget"] * len(paths), stretches)

    def decide(self, draft: Plan) -> dict[str, Any]:
        return {"confirm.epochs": draft.settings.confirm.epochs or draft.settings.training.epochs}

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        confirm, ladder = plan.settings.confirm, plan.inputs.feasible
        assert isinstance(ladder, Ladder)
        short = plan.settings.training.model_copy(update={"epochs": confirm.epochs})
        step, scoring = pace.alone
        rounds = math.ceil(min(confirm.trainings, len(ladder.budgets)) / pace.actors)
        return {"confirming": rounds * (short.steps(plan.inputs.examples) * step + scoring)}


def unless_fine_tuned(search: Search) -> list[SpacePath]:
    """Return the paths that reach the front with inherited weights."""
    return [] if search.settings.confirm.trainings else searched_front(search)


def _picks(search: Search) -> list[SpacePath]:
    """Return, for each budget, the best path that lies between it and the next."""
    scores = search.record.scores[search.step]
    ranked = sorted(scores, key=lambda path: (-scores[path].promise, scores[path].loss, path))
    assert isinstance(search.feasible, Ladder)
    return [ranked[i] for i in np.unique(search.feasible.bands(ranked), return_index=True)[1]]


def _within_latency(search: Search, path: SpacePath) -> SpacePath:
    """Return the path, narrowed until it is measured within the latency limit.

    The table is only a model, and a path that is searched up to a limit is often just over it.
    """
    table, limit, space = search.plan.inputs.latency, search.settings.limits.latency, search.space
    for _ in range(_RETIMINGS if table and limit and table.is_local() else 0):
        assert table and limit
        architecture, timings = space.architecture(path), search.run.manifest.timings
        if (key := json.dumps(architecture)) not in timings:
            [measured] = table.check(search.plan.inputs.problem.supernet, [architecture])
            search.record.commit(timings=(timings := timings | {key: measured}))
        if timings[key] <= limit:
            break
        bounds = space.costs(path)[0].astype(float)
        bounds[space.cost_names.index(LATENCY)] *= _MARGIN * limit / timings[key]
        [path] = as_paths(space.fitted(space.rows(path), bounds, stream(0, "narrowing")))
    return path
