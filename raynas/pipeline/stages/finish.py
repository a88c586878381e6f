"""The end of a run: its front is fixed and stored, and only then is the test split read."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raynas.cluster.shipping import ship
from raynas.data.splits import TEST
from raynas.engine.checks import outputs_of
from raynas.engine.device import Arrays, to_arrays, to_tensors
from raynas.engine.work import Conclude, Validate
from raynas.pipeline.plan import Plan
from raynas.pipeline.rehearsal import Pace
from raynas.pipeline.stages.stage import Search, Stage
from raynas.results.front import front_of, front_table, read_front, weights_kind
from raynas.results.result import assemble, statistics_prefix
from raynas.space.space import SpacePath
from raynas.store.rows import Inherited, Row
from raynas.store.run import parquet_bytes, put_arrays, put_table

_WRITING_SECONDS = 3.0  # of the front and the report
_USUAL_FRONT = 8  # networks


def searched_front(search: Search) -> list[SpacePath]:
    """Return the front of the supernet's last scores, which are of the validation subset."""
    rows = search.record.rows(search.step, list(search.record.scores[search.step]))
    front = front_of(rows, search.settings, search.run.manifest.timings)
    return [search.space.path(row.architecture) for row in front]


@dataclass(frozen=True)
class Finish(Stage):
    """`inherited` gives the paths that compete for the front with the trainers' weights."""

    inherited: Callable[[Search], list[SpacePath]] = searched_front

    def run(self, search: Search) -> None:
        search.begin("finishing", "finishing")
        run, settings, problem = search.run, search.settings, search.plan.inputs.problem
        self._time_networks(search)
        statistics, supernet = self._validate(search), copy.deepcopy(problem.supernet)
        if run.manifest.rescored:
            supernet.load_state_dict(to_tensors(search.workers.weights.fetch()))
        front, outputs = read_front(run, settings), {}
        for row in reversed(front):
            network = assemble(run, supernet, row, statistics)
            key = statistics_prefix(row.architecture) + weights_kind(row, settings)
            outputs[key] = outputs_of(network, supernet.example)
        conclusion = _conclusion(search, front[0], to_arrays(network.state_dict()))
        run.folder.write("front.parquet", parquet_bytes(front_table(run, settings, front)))
        search.record.commit(
            statistics=put_arrays(run.folder, "statistics", statistics),
            network_outputs=put_arrays(run.folder, "outputs", outputs),
            **conclusion,
        )
        search.display.status["stage"] = "done"

    def estimate(self, plan: Plan, pace: Pace) -> dict[str, float]:
        front = _USUAL_FRONT if len(plan.settings.objectives) > 1 else 1
        inherits = plan.paths and not (plan.settings.is_elastic and plan.settings.confirm.trainings)
        networks = 2 + (front / pace.trainers if inherits else 0)
        _, scoring = pace.original if plan.settings.is_elastic else pace.alone
        return {"starting and finishing": _WRITING_SECONDS + networks * scoring}

    def _time_networks(self, search: Search) -> None:
        """Measure the latency of the finalists, of the front, and of what gives way on it."""
        inputs, space, timings = search.plan.inputs, search.space, dict(search.run.manifest.timings)
        while inputs.latency and inputs.latency.is_local():
            search.record.commit(timings=dict(timings))
            networks = map(space.architecture, [*self.inherited(search), *search.record.finalists])
            new = {key: x for x in networks if (key := json.dumps(x)) not in timings}
            if not new:
                return
            measured = inputs.latency.check(inputs.problem.supernet, list(new.values()))
            timings |= zip(new, measured, strict=True)

    def _validate(self, search: Search) -> Arrays:
        """Score the inherited networks as the finalists were, and return their statistics."""
        paths = self.inherited(search)
        space = search.space
        rows = []
        statistics = dict[str, Any]()
        results = search.workers.on_trainers(Validate(search.workers.weights), paths)
        for path, (score, arrays) in zip(paths, results, strict=True):
            rows.append(Inherited(space.architecture(path), score, space.cost(path), search.step))
            prefix = statistics_prefix(rows[-1].architecture)
            statistics |= {prefix + name: array for name, array in arrays.items()}
        if rows or search.record.evaluations:
            table = search.record.tables.table(rows)
            search.record.commit(rescored=put_table(search.run.folder, "rescored", table))
        return statistics


def _conclusion(search: Search, best: Row, state: Arrays) -> dict[str, Any]:
    """Return the manifest's entries on the best network's test score, and on guessing."""
    test, sign = search.plan.inputs.data.split(TEST), search.record.metric.sign
    path = search.space.path(best.architecture)
    work: Any = ship(Conclude(state, test if len(test) else None))
    [results] = search.workers.on_trainers(work, [path])
    chance = {split: sign * guessing.merit for split, (_, guessing) in results.items()}
    if "test" not in results:
        return {"chance": chance}
    score, _ = results["test"]
    return {
        "chance": chance,
        "test_score": sign * score.merit,
        "test_standard_error": score.standard_error,
    }
